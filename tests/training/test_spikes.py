"""`on_spike` sees a loss that rises steadily, and leaves one that only wanders."""

import math
import random

import pytest
from support import echo, noting

import fnhooks as fh


def noisy(curve, steps, spread=0.05):
    chance = random.Random(0)
    return [curve(step) + chance.gauss(0, spread) for step in range(1, steps + 1)]


def alarms(losses, state=None, **options):
    seen = []
    hook = fh.on_spike(**options)(noting(seen))
    fh.fit(state or fh.State(), losses, echo, hook)
    return seen


def blow_up(step):
    return 1 + 1.05 ** (step - 600)


def test_a_steady_blow_up_is_seen_before_the_loss_has_doubled():
    assert 1.2 < blow_up(alarms(noisy(blow_up, 620))[0]) < 1.8


@pytest.mark.parametrize(("level", "spread"), [(1, 0), (1, 0.05), (1, 0.5), (0, 0.05), (-5, 0.2)])
@pytest.mark.parametrize("rate", [1.01, 1.02, 1.05, 1.1, 1.5])
def test_growth_at_any_rate_is_seen(rate, level, spread):
    def rise(step):
        return (rate ** max(step - 200, 0) - 1) / 100

    steps = 200 + int(math.log(2000, rate))
    first = alarms(noisy(lambda step: level + rise(step), steps, spread))[0]
    streak_start = first - 2
    assert first > 200 and rise(streak_start) < max(0.6 * abs(level), 20 * spread)


@pytest.mark.parametrize("level", [1, 0, -1])
@pytest.mark.parametrize("slope", [0.0005, 0.005, 0.02])
def test_a_linear_ramp_is_seen(slope, level):
    losses = noisy(lambda step: level + slope * max(step - 200, 0), 200 + int(0.7 / slope))
    assert alarms(losses)[0] > 200


def test_a_blow_up_is_seen_before_the_window_is_full():
    assert alarms(noisy(lambda step: 1 + 1.05 ** (step - 80), 100))


@pytest.mark.parametrize(
    ("curve", "spread"),
    [
        pytest.param(lambda step: 2 + step / 10_000, 0.001, id="a drift of a tenth"),
        pytest.param(lambda step: 1 + math.sin(step / 100) / 10, 0.02, id="slow waves"),
        pytest.param(lambda step: 1 - step / 200, 0.05, id="a descent through zero"),
    ],
)
def test_a_loss_that_does_not_diverge_is_left_alone(curve, spread):
    assert alarms(noisy(curve, 2000, spread)) == []


def test_a_short_window_sees_a_blow_up_but_not_waves():
    waves = noisy(lambda step: 1 + math.sin(step / 30) / 5, 1000)
    assert alarms(waves, window=32) == []
    assert alarms(noisy(blow_up, 620), window=32)


def test_a_slow_rise_to_a_new_level_fires_once():
    losses = noisy(lambda step: 1 + min(max(step - 200, 0) / 1000, 0.5), 1200)
    assert len(alarms(losses)) == 1


def test_a_larger_factor_allows_a_larger_rise():
    losses = noisy(lambda step: 1 + step / 1000, 1200)
    assert alarms(losses)[0] + 200 < alarms(losses, factor=12)[0]


def test_a_run_that_is_resumed_during_the_rise_fires_at_the_same_step():
    losses = noisy(lambda step: 1 + max(step - 200, 0) / 1000, 600)
    seen = []
    hook = fh.chain(fh.on_spike()(noting(seen)), fh.at(400)(fh.checkpoint("a")))
    fh.fit(fh.State(), losses, echo, hook, max_steps=400)
    fh.fit(fh.State(), losses, echo, hook, max_steps=600, resume="a")
    assert seen == alarms(losses) and seen[0] > 400


def test_a_memory_that_was_stored_without_a_ceiling_gets_one():
    stored = {"seen": 0, "values": noisy(lambda step: 1, 128), "fired": None}
    state = fh.State().remember("on_spike:loss", stored)
    assert alarms(noisy(lambda step: 1 + step / 200, 128), state)
