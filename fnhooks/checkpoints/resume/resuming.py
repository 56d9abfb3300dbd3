"""Loading a checkpoint into a run, and letting the run's hooks take snapshots for new ones.

A run that saves or resumes has a `Resumption`. `loop.py` calls it in this order:

    choose_source()       before the hooks open: which entry of `resume=` names this run
    load()                after they have opened: load the newest sound checkpoint, if any
    enter_block()         under `running` only, as the user's `with` block begins
    take_data()           when the data has arrived
    postponed.catch_up()  before the first step: run the hooks that a failed evaluation has left
"""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from fnhooks.checkpoints.resume import model_state, snapshots, trace
from fnhooks.checkpoints.resume.edits import Edits
from fnhooks.checkpoints.resume.history import History
from fnhooks.checkpoints.resume.model_state import ModelState
from fnhooks.checkpoints.storage import optimizers, stores, weights
from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.combinators import OnceReached
from fnhooks.data import seeking
from fnhooks.data.positions import Position, new_run_id
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine import notes, ranks
from fnhooks.engine.kinds import by_name
from fnhooks.engine.messages import logger, masked, scrubbed, warn
from fnhooks.engine.scope import Report
from fnhooks.engine.tree import STEP, Event, Failure, Gate, Leaf, Pass
from fnhooks.extras.namespaces import Origins
from fnhooks.extras.stateful import OptionalExtra
from fnhooks.state import Hook, State, Stop, has_ended
from fnhooks.training import finiteness, optimizer_settings
from fnhooks.training.optimizer_settings import SETTINGS_NOTE
from fnhooks.training.rates import RateHooks
from fnhooks.wrappers import parallel, rng

if TYPE_CHECKING:
    from fnhooks.loop import Run


class Resumption:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.scope = run.scope
        self.history = run.scope.shared(History)
        self.postponed = Postponed(run)
        self.sources = [stores.location("resume", entry) for entry in run.origin.sources]
        self.is_prepared = False
        self.first_parameters: dict[str, set[str]] = {}  # Of each optimizer, as the run began.
        self.limits = [run.limits.steps, run.limits.epochs, dict(run.limits.counts)]
        self.changes: list[str] = []  # What the script has changed since the save, in words.
        self.is_finished = False  # Whether the checkpoint's run had ended, and has no step to take.
        # Extras from the checkpoint that the state does not have so far, such as a `GradScaler`.
        self.unclaimed: dict[str, Any] = {}
        self.saved_rng: dict[str, Any] | None = None
        self.block_rng: dict[str, Any] | None = None  # As the user's `with` block first began.

    def choose_source(self) -> None:
        """Set `scope.resume`, which hooks may read while they open."""
        self.history.entries = self.sources
        if first := self.history.first_source():
            self.run.origin.resume = stores.path_or_url_text(first)

    def _prepare_for_snapshots(self) -> None:
        run = self.run
        snapshots.devices(run.state)  # From here on, the generators of these devices are saved.
        self._note_origins()
        run.callbacks.on_new_extra.append(self._load_if_unclaimed)
        self.scope.shared(ModelState).start(self.scope)
        self.first_parameters = optimizers.held_names(run.state)
        self.is_prepared = True

    def load(self) -> None:
        """Note how the script has set the run up, and load any checkpoint over that."""
        run = self.run
        self._prepare_for_snapshots()
        # An unbroken run would not have fired `at_start` here, so its draws must not count.
        run.callbacks.after_at_start.append(self._restore_rng)
        self._note_triggers()
        self._note_settings_after_once_reached()
        if not (self.sources or self._writes_checkpoints()):
            return
        if self._writes_checkpoints():
            self.scope.on_step(lambda *_: model_state.watch_schedulers(self.scope), once=True)
        finiteness.note_finite_buffers(run.notes, run.state)
        is_finite = finiteness.checkpoint_test(run.notes, run.state)
        saved = self.history.load(self.scope, self.scope.shared(RunFolders), is_finite)
        if saved and self.history.loaded_file:
            self._load_checkpoint(self.history.loaded_file, saved)
        run.notes[notes.LIMITS] = self.limits

    def _writes_checkpoints(self) -> bool:
        return bool(self.scope.shared(RunFolders).saved_to())

    def watched(self, train_step: model_state.TrainStep) -> model_state.TrainStep:
        """The step for `fit` to call. It refuses to change what a checkpoint would lack."""
        if self._writes_checkpoints():
            return model_state.watched_step(train_step, self.scope)
        return train_step

    def _note_origins(self) -> None:
        run = self.run
        origins = self.scope.shared(Origins)
        origins.add(run.state.extras)
        origins.state_objects = lambda: snapshots.objects_by_path(run.state)
        origins.step = lambda: run.state.step

    def snapshot(self) -> dict[str, Any]:
        if not self.is_prepared:  # A hook of the user's asks, in a run that does not save.
            self._prepare_for_snapshots()
        held = optimizers.held_names(self.run.state)
        self.run.notes[notes.TAKEN_OUT] = {
            name: sorted(first - held.get(name, first))
            for name, first in self.first_parameters.items()
        }
        return snapshots.take(self.run, self.scope, self.unclaimed)

    def _note_triggers(self) -> None:
        """When a scheduler is stepped is among its settings."""
        hook_scopes = self.scope.shared(RateHooks).scheduler_scopes
        for name, scheduler in optimizer_settings.schedulers(self.run.state).items():
            if hook_scope := hook_scopes.get(id(scheduler)):
                texts = [repr(trigger) or "every(1)" for trigger in hook_scope.triggers]
                self.run.notes[SETTINGS_NOTE][name]["trigger"] = " | ".join(texts)

    def _note_settings_after_once_reached(self) -> None:
        """A hook under `once_reached` may add a parameter group, which a later hook may change."""

        def call_and_note(hook: Hook, state: State, step: int) -> tuple[State, bool]:
            with self.scope.shared(Origins).adding_new_objects(state.extras):
                result = hook(state, step)
            optimizer_settings.note_settings(self.scope)
            self.scope.shared(ModelState).watch(state)
            return result

        groups = [group for group, _ in _once_reached(self.run)]
        for node in {node for group in groups for node in group.leaves()}:
            node.call = functools.partial(call_and_note, node.call)

    def _load_checkpoint(self, path: Location, saved: dict[str, Any]) -> None:
        if saved["kind"] != "checkpoint":
            raise ValueError(
                f"resume needs a checkpoint, got the best file {path}; use load_weights"
            )
        run = self.run
        run_id = saved["run_id"]
        if self.history.is_branch:
            run_id = ranks.broadcast(new_run_id(), "a branch's id")
        snapshots.renumber(saved, run.claims.descriptions)
        rank_values = snapshots.for_this_rank(run.state, saved, path, self.scope)
        self.saved_rng = rank_values["rng"]
        self.block_rng = rank_values["block_rng"] or rng.capture()
        run.bookmark = run.bookmark._replace(run_id=run_id, position=rank_values["data"])
        run.origin.step = saved["step"]

        first_owners = set(run.notes[SETTINGS_NOTE])
        # The plain data is loaded twice: first for the `once_reached` hooks to read, and then to
        # undo what repeating them has changed, such as the step and the metrics.
        run.state = snapshots.with_plain_data(run.state, saved, rank_values)
        self._repeat_once_reached(saved["step"])
        run.state = snapshots.with_plain_data(run.state, saved, rank_values)

        late_groups = run.notes[SETTINGS_NOTE].keys() - first_owners
        edits = Edits(self.scope, saved, run.origin.retune, late_groups)
        optimizers.take_out(run.state, saved["notes"].get(notes.TAKEN_OUT, {}))
        self.unclaimed = snapshots.load_objects(run.state, saved, path, self.scope)
        self._load_notes(saved)
        edits.apply(has_other_limit=run.notes.get(notes.LIMITS) != self.limits)
        self.changes = edits.lines
        self._check_extras(saved, path, edits.added)
        self._set_origin(path, saved)
        self._restore_rng()
        if saved["step"] and ranks.world().size > 2:
            self.scope.on_step(self._check_ddp_buckets, once=True)
        self.scope.on_step(self.scope.shared(ResumeStatus).tell_of_other_ranks, once=True)
        trace.TraceChecker(run, path, saved).start()

    def _repeat_once_reached(self, last_step: int) -> None:
        """Run the hooks of each `once_reached` that has passed, for what they do to the model."""
        run = self.run
        for step in sorted({step for _, step in _once_reached(run) if step <= last_step}):
            run.state = run.state.evolve(step=step, stop_reason=None, paused=False)
            run.run_hooks(Event.BEFORE_LOAD)
        run.callbacks.deferred.clear()
        run.callbacks.deferred_last.clear()
        for node in run.tree.leaves():
            node.last_step = -1  # As if the hook had not run yet.

    def _load_notes(self, saved: dict[str, Any]) -> None:
        run_notes = self.run.notes
        run_notes.update(saved["notes"])
        if "config" in saved:
            run_notes[notes.CONFIG] = masked(saved["config"])
        if self.history.is_branch:
            run_notes[notes.BRANCH_STEP] = saved["step"]
            run_notes[notes.PARENT_RUN] = saved["run_id"]
            run_notes[notes.SAVES] = {}

    def _set_origin(self, path: Location, saved: dict[str, Any]) -> None:
        origin = self.run.origin
        origin.file = stores.path_or_url_text(path)
        source = path if path in self.sources else path.parent
        if source in self.sources:
            origin.resume = stores.path_or_url_text(source)
        ended_by_a_hook = saved["stop_reason"] and not saved["paused"] and not saved["at_limit"]
        if ended_by_a_hook and not origin.reopen:
            origin.earlier_end = Stop(paused=False, reason=saved["stop_reason"])

    def _check_extras(self, saved: dict[str, Any], path: Location, told: set[str]) -> None:
        """Warn of extras that start afresh, except new schedulers that the user was `told` of."""
        extras = self.run.state.extras
        for name in sorted(extras.keys() - saved["extras"].keys() - told):
            if not isinstance(extras[name], OptionalExtra):
                warn(
                    f"{path} does not hold {name!r}; it starts afresh. That entry of "
                    "State(extras=...) keeps the value that the script gave it. If you have "
                    "renamed it, give it its old name"
                )
        if saved.get("unsaved"):  # Only a file without the modules' attributes lists any.
            self.scope.shared(ResumeStatus).inexact(
                f"the state_dict of {', '.join(saved['unsaved'])} is empty, so what it has "
                "counted starts again"
            )

    def _check_ddp_buckets(self, state: State, metrics: Mapping[str, Any]) -> None:
        models = by_name(state.model).values()
        if any(parallel.passes_to_rebuild_buckets(model) for model in models):
            self.scope.shared(ResumeStatus).suspect(
                "on three or more ranks, a new DDP sums its first gradients in another order, "
                "which changes the last bits. backprop() makes up for that, so use it as the "
                "training step"
            )

    def _restore_rng(self) -> None:
        if self.saved_rng:
            rng.restore(self.saved_rng)

    def _load_if_unclaimed(self, name: str, extra: Any) -> None:
        self.scope.shared(Origins).add({name: extra})
        if name in self.unclaimed:
            weights.load(extra, self.unclaimed.pop(name))

    def enter_block(self) -> None:
        """Let code before `run.batches`, such as a random split, draw what it drew at first."""
        if self.run.bookmark.position and self.block_rng:
            rng.restore(self.block_rng)
        self.run.notes[notes.BLOCK_RNG] = rng.capture()

    def take_data(self) -> None:
        run = self.run
        if run.feed and run.feed.cursor.data_parts.extras:
            run.feed.cursor.data_parts.extras.origins = self.scope.shared(Origins)
        used_block_rng = notes.BLOCK_RNG in run.notes and run.bookmark.position
        if used_block_rng and run.state.step == run.origin.step:
            self._restore_rng()  # `enter_block` has put an earlier RNG state in its place.
        self._check_data_of_finished_run()

    def before_start(self) -> None:
        """Tell what the script has changed, or refuse if no step would put that to use."""
        run = self.run
        if not run.origin.file:
            return
        has_no_step = bool(run.origin.earlier_end or run.limits.reached(run.state))
        self.is_finished = has_ended(run.state) and has_no_step
        loaded_file = self.history.loaded_file
        if loaded_file and not has_no_step:
            file = stores.short_text(loaded_file)
            self.scope.shared(Report).say(f"resuming at step {run.state.step} from {file}")
        if self.is_finished:
            config_changes = self.scope.shared(ResumeStatus).config_changes(run.notes)
            self._refuse_changes(self.changes + ranks.broadcast(config_changes, "the config"))
            self._check_data_of_finished_run()
        elif ranks.is_main():
            for change in self.changes:
                logger.warning("fnhooks: %s", change)

    def _check_data_of_finished_run(self) -> None:
        run = self.run
        if self.is_finished and run.feed and run.bookmark.position:
            position = Position.from_stored(run.bookmark.position)
            changes = ranks.gather(seeking.data_changes(position, run.feed.cursor), "the data")
            self._refuse_changes(max(changes))

    def _refuse_changes(self, changes: list[str]) -> None:
        if changes:
            raise ValueError(
                f"{self.run.origin.file} is of a run that has ended, so its result would be taken "
                f"for this script's, although: {'; '.join(changes)}. Give a new run a folder of "
                "its own, in resume= too. To train this one on, raise its limit or pass reopen=True"
            )


def _once_reached(run: Run) -> list[tuple[Gate, int]]:
    """Each group whose trigger has a `once_reached(k)`, with that k."""
    found = []
    for group in run.tree.gates():
        found += [(group, atom.k) for atom in group.atoms if isinstance(atom, OnceReached)]
    return found


# Keeping a step's checkpoint when an evaluation raises, without losing the evaluation.

# A rank that does not come in this time may be waiting for ours, in a collective of the model's.
_PATIENCE_SECONDS = 20


class Postponed:
    """The hooks that a failed evaluation has kept from running.

        every_epoch()(evaluate(...), early_stop(...), checkpoint(...))

    If the evaluation raises here, `early_stop` is not run, and the checkpoint is written with a
    note of both hooks. Then the error rises. A resume runs those two first, and so equals an
    unbroken run.
    """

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
