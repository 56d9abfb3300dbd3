import itertools

import pytest
import torch
from support import assert_same_run, mse, new_state, run, saved_steps, shuffled

import fnhooks as fh


def train(order, fails_at=None, steps=8, **options):
    state = new_state()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=0, factor=0.5)

    def validate(model, step):
        if step == fails_at:
            raise ZeroDivisionError
        return float(step)

    hooks = {
        "evaluate": fh.chain(fh.evaluate(validate), fh.lr_schedule(plateau, metric="val/loss")),
        "ema": fh.ema(0.5),
        "checkpoint": fh.checkpoint(options.get("resume", "unbroken"), keep=None),
    }
    hook = fh.every(2)(*[hooks[name] for name in order])
    return run(hook, steps, shuffled(), fh.backprop(mse), state, **options)


@pytest.mark.parametrize("step", [2, 4, 8])
@pytest.mark.parametrize("order", list(itertools.permutations(["evaluate", "ema", "checkpoint"])))
def test_a_failed_evaluation_keeps_its_checkpoint_and_the_resume_repeats_it(order, step):
    with pytest.raises(ZeroDivisionError):
        train(order, fails_at=step, resume="a")
    assert saved_steps("a")[-1] == step
    resumed, unbroken = train(order, resume="a"), train(order)
    assert_same_run(resumed, unbroken)
    assert resumed.optimizer.param_groups[0]["lr"] == unbroken.optimizer.param_groups[0]["lr"]
    assert (resumed.metrics["val/loss"], resumed.paused) == (8, False)


def test_the_final_checkpoint_is_due_at_the_last_step_and_no_other_is_made_up():
    hook = fh.chain(fh.at(3)(fh.evaluate(lambda model: 1 / 0)), fh.every(9)(fh.checkpoint("a")))
    for steps, saved in [(5, []), (3, [3])]:
        with pytest.raises(ZeroDivisionError):
            run(hook, steps, resume="a")
        assert saved_steps("a") == saved


def test_a_trigger_that_needs_the_results_does_not_hide_the_error_or_the_checkpoint():
    good = fh.when(lambda state, step: state.metrics["val/loss"] < 1)(
        fh.track_best("val/loss", mode="min")
    )
    with pytest.raises(ZeroDivisionError):
        run(fh.chain(fh.evaluate(lambda model: 1 / 0), good, fh.checkpoint("a")), 5)
    assert saved_steps("a") == [1]
