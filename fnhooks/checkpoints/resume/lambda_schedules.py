"""A `LambdaLR` whose function is not the one that the checkpoint's script had.

Most of Hugging Face's schedules are `LambdaLR`s. Code is not saved, so a new function shows only in
the rate that it gives at the saved count. A branch is a new run from another run's checkpoint.
Say one begins at step 12, at the full rate:

    1 if s < 15 else 0.1    gives the saved rate, so it goes on from 12
    1 - s / 8               has nothing left to give at 12, so it must count from the branch
    1 - s / 20              may be meant either way. It goes on from 12, and the user is told
    tokens / 1e6            gives 0 at every count until a hook sets `tokens`. It goes on from 12
"""

from __future__ import annotations

import functools
import warnings
from typing import Any

from torch.optim.lr_scheduler import LambdaLR

from fnhooks.checkpoints.resume.comparison import Comparison
from fnhooks.engine import ranks
from fnhooks.engine.messages import logger
from fnhooks.state import State
from fnhooks.training import optimizer_settings, scheduler_replay
from fnhooks.wrappers import optim


def has_new_function(scheduler: Any) -> bool:
    """Whether the function of a `LambdaLR` in it no longer gives the rate that was saved."""
    for part in optim.scheduler_parts(scheduler):
        if type(part) is LambdaLR and part.last_epoch >= 0:
            saved_rates = [float(rate) for rate in part.get_last_lr()]
            if _rates_at(part, part.last_epoch) != saved_rates:
                return True
    return False


def settle_in_branch(comparison: Comparison) -> None:
    """After loading, mark each `LambdaLR` that must begin anew, and tell of those that may."""
    for name, scheduler in optimizer_settings.schedulers(comparison.scope.state).items():
        if name in comparison.replaced:
            continue
        is_new = has_new_function(scheduler)
        has_run_out = _has_run_out(scheduler)
        if is_new and has_run_out and _gives_a_rate(scheduler, 0):
            first_state_dict = comparison.script_state_dicts[name]
            scheduler.load_state_dict(scheduler_replay.copy_containers(first_state_dict))
            comparison.replaced.add(name)
            if ranks.is_main():
                logger.info("fnhooks: %s has a new function, and counts from the branch", name)
        elif is_new:
            comparison.excuse_other_rates()
            _advise_at_first_step(
                comparison,
                name,
                "its function gives another rate there than the parent's did",
                "If it is meant to count from step 0, pass retune=True",
            )
        elif has_run_out:  # The parent's had ended at 0 too, so a new function would not show.
            _advise_at_first_step(
                comparison,
                name,
                "its function gives a rate of 0 there",
                "To count from step 0, make it longer and pass retune=True",
            )


def _has_run_out(scheduler: Any) -> bool:
    if type(scheduler) is not LambdaLR or scheduler.last_epoch <= 0:
        return False
    return not _gives_a_rate(scheduler, scheduler.last_epoch)


def _gives_a_rate(scheduler: LambdaLR, count: int) -> bool:
    """Whether a rate is above 0 at this count, or at the next, since a warm-up starts at 0."""
    return any(rate > 0 for at in (count, count + 1) for rate in _rates_at(scheduler, at))


def _rates_at(scheduler: LambdaLR, count: int) -> list[float]:
    """The rates that it gives after `count` steps, or none if its function cannot say."""
    state_dict = scheduler.state_dict()  # It also holds the attributes of a callable object.
    scheduler.last_epoch = count
    try:
        with warnings.catch_warnings(action="ignore"):  # torch warns of `get_lr` outside a step.
            return [float(rate) for rate in scheduler.get_lr()]
    except Exception:  # It may refuse a count that it was not written for, as `table[s]` does.
        return []
    finally:
        scheduler.load_state_dict(state_dict)


def _advise_at_first_step(
    comparison: Comparison, name: str, finding: str, other_remedy: str
) -> None:
    """It waits for a step, since a run that trains nothing needs no rate."""
    scope = comparison.scope
    message = (
        f"{name} keeps the parent's count of steps in the branch from step {scope.state.step}, and "
        f"{finding}. To count from the branch, give its lr_schedule a new name= and start the "
        f"branch again in an empty folder. {other_remedy}"
    )
    scope.on_step(functools.partial(_advise, message), once=True)


def _advise(message: str, state: State, metrics: object) -> None:
    if ranks.is_main():
        logger.warning("fnhooks: %s", message)
