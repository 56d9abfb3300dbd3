"""Kill a self-healing run again and again, mostly in mid-save, and compare the result.

It saves to two folders. After one kill in five, `near` is lost or is put back to an older copy.

python benchmarks/kills.py --kills 300
"""

import argparse
import json
import logging
import math
import multiprocessing
import random
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch._dynamo  # The optimizer imports it; better once here than in every child.
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fnhooks as fh


def train(home, steps, background=False):
    near, far = home / "near", home / "far"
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
            fh.save_best(far, "val/loss", mode="min"),
        ),
        (fh.every(2) | fh.every(3))(fh.log(fh.jsonl(far / "log.jsonl"))),
        fh.checkpoint(near, keep=2, background=background),
        fh.every(3)(fh.checkpoint(far, keep=2, background=background, milestones=fh.Every(30))),
        fh.on_spike(window=8)(fh.roll_back(far, margin=2, limit=10**6)),
        fh.every(17)(fh.tap(lambda state, step: state.model[0].weight.data.mul_(math.nan))),
    )
    state = fh.State(model, torch.optim.Adam(model.parameters()))
    loader = DataLoader(data, 16, shuffle=True)
    return fh.fit(state, loader, fh.backprop(loss_fn), hook, max_steps=steps, resume=[near, far])


def newest(home):
    return max((int(path.stem[-9:]) for path in home.glob("*/checkpoint-*.pt")), default=0)


def result(home):
    def weights(path):
        return {k: v.tolist() for k, v in torch.load(path, weights_only=True)["model"].items()}

    rows = list(map(json.loads, (home / "far/log.jsonl").read_text().splitlines()))
    names = {path.relative_to(home) for path in home.glob("*/*")}
    # As text, since a milestone may hold NaN.
    return repr([weights(path) for path in sorted(home.glob("*/*.pt"))]), rows, names


def kill_a_run(home, background, delay):
    before, arguments = newest(home), (home, 10**6, background)
    child = multiprocessing.get_context("fork").Process(target=train, args=arguments)
    child.start()
    while newest(home) <= before:
        assert child.is_alive(), "the run did not resume"
        time.sleep(0.001)
    time.sleep(delay)
    reached = newest(home)
    child.kill()
    child.join()
    assert newest(home) >= reached, "a checkpoint was lost"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=300)
    kills, chance, mid_save = parser.parse_args().kills, random.Random(0), 0
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        killed, unbroken, old = Path(name, "killed"), Path(name, "unbroken"), Path(name, "old")
        for kill in range(kills):
            kill_a_run(killed, background=kill % 2 == 1, delay=chance.uniform(0, 0.05))
            mid_save += any(killed.glob("*/.*-tmp"))
            if kill % 10 == 0:
                shutil.copytree(killed / "near", old)
            elif kill % 5 == 4:
                shutil.rmtree(killed / "near")
                if kill % 10 == 9:
                    old.rename(killed / "near")
        steps = newest(killed) // 17 * 17 + 24
        roll_backs = train(killed, steps).metrics["roll_backs"]
        train(unbroken, steps)
        assert result(killed) == result(unbroken), "the weights, the best model or the log differ"
    print(f"{kills} kills, {mid_save} in mid-save, over {steps} steps and {roll_backs} roll-backs:")
    print("weights, best model and log are equal to the unbroken run")


if __name__ == "__main__":
    main()
