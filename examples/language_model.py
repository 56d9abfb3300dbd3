"""Train a small transformer on Python's own documentation, one character at a time.

    python examples/language_model.py
    torchrun --nproc-per-node 2 examples/language_model.py
    tensorboard --logdir runs/language_model

Send it SIGTERM or press Ctrl-C, and run it again: it ends with the same weights.
"""

import argparse
import hashlib
import math
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import fnhooks as fh

CONTEXT, WIDTH = 64, 64
TEXT = "\n".join(topics[name] for name in sorted(topics))
ALPHABET = sorted(set(TEXT))
INDEX = {character: index for index, character in enumerate(ALPHABET)}


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Embedding(len(ALPHABET), WIDTH)
        self.position = nn.Parameter(torch.zeros(CONTEXT, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.05, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, len(ALPHABET)))

    def forward(self, tokens):
        length = tokens.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        x = self.token(tokens) + self.position[:length]
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        fh.emit("activation_rms", lambda: x.square().mean().sqrt(), fh.Every(50))
        return self.head(x)


def loss_fn(model, chunks):
    fh.emit("tokens_per_second", chunks[:, 1:].numel())  # The log makes a rate of it.
    return functional.cross_entropy(model(chunks[:, :-1]).transpose(1, 2), chunks[:, 1:])


def sample(model):
    tokens = [INDEX[character] for character in "The "]
    for _ in range(60):
        logits = model(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens.append(torch.multinomial((logits / 0.7).softmax(0), 1).item())
    return {"text": "".join(ALPHABET[token] for token in tokens)}


def warm_up_and_cosine(state, step):
    warm_up = min(1, (step + 1) / (0.05 * state.max_steps))
    return warm_up * (1 + math.cos(math.pi * step / state.max_steps)) / 2


def train(folder, steps, *hooks):
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    chunks = torch.tensor([INDEX[character] for character in TEXT]).unfold(0, CONTEXT + 1, CONTEXT)
    train, val = chunks[:-128], chunks[-128:]
    loader = DataLoader(train, 8, sampler=DistributedSampler(train, ranks, rank))
    val_loader = DataLoader(val[rank::ranks], 64)  # A slice, since a sampler would pad.

    torch.manual_seed(rank)
    model = Transformer() if ranks == 1 else DistributedDataParallel(Transformer())
    state = fh.State(model, torch.optim.AdamW(model.parameters(), lr=5e-3))
    step = fh.backprop(loss_fn, clip_norm=1.0)
    sinks = fh.console(), fh.jsonl(f"{folder}/metrics.jsonl"), fh.tensorboard(folder)
    hook = fh.chain(
        fh.lr_schedule(warm_up_and_cosine),
        (fh.every(200) | fh.at_end)(
            fh.evaluate(fh.average(loss_fn, val_loader)),
            fh.save_best(folder, "val/loss", mode="min"),
        ),
        fh.on(fh.Logarithmic(25, 400))(fh.main_process(fh.evaluate(sample, prefix="sample"))),
        fh.every(25)(fh.eta(), fh.log(*sinks, reduce={"tokens_per_second": "rate"})),
        fh.every_seconds(30)(fh.checkpoint(folder)),
        *hooks,
        fh.pause_on_signal(),
    )
    return fh.fit(state, loader, step, hook, max_steps=steps, accumulate=2, resume=folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", default="runs/language_model")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    if launched := "RANK" in os.environ:
        dist.init_process_group("gloo")
    state = train(options.folder, options.steps)
    if not launched or dist.get_rank() == 0:
        weights = b"".join(p.detach().numpy().tobytes() for p in state.model.parameters())
        print(
            f"best: {state.best['val/loss']}\nweights: {hashlib.sha256(weights).hexdigest()[:16]}"
        )
    if launched:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
