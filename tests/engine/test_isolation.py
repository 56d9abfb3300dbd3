"""Open runs share nothing, an error names its source, and an old state stays as it is."""

import dataclasses
import signal

import attrs
import numpy as np
import pytest
import torch
from support import Clock, NoLength, load, mse, new_state, noting, run, shuffled

import fnhooks as fh


def test_a_scaler_goes_into_the_run_whose_state_the_step_is_given():
    steps = [fh.backprop(mse, scaler=torch.amp.GradScaler("cpu", scale)) for scale in (2, 64)]
    with (
        fh.running(new_state(), fh.checkpoint("a")) as a,
        fh.running(new_state(), fh.checkpoint("b")) as b,
    ):
        batch = next(iter(shuffled()))
        results = steps[0](a.state, batch), steps[1](b.state, batch)
        a.step(results[0])
        b.step(results[1])
    extras = [load(f"{name}/checkpoint-000000001.pt")["extras"] for name in "ab"]
    assert [[saved["scale"] for saved in own.values()] for own in extras] == [[2], [64]]


@fh.managed
def rebuilding_in_a_callback(scope):
    scope.on_start(attrs.evolve)
    yield fh.chain()


@fh.managed
def rebuilding_through_the_scope(scope):
    scope.state = attrs.evolve(scope.state)
    yield fh.chain()


@pytest.mark.parametrize(
    "hook",
    [
        fh.at_start(lambda state, step: (attrs.evolve(state), False)),
        rebuilding_in_a_callback,
        rebuilding_through_the_scope,
    ],
)
def test_a_state_that_a_hook_has_built_anew_stays_with_its_run(hook):
    step = fh.backprop(mse, scaler=torch.amp.GradScaler("cpu"))
    with fh.running(new_state(), hook) as a, fh.running(new_state()) as b:
        a.step(step(a.state, next(iter(shuffled()))))
    assert (len(a.state.extras), len(b.state.extras)) == (1, 0)


@pytest.mark.parametrize(
    "fail",
    [lambda own: fh.backprop(mse)(own.state, None), lambda own: own.step("text")],
    ids=["backprop", "step"],
)
def test_an_error_is_noted_with_the_step_of_its_own_run(fail):
    with (
        pytest.raises(TypeError) as raised,
        fh.running(new_state().evolve(step=5)) as a,
        fh.running(new_state()),
    ):
        fail(a)
    assert raised.value.__notes__ == ["fnhooks: raised in the training step at step 6"]


def test_what_is_emitted_goes_to_its_own_run():
    def loss_fn(model, batch):
        fh.emit("from_backprop", batch)
        return model[0].bias.sum()

    step = fh.backprop(loss_fn)
    with fh.running(new_state()) as a, fh.running(new_state()) as b:
        results = step(a.state, 1), step(b.state, 2)
        for own, result, value in zip((a, b), results, (10, 20), strict=True):
            fh.emit("by_hand", value)
            own.step(result)
    found = [(own.state.metrics["from_backprop"], own.state.metrics["by_hand"]) for own in (a, b)]
    assert found == [(1, 10), (2, 20)]


def test_hooks_and_data_see_their_own_run_also_if_the_first_is_closed_first():
    def data():
        while True:
            yield fh.Scope.current().state.memory["name"]

    seen = []
    hook = (fh.every(1) | fh.at_end)(noting(seen, lambda _: fh.Scope.current().state.batch))
    a, b = (fh.running(fh.State().remember("name", name), hook) for name in "ab")
    a.__enter__()
    with b:
        batches = a.batches(data()), b.batches(data())
        for own, own_batches in zip((a, b), batches, strict=True):
            next(own_batches)
            own.step()
        a.__exit__(None, None, None)
        assert fh.Scope.current().state is b.state
    assert seen == ["a", "b"] and fh.Scope.current() is None


@pytest.mark.parametrize("steps_both", [False, True])
def test_a_signal_pauses_both_runs(steps_both):
    hook = fh.pause_on_signal(reraise=False)
    with fh.running(fh.State(), hook) as a, fh.running(fh.State(), hook) as b:
        signal.raise_signal(signal.SIGINT)
        assert a.step() and (not steps_both or b.step())
    assert (a.state.paused, b.state.paused, b.state.stop_reason) == (True, True, "received SIGINT")


def failing_at_second_batch():
    yield 1
    raise ZeroDivisionError


def returns_nothing(state, step):
    return None


@fh.managed
def wrong_callback(scope):
    scope.on_step(lambda state, metrics: 5)
    yield fh.chain()


@pytest.mark.parametrize(
    ("hook", "data", "result", "source"),
    [
        (returns_nothing, "ab", None, "returns_nothing at step 1"),
        (wrong_callback, "ab", None, "wrong_callback at step 1"),
        (fh.on_spike()(fh.eta()), "ab", {"loss": "text"}, "on_spike('loss') at step 1"),
        (
            fh.every_epoch()(fh.eta()),
            NoLength(failing_at_second_batch()),
            None,
            "the data at step 2",
        ),
        (fh.chain(), "ab", "text", "the training step at step 1"),
    ],
)
def test_an_error_is_blamed_on_the_part_that_raised_it(hook, data, result, source):
    with pytest.raises((TypeError, ZeroDivisionError)) as raised:
        run(hook, 2, data, lambda state, batch: result)
    assert raised.value.__notes__ == [f"fnhooks: raised in {source}"]


def test_an_error_in_next_check_is_blamed_on_its_trigger():
    class Short(fh.Schedule):
        def __contains__(self, step):
            return step in (2, 4)

        def next_check(self, step):
            return [2, 4][step // 2]

    trigger = fh.on(Short())
    with pytest.raises(IndexError) as raised:
        run(trigger(noting([])), 9)
    assert raised.value.__notes__ == [f"fnhooks: raised in {trigger!r} at step 4"]


def test_an_error_after_the_last_step_is_not_blamed_on_a_step():
    with pytest.raises(ZeroDivisionError) as raised, fh.running(fh.State(), max_steps=1) as own:
        own.step()
        raise ZeroDivisionError
    assert not hasattr(raised.value, "__notes__")


@pytest.mark.parametrize("place", ["step", "data"])
def test_time_off_the_clock_counts_nowhere(place):
    def wait(here):
        clock.now += 1
        if here == place:
            with fh.Scope.current().off_the_clock(), fh.Scope.current().off_the_clock():
                clock.now += 100

    clock = Clock()
    data = (wait("data") for _ in range(9))
    state = run(fh.chain(), 2, data, lambda state, batch: wait("step"), clock=clock)
    assert state.timing == fh.Timing(elapsed=4, step_seconds=1, data_seconds=1, hook_seconds=0)


def test_time_off_the_clock_in_a_sink_does_not_delay_every_seconds():
    def sink(step, row):
        steps.append(step)
        with fh.Scope.current().off_the_clock():
            clock.now += 100

    clock, steps = Clock(), []
    run(fh.every_seconds(5)(fh.log(sink)), 20, step=clock.takes(1), clock=clock)
    assert steps == [5, 10, 15, 20]


@pytest.mark.parametrize(
    "hook", [fh.track_best("los", mode="min"), fh.fail_on_nan("los")], ids=repr
)
def test_a_users_own_count_called_skipped_does_not_hide_a_wrong_name(hook):
    for own in (hook, fh.save_best("a", "los", mode="min")):
        with pytest.raises(KeyError, match="'los' has not been recorded"):
            run(own, 2, step=lambda state, batch: {"loss": 1, "skipped": 3})


def test_hooks_that_hold_tensors_can_be_told_apart():
    def evaluating(value):
        return fh.evaluate(fh.average(lambda model, batch: batch.mean(), [torch.full([2], value)]))

    @dataclasses.dataclass
    class Score:
        data: torch.Tensor

        def __call__(self, model):
            return self.data.mean()

    by_function = [fh.evaluate(fh.average(torch.sub, [torch.full([2], n)])) for n in (1.0, 2.0)]
    assert by_function[0] != by_function[1]
    by_object = [fh.evaluate(Score(torch.full([2], n))) for n in (1.0, 2.0)]
    for hooks in ([evaluating(1.0), evaluating(2.0)], by_object):
        with pytest.raises(ValueError, match="prefix="):
            run(fh.chain(*hooks), 1)


def test_to_device_moves_a_dataclass_with_fields_that_it_does_not_store():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        scale: dataclasses.InitVar[int]
        later: torch.Tensor = dataclasses.field(init=False)

    assert fh.to_device(Batch(torch.ones(1), 2), "meta").x.is_meta


def test_to_device_moves_a_tensor_that_a_dataclass_derives_and_copies_no_other_attribute():
    @dataclasses.dataclass
    class Batch:
        x: torch.Tensor
        pad: dataclasses.InitVar[int]

        def __post_init__(self, pad):
            self.mask = self.x != pad
            self.vocabulary = {"a": 0}

    batch = Batch(torch.ones(2), 0)
    moved = fh.to_device(batch, "meta")
    assert moved.mask.is_meta and moved.vocabulary is batch.vocabulary and batch.mask.is_cpu


def test_evolve_refuses_what_the_constructor_refuses():
    for wrong in ({"stop_reason": 1}, {"model": [1]}, {"optimizer": "adam"}, {"step": "1"}):
        for make in (fh.State, fh.State().evolve):
            with pytest.raises(TypeError):
                make(**wrong)


def test_a_recorded_number_in_an_array_does_not_change_with_the_array():
    array = np.zeros(1)
    state = fh.State().record({"x": array})
    array += 1
    assert state.metrics["x"] == 0


def test_progress_is_the_finished_part_of_the_run():
    run(noting(seen := [], lambda state: state.progress), 4)
    assert seen == [0.25, 0.5, 0.75, 1] and fh.State(max_steps=0).progress == 1
    with pytest.raises(ValueError, match="needs the run's length"):
        _ = fh.State().progress


def test_the_error_of_progress_has_a_remedy_for_your_own_loop():
    hook = fh.at_start(noting(seen := [], lambda state: state.progress))
    with pytest.raises(ValueError, match="max_epochs=1"), fh.running(fh.State(), hook):
        pass
    with fh.running(fh.State(), hook, max_epochs=1) as own:
        own.batches([1, 2])
    assert seen == [0]
