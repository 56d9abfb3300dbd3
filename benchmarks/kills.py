"""Kill a self-healing run again and again, mostly in mid-save, and compare the result.

python benchmarks/kills.py --kills 200
"""

import argparse
import json
import logging
import math
import multiprocessing
import random
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch._dynamo  # The optimizer imports it; better once here than in every child.
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fnhooks as fh


def train(folder, steps, background=False):
    warnings.filterwarnings("error", "fnhooks: .*(damaged|exact)")  # Nothing may be passed over.
    warnings.filterwarnings("ignore", "fnhooks: .*another run")  # Killed before its first save.
    warnings.filterwarnings("ignore", "fnhooks: .*not finite in")  # Killed just before a roll-back.
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 2048), nn.Dropout(0.2), nn.ReLU(), nn.Linear(2048, 1))
    data = TensorDataset(x := torch.randn(112, 64), x.sum(1, keepdim=True))

    def loss_fn(model, batch):
        return (model(batch[0]) - batch[1]).square().mean()

    hook = fh.chain(
        fh.every(3)(
            fh.evaluate(fh.average(loss_fn, DataLoader(data, 64))),
            fh.save_best(folder, "val/loss", mode="min"),
        ),
        fh.every(2)(fh.log(fh.jsonl(folder / "log.jsonl"))),
        fh.checkpoint(folder, keep=2, background=background),
        fh.on_spike(window=8)(fh.roll_back(folder, margin=2, limit=10**6)),
        fh.every(17)(fh.tap(lambda state, step: state.model[0].weight.data.mul_(math.nan))),
    )
    state = fh.State(model, torch.optim.Adam(model.parameters()))
    loader = DataLoader(data, 16, shuffle=True)
    return fh.fit(state, loader, fh.backprop(loss_fn), hook, max_steps=steps, resume=folder)


def newest(folder):
    return max((int(path.stem[-9:]) for path in folder.glob("checkpoint-*.pt")), default=0)


def result(folder):
    weights = [torch.load(path, weights_only=True)["model"] for path in sorted(folder.glob("*.pt"))]
    rows = list(map(json.loads, (folder / "log.jsonl").read_text().splitlines()))
    return [{name: tensor.tolist() for name, tensor in one.items()} for one in weights], rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    kills, chance, mid_save = parser.parse_args().kills, random.Random(0), 0
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        killed, unbroken = Path(name, "killed"), Path(name, "unbroken")
        for kill in range(kills):
            before = newest(killed)
            arguments = killed, 10**6, kill % 2 == 1
            child = multiprocessing.get_context("fork").Process(target=train, args=arguments)
            child.start()
            while newest(killed) <= before:
                assert child.is_alive(), "the run did not resume"
                time.sleep(0.001)
            time.sleep(chance.uniform(0, 0.03))
            reached = newest(killed)
            child.kill()
            child.join()
            assert newest(killed) >= reached, "a checkpoint was lost"
            mid_save += any(killed.glob(".*-tmp"))
        steps = newest(killed) // 17 * 17 + 22
        roll_backs = train(killed, steps).metrics["roll_backs"]
        train(unbroken, steps)
        assert result(killed) == result(unbroken), "the weights, the best model or the log differ"
        assert {p.name for p in killed.iterdir()} == {p.name for p in unbroken.iterdir()}
    print(f"{kills} kills, {mid_save} in mid-save, over {steps} steps and {roll_backs} roll-backs:")
    print("weights, best model and log are equal to the unbroken run")


if __name__ == "__main__":
    main()
