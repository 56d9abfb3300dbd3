"""How often `on_spike()` fires on healthy runs, and how many wrecked models it sees.

The rule was tuned on seeds 0 to 3, so this reports on others.
"""

import argparse
import copy
import itertools

import torch
from spike_models import MODELS

import fnhooks as fh

STEPS, WRECKED_AT, WITHIN = 5000, (1000, 2500, 4000), 10


def scramble(parameter):
    parameter.copy_(parameter.flatten()[torch.randperm(parameter.numel())].view_as(parameter))


def curves(build, seed):
    """A healthy run's losses, and for each wreck, its step and the losses that follow it."""
    torch.manual_seed(seed)
    model, optimizer, loader, loss_fn = build()
    step, healthy, wrecks = fh.backprop(loss_fn), [], []

    def wreck(state, at):
        for how in (scramble, torch.Tensor.zero_):
            other = fh.State(*copy.deepcopy((model, optimizer)))
            for parameter in other.model.parameters():
                how(parameter.detach())
            batches = itertools.islice(loader, WITHIN)
            wrecks.append((at, [step(other, batch)["loss"].item() for batch in batches]))

    note = fh.tap(lambda state, _: healthy.append(state.metrics["loss"].item()))
    hook = fh.chain(note, fh.at(WRECKED_AT)(fh.tap(wreck)))
    fh.fit(fh.State(model, optimizer), loader, step, hook, max_steps=STEPS)
    return healthy, wrecks


def alarms(losses):
    steps = []
    note = fh.tap(lambda state, step: steps.append(step))
    fh.fit(fh.State(), losses, lambda state, loss: loss, fh.on_spike()(note))
    return steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12, 13])
    seeds, rows = parser.parse_args().seeds, {}
    torch.set_num_threads(1)
    for name, build in MODELS.items():
        runs = [curves(build, seed) for seed in seeds]
        seen = [
            max(alarms(healthy[:at] + after), default=0) > at
            for healthy, wrecks in runs
            for at, after in wrecks
        ]
        false = sum(len(alarms(healthy)) for healthy, _ in runs)
        rows[name] = STEPS * len(seeds), false, len(seen), sum(seen)
    rows["all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    print(f"| model | healthy steps | false alarms | wrecks | seen within {WITHIN} steps |")
    print("|---|---|---|---|---|")
    for name, row in rows.items():
        print("|", name, *(f"| {number:,}" for number in row), "|")


if __name__ == "__main__":
    main()
