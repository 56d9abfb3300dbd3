"""The `run_record` hook, which keeps a `run.json` that tells how a run was set up and how it went.

The record holds the latest figures of the run and a list of its attempts. An attempt is one call
of `fit`, so a job that was preempted once has these:

    {"status": "ended", "step": 1000, "config": {...}, "best": {...}, "attempts": [
        {"status": "killed", "first_step": 0, "last_step": 400, ...},
        {"status": "ended", "first_step": 400, "last_step": 1000, "verdict": "verified", ...}]}

A killed process cannot write, so its attempt stays "running" until the next attempt corrects that.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import json
import platform
import re
import subprocess
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fnhooks import __version__
from fnhooks.checkpoints.saving import Saves
from fnhooks.checkpoints.storage import folders, stores
from fnhooks.checkpoints.storage.folders import RunFolders
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.combinators import chain, declare
from fnhooks.data.resume_status import ResumeStatus
from fnhooks.engine import arguments, notes
from fnhooks.engine.kinds import is_scalar
from fnhooks.engine.messages import describe, known_secrets, logger, masked, scrubbed, warn
from fnhooks.engine.scope import Scope, managed, warn_once
from fnhooks.engine.spec import factory
from fnhooks.runs import configs
from fnhooks.runs.sweeps import RECORD_NAME, mark_as_killed, read_record
from fnhooks.state import Hook, State, expected_steps, has_ended
from fnhooks.training import metrics

_MAX_ERROR_LENGTH = 2000
_GIT_TIMEOUT_SECONDS = 10


@factory
def run_record(folder: arguments.PathLike, config: Any = None) -> Hook:
    """Keep the run's config, status, best values and attempts in `run.json`.

    Rank 0 writes the file at the start, at each save and however the run stops, whatever the
    trigger. A failure to write it only warns. `python -m fnhooks FOLDER...` prints a table of
    such runs. Top-level keys that you add to the file are kept.

    Args:
        folder: A path or a URL, usually that of the checkpoints.
        config: A mapping, a `Namespace`, or an instance of a dataclass or an attrs class. What JSON
            cannot hold becomes text, and secrets are masked. It also goes into checkpoints and best
            files, as `config`. A resume tells of the keys that differ, unless it starts a branch,
            and this config is recorded once a step is taken.

    Examples:
        >>> import json, pathlib
        >>> _ = fh.fit(fh.State(), [0.5], lambda state, loss: loss, run_record("a", {"lr": 0.1}))
        >>> record = json.loads(pathlib.Path("a/run.json").read_text())
        >>> record["status"], record["config"], record["metrics"]
        ('ended', {'lr': 0.1}, {'loss': 0.5})
    """
    path = stores.location("folder", folder)
    configs.check(config)

    def open(scope: Scope) -> Iterator[Hook]:
        json_config = configs.to_json_value(config)  # Each rank learns which secrets to hide.
        with contextlib.ExitStack() as stack:
            if scope.is_main:
                recorder = _Recorder(scope, path / RECORD_NAME, json_config)
                with recorder.warn_instead_of(OSError):
                    stack.enter_context(scope.shared(RunFolders).locked(path))
                # The outcome is written when this hook closes, before a signal takes its course.
                # It is written again if closing another hook fails after that.
                stack.push(lambda error_type, error, trace: recorder.write_outcome(error))
                scope.close_last(recorder.recording_late_failure())
                scope.on_start(recorder.start)
                scope.shared(ResumeStatus).config_changes = recorder.config_changes
                scope.shared(Saves).before_save.append(recorder.write)
            yield chain()

    return declare(managed(open, key=f"run_record:{stores.identity(path)}"), stops=False)


class _Recorder:
    """Writes the record during one attempt, on rank 0."""

    def __init__(self, scope: Scope, path: Location, config: dict[str, Any] | None) -> None:
        self._scope = scope
        self._path = path
        self._config = config  # The script's.
        self._config_made_results = False
        self._resume_status = scope.shared(ResumeStatus)
        self._first_step: int | None = None  # None until the run has started.
        self._attempt: dict[str, Any] = {
            "started": _now(),
            "status": "running",
            "error": None,
            "versions": {
                "python": platform.python_version(),
                "torch": str(torch.__version__),
                "fnhooks": __version__,
            },
            "git": _current_commit(),
        }

    @contextlib.contextmanager
    def warn_instead_of(self, error_type: type[Exception]) -> Iterator[None]:
        """Turn such an error into a warning, since the record is not worth ending a run for."""
        try:
            yield
        except error_type as error:
            warn_once(self, f"cannot write the record {self._path}: {error}; training goes on")

    def start(self, state: State) -> None:
        """Compare the config with the one before the resume, and write the record."""
        self._first_step = state.step
        old_config = self._masked(self._scope.notes.get(notes.CONFIG))
        if old_config is not None:
            self._scope.notes[notes.CONFIG] = old_config
        if self._config is not None:
            self._compare_configs(old_config, self._config)
            is_fresh = state.step == 0 and not self._scope.resumed_from
            if is_fresh or old_config in (None, self._config):
                self._adopt_config()
            else:
                self._scope.on_step(self._after_first_step, once=True)
        elif old_config is None:
            recorded = self._config_of_later_steps()
            if recorded is not None:
                self._scope.notes[notes.CONFIG] = recorded
        self.write(state.evolve(stop_reason=None))

    def _masked(self, stored_config: Any) -> Any:
        """A stored config may hold secrets, and may hold others than the script has now."""
        return masked(configs.masked_like(stored_config, self._config))

    def _after_first_step(self, state: State, step_metrics: Mapping[str, Any]) -> None:
        self._adopt_config()
        self.write(state)

    def _adopt_config(self) -> None:
        """From here on, the record, checkpoints and best files have the script's config."""
        self._config_made_results = True
        self._scope.notes[notes.CONFIG] = self._config

    def _config_of_results(self) -> Any:
        if self._config_made_results:
            return self._config
        return self._masked(self._scope.notes.get(notes.CONFIG, self._config))

    def _config_of_later_steps(self) -> dict[str, Any] | None:
        """The record's config, which is newer than the checkpoint's if an attempt never saved."""
        with self.warn_instead_of(Exception):
            earlier = self._earlier_record
            if earlier and earlier["step"] >= self._first_step:
                return earlier["config"] or None
        return None

    def config_changes(self, run_notes: dict[str, Any]) -> list[str]:
        saved = self._masked(run_notes.get(notes.CONFIG))
        if saved is None or self._config is None:
            return []
        return _described(configs.differences([saved, self._config]))

    def _compare_configs(self, saved: dict[str, Any] | None, config: dict[str, Any]) -> None:
        if saved not in (None, config):
            self._resume_status.possible_cause = "the config has changed"
        old_config = self._config_of_later_steps() or saved
        if old_config is None or not self._scope.resumed_from:
            return
        changes = configs.differences([old_config, config])
        if not changes:
            return
        self._attempt["config_changes"] = changes
        if self._scope.notes.get(notes.BRANCH_STEP) == self._first_step:
            return  # All the steps so far are another run's.
        for change in _described(changes):
            logger.warning("fnhooks: %s", change)

    @functools.cached_property
    def _earlier_record(self) -> dict[str, Any]:
        """What this run's earlier attempts have recorded, or an empty dict.

        A file that is not this run's record is renamed, so that it is not overwritten.
        """
        if not self._path.exists():
            return {}
        try:
            record = read_record(self._path)
        except ValueError as error:
            kept = folders.rename_to_numbered(self._path)
            warn(f"{self._path} is no record of a run in UTF-8, and is now {kept.name}: {error}")
            return {}
        if record is None or not self._is_of_this_run(record):
            folders.set_aside(self._path)
            return {}
        self._mask_record(record)
        if self._begins_again_with_other_config(record):
            kept = folders.rename_to_numbered(self._path)
            logger.info("fnhooks: the config is another, so the old record is now %s", kept)
            return {}
        mark_as_killed(record["attempts"])
        return record

    def _mask_record(self, record: dict[str, Any]) -> None:
        """Mask what only the script's config shows to be secret."""
        record["config"] = self._masked(record["config"])
        leaves = configs.flatten(self._config or {})
        masks = {key: [value, value] for key, value in leaves}
        for attempt in record["attempts"]:
            if "config_changes" in attempt:
                attempt["config_changes"] = configs.masked_like(attempt["config_changes"], masks)

    def _begins_again_with_other_config(self, record: dict[str, Any]) -> bool:
        """Whether the record is of attempts that left no checkpoint, and had another config."""
        if self._first_step is None or record.get("run_id") == self._scope.run_id:
            return False
        # A branch shows its parent's config until it has taken a step.
        inherited = self._scope.notes.get(notes.CONFIG)
        return record["config"] not in (None, self._config, inherited)

    def _is_of_this_run(self, record: dict[str, Any]) -> bool:
        if record.get("run_id") == self._scope.run_id:
            return True
        if not self._scope.resume:
            return False
        if self._first_step is None:  # The attempt has failed before it could learn its run's id.
            return True
        # A job that is killed before its first checkpoint begins again, under a new id.
        first_steps = [attempt.get("first_step") for attempt in record["attempts"]]
        all_began_here = all(step in (None, self._first_step) for step in first_steps)
        return all_began_here and record["status"] != "ended"

    def write_outcome(self, error: BaseException | None) -> None:
        """Write the record with the way in which this attempt has stopped."""
        state = self._scope.state
        if self._first_step is None and (isinstance(error, FileExistsError) or has_ended(state)):
            return  # The folder is another run's.
        if error is not None or not state.stop_reason:
            self._attempt["status"] = "failed"
        elif state.paused:
            self._attempt["status"] = "paused"
        else:
            self._attempt["status"] = "ended"
        if error is not None:
            self._attempt["error"] = _describe_error(error)
        self.write(state)

    @contextlib.contextmanager
    def recording_late_failure(self) -> Iterator[None]:
        """Correct a good outcome if an error comes after it was written."""
        try:
            yield
        except Exception as error:
            if self._attempt["status"] in ("paused", "ended"):
                self.write_outcome(error)
            raise

    def write(self, state: State) -> None:
        with self.warn_instead_of(Exception):
            earlier = self._earlier_record
            attempt = self._attempt_entry(state)
            # These two keys are named here so that they come first in the file.
            record: dict[str, Any] = {"format": 1, "status": None, **earlier}
            # An attempt that fails before its start knows less than the earlier record does.
            if self._first_step is not None or not earlier:
                record.update(self._run_entries(state))
            record["status"] = attempt["status"]
            record["attempts"] = [*earlier.get("attempts", ()), attempt]
            for key in ("stop_reason", "attempts"):
                record[key] = masked(record.get(key), known_secrets)
            content = json.dumps(record, indent=2).encode() + b"\n"
            stores.write_atomically(self._path, lambda file: file.write(content))

    def _run_entries(self, state: State) -> dict[str, Any]:
        scalars = {name: value for name, value in state.metrics.items() if is_scalar(value)}
        with contextlib.suppress(RuntimeError):  # The error to record may be that of the device.
            scalars = metrics.to_host(scalars)
        numbers = {name: value for name, value in scalars.items() if not hasattr(value, "dtype")}
        best_values = {name: best._asdict() for name, best in state.best.items()}
        return {
            "run_id": self._scope.run_id,
            "step": state.step,
            "max_steps": state.max_steps,
            "expected_steps": expected_steps(state),
            "stop_reason": state.stop_reason,
            "seconds": round(state.timing.elapsed, 3),
            "best": configs.to_json_value(best_values),
            "metrics": configs.to_json_value(numbers),
            "config": self._config_of_results(),
        }

    def _attempt_entry(self, state: State) -> dict[str, Any]:
        has_started = self._first_step is not None
        return {
            **self._attempt,
            "updated": _now(),
            "first_step": self._first_step,
            "last_step": state.step if has_started else None,
            "stop_reason": state.stop_reason if has_started else None,
            "verdict": self._resume_outcome(),
        }

    def _resume_outcome(self) -> str | None:
        """What is known so far of whether the resume is exact. None if there was no resume."""
        if not self._scope.resumed_from:
            return None
        so_far = "inexact" if self._resume_status.warned else "not verified"
        return self._resume_status.outcome or so_far


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


def _describe_error(error: BaseException) -> str:
    """The error's type, message and notes. A traceback would show lines of the user's script."""
    text = "".join(traceback.format_exception_only(error)).strip()
    return scrubbed(text)[:_MAX_ERROR_LENGTH]


def _current_commit() -> dict[str, Any] | None:
    """The script's `commit`, and whether tracked files are `dirty`. None if git gives no answer."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    # For an installed program, such as pytest, the user's code is in the current folder.
    is_own_script = script.is_file() and not script.is_relative_to(sys.prefix)
    try:
        status = subprocess.check_output(
            ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "-uno"],
            cwd=script.resolve().parent if is_own_script else None,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            timeout=_GIT_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return None
    head = re.match(rb"# branch\.oid ([0-9a-f]+)", status)
    if head is None:  # Nothing has been committed yet.
        return None
    is_dirty = any(not line.startswith(b"#") for line in status.splitlines())
    return {"commit": head[1].decode(), "dirty": is_dirty}


def _described(changes: Mapping[str, Any]) -> list[str]:
    return [
        f"the config's {key} was {describe(old)}, and is now {describe(new)}"
        for key, (old, new) in changes.items()
    ]
