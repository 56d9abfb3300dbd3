"""Train on clean digits, then follow a stream of held-out ones through fog that grows and fades.

It compares never adapting, always adapting and adapting on shift. The stream's labels are used
for the score alone. The images are the UCI optical digits of E. Alpaydin and C. Kaynak.
"""

import argparse
import copy
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import fnhooks as fh
from fnhooks import online

FOG = [0, 0.2, 0.4, 0.55, 0.7, 0.55, 0.4, 0.2, 0]
STEPS_PER_LEVEL, BATCH, WINDOW, LR = 300, 32, 10, 1e-3


def splits(seed):
    digits = load_digits()
    x, y = torch.tensor(digits.data, dtype=torch.float32) / 16, torch.tensor(digits.target)
    order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
    return [TensorDataset(x[part], y[part]) for part in order.split([1000, 797])]


def supervised(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def pretrained(clean):
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    state = fh.State(model, torch.optim.Adam(model.parameters(), lr=3e-3))
    fh.fit(state, DataLoader(clean, BATCH, shuffle=True), fh.backprop(supervised), max_epochs=30)
    return model


def camera(held_out, seed):
    """Fog washes out the contrast, and is thicker in some places than in others."""
    chance = torch.Generator().manual_seed(seed)
    veil = torch.rand(64, generator=chance)
    for fog in FOG:
        for _ in range(STEPS_PER_LEVEL):
            x, y = held_out[torch.randint(len(held_out), (BATCH,), generator=chance)]
            yield (1 - fog) * x + fog * veil, y


def entropy(probabilities):
    return torch.special.entr(probabilities.clamp_min(1e-9)).sum(-1).mean()


def adaptation_loss(model, batch, mix):
    """Be sure of each frame, without favouring one digit, and keep knowing the clean ones."""
    (frames, _), source = batch
    probabilities = model(frames).softmax(1)
    target_loss = entropy(probabilities) - entropy(probabilities.mean(0))
    return mix * target_loss + (1 - mix) * supervised(model, source)


def follow(original, clean, stream, train, *hooks, resume=None):
    def predict(model, batch):
        (frames, labels), _ = batch
        # The level comes from the unadapted model, so it moves with the fog and not with training.
        level = entropy(original(frames).softmax(1))
        return {"level": level, "acc": (model(frames).argmax(1) == labels).float().mean()}

    rows, shifts, hook = [], [], fh.chain()
    if train == "on_shift":
        hook = fh.chain(
            online.detect_shift("level", window=WINDOW, threshold=0.08),
            online.adapt(source_level=0.1, far_level=0.6, base_steps=60, max_budget=150, lr=2 * LR),
            online.on_shift(fh.tap(lambda state, step: shifts.append(step))),
        )
    logged = fh.every(WINDOW)(fh.log(lambda step, row: rows.append(row)))
    model = copy.deepcopy(original)
    state = fh.fit(
        fh.State(model, torch.optim.Adam(model.parameters(), lr=LR)),
        online.paired(stream, DataLoader(clean, BATCH, shuffle=True)),
        online.adaptive_step(predict, adaptation_loss, train=train),
        fh.chain(hook, logged, online.frame_rate(frames_per_step=BATCH), *hooks),
        resume=resume,
    )
    rows = [row for row in rows if "acc" in row]
    means = {name: sum(row[name] for row in rows) / len(rows) for name in ("acc", "trained")}
    return means | {"fps": state.metrics["fps"], "rows": rows, "shifts": shifts}


def compare(seed):
    torch.manual_seed(seed)
    clean, held_out = splits(seed)
    model = pretrained(clean)
    ways = "never", "always", "on_shift"
    return {
        train: follow(model, clean, online.live(camera(held_out, seed)), train) for train in ways
    }


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 6), layout="constrained")
    level, rate, accuracy = figure.subplots(3, sharex=True)
    rows = results["on_shift"]["rows"]
    steps = [row["step"] for row in rows]
    level.plot(steps, [row["shift/level"] for row in rows], "C2")
    for number, step in enumerate(results["on_shift"]["shifts"]):
        level.axvline(step, color="grey", linestyle=":", label=None if number else "shift")
    rate.plot(steps, [row["adapt/lr"] for row in rows], "C2")
    for train, result in results.items():
        accuracy.plot(steps, [row["acc"] for row in result["rows"]], label=train, linewidth=1)
    level.set(ylabel="level (entropy)")
    rate.set(ylabel="learning rate")
    accuracy.set(ylabel="accuracy", xlabel="step")
    level.legend()
    accuracy.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--plot", type=Path, default=Path("runs/online_adaptation.png"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    runs = [compare(seed) for seed in options.seeds]

    def mean(train, name):
        return sum(results[train][name] for results in runs) / len(runs)

    print("adapting  accuracy  steps trained  frames/s")
    for train in runs[0]:
        acc, trained, fps = (mean(train, name) for name in ("acc", "trained", "fps"))
        print(f"{train:8}  {acc:8.1%}  {trained:13.1%}  {fps:8,.0f}")
    gains = [mean(train, "acc") - mean("never", "acc") for train in ("on_shift", "always")]
    print(f"on_shift keeps {gains[0] / gains[1]:.1%} of the gain; the plot is {options.plot}")
    plot(runs[0], options.plot)


if __name__ == "__main__":
    main()
