"""Functional hooks for everything that happens around a PyTorch training step."""

from fnhooks.checkpoints.hooks import checkpoint, restore_best, save_best
from fnhooks.checkpoints.loading import load_weights
from fnhooks.checkpoints.rolling_back import roll_back
from fnhooks.checkpoints.storage.files import DamagedFile
from fnhooks.combinators import (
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
from fnhooks.control.shell import debug_shell
from fnhooks.control.signals import pause_on_signal
from fnhooks.control.stops import (
    CancelToken,
    pause_after,
    stop_on_cancel,
    stop_on_file,
)
from fnhooks.control.watchdog import watchdog
from fnhooks.data.feed import Group
from fnhooks.data.live import live
from fnhooks.data.resume_status import InexactResume
from fnhooks.engine.previews import preview
from fnhooks.engine.ranks import gather
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.triggers import Trigger
from fnhooks.hooks import early_stop, evaluate, fail_on_nan, track_best
from fnhooks.logs.pace import eta, throughput
from fnhooks.logs.profiling import profile, time_report
from fnhooks.logs.progress import progress_bar
from fnhooks.logs.rows import log
from fnhooks.logs.sinks import console, jsonl, tensorboard, wandb, wandb_upload
from fnhooks.loop import Run, fit, running
from fnhooks.runs.record import run_record
from fnhooks.schedules import At, Between, Every, Logarithmic, Schedule
from fnhooks.state import Best, Hook, State, Timing
from fnhooks.training.averaging import ema
from fnhooks.training.counting import count
from fnhooks.training.devices import to_device
from fnhooks.training.emitting import emit
from fnhooks.training.evaluation import average
from fnhooks.training.means import mean
from fnhooks.training.rates import lr_schedule
from fnhooks.training.spikes import on_spike
from fnhooks.training.step import backprop
from fnhooks.version import __version__ as __version__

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
    "preview",
    "profile",
    "progress_bar",
    "restore_best",
    "roll_back",
    "run_command",
    "run_record",
    "running",
    "save_best",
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
