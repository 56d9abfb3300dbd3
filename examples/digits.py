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


def splits():
    """Training, validation and test images."""
    digits = load_digits()
    x = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    y = torch.tensor(digits.target)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
    return [TensorDataset(x[part], y[part]) for part in order.split([1200, 247, 350])]


def new_state():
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
    return fh.State(model, torch.optim.AdamW(model.parameters(), lr=3e-3))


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


def train(folder, *hooks):
    train, val, test = splits()
    loader, hook = (
        DataLoader(train, 32, shuffle=True),
        fh.chain(make_hook(folder, val, test), *hooks),
    )
    return fh.fit(new_state(), loader, fh.backprop(loss_fn), hook, max_epochs=100, resume=folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/digits")
    state = train(parser.parse_args().folder)
    best = state.best["val/loss"]
    print(f"stopped at step {state.step}: {state.stop_reason}")
    print(f"best model: step {best.step}, test accuracy {state.metrics['test/acc']:.2%}")


if __name__ == "__main__":
    main()
