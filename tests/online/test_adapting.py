import math
import queue

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    Clock,
    NoLength,
    Reads,
    assert_same_run,
    crash_at,
    echo,
    mse,
    new_state,
    noting,
    pause_at,
    run,
    shuffled,
)

import fnhooks as fh
from fnhooks import online
from fnhooks.online import adaptation, detect_shift, live, on_shift, paired

WORKED = {"source_level": 0.8, "far_level": 2.55, "base_steps": 750, "max_budget": 4450}
WORKED |= {"lr": 1.5e-5, "far_lr": 6e-5}


def shifts(levels, **options):
    hook = on_shift(noting(seen := [], lambda s: (s.step, s.metrics["shift/domain"])))
    fh.fit(fh.State(), levels, echo, fh.chain(detect_shift("loss", **options), hook))
    return seen


@given(st.lists(st.floats(0, 0.99) | st.just(math.nan), min_size=1, max_size=60), st.integers(1, 9))
def test_a_steady_stream_never_shifts(noise, window):
    assert shifts([5 + n for n in noise], window=window, threshold=1) == []


@given(st.integers(1, 9), st.integers(0, 30), st.floats(1.01, 50), st.sampled_from([1, -1]))
def test_a_clean_jump_is_found_within_two_windows(window, delay, size, sign):
    before = window + delay
    found = shifts([0.0] * before + [sign * size] * 3 * window, window=window, threshold=1)
    assert before < found[0][0] <= before + 2 * window and found[0][1] == sign


def test_slow_drift_is_caught_and_the_next_window_is_the_new_baseline():
    assert shifts(list(range(10)), window=1, threshold=2.5) == [(4, 1), (8, 2)]


def test_up_and_down_have_their_own_thresholds():
    assert shifts([0, 2, 4, 4, 2], window=1, threshold=(3, 1)) == [(3, 1), (5, 0)]


def test_tensors_are_read_once_a_window_and_non_finite_ones_are_left_out():
    levels = [torch.tensor(v) for v in (1.0, math.nan, math.inf, math.nan, 4.0, -math.inf)]
    with Reads() as reads:
        state = fh.fit(fh.State(), levels, echo, detect_shift("loss", window=2, threshold=1))
    assert reads.count == 3
    assert (state.metrics["shift/level"], state.metrics["shift/jump"]) == (4, 3)


def planned(levels, trigger=fh.chain, state=None, **options):
    hook = fh.chain(
        detect_shift("loss", window=1, threshold=0.23),
        trigger(online.adapt(**WORKED | options)),
        noting(plans := [], adaptation),
    )
    fh.fit(state or fh.State(), levels, echo, hook)
    return plans


@pytest.mark.parametrize("trigger", [fh.chain, on_shift])
def test_the_worked_values(trigger):
    plans = planned([0.8] + [1.3] * 1631 + [0.9], trigger)
    assert plans[0] == (0, 0, 0.5)
    assert plans[1] == pytest.approx((1630, 2.786e-5, 0.5714), rel=2e-4)
    assert plans[816] == pytest.approx((815, 2.786e-5 / 2, 0.5714), rel=2e-4)
    assert plans[-2][:2] == (0, 0)
    assert plans[-1] == pytest.approx((363, 1.757e-5, 0.5143), rel=2e-4)


def test_unused_budget_carries_over_up_to_the_cap_and_levels_are_clamped():
    assert planned([0.8, 1.3, 1.3, 0.9])[-1].budget == 363 + 1628
    assert planned([0.8, 9])[-1] == pytest.approx((4450, 6e-5, 0.75))


def test_the_other_policies():
    assert planned([0.8] + [1.3] * 9, policy="constant")[-1][:2] == pytest.approx(
        (1622, 2.786e-5), rel=2e-4
    )
    first = 2 * 0.5 / 0.23 * 1.5e-5
    plans = planned([0.8, 1.3, 1.3, 0.9], policy="adaptive_init")
    assert plans[1][:2] == pytest.approx((750, first))
    assert plans[3][:2] == pytest.approx((208, first * 748 / 750 + 2 * 0.4 / 0.23 * 1.5e-5))
    assert planned([0.8, 1.3], policy="adaptive_init", max_lr=2e-5)[-1].lr == 2e-5


def test_groups_keep_their_proportions():
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in (0.1, 1.0)]
    plans = planned([0.8, 1.3, 1.3], state=fh.State(None, torch.optim.SGD(groups)))
    assert [group["lr"] for group in groups] == pytest.approx([plans[-1].lr, 10 * plans[-1].lr])


def adapting(*hooks, train="on_shift", value=0, **options):
    def loss_fn(model, batch, mix):
        return mix * mse(model, batch[1])

    step = online.adaptive_step(lambda model, batch: {"level": batch[0]}, loss_fn, train=train)
    detector = detect_shift("level", window=2, threshold=1)
    hook = fh.chain(
        detector, online.adapt(source_level=0, far_level=4, base_steps=2, lr=0.1), *hooks
    )
    data = paired(torch.tensor([0.0] * 2 + [2.5] * 10), shuffled(12))
    return fh.fit(new_state(value), data, step, hook, **options)


@pytest.mark.parametrize(
    ("train", "expected"), [("on_shift", "....TTTTT..."), ("never", "." * 12), ("always", "T" * 12)]
)
def test_the_step_trains_only_while_there_is_budget(train, expected):
    state = adapting(noting(seen := [], lambda s: ".T"[s.metrics["trained"]]), train=train)
    updates = max((int(one["step"]) for one in state.optimizer.state.values()), default=0)
    assert ("".join(seen), updates) == (expected, expected.count("T"))
    assert (state.model[0].weight.grad is None) == (train == "never")


def test_a_run_cut_anywhere_in_a_window_or_a_budget_resumes_exactly():
    whole = adapting(fh.checkpoint("a", keep=None))
    for cut in range(1, 12):
        assert_same_run(adapting(value=1, resume=f"a/checkpoint-{cut:09d}.pt"), whole)


def test_the_source_is_reshuffled_and_goes_on_across_epochs():
    data = paired(range(3), torch.utils.data.DataLoader(range(8), 2, shuffle=True))
    torch.manual_seed(0)
    state = fh.fit(
        fh.State(), data, lambda s, b: None, noting(seen := [], lambda s: s.batch), max_epochs=3
    )
    sources = [n for _, source in seen for n in source.tolist()]
    assert [target for target, _ in seen] == [0, 1, 2] * 3 and state.max_steps == 9
    assert (
        sorted(sources[:8]) == sorted(sources[8:16]) == list(range(8))
        and sources[:8] != sources[8:16]
    )


def test_an_empty_or_one_shot_source_is_an_error():
    with pytest.raises(ValueError, match="source must not be empty"):
        paired([1], [])
    with pytest.raises(ValueError, match="source must not be empty"):
        list(paired([1], NoLength([])))
    with pytest.raises(TypeError, match="more than once"):
        paired([1], iter([1]))


def test_a_live_stream_is_never_read_ahead_or_replayed_while_its_source_resumes():
    frames, seen = queue.Queue(), []
    for frame in [*"abcd", None]:
        frames.put(frame)
    hook = fh.chain(
        fh.every_epoch()(noting([])), noting(seen, lambda s: (*s.batch, frames.qsize()))
    )
    run(fh.chain(hook, fh.checkpoint("a"), pause_at(2)), 9, paired(live(frames), [1, 2, 3]))
    state = run(hook, 9, paired(live(frames), [1, 2, 3]), resume="a")
    assert (
        seen == [("a", 1, 4), ("b", 2, 3), ("c", 3, 2), ("d", 1, 1)]
        and "ran out" in state.stop_reason
    )


def test_frame_rate_is_frames_over_total_time_and_each_step_is_in_the_file_once():
    clock, rows = Clock(), []
    hook = fh.chain(
        fh.every(99)(fh.log(lambda step, row: rows.append(row))),
        online.frame_rate("a/times.npy", frames_per_step=2),
        fh.at(2)(fh.checkpoint("a")),
    )
    options = {
        "step": clock.takes(lambda state: 1 + state.step % 2 * 3),
        "clock": clock,
        "resume": "a",
    }
    with pytest.raises(ZeroDivisionError):
        run(fh.chain(hook, crash_at(3)), 4, **options)
    assert np.load("a/times.npy").tolist() == [1, 4, 1]
    run(hook, 4, **options)
    assert np.load("a/times.npy").tolist() == [1, 4, 1, 4]
    assert (rows[-1]["fps"], rows[-1]["fps_std"]) == pytest.approx((0.8, 0.75))


def test_mistakes_are_named():
    with pytest.raises(KeyError, match="recorded names"):
        run(detect_shift("los", window=9, threshold=1), 1, step=echo)
    with pytest.raises(ValueError, match="threshold must be above 0"):
        detect_shift("loss", window=1, threshold=(1, -1))
    with pytest.raises(ValueError, match="far_level must differ"):
        online.adapt(**WORKED | {"far_level": 0.8})
    with pytest.raises(ValueError, match="name="):
        run(fh.chain(*(detect_shift(m, window=1, threshold=1) for m in "ab")), 1)
