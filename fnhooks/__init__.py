"""Functional hooks for everything that happens around a PyTorch training step."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.5.0"

# A module is loaded when one of its names is first used, so a script pays only for what it uses.
_NAMES_BY_MODULE = {
    "checkpoints.hooks": ("checkpoint restore_best save_best"),
    "checkpoints.loading": ("load_weights"),
    "checkpoints.rolling_back": ("roll_back"),
    "checkpoints.storage.files": ("DamagedFile"),
    "combinators": (
        "Trigger at at_end at_start between chain declare every every_epoch every_seconds "
        "main_process on once_reached stop_if tap when"
    ),
    "control.commands": ("run_command"),
    "control.debugging": ("debug_shell watchdog"),
    "control.stops": ("CancelToken pause_after pause_on_signal stop_on_cancel stop_on_file"),
    "data.feed": ("Group"),
    "data.loaders": ("live"),
    "data.resume_status": ("InexactResume"),
    "engine.previews": ("preview"),
    "engine.ranks": ("gather"),
    "engine.scope": ("Scope managed"),
    "hooks": ("early_stop fail_on_nan track_best"),
    "logs.pace": ("eta profile throughput time_report"),
    "logs.progress": ("progress_bar"),
    "logs.rows": ("log"),
    "logs.sinks": ("console jsonl tensorboard wandb wandb_upload"),
    "loop": ("Run fit running"),
    "runs.record": ("run_record"),
    "schedules": ("At Between Every Logarithmic Schedule"),
    "state": ("Best Hook State Timing"),
    "training.averaging": ("ema"),
    "training.counting": ("count"),
    "wrappers.tensors": ("to_device"),
    "training.emitting": ("emit"),
    "training.evaluation": ("evaluate"),
    "training.inference": ("average predict"),
    "training.sums": ("mean"),
    "training.rates": ("lr_schedule"),
    "training.spikes": ("on_spike"),
    "training.step": ("backprop"),
    "runs.usual": ("standard"),
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if TYPE_CHECKING:
    from fnhooks.checkpoints.hooks import checkpoint, restore_best, save_best
    from fnhooks.checkpoints.loading import load_weights
    from fnhooks.checkpoints.rolling_back import roll_back
    from fnhooks.checkpoints.storage.files import DamagedFile
    from fnhooks.combinators import (
        Trigger,
        at,
        at_end,
        at_start,
        between,
        chain,
        declare,
        every,
        every_epoch,
        every_seconds,
        main_process,
        on,
        once_reached,
        stop_if,
        tap,
        when,
    )
    from fnhooks.control.commands import run_command
    from fnhooks.control.debugging import debug_shell, watchdog
    from fnhooks.control.stops import (
        CancelToken,
        pause_after,
        pause_on_signal,
        stop_on_cancel,
        stop_on_file,
    )
    from fnhooks.data.feed import Group
    from fnhooks.data.loaders import live
    from fnhooks.data.resume_status import InexactResume
    from fnhooks.engine.previews import preview
    from fnhooks.engine.ranks import gather
    from fnhooks.engine.scope import Scope, managed
    from fnhooks.hooks import early_stop, fail_on_nan, track_best
    from fnhooks.logs.pace import eta, profile, throughput, time_report
    from fnhooks.logs.progress import progress_bar
    from fnhooks.logs.rows import log
    from fnhooks.logs.sinks import console, jsonl, tensorboard, wandb, wandb_upload
    from fnhooks.loop import Run, fit, running
    from fnhooks.runs.record import run_record
    from fnhooks.runs.usual import standard
    from fnhooks.schedules import At, Between, Every, Logarithmic, Schedule
    from fnhooks.state import Best, Hook, State, Timing
    from fnhooks.training.averaging import ema
    from fnhooks.training.counting import count
    from fnhooks.training.emitting import emit
    from fnhooks.training.evaluation import evaluate
    from fnhooks.training.inference import average, predict
    from fnhooks.training.rates import lr_schedule
    from fnhooks.training.spikes import on_spike
    from fnhooks.training.step import backprop
    from fnhooks.training.sums import mean
    from fnhooks.wrappers.tensors import to_device
else:

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'fnhooks' has no attribute {name!r}")
        module = importlib.import_module(f"fnhooks.{_MODULE_OF[name]}")
        globals()[name] = getattr(module, name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "At",
    "Best",
    "Between",
    "CancelToken",
    "DamagedFile",
    "Every",
    "Group",
    "Hook",
    "InexactResume",
    "Logarithmic",
    "Run",
    "Schedule",
    "Scope",
    "State",
    "Timing",
    "Trigger",
    "at",
    "at_end",
    "at_start",
    "average",
    "backprop",
    "between",
    "chain",
    "checkpoint",
    "console",
    "count",
    "debug_shell",
    "declare",
    "early_stop",
    "ema",
    "emit",
    "eta",
    "evaluate",
    "every",
    "every_epoch",
    "every_seconds",
    "fail_on_nan",
    "fit",
    "gather",
    "jsonl",
    "live",
    "load_weights",
    "log",
    "lr_schedule",
    "main_process",
    "managed",
    "mean",
    "on",
    "on_spike",
    "once_reached",
    "pause_after",
    "pause_on_signal",
    "predict",
    "preview",
    "profile",
    "progress_bar",
    "restore_best",
    "roll_back",
    "run_command",
    "run_record",
    "running",
    "save_best",
    "standard",
    "stop_if",
    "stop_on_cancel",
    "stop_on_file",
    "tap",
    "tensorboard",
    "throughput",
    "time_report",
    "to_device",
    "track_best",
    "wandb",
    "wandb_upload",
    "watchdog",
    "when",
]
