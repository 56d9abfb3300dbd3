"""Functions of the user's that call a hook, and name it with `functools.wraps`."""

import contextvars
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    Clock,
    assert_same_run,
    echo,
    mse,
    new_state,
    noting,
    passing_on,
    pause_at,
    rows_in,
    run,
    saved_steps,
    shuffled,
)

import fnhooks as fh
from fnhooks.testing import check_hook


def counting_calls(hook, calls):
    @functools.wraps(hook)
    def wrapper(state, step):
        calls.append(step)
        return hook(state, step)

    return wrapper


def whole_hook(state, folder, wrap):
    scheduler = torch.optim.lr_scheduler.StepLR(state.optimizer, 2, 0.5)
    evaluating = (
        fh.evaluate(fh.average(mse, shuffled())),
        fh.save_best(folder, "val/loss", mode="min"),
    )
    hooks = [
        fh.lr_schedule(scheduler),
        fh.ema(0.9),
        fh.count("batches", lambda batch: 1),
        (fh.every(3, of="batches") | fh.at_end)(*map(wrap, evaluating)),
        fh.every(4)(wrap(fh.checkpoint(folder))),
        (fh.every_epoch() | fh.at(0))(fh.log(fh.jsonl(f"{folder}/log"))),
    ]
    return wrap(fh.chain(*map(wrap, hooks)))


def test_wrapped_built_in_hooks_train_save_log_and_resume_as_bare_ones_do():
    def train(folder, wrap, *others):
        state = new_state()
        hook = fh.chain(whole_hook(state, folder, wrap), *others)
        return fh.fit(state, shuffled(), fh.backprop(mse), hook, max_steps=11, resume=folder)

    bare = train("a", lambda hook: hook)
    train("b", passing_on, pause_at(5))
    assert_same_run(train("b", passing_on), bare)
    assert rows_in("a/log") == rows_in("b/log") and saved_steps("b") == [5, 8, 11]


@pytest.mark.parametrize(
    ("above", "inside", "steps", "wrapper_calls", "hook_calls"),
    [
        (fh.chain, fh.every(2), 3, [1, 2, 3], [2]),
        (fh.chain, fh.at_start, 2, [0, 1, 2], [0]),
        (fh.chain, fh.at_end, 2, [1, 2, 2], [2]),
        (fh.chain, fh.every(2) | fh.at_end, 2, [1, 2], [2]),
        (fh.every(2) | fh.at_end, fh.chain, 3, [2, 3], [2, 3]),
        (fh.every(2) | fh.at_end, fh.chain, 2, [2], [2]),
    ],
)
def test_a_wrapper_is_called_at_the_start_and_the_end_where_a_trigger_names_those(
    above, inside, steps, wrapper_calls, hook_calls
):
    calls, seen = [], []
    run(above(counting_calls(inside(noting(seen)), calls)), steps)
    assert (calls, seen) == (wrapper_calls, hook_calls)


def test_a_wrapper_can_skip_retry_shift_and_overrule_its_hook():
    def wrapped(hook, call):
        return functools.wraps(hook)(lambda state, step: call(hook, state, step))

    def retry(hook, state, step):
        try:
            return hook(state, step)
        except ZeroDivisionError:
            return hook(state, step)

    run(
        wrapped(fh.checkpoint("a", final=False), lambda h, s, n: h(s, n) if n == 2 else (s, False)),
        3,
    )
    assert saved_steps("a") == [2]
    divisors, seen = iter([0, 1]), []
    run(wrapped(fh.at_end(fh.tap(lambda state, step: seen.append(1 / next(divisors)))), retry), 2)
    assert seen == [1]
    run(wrapped(fh.every(4)(noting(seen := [])), lambda h, s, n: h(s, n + 1)), 9)
    assert seen == [3, 7]
    stop = fh.stop_if(lambda state, step: True)
    assert run(wrapped(stop, lambda h, s, n: (h(s, n)[0], False)), 3).step == 3


def test_a_timer_above_a_wrapper_counts_from_when_the_wrapped_hook_ran():
    def fired(wrap):
        clock, seen = Clock(), []
        hook = fh.every_seconds(4)(wrap(fh.every(3)(noting(seen))))
        state = run(hook, 13, step=clock.takes(1), clock=clock)
        return seen, state.memory

    assert fired(passing_on) == fired(lambda hook: hook) == ([6, 12], {"every_seconds:tap": 12})


def test_an_object_a_declared_wrapper_and_a_yielded_one_work_too():
    class Wrapper:
        def __init__(self, hook):
            self.call = hook  # A name that our own hooks use too.
            functools.update_wrapper(self, hook)

        def __call__(self, state, step):
            return self.call(state, step)

    @fh.managed
    def yielding(scope):
        yield passing_on(fh.checkpoint("c", final=False))

    declared = fh.declare(passing_on(fh.checkpoint("b", final=False)), key="mine", stops=False)
    run(fh.at(2)(Wrapper(fh.checkpoint("a", final=False)), declared, yielding), 3)
    assert saved_steps("a") == saved_steps("b") == saved_steps("c") == [2]


def test_repr_preview_and_check_hook_see_through_wrappers():
    inner = fh.every(4)(fh.checkpoint("a"))
    wrapped = fh.every(2)(passing_on(passing_on(inner)))
    assert repr(wrapped) == repr(fh.every(2)(inner))
    assert fh.preview(wrapped, 20) == fh.preview(fh.every(2)(inner), 20)
    check_hook(lambda: passing_on(fh.early_stop("loss", mode="min", patience=2)), metrics=["loss"])
    with pytest.raises(AssertionError, match=r"eta\(\) never ran"):
        check_hook(lambda: passing_on(fh.at(999)(fh.eta())), metrics=["loss"])


@pytest.mark.parametrize("hook", [fh.checkpoint("a"), fh.at_end(fh.eta())], ids=["single", "group"])
def test_without_wraps_the_error_names_it(hook):
    with pytest.raises(RuntimeError, match=r"functools\.wraps"):
        run(lambda state, step: hook(state, step), 1)


def test_an_error_is_blamed_on_the_wrapper_or_on_the_hook_whichever_raised_it():
    hook = fh.track_best("loss", mode="min")
    with pytest.raises(KeyError) as raised:
        run(passing_on(hook), 1)
    assert raised.value.__notes__ == [f"fnhooks: raised in {hook!r} at step 1"]
    with pytest.raises(ZeroDivisionError) as raised:
        run(functools.wraps(hook)(lambda state, step: 1 / 0), 1, step=echo)
    assert raised.value.__notes__ == [f"fnhooks: raised in the wrapper of {hook!r} at step 1"]


def test_check_hook_rejects_a_wrapper_that_changes_the_old_state():
    def mutating(hook):
        @functools.wraps(hook)
        def wrapper(state, step):
            if "total" not in state.memory:
                return hook(state.remember("total", torch.zeros(2)), step)
            state.memory["total"].add_(1)
            return hook(state, step)

        return wrapper

    with pytest.raises(AssertionError, match="the old state is left alone, at step 2"):
        check_hook(lambda: mutating(fh.fail_on_nan()), metrics={"loss": [3, 2, 1]})


def test_time_report_gives_a_wrapper_and_its_hook_each_their_own_time():
    clock, seconds = Clock(), {}
    hook = fh.tap(clock.takes(1))

    @functools.wraps(hook)
    def slow(state, step):
        clock.now += 10
        return hook(state, step)

    run(fh.chain(fh.time_report(seconds.update), slow), 2, clock=clock)
    assert (seconds["the wrapper of tap(spend)"], seconds["tap(spend)"]) == (20, 2)


def patient(patience):
    return fh.early_stop("loss", mode="min", patience=patience)


@pytest.mark.parametrize(
    "hooks",
    [
        [passing_on(patient(5)), passing_on(patient(6))],
        [passing_on(patient(5)), patient(6)],
        [fh.between(1, 2)(passing_on(patient(5))), fh.between(3)(passing_on(patient(5)))],
        [passing_on(fh.track_best("loss", mode="max"))],
        [passing_on(patient(5)), passing_on(patient(5))],
        [passing_on(fh.track_best("loss", mode="min"))],
    ],
)
def test_a_wrapped_hook_that_shares_a_key_runs(hooks):
    assert run(fh.chain(*hooks, fh.save_best("a", "loss", mode="min")), 4, step=echo).step == 4


def test_bare_and_managed_hooks_still_cannot_share_a_key():
    managed = [passing_on(fh.checkpoint("a", keep=keep)) for keep in (1, 2)]
    for hooks in (managed, [passing_on(patient(4)), patient(5), patient(6)]):
        with pytest.raises(ValueError, match="would both use"):
            run(fh.chain(*hooks), 1, step=echo)


def test_a_wrapper_that_calls_another_hook_than_it_names_gets_a_remedy_that_works():
    first, second = fh.checkpoint("a", final=False), fh.checkpoint("b", final=False)

    @functools.wraps(first)
    @functools.wraps(second)
    def either(state, step):
        return (first if step == 1 else second)(state, step)

    @functools.wraps(second)
    def sparse(state, step):
        return fh.every(2)(second)(state, step)

    for wrapper in (either, sparse):
        with pytest.raises(RuntimeError, match="can call only the one hook") as raised:
            run(wrapper, 2)
        assert "decorate" not in str(raised.value)
    run(fh.chain(passing_on(first), passing_on(fh.every(2)(second))), 3, resume="a")
    assert saved_steps("b") == [2]


def test_a_wrapper_that_calls_its_hook_on_a_thread_gets_a_remedy_that_works():
    hook = fh.checkpoint("a", final=False)

    def on_a_thread(submit):
        return functools.wraps(hook)(lambda state, step: submit(hook, state, step).result())

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(RuntimeError, match=r"contextvars\.copy_context\(\)\.run"):
            run(on_a_thread(pool.submit), 1)
        run(on_a_thread(lambda *call: pool.submit(contextvars.copy_context().run, *call)), 1)
    assert saved_steps("a") == [1]


@pytest.mark.parametrize(("trigger", "saved"), [(fh.every(2), []), (fh.every(2) | fh.at_end, [3])])
def test_a_skipped_checkpoint_that_is_not_final_saves_only_under_at_end(trigger, saved):
    skipping = functools.wraps(fh.checkpoint("a", final=False))(lambda state, step: (state, False))
    run(trigger(skipping), 3)
    assert saved_steps("a") == saved
