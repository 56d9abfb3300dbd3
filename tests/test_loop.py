import contextlib
import gc
import random
import tracemalloc
import weakref

import pytest
import torch
from support import (
    Clock,
    NoLength,
    Reads,
    assert_same,
    crash_at,
    echo,
    end_at,
    fired,
    idle,
    mse,
    new_state,
    noting,
    pause_at,
    run,
    samples,
    shuffled,
)
from torch.utils.data import DataLoader

import fnhooks as fh


def batches_of(data, **options):
    seen = []
    return seen, fh.fit(fh.State(), data, lambda state, batch: seen.append(batch), **options)


def test_data_without_a_length_is_passed_over_again_and_not_read_ahead():
    seen, state = batches_of(data := NoLength(range(3)), max_steps=5)
    assert seen == data.fetched == [0, 1, 2, 0, 1]
    assert (state.epoch, state.epoch_step, state.stop_reason) == (1, 2, "reached max_steps=5")


def test_a_generator_that_runs_out_ends_the_run_and_says_so():
    seen, state = batches_of((n for n in range(3)), max_steps=5)
    assert seen == [0, 1, 2] and "ran out" in state.stop_reason and not state.paused


@pytest.mark.parametrize("data", [[], iter([]), NoLength([])])
def test_empty_data_is_an_error(data):
    with pytest.raises(ValueError, match="at least one batch"):
        batches_of(data, max_steps=5)


@pytest.mark.parametrize(
    ("limits", "steps", "reason"),
    [
        ({}, 3, "max_epochs=1"),
        ({"max_epochs": 2}, 6, "max_epochs=2"),
        ({"max_epochs": 2, "max_steps": 4}, 4, "max_steps=4"),
        ({"max_epochs": 1, "max_steps": 4}, 3, "max_epochs=1"),
        ({"max_steps": 0}, 0, "max_steps=0"),
    ],
)
def test_the_first_limit_ends_the_run_and_its_length_is_known_at_the_start(limits, steps, reason):
    hook = fh.at_start(noting(lengths := [], lambda state: state.max_steps))
    state = fh.fit(fh.State(), "abc", idle, hook, **limits)
    assert state.step == steps == lengths[0] and reason in state.stop_reason
    assert fh.fit(fh.State(), NoLength("abc"), idle, **limits).step == steps


def test_accumulation_counts_steps_and_the_last_group_of_an_epoch_is_shorter():
    seen, state = batches_of(range(5), accumulate=2, max_epochs=2)
    assert seen == [[0, 1], [2, 3], [4]] * 2 and state.max_steps == 6
    hook = fh.every(2)(noting(lasts := [], lambda state: state.batch[-1]))
    fh.fit(fh.State(), range(1, 25), idle, hook, accumulate=4)
    assert lasts == [8, 16, 24]


@pytest.mark.parametrize("data", [range(4), NoLength(range(4))])
@pytest.mark.parametrize(
    ("accumulate", "expected"), [(1, [4, 8]), (2, [2, 4, 6, 8]), (3, [2, 4, 6, 8])]
)
def test_every_epoch_fires_at_the_last_batch(data, accumulate, expected):
    assert fired(fh.every_epoch(), 8, data=data, accumulate=accumulate) == expected


def test_a_length_that_is_too_large_still_ends_the_epoch():
    class Boastful(NoLength):
        def __len__(self):
            return 5

    assert fired(fh.every_epoch(), 4, data=Boastful(range(3))) == [3]


def test_several_epochs_of_a_one_shot_iterator_are_refused_at_the_start():
    with pytest.raises(TypeError, match="max_epochs=2, data must be iterable more than once"):
        batches_of(iter(range(3)), max_epochs=2)
    assert batches_of(iter(range(3)), max_epochs=1)[0] == [0, 1, 2]


@pytest.mark.parametrize("sized", [True, False])
def test_fit_equals_the_hand_written_loop_also_when_it_looks_ahead(sized):
    def data():
        class Noisy:
            def __iter__(self):
                return ((x + torch.rand(3), y) for x, y in shuffled())

        return shuffled() if sized else Noisy()

    plain = new_state()
    for _ in range(3):
        for batch in data():
            plain.optimizer.zero_grad()
            mse(plain.model, batch).backward()
            plain.optimizer.step()
    after = torch.rand(1), random.random()
    hook = fh.every_epoch()(fh.evaluate(fh.average(mse, shuffled())))
    state = fh.fit(new_state(), data(), fh.backprop(mse), hook, max_epochs=3)
    assert_same([state.model, state.optimizer], [plain.model, plain.optimizer])
    assert after == (torch.rand(1), random.random())


def test_a_returned_state_goes_on_as_the_unbroken_run_would():
    whole = fh.fit(new_state(), shuffled(), fh.backprop(mse), max_steps=12)
    state, loader = new_state(), shuffled()
    for limit in (3, 5, 5, 11, 12):
        state = fh.fit(state, loader, fh.backprop(mse), max_steps=limit)
    assert_same(state.model, whole.model)


def test_an_iterator_goes_on_where_it_is_and_loses_no_batch_to_the_look_ahead():
    numbers, seen = iter(range(6)), []
    hook = fh.chain(noting(seen, lambda state: state.batch), fh.every_epoch()(fh.chain(noting([]))))
    state = run(hook, 9, numbers, state=run(hook, 2, numbers))
    assert seen == [0, 1, 2, 3, 4, 5] and "ran out" in state.stop_reason


def test_other_data_goes_on_at_epoch_step():
    state = fh.fit(fh.State(step=2, epoch_step=2), range(5), echo, max_steps=3)
    assert state.batch == 2


def test_the_start_fires_again_on_going_on_but_step_zero_does_not():
    assert fired(fh.at(0), 4, state=run(fh.chain(), 2)) == []
    assert fired(fh.at_start, 4, state=run(fh.chain(), 2)) == [2]


def test_a_limit_and_a_pause_at_one_step_end_the_run():
    assert not run(pause_at(3), 3).paused and run(pause_at(2), 3).paused


def test_set_epoch_is_called():
    sampler = torch.utils.data.DistributedSampler(samples(), num_replicas=1, rank=0)
    hook = fh.every_epoch()(noting(seen := [], lambda state: sampler.epoch))
    fh.fit(fh.State(), DataLoader(samples(), 10, sampler=sampler), idle, hook, max_epochs=3)
    assert seen == [0, 1, 2]


def test_the_loop_reads_no_tensor_and_keeps_no_graph():
    weight = torch.ones(1, requires_grad=True)
    with Reads() as reads:
        state = run(noting([]), 20, step=lambda state, batch: (weight * 2).sum())
    assert reads.count == 0 and state.metrics["loss"].grad_fn is None


def test_memory_does_not_grow_with_the_steps():
    def note(state, step):
        gc.collect()
        sizes.append(tracemalloc.get_traced_memory()[0])

    sizes, busy = [], fh.every(3)(fh.eta(window=100), fh.log(lambda step, row: None))
    tracemalloc.start()
    try:
        run(fh.chain(busy, fh.at([2000, 12_000])(fh.tap(note))), 12_000, step=echo)
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 20_000


def test_a_finished_run_does_not_keep_its_model_alive():
    def train():
        judge = fh.evaluate(fh.average(mse, shuffled())), fh.save_best("a", "val/loss", mode="min")
        hook = fh.chain(
            fh.lr_schedule(lambda state, step: 1),
            fh.every(2)(*judge, fh.checkpoint("a", background=True), fh.log(fh.jsonl("a/log"))),
            fh.progress_bar(),
            fh.pause_on_signal(),
        )
        return weakref.ref(
            fh.fit(new_state(), shuffled(), fh.backprop(mse), hook, accumulate=2).model
        )

    new_state()  # The first optimizer imports much, and that holds on to its callers for a while.
    gc.disable()
    try:
        assert train()() is None
    finally:
        gc.enable()


def test_timing_tells_data_step_and_hooks_apart():
    clock = Clock()

    def data():
        while True:
            clock.now += 1
            yield 0

    hook = fh.chain(noting(seen := [], lambda state: state.timing), fh.tap(clock.takes(4)))
    state = run(hook, 2, data(), clock.takes(2), clock=clock)
    assert seen == [(3, 2, 1, 0), (10, 2, 1, 4)] and state.timing.elapsed == 14


def test_own_loop_gets_the_same_hooks():
    hook = (fh.every(2) | fh.at_start | fh.at_end)(noting(seen := []))
    with fh.running(fh.State(), fh.chain(hook, end_at(3))) as own:
        assert [own.step(0.5) for _ in range(3)] == [False, False, True]
        with pytest.raises(RuntimeError, match="has stopped"):
            own.step(0.5)
    assert seen == [0, 2, 3] and own.state.metrics == {"loss": 0.5}


def test_leaving_an_own_loop_ends_the_run_and_the_untrained_batch_comes_again():
    with fh.running(fh.State(), fh.at_end(noting(seen := [])), max_epochs=1) as own:
        for batch in own.batches(range(5)):
            if batch == 2:
                break
            own.step()
    assert seen == [2] and "left" in own.state.stop_reason
    assert run(fh.chain(), 3, range(5), state=own.state).batch == 2


def test_epochs_need_batches():
    for options in ({"max_epochs": 2}, {"hook": fh.every_epoch()(noting([]))}):
        with (
            pytest.raises(RuntimeError, match=r"run\.batches"),
            fh.running(fh.State(), **options) as own,
        ):
            own.step()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"state": torch.nn.Linear(1, 1)}, TypeError, "state must be a State"),
        ({"data": 5}, TypeError, "data must be an iterable"),
        ({"train_step": None}, TypeError, "train_step must be a function"),
        ({"train_step": lambda s, b: torch.ones(2)}, TypeError, "must return a mapping"),
        ({"max_steps": -1}, ValueError, "max_steps must be at least 0"),
        ({"accumulate": 0}, ValueError, "accumulate must be at least 1"),
        ({"state": fh.State(step=1), "resume": "a"}, ValueError, "has not trained"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        fh.fit(**{"state": fh.State(), "data": [1], "train_step": idle} | change)


def resource(name, events, fail=False):
    @fh.managed
    def owner(scope):
        events.append(f"open {name}")
        scope.on_stop(lambda state: events.append(f"stop {name}"))
        try:
            yield fh.tap(lambda state, step: scope.defer(lambda _: events.append(f"effect {name}")))
        finally:
            events.append(f"close {name}")
            if fail:
                raise OSError(name)

    return owner


def test_the_order_of_things():
    events = []
    say = lambda word: fh.tap(lambda state, step: events.append(word))  # noqa: E731
    hooks = resource("a", events), fh.at(9)(resource("b", events)), say("chain")
    run(fh.chain(fh.at_end(say("end")), *hooks, fh.at_start(say("start"))), 2)
    assert ", ".join(events) == (
        "open a, open b, start, chain, effect a, chain, stop a, stop b, effect a, end, "
        "close b, close a"
    )


def test_an_error_skips_effects_closes_all_and_stays_the_original():
    events = []
    hook = fh.chain(resource("a", events), resource("b", events, fail=True), crash_at(1))
    with pytest.raises(ZeroDivisionError) as raised:
        run(fh.chain(hook, fh.at_end(noting(events))), 5)
    assert events == ["open a", "open b", "close b", "close a"]
    assert raised.value.__notes__ == [
        "fnhooks: raised in crash at step 1",
        "fnhooks: closing failed too, with OSError('b')",
    ]


def test_a_failing_close_is_raised_after_the_others():
    with pytest.raises(OSError, match="b"):
        run(fh.chain(resource("a", events := []), resource("b", events, fail=True)), 1)
    assert events[-1] == "close a"


def test_a_failing_open_closes_what_was_opened():
    with pytest.raises(TypeError, match="must yield its hook"):
        run(fh.chain(resource("a", events := []), fh.managed(lambda scope: None)), 1)
    assert events == ["open a", "close a"]


def test_a_resource_cannot_swallow_the_error():
    @fh.managed
    def swallow(scope):
        with contextlib.suppress(Exception):
            yield noting([])

    with pytest.raises(ZeroDivisionError, match="the training step at step 1"):
        run(swallow, 1, step=lambda state, batch: 1 / 0)


def test_a_resource_in_two_positions_is_opened_once_and_serves_many_runs():
    owner = resource("a", events := [])
    for _ in range(2):
        run(fh.chain(fh.at(1)(owner), fh.at(2)(owner)), 2)
    assert (events.count("open a"), events.count("effect a")) == (2, 4)
