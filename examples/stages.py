"""Pretrain on a budget of tokens, branch into a cool-down, and fine-tune with a new head.

    python examples/stages.py
    python -m fnhooks runs/stages

The model learns to predict the next character of Python's documentation, and then to tell its prose
from its code. Kill the script in any stage and run it again: it ends with the same weights.
"""

import argparse
import hashlib
import json
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import fnhooks as fh

WIDTH = 64
CONTEXT = 48
CHARACTERS = 128
PADDING = 0
STAGES = "pretrain", "cool-down", "fine-tune"
COOL_DOWN = 0.2  # The share of the budget over which the rate falls to zero.


class Model(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.embedding = nn.Embedding(CHARACTERS, WIDTH)
        self.body = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(WIDTH, outputs)

    def forward(self, text):
        features, _ = self.body(self.embedding(text))
        return self.head(self.dropout(features))


def examples():
    """Lines of the documentation, each with 1 if it is code from a session and 0 if it is prose."""
    lines = {line.strip() for topic in topics.values() for line in topic.splitlines()}
    for line in sorted(lines):
        text = line.removeprefix(">>> ").encode("ascii", "ignore")[:CONTEXT]
        if len(text) > 8:
            yield list(text), int(line.startswith(">>> "))


def collate(rows):
    texts = [torch.tensor(text) for text, _ in rows]
    labels = torch.tensor([label for _, label in rows])
    return pad_sequence(texts, batch_first=True, padding_value=PADDING), labels


def loaders(rows):
    """One loader to train on, and one of up to 64 rows that are held out."""
    spacing = max(5, len(rows) // 64)
    train = [row for index, row in enumerate(rows) if index % spacing]
    return (
        DataLoader(train, 16, shuffle=True, collate_fn=collate),
        DataLoader(rows[::spacing], 64, collate_fn=collate),
    )


def balanced(rows):
    """All the code, and about as much prose."""
    code = [row for row in rows if row[1]]
    prose = [row for row in rows if not row[1]]
    return code + prose[:: len(prose) // len(code)]


def tokens(batch):
    text, _ = batch
    return int((text[:, 1:] != PADDING).sum())


def next_token_loss(model, batch):
    text, _ = batch
    logits = model(text[:, :-1]).transpose(1, 2)
    return functional.cross_entropy(logits, text[:, 1:], ignore_index=PADDING)


def label_loss(model, batch):
    text, labels = batch
    is_token = (text != PADDING).unsqueeze(2)
    logits = (model(text) * is_token).sum(1) / is_token.sum(1)
    accuracy = (logits.argmax(1) == labels).float().mean()
    return {"loss": functional.cross_entropy(logits, labels), "accuracy": accuracy}


def warm_up(state, step):
    return min(1, (step + 1) / 10)


def decay(state, step):
    return min(1, (1 - state.progress) / COOL_DOWN)


def bookkeeping(folder, config, validate):
    return fh.chain(
        fh.run_record(folder, config),
        (fh.every(10) | fh.at_end)(
            fh.evaluate(validate),
            fh.save_best(folder, "val/loss", mode="min"),
            fh.log(fh.jsonl(f"{folder}/metrics.jsonl")),
        ),
        # With a save at the start, a stage that is killed early still knows its log and best file.
        (fh.at_start | fh.every(10))(fh.checkpoint(folder)),
    )


def train_language_model(rows, folder, budget, rate, *hooks, parents=()):
    """Train until `budget` tokens have been seen, those of a parent included."""
    torch.manual_seed(0)
    train, val = loaders(rows)
    model = Model(outputs=CHARACTERS)
    state = fh.State(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    step = fh.backprop(next_token_loss, clip_norm=1.0, batch_size=tokens)
    validate = fh.average(next_token_loss, val, batch_size=tokens)
    hook = fh.chain(
        fh.count("tokens", tokens),
        fh.lr_schedule(rate),
        bookkeeping(folder, {"budget": budget, "rate": rate.__name__}, validate),
        *hooks,
    )
    fh.fit(state, train, step, hook, max_counts={"tokens": budget}, resume=[folder, *parents])


def fine_tune(rows, folder, pretrained, epochs, *hooks):
    torch.manual_seed(0)
    train, val = loaders(balanced(rows))
    model = Model(outputs=2)
    fh.load_weights(pretrained, model, skip="head.*")  # On a resume, the checkpoint then wins.
    state = fh.State(model, torch.optim.AdamW(model.parameters(), lr=0.005))
    step = fh.backprop(label_loss, clip_norm=1.0)
    hook = fh.chain(
        fh.lr_schedule(warm_up),
        bookkeeping(folder, {"rate": warm_up.__name__}, fh.average(label_loss, val)),
        *hooks,
    )
    fh.fit(state, train, step, hook, max_epochs=epochs, resume=folder)


def read_record(folder):
    return json.loads(Path(folder, "run.json").read_text())


def has_ended(folder):
    return Path(folder, "run.json").exists() and read_record(folder)["status"] == "ended"


def train(folder, budget, epochs, *hooks):
    """Run the stages that have not ended yet. Each has a folder of its own."""
    rows = list(examples())
    base, cooled, tuned = (f"{folder}/{stage}" for stage in STAGES)
    if not has_ended(base):
        train_language_model(rows, base, round((1 - COOL_DOWN) * budget), warm_up, *hooks)
    if not has_ended(cooled):
        train_language_model(rows, cooled, budget, decay, *hooks, parents=[base])
    if not has_ended(tuned):
        fine_tune(rows, tuned, cooled, epochs, *hooks)


def report(folder):
    for stage in STAGES:
        record = read_record(f"{folder}/{stage}")
        print(f"{stage}: val/loss {record['metrics']['val/loss']:.3f} at step {record['step']}")
    print(f"accuracy: {record['metrics']['val/accuracy']:.1%}")
    model = Model(outputs=2)
    fh.load_weights(f"{folder}/fine-tune", model)
    weights = b"".join(p.detach().numpy().tobytes() for p in model.parameters())
    print(f"weights: {hashlib.sha256(weights).hexdigest()[:16]}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", default="runs/stages")
    parser.add_argument("--tokens", type=int, default=300_000)
    parser.add_argument("--epochs", type=int, default=4, help="of fine-tuning")
    options = parser.parse_args()
    train(options.folder, options.tokens, options.epochs, fh.progress_bar())
    report(options.folder)


if __name__ == "__main__":
    main()
