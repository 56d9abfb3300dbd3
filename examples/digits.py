"""Classify handwritten digits. Kill it at any time and run it again: it carries on.

The images are the UCI optical digits of E. Alpaydin and C. Kaynak, as bundled with scikit-learn.
"""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fnhooks as fh

LR = 3e-3


def splits():
    """Training, validation and test images."""
    digits = load_digits()
    x = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    y = torch.tensor(digits.target)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return [TensorDataset(x[part], y[part]) for part in order.split([1200, 247, 350])]


def new_state(lr=LR):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(16 * 64, 64),
        nn.ReLU(),
        nn.Linear(64, 10),
    )
    return fh.State(model, torch.optim.AdamW(model.parameters(), lr=lr))


def loss_fn(model, batch):
    x, y = batch
    return functional.cross_entropy(model(x), y)


def scores(model, batch):
    x, y = batch
    logits = model(x)
    return {"loss": functional.cross_entropy(logits, y), "acc": logits.argmax(1) == y}


def make_hook(folder, val, test):
    return fh.chain(
        fh.every_epoch()(
            fh.evaluate(fh.average(scores, DataLoader(val, 256))),
            fh.save_best(folder, "val/loss", mode="min"),
            fh.early_stop("val/loss", mode="min", patience=10),
        ),
        fh.every(100)(fh.checkpoint(folder)),
        fh.at_end(
            fh.restore_best(folder, "val/loss"),
            fh.evaluate(fh.average(scores, DataLoader(test, 256)), prefix="test"),
        ),
        fh.progress_bar(["loss", "val/loss", "val/acc"]),
        fh.pause_on_signal(),
    )


def train(folder, *hooks, lr=LR):
    train, val, test = splits()
    hook = fh.chain(fh.run_record(folder, {"lr": lr}), *hooks, make_hook(folder, val, test))
    loader, step = DataLoader(train, 32, shuffle=True), fh.backprop(loss_fn)
    return fh.fit(new_state(lr), loader, step, hook, max_epochs=100, resume=folder, retune=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/digits")
    parser.add_argument("--lr", type=float, default=LR)
    options = parser.parse_args()
    state = train(options.folder, lr=options.lr)
    best = state.best["val/loss"]
    print(f"stopped at step {state.step}: {state.stop_reason}")
    print(f"best model: step {best.step}, test accuracy {state.metrics['test/acc']:.2%}")
    print(f"to see its record: python -m fnhooks {options.folder}")


if __name__ == "__main__":
    main()
