"""How often `on_spike()` fires on healthy runs, and how many wrecks and divergences it sees.

The rule was tuned on seeds 0 to 3, so this reports on others.
"""

import argparse
import copy
import itertools
import math
import statistics

import torch
from spike_models import MODELS

import fnhooks as fh

STEPS = 5000
WRECKED_AT = (1000, 2500, 4000)
WITHIN = 10

# What a divergence adds to the loss at its nth step, in units of the run's descent until then.
RISES = {
    "grows by 1% a step": lambda n: (1.01**n - 1) / 1000,
    "grows by 2% a step": lambda n: (1.02**n - 1) / 1000,
    "grows by 5% a step": lambda n: (1.05**n - 1) / 1000,
    "grows by 10% a step": lambda n: (1.1**n - 1) / 1000,
    "grows by 50% a step": lambda n: (1.5**n - 1) / 1000,
    "a ramp of 100 steps": lambda n: LARGEST_RISE * n / 100,
    "a ramp of 1,000 steps": lambda n: LARGEST_RISE * n / 1000,
}
LARGEST_RISE = 3


def scramble(parameter):
    parameter.copy_(parameter.flatten()[torch.randperm(parameter.numel())].view_as(parameter))


def curves(build, seed):
    """A healthy run's losses, and for each wreck, its step and the losses that follow it."""
    torch.manual_seed(seed)
    model, optimizer, loader, loss_fn = build()
    step = fh.backprop(loss_fn)
    healthy = []
    wrecks = []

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


def watch(losses, state):
    """The state after `on_spike()` has seen these losses too, and the steps at which it fired."""
    steps = []
    note = fh.tap(lambda state, step: steps.append(step))
    state = fh.fit(state, iter(losses), lambda state, loss: loss, fh.on_spike()(note))
    return state, steps


def rise_at_alarm(rise, healthy, state):
    """How far a divergence that starts at `state` has come when it is seen, or infinity."""
    at = state.step
    descent = healthy[0] - statistics.median(healthy[at - 100 : at])
    rises = list(itertools.takewhile(lambda r: r <= LARGEST_RISE, map(rise, itertools.count(1))))
    losses = [loss + descent * r for loss, r in zip(healthy[at:], rises, strict=False)]
    _, alarms = watch(losses, state)
    return rises[alarms[0] - at - 1] if alarms else math.inf


def print_table(header, rows):
    print("|", " | ".join(header), "|")
    print("|---" * len(header) + "|")
    for name, row in rows.items():
        print("|", name, *(f"| {number:,}" for number in row), "|")
    print()


def report(runs_by_model):
    rows = {}
    found = {kind: [] for kind in RISES}
    for name, runs in runs_by_model.items():
        false_alarms = 0
        seen = []
        for healthy, wrecks in runs:
            false_alarms += len(watch(healthy, fh.State())[1])
            states = {at: watch(healthy[:at], fh.State())[0] for at in WRECKED_AT}
            seen += [bool(watch(after, states[at])[1]) for at, after in wrecks]
            for kind, rise in RISES.items():
                found[kind] += [rise_at_alarm(rise, healthy, state) for state in states.values()]
        rows[name] = STEPS * len(runs), false_alarms, len(seen), sum(seen)
    rows["all"] = tuple(map(sum, zip(*rows.values(), strict=True)))
    header = ["model", "healthy steps", "false alarms", "wrecks", f"seen within {WITHIN} steps"]
    print_table(header, rows)

    rows = {
        kind: (len(rises), sum(map(math.isfinite, rises)), round(statistics.median(rises), 2))
        for kind, rises in found.items()
    }
    print_table(["divergence", "cases", "seen", "median rise at the alarm"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10, 11, 12, 13])
    seeds = parser.parse_args().seeds
    torch.set_num_threads(1)
    report({name: [curves(build, seed) for seed in seeds] for name, build in MODELS.items()})


if __name__ == "__main__":
    main()
