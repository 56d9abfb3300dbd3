"""Keep your own loop, here one prepared by Hugging Face Accelerate, and get every hook.

python examples/own_loop_accelerate.py
torchrun --nproc-per-node 2 examples/own_loop_accelerate.py
"""

import argparse

import torch
from accelerate import Accelerator
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fnhooks as fh


def train(accelerator, folder, steps, *hooks):
    torch.manual_seed(0)
    x = torch.randn(256, 8)
    loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), 16, shuffle=True)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    hook = fh.chain(
        fh.lr_schedule(lambda state, step: 0.99**step),
        fh.every(25)(fh.log(fh.console()), fh.checkpoint(folder)),
        *hooks,
        fh.pause_on_signal(),
    )
    with fh.running(fh.State(model, optimizer), hook, max_steps=steps, resume=folder) as run:
        for x, y in run.batches(loader):
            optimizer.zero_grad()
            loss = (model(x) - y).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            run.step(loss)
    return run.state


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", default="runs/accelerate")
    parser.add_argument("--steps", type=int, default=100)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    train(accelerator, **vars(parser.parse_args()))
    accelerator.end_training()
