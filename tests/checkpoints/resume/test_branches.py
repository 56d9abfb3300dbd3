"""The rates of a second stage: a branch with a schedule of its own, or a run after a range test."""

import contextlib
import functools
import math

import pytest
import torch
from support import crash_at, run
from torch.optim import lr_scheduler as lr
from torch.optim.swa_utils import SWALR

import fnhooks as fh

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:The epoch parameter")

COOLING = [0.1 * (1 - n / 10) for n in range(10)]


def sgd(rate=0.1):
    return torch.optim.SGD([torch.zeros(1)], rate, momentum=0.9)


def rates(optimizer, hook, steps, **options):
    """The rates of the steps that this call takes, up to a crash."""
    used = []

    def step(state, batch):
        used.append(optimizer.param_groups[0]["lr"])
        return sum(used[-1:])

    with contextlib.suppress(ZeroDivisionError):
        run(hook, steps, step=step, state=fh.State(None, optimizer), **options)
    return used


def constant(optimizer):
    return fh.chain()


def scheduler(kind, *arguments, **options):
    return lambda optimizer: fh.lr_schedule(kind(optimizer, *arguments), **options)


def function(factor):
    return lambda optimizer: fh.lr_schedule(lambda state, step: factor(step))


def from_step_21(schedule):
    return lambda optimizer: fh.between(21)(schedule(optimizer))


def parent(schedule=constant):
    """It is killed after its checkpoint of step 20, and so leaves a resume trace."""
    optimizer = sgd()
    hook = fh.chain(schedule(optimizer), fh.at(20)(fh.checkpoint("parent")), crash_at(26))
    rates(optimizer, hook, 30)


def branch(schedule, *hooks, folder="branch", rate=0.1, **options):
    optimizer = sgd(rate)
    hook = fh.chain(schedule(optimizer), fh.every(4)(fh.checkpoint(folder)), *hooks)
    return rates(optimizer, hook, 30, resume=[folder, "parent"], **options)


cool_down = scheduler(lr.LinearLR, 1, 0, 10)
halved = scheduler(lr.StepLR, 15, 0.5)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        (constant, cool_down, COOLING),
        (scheduler(lr.LinearLR, 0.1, 1, 5), cool_down, COOLING),
        (halved, cool_down, [rate / 2 for rate in COOLING]),
        (function(lambda step: 0.5), cool_down, [rate / 2 for rate in COOLING]),
        (halved, lambda o: fh.chain(halved(o), cool_down(o)), [rate / 2 for rate in COOLING]),
        (constant, scheduler(lr.LinearLR, 0.5, 1, 1), [0.05] + [0.1] * 9),
        (halved, function(lambda step: 3 - step / 10), COOLING),
        (function(lambda step: 1), function(lambda step: 3 - step / 10), COOLING),
        (scheduler(lr.LinearLR, 0.1, 1, 5), constant, [0.1] * 10),
    ],
)
@pytest.mark.parametrize("killed_at", [None, 23, 27])
def test_a_branch_follows_its_own_schedule_with_no_warning(old, new, expected, killed_at):
    parent(old)
    if killed_at:
        branch(new, crash_at(killed_at))
    assert branch(new) == pytest.approx(expected[4:] if killed_at == 27 else expected)


@pytest.mark.parametrize(
    "new",
    [
        scheduler(lr.CosineAnnealingLR, 10),
        scheduler(lr.CosineAnnealingWarmRestarts, 4),
        scheduler(lr.ExponentialLR, 0.9),
        scheduler(lr.LambdaLR, lambda step: 1 / (2 + step)),
        scheduler(lr.OneCycleLR, 0.5, 11),
        scheduler(lr.CyclicLR, 0.01, 0.5, 3),
        scheduler(SWALR, 0.01, 3),
        lambda o: fh.lr_schedule(lr.SequentialLR(o, [lr.LinearLR(o), lr.StepLR(o, 2)], [3])),
        lambda o: fh.lr_schedule(lr.ChainedScheduler([lr.LinearLR(o), lr.StepLR(o, 2)])),
    ],
)
def test_a_new_scheduler_gives_a_branch_the_rates_that_it_gives_a_new_run(new):
    parent()
    expected = rates(optimizer := sgd(), new(optimizer), 10)
    assert branch(new, crash_at(27)) == pytest.approx(expected[:7])
    assert branch(new) == pytest.approx(expected[4:])


@pytest.mark.parametrize(
    "new",
    [cool_down, scheduler(lr.CosineAnnealingLR, 10), scheduler(lr.LambdaLR, lambda n: 1 - n / 10)],
)
def test_with_retune_a_new_scheduler_counts_from_step_0_unless_between_delays_it(new):
    parent()
    expected = rates(optimizer := sgd(), new(optimizer), 30)
    assert branch(new, folder="from 0", retune=True) == pytest.approx(expected[20:], abs=1e-12)
    assert branch(from_step_21(new), retune=True) == pytest.approx(expected[:10])


def test_a_branch_may_replace_a_cycle_which_chose_the_first_rate_and_the_momentum():
    parent(scheduler(lr.OneCycleLR, 0.5, 40))
    used = branch(cool_down, crash_at(27))
    assert used == pytest.approx([used[0] * (1 - n / 10) for n in range(7)])
    assert branch(cool_down)[:3] == used[4:]


@pytest.mark.parametrize("period", [1, 2])
def test_an_edited_scheduler_is_stepped_as_often_as_its_wrapper_let_it(period):
    def wrapped(gamma):
        def schedule(optimizer):
            hook = fh.lr_schedule(lr.ExponentialLR(optimizer, gamma))

            @functools.wraps(hook)
            def wrapper(state, step):
                return (state, False) if step % period else hook(state, step)

            return wrapper

        return schedule

    parent(wrapped(0.9))
    assert branch(wrapped(0.8))[0] == pytest.approx(0.1 * 0.8 ** (20 // period))


def test_retune_replays_a_scheduler_that_a_trigger_has_skipped():
    parent(lambda optimizer: fh.every(2)(scheduler(lr.ExponentialLR, 0.9)(optimizer)))
    used = branch(lambda o: fh.every(2)(scheduler(lr.ExponentialLR, 0.8)(o)), retune=True)
    assert used[0] == pytest.approx(0.1 * 0.8**10)


def test_a_retuned_schedule_that_is_made_longer_counts_from_step_0():
    parent()
    longer = scheduler(lr.LinearLR, 1, 0, 30)
    assert branch(longer, retune=True) == pytest.approx([rate / 3 for rate in COOLING])


def test_a_scheduler_that_refuses_to_be_replayed_past_its_end_gets_the_remedy():
    parent()
    with pytest.raises(ValueError, match=r"cannot be stepped so far.*new name="):
        branch(scheduler(lr.OneCycleLR, 0.5, 11), retune=True)


def test_a_branch_with_another_rate_cools_down_from_that():
    parent(halved)
    assert branch(cool_down, rate=0.2) == pytest.approx(COOLING)


def test_a_branch_that_edits_a_scheduler_counts_it_from_step_0_unless_it_has_a_new_name():
    parent(halved)
    edited = branch(scheduler(lr.StepLR, 5, 0.5), folder="edited")
    assert edited == pytest.approx([0.1 / 16] * 5 + [0.1 / 32] * 5)
    renamed = scheduler(lr.StepLR, 5, 0.5, name="second")
    assert branch(renamed) == pytest.approx([0.05] * 5 + [0.025] * 5)


@pytest.mark.parametrize("old", [halved, function(lambda step: 10 / (step or 1))])
@pytest.mark.parametrize("folder", ["branch", "parent"])
def test_a_script_that_drops_its_schedule_has_its_plain_rate(old, folder, caplog):
    parent(old)
    assert branch(constant, crash_at(25), folder=folder) == [0.1] * 5
    assert branch(constant, folder=folder) == [0.1] * 6
    assert len(caplog.messages) == 1


def test_a_cool_down_after_a_schedule_that_has_ended_at_0_begins_at_the_scripts_rate():
    parent(scheduler(lr.CosineAnnealingLR, 20))
    assert branch(cool_down) == pytest.approx(COOLING)


def test_a_scheduler_that_a_hook_steps_by_hand_is_refused():
    def by_hand(optimizer):
        decay = lr.CosineAnnealingLR(optimizer, 40)
        return fh.tap(lambda state, step: decay.step())

    with pytest.raises(ValueError, match="scheduler"):
        parent(by_hand)


def test_a_retuned_schedule_may_have_run_out_if_no_step_is_left():
    parent()
    optimizer = sgd()
    assert rates(optimizer, cool_down(optimizer), 20, resume="parent", retune=True) == []


@pytest.mark.parametrize(("folder", "retune"), [("parent", True), ("branch", False)])
def test_dropping_a_scheduler_leaves_the_rate_of_another_optimizer_alone(folder, retune):
    def halve(state, step):
        state.optimizer["b"].param_groups[0]["lr"] /= 2

    def train(schedule, steps, folder, retune=False):
        state = fh.State(None, {"a": sgd(), "b": sgd()})
        hook = fh.chain(
            schedule(state.optimizer["a"]), fh.at(2)(fh.tap(halve)), fh.checkpoint(folder)
        )
        run(hook, steps, state=state, resume=[folder, "parent"], retune=retune)
        return [optimizer.param_groups[0]["lr"] for optimizer in state.optimizer.values()]

    train(scheduler(lr.LinearLR, 0.5, 1, 1), 4, "parent")
    assert train(constant, 6, folder, retune) == [0.1, 0.05]


@pytest.mark.parametrize("old", [constant, halved, function(lambda step: 0.5)])
@pytest.mark.parametrize(
    "new",
    [
        scheduler(lr.LambdaLR, lambda step: 1 - step / 10),
        scheduler(lr.CosineAnnealingWarmRestarts, 4),
        lambda o: fh.lr_schedule(lr.SequentialLR(o, [lr.LinearLR(o), lr.StepLR(o, 2)], [3])),
    ],
)
def test_a_new_scheduler_that_starts_from_the_scripts_new_rate_gets_no_warning(old, new):
    parent(old)
    expected = rates(optimizer := sgd(0.02), new(optimizer), 10)
    assert branch(new, crash_at(27), rate=0.02) == pytest.approx(expected[:7])
    assert branch(new, rate=0.02) == pytest.approx(expected[4:])


def by_hand_in_extras(kind, *arguments):
    def schedule(optimizer):
        decay = kind(optimizer, *arguments)

        def open(scope):
            scope.keep("decay", decay)
            yield fh.tap(lambda state, step: decay.step())

        return fh.managed(open)

    return schedule


def under(trigger, schedule):
    return lambda optimizer: trigger(schedule(optimizer))


def beside(*schedules):
    return lambda optimizer: fh.chain(*[schedule(optimizer) for schedule in schedules])


cosine_8 = scheduler(lr.CosineAnnealingLR, 8)
cosine_10 = scheduler(lr.CosineAnnealingLR, 10)
decaying = scheduler(lr.ExponentialLR, 0.9)


@pytest.mark.parametrize(
    ("old", "first", "edited"),
    [
        (constant, cosine_8, cosine_10),
        (halved, cosine_8, cosine_10),
        (function(lambda step: 0.5), scheduler(lr.LinearLR, 0.5, 0, 8), cool_down),
        (decaying, beside(decaying, cosine_8), beside(decaying, cosine_10)),
        (halved, under(fh.every(2), cosine_8), under(fh.every(2), cosine_10)),
        (
            halved,
            under(fh.when(lambda state, step: step % 2 == 0), cosine_8),
            under(fh.when(lambda state, step: step % 2 == 0), cosine_10),
        ),
        (halved, by_hand_in_extras(lr.StepLR, 2), by_hand_in_extras(lr.StepLR, 3)),
        (halved, scheduler(lr.OneCycleLR, 0.5, 11), scheduler(lr.OneCycleLR, 0.4, 12)),
        (
            halved,
            scheduler(lr.LambdaLR, lambda step: 1 - step / 8),
            scheduler(lr.LambdaLR, lambda step: 1 - step / 10),
        ),
    ],
)
def test_an_edit_replays_a_branchs_own_scheduler_from_where_it_began(old, first, edited):
    parent(old)
    expected = branch(edited, folder="unbroken")
    branch(first, crash_at(25))
    assert branch(edited, crash_at(29)) == pytest.approx(expected[4:9])
    assert branch(edited) == pytest.approx(expected[8:])


def test_a_rate_that_is_retuned_within_a_branch_scales_its_cool_down():
    parent(halved)
    branch(cool_down, crash_at(25))
    assert branch(cool_down, rate=0.2) == pytest.approx(COOLING[4:])


@pytest.mark.parametrize("old", [constant, scheduler(lr.LinearLR, 0.1, 1, 5)])
def test_a_cool_down_that_saves_no_checkpoints_gets_no_warning(old):
    parent(old)
    optimizer = sgd()
    hook = fh.chain(cool_down(optimizer), fh.save_best("cool", "loss", mode="min"))
    assert rates(optimizer, hook, 30, resume="parent") == pytest.approx(COOLING)


def lambda_lr(factor, **options):
    return scheduler(lr.LambdaLR, factor, **options)


warm_up = lambda_lr(lambda step: min(1, (step + 1) / 4))


@pytest.mark.parametrize(
    "factor",
    [
        lambda step: 1 - step / 10,
        lambda step: max(0, 1 - step / 10),
        lambda step: math.sqrt(1 - step / 10),
        lambda step: ([1] * 5 + [0.1] * 6)[step],
    ],
)
def test_a_new_lambda_that_has_run_out_at_the_parents_count_begins_at_the_branch(factor):
    parent(warm_up)
    expected = [0.1 * factor(step) for step in range(10)]
    assert branch(lambda_lr(factor), crash_at(27)) == pytest.approx(expected[:7])
    assert branch(lambda_lr(factor)) == pytest.approx(expected[4:])


def test_a_new_lambda_that_gives_the_parents_rate_keeps_its_count_in_silence():
    parent(warm_up)
    assert branch(lambda_lr(lambda step: min(1, 3 - step / 10))) == pytest.approx(COOLING)


def test_a_new_lambda_that_warms_up_from_the_branchs_step_keeps_its_count():
    parent(warm_up)
    used = branch(lambda_lr(lambda step: max(0, step - 20) / 10))
    assert used[1:] == pytest.approx([n / 100 for n in range(1, 10)])


def test_a_new_lambda_counts_from_step_0_unless_it_has_a_new_name():
    def factor(step):
        return 1 - step / 40

    parent(warm_up)
    expected = [0.1 * factor(step) for step in range(30)]
    assert branch(lambda_lr(factor, name="cool"), folder="named") == pytest.approx(expected[:10])
    assert branch(lambda_lr(factor)) == pytest.approx(expected[20:])


def test_a_new_lambda_after_a_parent_at_rate_0_begins_at_the_branch_if_it_has_run_out():
    def decay(length, **options):
        return lambda_lr(lambda step: max(0, 1 - step / length), **options)

    parent(decay(20))
    assert branch(decay(10), folder="short") == pytest.approx(COOLING)
    assert branch(decay(10, name="cool"), folder="named") == pytest.approx(COOLING)
    assert all(branch(decay(30)))


def test_a_lambda_that_reads_what_a_hook_sets_keeps_its_count():
    def schedule(optimizer):
        seen = {"step": 0}
        note = fh.tap(lambda state, step: seen.update(step=step))
        return fh.chain(note, lambda_lr(lambda n: min(1, seen["step"]) * (3 - n / 10))(optimizer))

    parent(schedule)
    assert branch(schedule) == pytest.approx(COOLING)


def test_a_finished_run_loads_although_its_lambda_refuses_a_further_step():
    def factor(step):
        assert step <= 10
        return 1 - step / 10

    for hooks in ([fh.checkpoint("a")], []):
        optimizer = sgd()
        used = rates(optimizer, fh.chain(lambda_lr(factor)(optimizer), *hooks), 10, resume="a")
        assert used == pytest.approx(COOLING if hooks else [])


def test_looking_at_a_lambda_does_not_move_a_callable_that_counts_its_calls():
    class Halving:
        factor = 2.0

        def __call__(self, step):
            self.factor /= 2
            return self.factor

    def halving(optimizer):
        return fh.lr_schedule(lr.LambdaLR(optimizer, Halving()))

    parent(halving)
    assert branch(halving) == rates(optimizer := sgd(), halving(optimizer), 30)[20:]


RANGE_TESTS = [function(lambda step: 2**step), scheduler(lr.ExponentialLR, 2)]


def after_range_test(schedule, rate=None):
    optimizer = sgd(1e-5)
    rates(optimizer, schedule(optimizer), 10)
    if rate:
        optimizer.param_groups[0]["lr"] = rate
    return optimizer


@pytest.mark.parametrize("test", RANGE_TESTS)
@pytest.mark.parametrize(
    "schedule",
    [
        constant,
        function(lambda step: 1 / (1 + step)),
        cool_down,
        lambda o: fh.chain(cool_down(o), function(lambda step: 0.5)(o)),
    ],
)
def test_a_rate_that_is_set_after_a_range_test_is_the_one_that_trains(test, schedule):
    used = after_range_test(test, 3e-3)
    new = sgd(3e-3)
    assert rates(used, schedule(used), 4) == rates(new, schedule(new), 4)


@pytest.mark.parametrize("test", RANGE_TESTS)
def test_a_rate_function_scales_the_first_rate_if_none_was_set_since(test):
    optimizer = after_range_test(test)
    assert rates(optimizer, function(lambda step: 2)(optimizer), 2) == [2e-5] * 2


@pytest.mark.parametrize("test", RANGE_TESTS)
def test_a_scheduler_that_would_ignore_the_new_rate_is_refused(test):
    flat = scheduler(lr.LambdaLR, lambda step: 1)
    with pytest.raises(ValueError, match="Build a new optimizer"):
        rates(used := after_range_test(test, 3e-3), flat(used), 1)


@pytest.mark.parametrize("test", RANGE_TESTS)
@pytest.mark.parametrize("schedule", [cosine_8, scheduler(lr.LinearLR, 0.1, 1, 5)])
def test_the_rate_that_is_set_after_a_range_test_is_the_scripts_setting(test, schedule):
    def train(optimizer, steps, **options):
        hook = fh.chain(schedule(optimizer), fh.checkpoint("a"))
        return rates(optimizer, hook, steps, resume="a", **options)

    train(after_range_test(test, 3e-3), 2)
    train(sgd(3e-3), 3)
    expected = rates(new := sgd(1e-2), schedule(new), 12)
    assert train(after_range_test(test, 1e-2), 12) == pytest.approx(expected[3:])


def test_an_older_file_that_noted_the_range_tests_rate_as_the_scripts_resumes_exactly():
    def as_in_older_files(scope):
        def unnote(state):
            scope.notes["given"]["optimizer.param_groups[0]"]["lr"] = 1e-5

        scope.on_start(unnote)
        yield fh.chain()

    used = []
    for steps, hooks in [(2, [fh.managed(as_in_older_files)]), (4, []), (6, [])]:
        optimizer = after_range_test(RANGE_TESTS[0], 3e-3)
        hook = fh.chain(cosine_8(optimizer), fh.checkpoint("a"), *hooks)
        used += rates(optimizer, hook, steps, resume="a")
    new = sgd(3e-3)
    assert used == rates(new, cosine_8(new), 6)
