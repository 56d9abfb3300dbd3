import numpy as np
import pytest
import torch
from support import noting, pause_at, run, scripted
from torch.optim import lr_scheduler as torch_lr

import fnhooks as fh


def sgd(*rates, names=()):
    groups = [{"params": [torch.zeros(1)], "lr": rate} for rate in rates]
    for group, name in zip(groups, names, strict=False):
        group["name"] = name
    optimizer = torch.optim.SGD(groups)
    optimizer.step()
    return optimizer


def rates_used(optimizer, hook, steps, **options):
    used = []

    def step(state, batch):
        used.append(float(optimizer.param_groups[-1]["lr"]))
        optimizer.step()

    run(hook, steps, step=step, state=fh.State(None, optimizer), **options)
    return used


@pytest.mark.parametrize("order", [1, -1])
def test_a_scheduler_resumes_wherever_the_checkpoint_stands(order):
    def attempt(steps):
        optimizer = sgd(1.0)
        scheduler = torch_lr.LambdaLR(optimizer, lambda step: np.float64(0.5) ** step)
        hook = fh.chain(*[fh.checkpoint("a"), fh.lr_schedule(scheduler)][::order])
        return rates_used(optimizer, hook, steps, resume="a")

    assert attempt(2) == [1, 0.5] and attempt(4) == [0.25, 0.125]


@pytest.mark.parametrize(
    "make",
    [
        lambda o: torch_lr.OneCycleLR(o, 2.0, total_steps=9),
        lambda o: torch_lr.CyclicLR(o, 0.1, 1.0, step_size_up=2),
        lambda o: torch_lr.CosineAnnealingWarmRestarts(o, 2, 2),
        lambda o: torch_lr.SequentialLR(o, [torch_lr.LinearLR(o), torch_lr.StepLR(o, 2)], [4]),
        lambda o: torch_lr.LambdaLR(o, lambda step: np.float32(0.9) ** step),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.1, anneal_epochs=6),
    ],
)
def test_stock_schedulers_resume_exactly(make):
    def attempt(steps, **options):
        hook = fh.chain(
            fh.lr_schedule(make(optimizer := sgd(1.0))), fh.checkpoint(f"{len(options)}")
        )
        return rates_used(optimizer, hook, steps, **options)

    assert attempt(3, resume="1") + attempt(8, resume="1") == attempt(8)


def test_a_scheduler_advances_once_a_step_under_accumulation():
    scheduler = torch_lr.StepLR(optimizer := sgd(1.0), 1)
    rates_used(optimizer, fh.lr_schedule(scheduler), None, data=range(24), accumulate=4)
    assert scheduler.last_epoch == 6


def test_a_function_gives_the_first_rate_and_follows_the_new_length():
    hook = fh.chain(
        fh.lr_schedule(lambda state, step: 1 - step / state.max_steps), fh.checkpoint("a")
    )
    assert rates_used(sgd(1.0), fh.chain(hook, pause_at(5)), 10)[:2] == [1, 0.9]
    used = rates_used(sgd(1.0), hook, 20, resume="a")
    assert (used[0], len(used)) == (0.75, 15)


def test_a_function_is_not_asked_about_a_step_after_the_end():
    hook = fh.chain(fh.lr_schedule(lambda state, step: [1, 2, 3][step]), fh.checkpoint("a"))
    assert rates_used(sgd(1.0), hook, 2) == [1, 2]
    assert rates_used(sgd(1.0), hook, 3, resume="a") == [3]
    assert rates_used(sgd(1.0), hook, 1, resume="a") == []


def test_a_function_knows_a_length_in_epochs_in_an_own_loop():
    hook = fh.lr_schedule(lambda state, step: (step + 1) / state.max_steps)
    with fh.running(fh.State(None, optimizer := sgd(1.0)), hook, max_epochs=2) as own:
        next(own.batches(range(2)))
    assert optimizer.param_groups[0]["lr"] == 0.25


def test_a_function_covers_a_group_that_is_added_later_in_the_chain():
    group = {"params": [torch.zeros(1)], "lr": 8.0}
    add = fh.at(2)(fh.tap(lambda state, step: state.optimizer.add_param_group(group)))
    hook = fh.chain(fh.lr_schedule(lambda state, step: 0.5**step), add)
    assert rates_used(sgd(torch.tensor(1.0)), hook, 4) == [1, 0.5, 2, 1]


def test_the_rate_that_the_step_used_is_recorded_also_with_two_schedulers():
    optimizer = sgd(1.0)
    schedulers = torch_lr.ExponentialLR(optimizer, 0.5), torch_lr.StepLR(optimizer, 2, 0.1)
    hook = fh.chain(*map(fh.lr_schedule, schedulers), noting(seen := [], lambda s: s.metrics["lr"]))
    assert rates_used(optimizer, hook, 3) == seen == [1, 0.5, 0.025]


def test_groups_that_differ_are_recorded_by_name():
    hook = fh.lr_schedule(lambda state, step: step)
    assert run(hook, 1, state=fh.State(None, sgd(1, 2, names=["body"]))).metrics == {
        "lr/body": 0,
        "lr/1": 0,
    }
    assert run(hook, 2, state=fh.State(None, sgd(1, 1))).metrics == {"lr": 1}
    gan = fh.State(None, {"g": sgd(1), "d": sgd(2)})
    assert run(fh.lr_schedule(lambda s, step: 0.5, optimizer="d"), 1, state=gan).metrics == {
        "lr/d": 1
    }


def test_a_plateau_scheduler_sees_each_value_once():
    scheduler = torch_lr.ReduceLROnPlateau(optimizer := sgd(1.0), patience=0, factor=0.5)
    hook = fh.chain(fh.at([1, 4])(scripted("m", [1] * 4)), fh.lr_schedule(scheduler, metric="m"))
    assert rates_used(optimizer, hook, 6) == [1, 1, 1, 1, 0.5, 0.5]


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="of another"):
        rates_used(sgd(1), fh.lr_schedule(torch_lr.StepLR(sgd(1), 1)), 1)
    with pytest.raises(ValueError, match="metric must be given"):
        fh.lr_schedule(torch_lr.ReduceLROnPlateau(sgd(1)))
    with pytest.raises(TypeError, match="source must be"):
        fh.lr_schedule(torch_lr.StepLR)
    with pytest.raises(ValueError, match="factor from source"):
        rates_used(sgd(1), fh.lr_schedule(lambda state, step: -1), 1)
    optimizer = sgd(1)
    twins = [fh.lr_schedule(torch_lr.StepLR(optimizer, n)) for n in (1, 2)]
    with pytest.raises(ValueError, match="name="):
        rates_used(optimizer, fh.chain(*twins), 1)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("factors", [[1, 1, 1, 1], [0, 0.5, 1, 2]])
def test_a_functions_factor_multiplies_what_a_scheduler_gives(order, factors):
    def attempt(steps):
        scheduler = torch_lr.ExponentialLR(optimizer := sgd(0.1), 0.5)
        hooks = fh.lr_schedule(scheduler), fh.lr_schedule(lambda state, step: factors[step])
        return rates_used(
            optimizer, fh.chain(*hooks[::order], fh.checkpoint("a")), steps, resume="a"
        )

    assert attempt(2) + attempt(4) == [0.1 * 0.5**n * factor for n, factor in enumerate(factors)]


def test_a_tensor_rate_that_groups_share_warms_up_as_a_float_does():
    groups = [{"params": [torch.zeros(1)]} for _ in range(3)]
    optimizer = torch.optim.AdamW(groups[:2], lr=torch.tensor(0.5), foreach=False)
    add = fh.at(2)(fh.tap(lambda state, step: optimizer.add_param_group(groups[2])))
    hook = fh.chain(fh.lr_schedule(lambda state, step: step / 4), add)
    assert rates_used(optimizer, hook, 4) == [0, 0.125, 0.25, 0.375]


def test_a_scheduler_that_cannot_take_a_later_group_says_what_can():
    scheduler = torch_lr.LambdaLR(optimizer := sgd(1.0), lambda step: 1)
    add = fh.tap(lambda state, step: optimizer.add_param_group({"params": [torch.zeros(1)]}))
    with pytest.raises(ValueError, match="rate function"):
        rates_used(optimizer, fh.chain(fh.once_reached(2)(add), fh.lr_schedule(scheduler)), 4)


def test_any_scheduler_whose_step_takes_a_metric_works():
    class ByLoss:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, loss):
            self.optimizer.param_groups[0]["lr"] = loss

        state_dict, load_state_dict = (lambda self: {}), (lambda self, state: None)

    hook = fh.chain(scripted("m", [3, 2, 1]), fh.lr_schedule(ByLoss(one := sgd(1)), metric="m"))
    assert rates_used(one, hook, 3) == [1, 3, 2]
    with pytest.raises(ValueError, match="metric must be given"):
        fh.lr_schedule(ByLoss(one))


def test_named_groups_are_recorded_also_while_their_rates_are_equal():
    state = fh.State(None, sgd(1, 1, names=["body", "head"]))
    metrics = run(fh.lr_schedule(lambda state, step: 1), 1, state=state).metrics
    assert metrics == {"lr": 1, "lr/body": 1, "lr/head": 1}


def test_two_functions_multiply_once_they_have_names():
    def attempt(steps, name):
        halving = fh.every(2)(fh.lr_schedule(lambda state, step: 0.5**step, name=name))
        hook = fh.chain(fh.lr_schedule(lambda state, step: step + 1), halving, fh.checkpoint("a"))
        return rates_used(sgd(1.0), hook, steps, resume="a")

    with pytest.raises(ValueError, match="name="):
        attempt(1, None)
    assert attempt(1, "half") + attempt(4, "half") == [1, 2, 0.75, 1]


def test_a_scheduler_that_follows_a_rate_function_goes_on_from_the_last_rate():
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    state = run(fh.lr_schedule(lambda state, step: 0.25), 2, state=fh.State(None, optimizer))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    optimizer.step()
    assert run(fh.lr_schedule(scheduler), 4, state=state).metrics["lr"] == 0.125
