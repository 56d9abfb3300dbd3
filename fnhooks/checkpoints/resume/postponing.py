"""Keeping a step's checkpoint when an evaluation raises, without losing the evaluation.

    every_epoch()(evaluate(...), early_stop(...), checkpoint(...))

If the evaluation raises here, `early_stop` is not run, and the checkpoint is written with a note of
both hooks. Then the error rises. A resume runs those two first, and so equals an unbroken run.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from typing import TYPE_CHECKING, NoReturn

from fnhooks.engine import notes, ranks
from fnhooks.engine.messages import scrubbed
from fnhooks.engine.tree import STEP, Failure, Leaf, Pass
from fnhooks.state import Stop

if TYPE_CHECKING:
    from fnhooks.loop import Run

# A rank that does not come in this time may be waiting for ours, in a collective of the model's.
_PATIENCE_SECONDS = 20


class Postponed:
    """One for each run that saves or resumes."""

    def __init__(self, run: Run) -> None:
        self.run = run

    def begin(self, hook_pass: Pass, evaluation: Leaf, error: Exception) -> None:
        """Let the pass go on to its checkpoint, or raise if the other ranks cannot join in."""
        link = ranks.world().link
        if link is None or evaluation.place.main_only:
            hook_pass.failure = Failure(error, [evaluation], is_known_to_all=link is None)
            return
        own_text = None if isinstance(error, ranks.OutOfStep) else repr(error)
        with link.waiting_at_most(_PATIENCE_SECONDS), contextlib.suppress(RuntimeError):
            texts = _gather_when_all_have_failed(own_text)
            hook_pass.failure = Failure(_error_of(texts, error), [evaluation])
            return
        raise error

    def save_and_raise(self, hook_pass: Pass, failure: Failure) -> NoReturn:
        """Write what is due at this step, and raise the evaluation's error."""
        run = self.run
        places = self._places()
        run.notes[notes.POSTPONED] = {
            "hooks": [places[leaf] for leaf in failure.postponed],
            "stop": list(hook_pass.stop) if hook_pass.stop else None,
        }
        try:
            if hook_pass.stop or run.limits.reached(run.state):  # The final checkpoint is due.
                run.state = run.state.pause("an evaluation has failed")
                run.apply(run.callbacks.on_stop)
            run.run_deferred(hook_pass)
        except Exception as error:
            failure.error.add_note(scrubbed(f"fnhooks: saving failed too, with {error!r}"))
        finally:
            del run.notes[notes.POSTPONED]
        raise failure.error

    def catch_up(self) -> Stop | None:
        """After a resume, run the hooks that were postponed. Returns a stop that they ask for."""
        run = self.run
        note = run.notes.pop(notes.POSTPONED, None)
        if note is None:
            return None
        hook_pass = Pass(run.state, run.state.step, STEP, run.clock.elapsed, needs_agreement=True)
        if note["stop"] and not Stop(*note["stop"]).paused:
            hook_pass.request_stop(Stop(*note["stop"]))
        postponed = [leaf for leaf, place in self._places().items() if place in note["hooks"]]
        return run.make_pass(hook_pass, postponed).stop

    def _places(self) -> dict[Leaf, str]:
        """A name for each hook, such as "evaluate#1", that outlasts most edits of the script."""
        places: dict[Leaf, str] = {}
        counts: Counter[str] = Counter()
        for leaf in self.run.tree.leaves():
            name = leaf.spec.name
            counts[name] += 1
            places[leaf] = f"{name}#{counts[name]}"
        return places


def _gather_when_all_have_failed(text: str | None) -> list[str | None]:
    """A rank whose evaluation was sound meets this exchange in place of its own, and so fails."""
    while True:
        with contextlib.suppress(ranks.OutOfStep):
            return ranks.gather(text, "a failed evaluation")


def _error_of(texts: list[str | None], own: Exception) -> Exception:
    for rank, text in enumerate(texts):
        if text and isinstance(own, ranks.OutOfStep):
            return RuntimeError(f"the evaluation has failed on rank {rank}, with {text}")
    return own
