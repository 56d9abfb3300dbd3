"""What the built-in hooks of one run know of each other.

`roll_back` must wait for a save of `checkpoint`, and `evaluate` must leave the generators of the
training data alone. Every such link is a field of `RunContext`. A hook gets that with
`context_of(scope)`, and passes the fields that are needed down as arguments. None of it is saved.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import attrs
import torch

from fnhooks.checkpoints.resume.history import History
from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.checkpoints.storage.frozen_parameters import Checksums
from fnhooks.data.feed import BatchRecorder, Feed
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine.scope import Scope
from fnhooks.engine.triggers import Trigger
from fnhooks.extras.namespaces import Origins
from fnhooks.state import State
from fnhooks.training.metrics import StepValues


class OpenLog(Protocol):
    """What other hooks may ask of a `log`."""

    @property
    def triggers(self) -> list[Trigger]: ...

    def draws(self, name: str) -> bool:
        """Whether it draws this metric as an image or a histogram."""

    def has_written(self, name: str, state: State) -> bool:
        """Whether the metric's latest value is in a row, or is being summed for one."""


@attrs.define
class RunContext:
    # The data. Hooks are opened before there is a feed, and a user's own loop may have none.
    feed: Feed | None = None
    batch_recorder: BatchRecorder = attrs.Factory(BatchRecorder)

    # What the training step that is under way has emitted, if anything.
    step_values: StepValues | None = None
    # What was emitted while several runs were open. It belongs to the one that steps next.
    unassigned_values: dict[str, list[Any]] = attrs.Factory(dict)
    # The latest step's own metrics, and `state.recorded_at` as it was before that step.
    step_metrics: Mapping[str, Any] = attrs.Factory(dict)
    recorded_before_step: Mapping[str, int] = attrs.Factory(dict)
    # By `(hook's name, metric)`, the step of the last value that the hook has decided by.
    last_read: dict[tuple[str, str], int] = attrs.Factory(dict)

    # Files.
    folders: RunFolders = attrs.Factory(RunFolders)
    before_save: list[Callable[[State], None]] = attrs.Factory(list)  # Also of a best file.
    frozen_at_start: Checksums | None = None  # For `trainable_only`, once a hook has asked.
    # The step at which a hook last loaded other weights into the model, with the metrics then.
    weights_replaced: tuple[int, Mapping[str, Any]] | None = None

    # Resuming.
    history: History = attrs.Factory(History)
    resume_status: ResumeStatus = attrs.Factory(ResumeStatus)
    compute_dtypes: set[torch.dtype] = attrs.Factory(set)  # Those that the step is known to use.
    extra_origins: Origins = attrs.Factory(Origins)
    # After a change in the number of ranks, the `state.memory` of each rank that there was.
    former_memories: list[Mapping[str, Any]] = attrs.Factory(list)

    # Learning rates.
    # By a scheduler's id, the scope of its `lr_schedule`, whose triggers `retune` needs.
    scheduler_scopes: dict[int, Scope] = attrs.Factory(dict)
    scheduled_optimizers: set[str] = attrs.Factory(set)  # The names of those with a scheduler.
    # By an optimizer's name, the `name=` of each `lr_schedule` that sets its rate with a function.
    rate_functions: dict[str, list[str]] = attrs.Factory(dict)

    # Reports.
    logs: dict[str, OpenLog] = attrs.Factory(dict)  # By their keys in `state.memory`.
    mean_names: dict[str, list[tuple[str, ...]]] = attrs.Factory(dict)  # Of each `mean`, by prefix.
    # For each metric that an `evaluate` has recorded: the step, and that one's `(fn, model)`.
    evaluations: dict[str, tuple[int, tuple[object, str | None]]] = attrs.Factory(dict)
    topics_told: set[object] = attrs.Factory(set)  # What the user has been told once already.

    def clear(self) -> None:
        """Let go of the hooks when the run is closed, since the user may keep the `Run`."""
        self.folders = RunFolders()
        self.before_save.clear()
        self.extra_origins = Origins()
        self.scheduler_scopes.clear()
        self.step_metrics = {}
        self.logs.clear()
        self.evaluations.clear()
        self.topics_told.clear()


def context_of(scope: Scope | None) -> RunContext:
    """The context of the scope's run. Outside a run, where there is no scope, an empty one."""
    return RunContext() if scope is None else scope.shared(RunContext)
