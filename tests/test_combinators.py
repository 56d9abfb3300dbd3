import functools
import operator
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Clock, NoLength, end_at, fired, noting, passing_on, pause_at, run

import fnhooks as fh
from fnhooks import combinators
from fnhooks.testing import schedules, triggers

EPOCH = 4

# A tree is None (a hook), a list of trees (a chain), (trigger, tree) or (passing_on, tree).
trees = st.recursive(
    st.none(),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(triggers(20) | st.just(passing_on), inner)
    ),
    max_leaves=8,
)


def build(tree, calls, path=()):
    if tree is None:
        return fh.tap(lambda state, step: calls.append((step, path)))
    if isinstance(tree, list):
        return fh.chain(*(build(t, calls, (*path, i)) for i, t in enumerate(tree)))
    inner = build(tree[1], calls, path)
    try:
        return tree[0](inner)
    except ValueError:  # It can never fire, which the oracle must agree with.
        return fh.chain()


def leaves(tree, above=(), path=()):
    if tree is None:
        return [(path, above)]
    if isinstance(tree, list):
        return [leaf for i, t in enumerate(tree) for leaf in leaves(t, above, (*path, i))]
    return leaves(tree[1], above if tree[0] is passing_on else (*above, tree[0]), path)


def level(trigger, step, moment):
    """The oracle. 0: false; 1: true; 2: true, and it names this moment."""
    match trigger:
        case combinators.AnyOf():
            return max(level(part, step, moment) for part in trigger.parts)
        case combinators.AllOf():
            return all_of(trigger.parts, step, moment)
        case combinators.Negation():
            return int(not level(trigger.part, step, moment))
        case combinators.AtEvent():
            return 2 * (repr(trigger) == f"at_{moment}")
        case combinators.When():
            return int(trigger.predicate(None, step))
        case combinators.EveryEpoch():
            return int(step > 0 and step % (EPOCH * trigger.n) == 0)
        case combinators.OnceReached():
            return int(step == trigger.k)
    if step == 0:
        return 2 * (moment == "start" and repr(trigger).startswith(("at(0", "at([0")))
    return int(step in trigger.schedule)


def all_of(parts, step, moment):
    levels = [level(part, step, moment) for part in parts]
    return 0 if 0 in levels else max(levels, default=1)


@given(trees, st.integers(1, 25), st.integers(1, 30), st.booleans(), st.booleans())
def test_a_run_does_what_a_naive_loop_would(tree, length, stop, pause, sized):
    last, expected = min(length, stop), []
    moments = [(0, "start"), *((step, "step") for step in range(1, last + 1))]
    moments += [] if pause and stop < length else [(last, "end")]
    for step, moment in moments:
        for path, above in leaves(tree):
            fires = all_of(above, step, moment) >= (1 if moment == "step" else 2)
            if fires and (step, path) not in expected:
                expected.append((step, path))
    calls, data = [], range(EPOCH) if sized else NoLength(range(EPOCH))
    run(fh.chain((pause_at if pause else end_at)(stop), build(tree, calls)), length, data)
    assert calls == expected


@given(trees, trees, trees)
def test_chain_is_associative_and_has_an_identity(x, y, z):
    a, b, d = (build(tree, []) for tree in (x, y, z))
    assert fh.chain(fh.chain(a, b), d) == fh.chain(a, fh.chain(b, d)) == fh.chain(a, b, d)
    assert fh.chain(fh.chain(), a) == fh.chain(a, fh.chain()) == fh.chain(a)


@given(triggers(20), triggers(20), st.integers(1, 25))
def test_nesting_equals_and(a, b, length):
    try:
        both = a & b
    except ValueError:
        with pytest.raises(ValueError, match="never holds"):
            a(b(noting([])))
    else:
        data = range(EPOCH)
        assert fired(lambda hook: a(b(hook)), length, data=data) == fired(both, length, data=data)


@given(schedules(), schedules())
def test_trigger_operators_agree_with_those_of_schedules(a, b):
    assert fired(fh.on(a) & ~fh.on(b), 60) == list((a & ~b).steps(60))
    assert fired(fh.on(a) | fh.on(b), 60) == list((a | b).steps(60))


@given(trees)
def test_old_states_never_change(tree):
    kept = []

    def churn(state, step):
        kept.append((state, repr(state)))
        return state.remember("all", [*state.memory.get("all", []), step]).record(
            {"m": step}
        ), False

    run(fh.chain(churn, build(tree, []), churn), 10)
    assert len(kept) == 20 and all(repr(state) == text for state, text in kept)


@pytest.mark.parametrize(
    ("trigger", "steps", "expected"),
    [
        (fh.every(10) & fh.between(1, 35), 50, [10, 20, 30]),
        (fh.every(10) | fh.at(10), 20, [10, 20]),
        (fh.every(4) | fh.at_end, 8, [4, 8]),
        (fh.every(4) | fh.at_end, 10, [4, 8, 10]),
        (fh.at(0) | fh.at_start, 3, [0]),
        (fh.at(range(0, 10**12, 4)), 9, [0, 4, 8]),
        (fh.at_end & fh.every(2), 3, []),
        (fh.at_end & fh.every(2), 4, [4]),
        (~fh.once_reached(2), 3, [1, 3]),
    ],
)
def test_triggers_fire_at_these_steps(trigger, steps, expected):
    assert fired(trigger, steps) == expected


def test_the_end_fires_after_a_stop_and_not_after_a_pause():
    assert fired(fh.every(4) | fh.at_end, 10, end_at(6)) == [4, 6]
    assert fired(fh.every(4) | fh.at_end, 10, pause_at(6)) == [4]


def test_a_bare_when_is_asked_once_a_step_and_never_at_the_start_or_end():
    asked = []
    trigger = fh.when(lambda state, step: asked.append(step)) | fh.at_start | fh.at_end
    run(trigger(noting([]), noting([])), 3)
    assert asked == [1, 2, 3]


def test_the_same_function_runs_in_both_its_positions():
    hook = noting(seen := [])
    run(fh.chain(hook, fh.every(2)(hook)), 2)
    assert seen == [1, 2, 2]


def test_hooks_after_a_stop_still_run_and_an_end_outranks_a_pause():
    for hooks in ((end_at(2), pause_at(2)), (pause_at(2), lambda s, step: (s, step == 2))):
        for hook in (fh.chain(*hooks), lambda s, step, h=hooks: fh.chain(*h)(s, step)):
            state = run(fh.chain(hook, noting(seen := [])), 5)
            assert (seen, state.paused) == ([1, 2], False) and "asked" in state.stop_reason


def test_a_sleeping_hook_is_not_asked():
    class Counted(fh.Schedule):
        asked = 0

        def __contains__(self, step):
            Counted.asked += 1
            return step % 100 == 0

        def next_check(self, step):
            Counted.asked += 1
            return (step // 100 + 1) * 100

    assert fired(lambda hook: fh.every(1)(noting([]), fh.on(Counted())(hook)), 300) == [
        100,
        200,
        300,
    ]
    assert Counted.asked <= 8


def test_every_seconds_does_not_burst_after_a_stall():
    clock = Clock()
    step = clock.takes(lambda state: 200 if state.step == 1 else 10)
    assert fired(fh.every_seconds(60), 15, step=step, clock=clock) == [2, 8, 14]


def test_every_seconds_counts_from_when_its_hooks_last_finished():
    clock, seen = Clock(), []
    slow = fh.tap(clock.takes(100))
    hook = (fh.every_seconds(30) | fh.at(2))(slow, noting(seen))
    run(hook, 9, step=clock.takes(10), clock=clock)
    assert seen == [2, 5, 8]


def test_two_timers_do_not_share_a_key():
    clock, a, b = Clock(), [], []
    hook = fh.chain(fh.every_seconds(2)(noting(a)), fh.every_seconds(3)(noting(b)))
    run(hook, 6, step=clock.takes(1), clock=clock)
    assert (a, b) == ([2, 4, 6], [3, 6])


def test_reprs_read_as_the_expression():
    @fh.every(1e2)
    def sample(state, step):
        return state, False

    hook = fh.chain(
        sample,
        (~(fh.at([3, 1]) | fh.every_epoch(2)) & (fh.between(5) | fh.at_end))(fh.fail_on_nan()),
        fh.main_process(fh.every_seconds(1.5)(fh.early_stop("a", mode="min", patience=2))),
    )
    assert repr(hook) == (
        "chain(every(100)(sample), (~(at([1, 3]) | every_epoch(2)) & (between(5) | at_end))"
        "(fail_on_nan()), "
        "main_process(every_seconds(1.5)(early_stop('a', mode='min', patience=2))))"
    )


def test_combined_built_ins_compare_hash_and_pickle():
    def make():
        return (fh.every(2) | fh.at_end)(fh.checkpoint("a"), fh.log(fh.console()), fh.eta())

    assert pickle.loads(pickle.dumps(make())) == make() and hash(make()) == hash(make())


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: fh.at([-1]), ValueError, "at least 0, got -1"),
        (lambda: fh.every_seconds(0), ValueError, "above 0"),
        (lambda: fh.chain(fh.every(5)), TypeError, r"\(every\(5\)\)\(your_hook\)"),
        (lambda: fh.chain(fh.progress_bar), TypeError, r"call it first: progress_bar\("),
        (lambda: fh.chain(fh.restore_best), TypeError, "call it first"),
        (lambda: fh.chain([fh.eta()]), TypeError, "unpack"),
        (lambda: fh.chain(fh.Every(2)), TypeError, r"on\(schedule\)"),
        (lambda: fh.chain(fh.console()), TypeError, r"log\("),
        (lambda: fh.chain(lambda state: state), TypeError, r"\(state, step\)"),
        (lambda: fh.every(2) or fh.every(3), TypeError, r"write \|"),
        (lambda: fh.every(2) | fh.Every(3), TypeError, r"on\(schedule\)"),
        (lambda: fh.on(5), TypeError, "Schedule"),
        (lambda: ~(fh.every(2) | fh.at(0)), ValueError, "cannot negate"),
        (lambda: ~fh.at_end, ValueError, "cannot negate"),
        (lambda: fh.at_start & fh.at_end, ValueError, "never hold"),
    ],
)
def test_mistakes_are_refused_when_built(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    "result", [lambda s: None, lambda s: s, lambda s: (s, 1), lambda s: (True, s)]
)
def test_a_wrong_result_names_the_hook(result):
    def forgetful(state, step):
        return result(state)

    with pytest.raises(TypeError, match=r"forgetful returned .* \(state, stop\)"):
        run(forgetful, 1)


def test_a_tensor_comparison_may_stop_the_run():
    assert run(lambda state, step: (state, torch.tensor(step) > 1), 5).step == 2


def test_a_stale_state_is_refused():
    with pytest.raises(ValueError, match="only the loop counts steps"):
        run(lambda state, step: (fh.State(), False), 1)


def test_by_hand_a_combined_hook_does_that_steps_work():
    hook = (fh.at(0) | fh.every(2) | fh.at_end)(noting(seen := []), pause_at(4))
    results = [hook(fh.State(step=step), step) for step in range(5)]
    assert seen == [0, 2, 4]
    assert [(state.paused, stop) for state, stop in results[3:]] == [(False, False), (True, True)]
    with pytest.raises(RuntimeError, match="running"):
        fh.every(5)(fh.progress_bar())(fh.State(), 1)


@pytest.mark.parametrize(
    "trigger", [fh.at_start, fh.at_end, fh.at(0), fh.once_reached(3), fh.every_epoch()]
)
def test_hidden_in_a_function_a_hook_that_needs_the_run_raises(trigger):
    hidden = (fh.every(9) | trigger)(noting([]))
    with pytest.raises(RuntimeError, match="plain function"):
        run(lambda state, step: hidden(state, step), 1)


def test_ten_thousand_hooks_and_triggers_fold():
    seen = []
    run(functools.reduce(fh.chain, [noting(seen)] * 10_000), 2)
    assert len(seen) == 20_000
    trigger = functools.reduce(operator.or_, (fh.at(2 * n) for n in range(1, 10_001)))
    assert fired(trigger, 20_000) == list(range(2, 20_001, 2))
