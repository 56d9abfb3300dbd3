"""Train through bad data: a clean run, an unprotected one, and one that heals itself.

The model learns to denoise the UCI optical digits of E. Alpaydin and C. Kaynak. In the faulty runs,
three batches hold a NaN, and a burst of batches comes with pixels a thousand times too large.
"""

import argparse
import math
import tempfile
import warnings
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader

import fnhooks as fh

STEPS, NAN_STEPS, BURST = 2000, (900, 1210, 1600), range(550, 553)


def loss_fn(model, images):
    return functional.mse_loss(model(images + 0.3 * torch.randn_like(images)), images)


def corrupted(images, step):
    return images * (math.nan if step in NAN_STEPS else 1000 if step in BURST else 1)


def train(folder, seed, *hooks, faults=True, heal=True):
    """Returns the last state, and the validation loss by step."""
    torch.manual_seed(seed)
    images = torch.tensor(load_digits().data, dtype=torch.float32) / 16
    loader, val = DataLoader(images[:1500], 50, shuffle=True), images[1500:]
    noisy_val = val + 0.3 * torch.randn_like(val)
    model = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))
    state = fh.State(model, torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9))
    update, curve = fh.backprop(loss_fn, skip_nonfinite=heal), {}

    def step(state, images):
        return update(state, corrupted(images, state.step + 1) if faults else images)

    healing = fh.chain(
        fh.every(50)(fh.checkpoint(folder)),
        fh.on_spike("loss")(fh.roll_back(folder)),
        fh.watchdog(600),
    )
    judging = fh.every(10)(
        fh.evaluate(lambda model: functional.mse_loss(model(noisy_val), val)),
        fh.tap(lambda state, step: curve.update({step: state.metrics["val/loss"]})),
    )
    hook = fh.chain(healing if heal else fh.chain(), judging, *hooks)
    resume = folder if heal else None  # The unprotected run saves nothing.
    return fh.fit(state, loader, step, hook, max_steps=STEPS, resume=resume), curve


def compare(seed):
    ways = {"clean": {"faults": False}, "unprotected": {"heal": False}, "healed": {}}
    with tempfile.TemporaryDirectory() as folder:
        return {way: train(Path(folder, way), seed, **options) for way, options in ways.items()}


def plot(runs, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    axes = figure.subplots()
    styles = {"clean": ("0.6", 4), "unprotected": ("C3", 1.5), "healed": ("C0", 1.5)}
    top = 1.3 * max(runs["clean"][1].values())
    for way, (_, curve) in runs.items():
        shown = [loss if loss < top else top for loss in curve.values()]  # NaN is drawn at the top.
        axes.plot(list(curve), shown, color=styles[way][0], linewidth=styles[way][1], label=way)
    for step, label in ((BURST[0], "burst"), *((step, "NaN batch") for step in NAN_STEPS)):
        axes.axvline(step, color="0.3", linestyle=":", linewidth=1)
        axes.text(step + 10, 0.6 * top, label, size=9)
    axes.text(STEPS, 0.93 * top, "NaN", color="C3", ha="right")
    axes.set(xlabel="step", ylabel="validation loss", ylim=(0, 1.03 * top))
    axes.legend(loc="lower left", ncols=3, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, default=Path("runs/self_healing.png"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "fnhooks: step .* was skipped")  # That is the point here.
    results = {seed: compare(seed) for seed in options.seeds}
    print("seed   clean  unprotected  healed  roll-backs (clean, healed)")
    for seed, runs in results.items():
        clean, unprotected, healed = (state.metrics for state, _ in runs.values())
        losses = (
            f"{clean['val/loss']:.4f}  {unprotected['val/loss']:11.4f}  {healed['val/loss']:.4f}"
        )
        print(f"{seed:4}  {losses}  {clean.get('roll_backs', 0)}, {healed.get('roll_backs', 0)}")
    plot(results[options.seeds[0]], options.plot)


if __name__ == "__main__":
    main()
