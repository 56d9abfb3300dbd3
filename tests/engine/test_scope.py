"""What a managed hook can do through its `Scope`."""

import contextlib
from pathlib import Path

import pytest
import torch
from support import (
    Clock,
    crash_at,
    echo,
    mse,
    new_state,
    noting,
    pause_at,
    rows_in,
    run,
    saved_steps,
    shuffled,
)

import fnhooks as fh


def opening(prepare, hook=None):
    @fh.managed
    def mine(scope):
        prepare(scope)
        yield hook or fh.chain()

    return mine


REGISTER = {
    "on_start": lambda scope, result: scope.on_start(lambda state: result(state)),
    "on_step": lambda scope, result: scope.on_step(lambda state, metrics: result(state)),
    "on_stop": lambda scope, result: scope.on_stop(lambda state: result(state)),
    "defer": lambda scope, result: scope.defer(lambda state: result(state)),
}


@pytest.mark.parametrize("name", REGISTER)
def test_a_callback_returns_a_state_or_none(name):
    def with_result(result):
        return run(opening(lambda scope: REGISTER[name](scope, result)), 1)

    assert with_result(lambda state: state.remember("k", 1)).memory == {"k": 1}
    for wrong in (lambda state: (state, False), lambda state: False, lambda state: torch.ones(2)):
        with pytest.raises(TypeError, match="a callback of mine must return a State or None"):
            with_result(wrong)
    with pytest.raises(ValueError, match="only the loop counts steps"):
        with_result(lambda state: fh.State(step=9))


def test_the_state_can_be_set_to_a_state_only():
    with pytest.raises(TypeError, match=r"state must be a State"):
        run(opening(lambda scope: setattr(scope, "state", None)), 1)


def test_on_step_sees_every_step_under_any_trigger():
    seen = []
    hook = opening(lambda scope: scope.on_step(lambda state, own: seen.append(dict(own))))
    run(fh.at(99)(hook), 2, [5, 6], echo)
    assert seen == [{"loss": 5}, {"loss": 6}]


def test_an_effect_runs_once_and_the_last_ones_after_the_others():
    def ask(scope):
        scope.defer(lambda state: events.append("last"), last=True)
        for _ in range(2):
            scope.defer(effect)

    events, effect = [], lambda state: events.append("first")
    run(opening(ask), 1)
    assert events == ["first", "last"]


def test_it_knows_where_the_run_comes_from():
    def note(scope):
        scope.on_start(lambda _: seen.append((scope.run_id, scope.resume, scope.resumed_from)))

    seen = []
    for steps in (2, 3):
        run(fh.chain(opening(note), fh.checkpoint("a")), steps, resume="a")
    folder, run_id = Path("a").absolute(), seen[0][0]
    assert seen == [(run_id, folder, None), (run_id, folder, folder / "checkpoint-000000002.pt")]


def test_time_off_the_clock_is_left_out():
    @fh.managed
    def waiting(scope):
        def wait(state, step):
            with scope.off_the_clock():
                clock.now += 100

        yield fh.tap(wait)

    clock = Clock()
    assert run(waiting, 3, step=clock.takes(1), clock=clock).timing[::3] == (3, 0)


def test_what_closes_last_closes_after_an_earlier_hook():
    @contextlib.contextmanager
    def noted(word):
        yield fh.chain()
        events.append(word)

    events, first = [], fh.managed(lambda scope: noted("first"))
    run(fh.chain(first, opening(lambda scope: scope.close_last(noted("last")))), 1)
    assert events == ["first", "last"]


def test_keep_replaces_only_what_an_earlier_call_kept():
    def keeping():
        return opening(lambda scope: scope.keep("mine", torch.nn.Linear(1, 1)))

    with pytest.raises(ValueError, match=r"extras\['mine'\].*rename"):
        run(keeping(), 1, state=fh.State(extras={"mine": torch.nn.ReLU()}))
    with pytest.raises(ValueError, match="would both use"):
        run(fh.chain(keeping(), keeping()), 1)
    first = run(keeping(), 1)
    assert run(keeping(), 2, state=first).extras["mine"] is not first.extras["mine"]


def test_two_scalers_are_both_saved_also_while_one_is_unused():
    def scales(*hooks, **options):
        scalers = [torch.amp.GradScaler("cpu", scale, growth_interval=1) for scale in (2, 64)]
        often, seldom = (fh.backprop(mse, scaler=scaler) for scaler in scalers)

        def step(state, batch):
            often(state, batch)
            return seldom(state, batch) if state.step % 4 == 0 else None

        fh.fit(new_state(), shuffled(), step, fh.chain(*hooks), max_steps=6, **options)
        return [scaler.get_scale() for scaler in scalers]

    for cut in (1, 3):
        scales(fh.checkpoint("a"), pause_at(cut), resume="a")
    assert scales(resume="a") == scales() == [128, 256]


def test_a_managed_hook_can_yield_built_in_and_combined_ones():
    def bundle(folder):
        saving = fh.every(2)(fh.checkpoint(folder, keep=None, final=False))
        logging = opening(print, fh.log(fh.jsonl(f"{folder}/log")))
        return opening(print, fh.chain(saving, logging, fh.at_end(noting(ended))))

    ended = []
    with pytest.raises(ZeroDivisionError):
        run(fh.chain(fh.between(3)(bundle("a")), crash_at(5)), 7, step=echo)
    run(fh.between(3)(bundle("a")), 7, step=echo, resume="a")
    assert (saved_steps("a"), ended) == ([4, 6], [7])
    assert [row["step"] for row in rows_in("a/log")] == [3, 4, 5, 6, 7]
    with pytest.raises(ValueError, match="would both use"):
        run(fh.chain(fh.checkpoint("b"), opening(print, fh.checkpoint("b", keep=1))), 1)


def test_one_log_inside_and_outside_main_process_writes_each_row_once():
    rows = []
    log = fh.log(lambda step, row: rows.append((step, row["loss"])))
    run(fh.chain(fh.every(4)(log), fh.main_process(fh.at([2, 4])(log))), 4, step=echo)
    assert rows == [(2, 0.5), (4, 2.5)]


def test_a_clash_names_both_hooks():
    with pytest.raises(ValueError, match=r"log\(jsonl\('a'\)\) and log\(jsonl\('a'\), console"):
        run(fh.chain(fh.log(fh.jsonl("a")), fh.log(fh.jsonl("a"), fh.console())), 1)


def test_hooks_and_the_step_share_one_object_a_run():
    class Seen(list):
        pass

    def step(state, batch):
        fh.Scope.current().shared(Seen).append(batch)

    found = []
    hook = opening(lambda scope: found.append(scope.shared(Seen)))
    for _ in range(2):
        run(hook, 3, step=step)
    assert found == [[0, 1, 2]] * 2 and fh.Scope.current() is None


def test_a_scope_knows_where_the_call_began_and_whether_the_step_is_under_way():
    seen = []

    def look(*_):
        seen.append((fh.Scope.current().first_step, fh.Scope.current().training))

    run(fh.checkpoint("a"), 2)
    run(fh.tap(look), 3, step=look, resume="a")
    assert seen == [(2, True), (2, False)]


def test_a_hook_can_replace_the_clock():
    clock = Clock()
    state = run(opening(lambda scope: scope.set_clock(clock)), 3, step=clock.takes(2))
    assert state.timing.elapsed == 6


def test_a_hook_can_ask_whether_a_stop_is_pending():
    seen = []
    asks = fh.tap(lambda state, step: seen.append(fh.Scope.current().pending_stop()))
    run(opening(lambda scope: scope.on_data_error(pause_at(2)), asks), 3)
    assert seen == [None, (True, "cut"), None]
