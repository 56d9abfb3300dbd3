import contextlib
import math
import multiprocessing
import os
import random
import tempfile
import time
import types
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_same,
    assert_same_run,
    count_up,
    counter_state,
    crash_at,
    echo,
    finish,
    mse,
    new_state,
    noisy_mse,
    noting,
    pause_at,
    rows_in,
    run,
    saved_steps,
    scripted,
    shuffled,
    start,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fnhooks as fh
from fnhooks.testing import check_hook, replay

NAN = math.nan


def spoil(*steps):
    return fh.at(steps)(fh.tap(lambda state, step: next(state.model.parameters()).data.mul_(NAN)))


def count(steps, *hooks, **options):
    return run(fh.chain(*hooks), steps, step=count_up, state=counter_state(), **options)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(("keep", "kept"), [(1, [3]), (2, [2, 3]), (5, [1, 2, 3])])
def test_the_last_finite_checkpoint_is_kept_and_resumed(keep, kept, background):
    saver = fh.checkpoint("a", keep=keep, background=background)
    with pytest.raises(FloatingPointError, match="step 4"):
        count(8, saver, spoil(4))
    assert saved_steps("a") == kept
    assert count(9, saver, resume="a").model.weight == 9
    assert saved_steps("a") == list(range(10 - keep, 10))


def test_a_nan_gradient_of_a_finite_loss_does_not_take_the_last_checkpoint():
    state = fh.State(model := nn.Linear(1, 1), torch.optim.SGD(model.parameters()))
    step = fh.backprop(lambda model, x: (model.bias * x).abs().sqrt().sum())
    with pytest.raises(FloatingPointError):
        fh.fit(state, [1, 1, 0, 1], step, fh.checkpoint("a", keep=1))
    assert saved_steps("a") == [2]


def test_a_mask_is_no_fault_even_if_it_is_trained():
    def state(trained):
        model = nn.Linear(1, 1)
        model.register_buffer("mask", torch.tensor(-math.inf))
        model.fixed = nn.Parameter(torch.tensor(-math.inf), requires_grad=trained)
        return fh.State(model)

    run(fh.checkpoint("a", keep=2), 4, state=state(False))
    run(fh.checkpoint("a", keep=2), 5, state=state(False), resume="a")
    run(fh.checkpoint("b", keep=2), 5, state=state(True))
    assert saved_steps("a") == saved_steps("b") == [4, 5]
    assert run(fh.checkpoint("b"), 6, state=state(True), resume="b").step == 6


def test_a_resume_never_loads_weights_that_are_not_finite():
    def spoil_file(path):
        saved = torch.load(path, weights_only=True)
        saved["model"]["weight"].fill_(NAN)
        torch.save(saved, path)

    count(2, fh.checkpoint("a"))
    spoil_file("a/checkpoint-000000002.pt")
    with pytest.warns(UserWarning, match="not finite in .*002.pt"):
        assert count(3, resume="a").model.weight == 3
    spoil_file("a/checkpoint-000000001.pt")
    for source in ("a", "a/checkpoint-000000002.pt"):
        with pytest.raises(FloatingPointError, match="not finite"):
            count(3, resume=source)


@pytest.mark.parametrize(
    ("bad", "period"), [([150, 151], 100), ([50], 100), ([50, 51, 55], 100), ([190], 1000)]
)
def test_huge_labels_are_healed_with_one_roll_back_for_each(bad, period):
    torch.manual_seed(0)
    inputs = torch.randn(300, 16, 4)
    labels = inputs.sum(2, keepdim=True) + torch.randn(300, 16, 1) / 8
    labels[[step - 1 for step in bad]] *= 1e4
    state = fh.State(model := nn.Linear(4, 1), torch.optim.SGD(model.parameters(), 0.03))
    hook = fh.chain(fh.every(period)(fh.checkpoint("a")), fh.on_spike()(fh.roll_back("a")))
    step = fh.backprop(lambda model, batch: (model(batch[0]) - batch[1]).square().mean())
    state = fh.fit(state, zip(inputs, labels, strict=True), step, hook)
    assert state.metrics["loss"] < 0.05 and state.metrics["roll_backs"] == len(bad)


def test_a_lasting_change_of_level_is_rolled_back_once():
    hook = fh.chain(fh.every(99)(fh.checkpoint("a")), fh.on_spike()(fh.roll_back("a")))
    assert fh.fit(fh.State(), noise(50) + noise(99, 2), echo, hook).metrics["roll_backs"] == 1


def test_a_lazy_model_goes_back_to_its_first_step():
    state = fh.State(nn.LazyLinear(1))
    hook = fh.chain(fh.every(9)(fh.checkpoint("a")), fh.at(3)(fh.roll_back("a")))
    fh.fit(state, [torch.ones(2)] * 4, lambda state, x: state.model(x).sum(), hook)
    assert saved_steps("a") == [1, 4]


def test_the_checkpoint_that_the_margin_needs_is_not_pruned():
    assert weights_after(23, [23], margin=9, keep=1) == [12]


def poisoned(kind):
    def loss_fn(model, batch):
        loss = mse(model, (batch[0] * (NAN if kind == "input" and batch[2] else 1), batch[1]))
        if kind == "gradient" and batch[2]:
            loss = loss + (model[3].bias * 0).sqrt().sum()
        fh.emit("emitted", loss)
        return loss + (math.inf if kind == "loss" and batch[2] else 0)

    return loss_fn


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("kind", ["input", "gradient", "loss"])
def test_a_bad_step_leaves_all_as_it_was(kind, scaled, accumulate):
    import copy

    data = [(*batch, n in (2, 4)) for n, batch in enumerate(shuffled(32))]
    scaler = torch.amp.GradScaler("cpu", 4) if scaled else None
    step = fh.backprop(poisoned(kind), skip_nonfinite=True, clip_norm=1, scaler=scaler)
    copies = noting(
        seen := [], lambda s: copy.deepcopy([s.model.state_dict(), s.optimizer.state_dict()])
    )
    hook = fh.chain(copies, fh.at_end(fh.log(fh.jsonl("log"), reduce={"skipped": "sum"})))
    routine = scaled and kind == "gradient"  # It is how a scaler finds its scale.
    with (
        contextlib.nullcontext([0])
        if routine
        else pytest.warns(UserWarning, match="skipped") as said
    ):
        fh.fit(new_state(), data, step, hook, accumulate=accumulate)
    for bad in (2 // accumulate, 4 // accumulate):
        assert_same(seen[bad], seen[bad - 1])
    (row,) = rows_in("log")
    assert (len(said), row["skipped"]) == (1, 2) and None not in row.values()
    assert not seen[-1][0]["0.weight"].equal(seen[0][0]["0.weight"])


@pytest.mark.parametrize("watch", [fh.fail_on_nan(), fh.track_best("loss", mode="min")])
def test_a_bad_first_batch_is_skipped_like_any_other(watch):
    data = [(*batch, n == 0) for n, batch in enumerate(shuffled())]
    with pytest.warns(UserWarning, match="step 1 was skipped"):
        state = fh.fit(
            new_state(), data, fh.backprop(poisoned("input"), skip_nonfinite=True), watch
        )
    assert state.step == 5 and state.metrics["loss"].isfinite()


def test_skipping_changes_no_bit_of_a_sound_run():
    plain, guarded = (
        fh.fit(new_state(), shuffled(), fh.backprop(mse, skip_nonfinite=skip))
        for skip in (False, True)
    )
    assert_same([guarded.model, guarded.metrics["skipped"]], [plain.model, 0])


def noise(size, level=1.0, spread=0.1):
    chance = random.Random(0)
    return [level + chance.gauss(0, spread) for _ in range(size)]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (noise(2000), []),
        ([*noise(50), 9, *noise(50), NAN, math.inf], [51, 102, 103]),
        ([1, 1, 99, NAN], [4]),
        (noise(50) + noise(300, 10, 1), [51]),
        ([*noise(50), 0.001, *noise(9)], []),
        ([*noise(50, -5), -1], [51]),
        ([*noise(50, 0), 3], [51]),
        ([0.0] * 50 + [1e-7, 1], [52]),
        ([2.0] * 50 + [2.01, 2.0, 3], [53]),
        ([0, 0, 0, 0.4, 0, 0.7] * 50, []),
        ([1 / n for n in range(1, 200)] + [1], [200]),
        ([*noise(50), 2.5, 1, 2.5, 2.5, *noise(9)], []),
        ([*noise(50), 2.5, 2.5, 2.5, 2.5], [53]),
    ],
)
def test_spikes_are_found_at(values, expected):
    fh.fit(fh.State(), values, echo, fh.on_spike()(noting(seen := [])))
    assert seen == expected


def test_a_loss_below_zero_that_spreads_upward_seldom_fires():
    values = [math.exp(value) - 9 for value in noise(20_000, 0, 0.4)]
    fh.fit(fh.State(), [*values, 0], echo, fh.on_spike()(noting(seen := [])))
    assert len(seen) <= 12 and seen[-1] == 20_001


def digits(steps, hook, batch_size, smoothing=0.0):
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    torch.manual_seed(20)
    model = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))
    state = fh.State(model, torch.optim.Adam(model.parameters(), 3e-3, fused=True))
    data = DataLoader(TensorDataset(x.float() / 16, y), batch_size, shuffle=True)
    loss = nn.CrossEntropyLoss(label_smoothing=smoothing)
    step = fh.backprop(lambda model, batch: loss(model(batch[0]), batch[1]))
    return fh.fit(state, data, step, hook, max_steps=steps)


def test_a_healthy_run_with_label_smoothing_and_a_short_last_batch_is_left_alone():
    digits(2000, fh.on_spike()(noting(seen := [])), 64, smoothing=0.1)
    assert seen == []


def test_a_model_that_is_scrambled_near_zero_loss_is_seen():
    def scramble(state, step):
        for parameter in state.model.parameters():
            parameter.data = parameter.data.flatten()[torch.randperm(parameter.numel())].view_as(
                parameter
            )

    digits(4010, fh.chain(fh.on_spike()(noting(seen := [])), fh.at(4000)(fh.tap(scramble))), 8)
    assert len(seen) == 1 and seen[0] > 4000


def test_a_window_that_an_earlier_release_stored_goes_on():
    state = fh.State().remember("on_spike:loss", {"seen": 0, "values": noise(50), "fired": None})
    fh.fit(state, [1, 3, 3, 3], echo, fh.on_spike()(noting(seen := [])))
    assert seen == [4]


def test_it_sees_every_value_once_wherever_it_stands():
    def seen_by(gate, hook_first=True):
        recording = fh.every(2)(scripted("m", [1] * 15 + [9] * 9))
        hooks = [recording, gate(fh.on_spike("m", window=4), noting(seen := []))]
        run(fh.chain(*hooks[:: 1 if hook_first else -1]), 24)
        return seen

    assert seen_by(lambda spike, hook: spike(hook)) == [16]
    assert seen_by(lambda spike, hook: spike(hook), hook_first=False) == [17]
    assert seen_by(lambda spike, hook: fh.at(16)(spike(hook))) == [16]
    assert seen_by(lambda spike, hook: (fh.between(1, 14) | spike)(hook))[-2:] == [14, 16]
    assert seen_by(lambda spike, hook: (~spike & fh.between(15, 17))(hook)) == [15, 17]


def test_it_is_a_trigger_like_any_other():
    hook = fh.on_spike(window=4)(fh.eta())
    check_hook(lambda: hook, metrics={"loss": [1, 1, 1, 1, 9, 1, NAN, 1]})
    run(fh.log(fh.jsonl("log")), 6, [1, 1, 1, 1, 9, 1], echo)
    assert replay(hook, "log").ran == {"eta()": [5]}
    assert fh.preview(hook, 9).rows[0][1:3] == ("on_spike('loss', window=4)", None)
    assert hook(fh.State(step=1).record({"loss": NAN}), 1)[0].memory


@pytest.mark.parametrize("name", ["los", "nll", "val/loss"])
def test_a_metric_that_never_comes_is_refused_at_the_first_step(name):
    with pytest.raises(ValueError, match=r"has seen no value.*'loss'"):
        fh.fit(fh.State(), [1.0], echo, fh.on_spike(name)(fh.tap(print)))


def test_a_replayed_metric_may_come_late():
    run(
        fh.chain(
            fh.every(2)(lambda state, step: (state.record({"m": NAN if step == 4 else 1}), False)),
            fh.log(fh.jsonl("log")),
        ),
        4,
        [1],
        echo,
    )
    assert list(replay(fh.on_spike("m")(fh.tap(print)), "log").ran.values()) == [[4]]


def weights_after(steps, roll_backs, *hooks, margin=5, **options):
    saver = fh.every(4)(fh.checkpoint("a", **options))
    back = fh.at(roll_backs)(fh.roll_back("a", margin=margin), noting(seen := [], weight))
    count(steps, *hooks, saver, back, resume="a")
    return seen


def weight(state):
    return state.model.weight.item()


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("roll_backs", "margin", "expected"),
    [
        ([13], 5, [8]),
        ([13], 0, [12]),
        ([14], 99, [0]),
        ([13, 18], 5, [8, 8]),
        ([13, 21], 5, [8, 11]),
        ([16, 21], 5, [8, 8]),
    ],
)
def test_where_it_goes_back_to(roll_backs, margin, expected, background):
    assert weights_after(22, roll_backs, margin=margin, background=background) == expected


def test_it_passes_over_checkpoints_that_are_damaged_or_not_finite():
    damage = fh.at(13)(fh.tap(lambda *_: os.truncate("a/checkpoint-000000008.pt", 9)))
    with pytest.warns(UserWarning, match="damaged"):
        assert weights_after(13, [13], spoil(11), damage, margin=0) == [4]


def test_what_goes_back_and_what_goes_on(caplog):
    state, kept = new_state(), {}
    scheduler = torch.optim.lr_scheduler.ExponentialLR(state.optimizer, 0.5)
    late = {"params": [extra := nn.Parameter(torch.zeros(1))]}

    def note(state, step):
        import copy

        moments = {n: state.optimizer.state.get(p) for n, p in state.model.named_parameters()}
        kept[step] = copy.deepcopy([state.model, state.extras["ema"], moments])

    hook = fh.chain(
        fh.lr_schedule(scheduler),
        fh.ema(0.5),
        fh.track_best("loss", mode="min"),
        fh.at(2)(fh.checkpoint("a", final=False)),
        fh.once_reached(4)(fh.tap(lambda state, step: state.optimizer.add_param_group(late))),
        fh.at(6)(fh.roll_back("a", margin=4), fh.roll_back("a", margin=1)),
        fh.tap(note),
    )
    step = fh.backprop(lambda model, batch: mse(model, batch) + extra.sum())
    state = fh.fit(state, shuffled(), step, hook, max_steps=6)
    assert_same(kept[6], kept[2])
    assert (state.optimizer.param_groups[0]["lr"], scheduler.last_epoch) == (0.05 / 64, 6)
    assert (state.epoch, state.metrics["roll_backs"]) == (
        1,
        1,
    ) and extra not in state.optimizer.state
    assert "from step 6 to the weights of step 2" in caplog.text


def test_with_nothing_to_go_back_to_and_past_the_limit():
    lose = fh.at(1)(fh.tap(lambda *_: os.remove("a/checkpoint-000000000.pt")))
    with pytest.raises(RuntimeError, match="no checkpoint to use"):
        weights_after(2, [2], lose)
    with pytest.raises(FloatingPointError, match="no checkpoint"):
        weights_after(2, [2], spoil(1), lose)
    with pytest.raises(RuntimeError, match=r"limit=2 times, at steps \[2, 3\]"):
        count(9, fh.checkpoint("b"), fh.between(2)(fh.roll_back("b", limit=2)))
    with pytest.raises(ValueError, match="add a checkpoint"):
        count(1, fh.at(9)(fh.roll_back("c")))


@pytest.mark.filterwarnings("ignore:fnhooks.*skipped")
@pytest.mark.parametrize(("fault", "at"), [("batch", None), (NAN, 7), (1e30, 16)])
def test_a_bad_batch_is_skipped_but_wrecked_weights_are_rolled_back(fault, at):
    data = [(*batch, fault == "batch" and n == 6) for n, batch in enumerate(shuffled(80))]
    wreck = fh.tap(lambda state, step: fault == "batch" or state.model[3].weight.data.mul_(fault))
    hook = fh.chain(
        fh.every(4)(fh.checkpoint("a", keep=9)), fh.on_spike()(fh.roll_back("a")), fh.at(6)(wreck)
    )
    state = fh.fit(new_state(), data, fh.backprop(poisoned("input"), skip_nonfinite=True), hook)
    assert state.recorded_at.get("roll_backs") == at and state.metrics["skipped"] == 0


@pytest.mark.filterwarnings("ignore:fnhooks.*(skipped|nothing is saved)")
@settings(max_examples=settings().max_examples // 5)
@given(
    faults=st.dictionaries(
        st.integers(2, 22), st.sampled_from([NAN, 50.0]), min_size=1, max_size=4
    ),
    cuts=st.lists(st.tuples(st.integers(1, 23), st.sampled_from([pause_at, crash_at])), max_size=4),
    period=st.integers(1, 5),
    keep=st.sampled_from([1, 2, 3, None]),
    margin=st.integers(0, 8),
    background=st.booleans(),
    skip=st.booleans(),
)
def test_a_healing_run_that_is_cut_equals_the_unbroken_one(
    faults, cuts, period, keep, margin, background, skip
):
    def attempt(folder, *others):
        state = new_state(int(bool(saved_steps(folder))))
        hook = fh.chain(
            fh.lr_schedule(torch.optim.lr_scheduler.StepLR(state.optimizer, 3, 0.8)),
            fh.ema(0.5),
            (fh.at(0) | fh.every(period))(fh.checkpoint(folder, keep=keep, background=background)),
            fh.on_spike(window=3)(fh.roll_back(folder, margin=margin, limit=99)),
            fh.tap(lambda state, step: state.model[3].weight.data.mul_(faults.get(step, 1))),
            *others,
        )
        step = fh.backprop(noisy_mse, skip_nonfinite=skip)
        return fh.fit(state, shuffled(), step, hook, max_steps=24, resume=folder)

    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        whole = attempt(a)
        for step, cut in cuts:
            with contextlib.suppress(ZeroDivisionError):
                attempt(b, cut(step))
        assert_same_run(attempt(b), whole)


def test_the_watchdog_ends_a_hang_in_c_code_and_spares_slow_progress_and_pauses():
    code = """
import ctypes, time, fnhooks as fh

@fh.managed
def shell(scope):
    def wait(state, step):
        with scope.off_the_clock():
            time.sleep(1.3)
    yield fh.tap(wait)

hook = fh.chain(fh.watchdog(1), fh.at(2)(shell))
fh.fit(fh.State(), range(4), lambda s, b: time.sleep(0.3), hook)
time.sleep(1.3)
print("spared", flush=True)

def stuck_here(state, batch):
    ctypes.PyDLL(None).sleep(100 * batch)  # It holds the GIL.

fh.fit(fh.State(), range(2), stuck_here, fh.every(99)(fh.watchdog(0.2)))
"""
    out, errors = finish(start("-c", code), code=1, timeout=60)
    assert out == "spared\n" and errors.count("Timeout") == 1 and "in stuck_here" in errors


@pytest.mark.filterwarnings("ignore:This process")
def test_a_child_that_is_forked_under_a_watchdog_can_have_its_own():
    def fork(state, batch):
        child = multiprocessing.get_context("fork").Process(target=run, args=(fh.watchdog(99), 2))
        child.start()
        child.join(20)
        child.kill()
        return {"code": child.exitcode}

    assert run(fh.watchdog(99, exit=False), 1, step=fork).metrics == {"code": 0}


def test_without_exit_it_only_prints(capfd):
    assert (
        run(fh.watchdog(0.05, exit=False), 1, step=lambda state, batch: time.sleep(0.3)).step == 1
    )
    assert Path(__file__).name in capfd.readouterr().err


def test_a_roll_back_passes_over_a_file_that_left_out_a_layer_that_is_trained_now(caplog):
    model = torch.nn.Linear(1, 1)
    model.bias.requires_grad = False
    hook = fh.chain(
        fh.every(2)(fh.checkpoint("a", trainable_only=True)),
        fh.once_reached(3)(fh.tap(lambda state, step: model.bias.requires_grad_())),
        fh.at(5)(fh.roll_back("a", margin=3)),
    )
    state = fh.State(model, torch.optim.SGD(model.parameters(), 0.1))
    run(hook, 5, [torch.ones(1)], fh.backprop(lambda model, x: model(x).sum()), state)
    assert "from step 5 to the weights of step 4" in caplog.text


def test_a_module_in_a_namespace_that_the_data_uses_goes_back_and_the_datas_part_goes_on():
    kept = types.SimpleNamespace(head=torch.nn.Linear(1, 1), position=0)

    class Stream:
        def __iter__(self):
            while True:
                kept.position += 1
                yield kept.position

    def step(state, batch):
        kept.head.bias.data.fill_(batch)

    hook = fh.chain(fh.at(2)(fh.checkpoint("a")), fh.at(9)(fh.roll_back("a", margin=1)))
    fh.fit(fh.State(extras={"kept": kept}), Stream(), step, hook, max_steps=9)
    assert (kept.head.bias.item(), kept.position) == (2, 9)
