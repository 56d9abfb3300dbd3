"""`run_record`: the file in which a run explains itself."""

from __future__ import annotations

import contextlib
import datetime
import importlib.metadata
import json
import platform
import re
import subprocess
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fnhooks import metrics
from fnhooks.base import arguments, notes
from fnhooks.base.kinds import is_scalar
from fnhooks.base.messages import describe
from fnhooks.combinators import chain, declare
from fnhooks.context import context_of
from fnhooks.current import warn_once
from fnhooks.reports import configs
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.storage import folders, stores
from fnhooks.storage.stores import Location
from fnhooks.tree.spec import factory

NAME = "run.json"


@factory
def run_record(folder: arguments.PathLike, config: Any = None) -> Hook:
    """Keep the run's config, status, best values and attempts in `run.json`.

    Rank 0 writes it at the start, at each save and on every way out, whatever the trigger. A
    failure to write it only warns. `python -m fnhooks FOLDER...` prints a table of such runs.

    Args:
        folder: A path or a URL, usually that of the checkpoints.
        config: A mapping, a `Namespace`, or an instance of a dataclass or an attrs class. What JSON
            cannot hold becomes text. It also goes into checkpoints and best files, as `config`. A
            resume warns once of the keys that differ, and goes on with this one.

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
        with contextlib.ExitStack() as stack:
            if scope.is_main:
                recorder = _Recorder(scope, path / NAME, configs.plain(config))
                with recorder.tolerating(OSError):
                    stack.enter_context(context_of(scope).folders.owned(path))
                # Once before a signal takes its course, and again if closing another hook fails.
                stack.push(recorder.close)
                scope.close_last(recorder.failing_late())
                scope.on_start(recorder.start)
                context_of(scope).before_save.append(recorder.write)
            yield chain()

    return declare(managed(open, key=f"run_record:{stores.identity(path)}"), stops=False)


def read(path: Location) -> dict[str, Any]:
    """Raises `ValueError` for a file that is no record."""
    with path.open("rb") as file:
        record = json.loads(file.read())
    kinds = {"status": str, "step": int, "best": dict, "config": dict | None, "attempts": list}
    for key, kind in kinds.items():
        if not isinstance(record, dict) or not isinstance(record.get(key, ()), kind):
            raise ValueError(f"its {key!r} is missing, or of another kind")
    if not all(isinstance(one, dict) for one in [*record["attempts"], *record["best"].values()]):
        raise ValueError("its 'attempts' and 'best' must hold objects")
    return record  # type: ignore[no-any-return]


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


class _Recorder:
    def __init__(self, scope: Scope, path: Location, config: dict[str, Any] | None) -> None:
        self.scope, self.path, self.config = scope, path, config
        self.verdict = context_of(scope).resume_status
        self.earlier: dict[str, Any] | None = None  # What this run has recorded before, once read.
        self.first_step: int | None = None  # From the start on.
        self.attempt: dict[str, Any] = {"started": _now(), "status": "running", "error": None}
        self.attempt |= {"versions": versions(), "git": git()}

    @contextlib.contextmanager
    def tolerating(self, kind: type[Exception] = Exception) -> Iterator[None]:
        try:
            yield
        except kind as error:
            warn_once(self, f"cannot write the record {self.path}: {error}; training goes on")

    def start(self, state: State) -> None:
        self.first_step, then = state.step, self.scope.notes.get(notes.CONFIG)
        if None not in (then, self.config) and then != self.config:
            self.verdict.reason_not_verified = "the config has changed"
        with self.tolerating():
            # It is newer than the checkpoint's if an attempt was cut before it saved.
            if (earlier := self._earlier()) and earlier["step"] >= state.step:
                then = earlier["config"] or then
        if self.config is None:
            self.config = then
        elif then is not None and self.scope.resumed_from:
            self._compare(then, self.config)
        if self.config is not None:
            self.scope.notes[notes.CONFIG] = self.config
        self.write(state.evolve(stop_reason=None))

    def _compare(self, then: dict[str, Any], now: dict[str, Any]) -> None:
        if changes := configs.differing([then, now]):
            self.attempt["config_changes"] = changes
            listed = (f"{k}: was {describe(a)}, is {describe(b)}" for k, (a, b) in changes.items())
            warn_once(
                notes.CONFIG,
                f"the config differs from that of the run which is resumed: {'; '.join(listed)}. "
                "The script's is recorded from here on. If this is a new run, give it a new folder",
            )

    def _earlier(self) -> dict[str, Any]:
        """A file that is not this run's record is set aside."""
        if self.earlier is None:
            found = {}
            if self.path.exists():
                with contextlib.suppress(ValueError):
                    found = read(self.path)
                if not (found and self._is_mine(found)):
                    found = {}
                    folders.set_aside(self.path)
            for attempt in found.get("attempts", ()):
                if attempt.get("status") == "running":
                    attempt["status"] = "killed"
            self.earlier = found
        return self.earlier

    def _is_mine(self, record: dict[str, Any]) -> bool:
        if record.get("run_id") == self.scope.run_id:
            return True
        # A job that is cut before its first checkpoint begins again, under a new id.
        began = [attempt.get("first_step") for attempt in record["attempts"]]
        again = record["status"] != "ended" and all(s in (None, self.first_step) for s in began)
        return bool(self.scope.resume) and (again or self.first_step is None)

    def close(self, kind: object, error: BaseException | None, traceback: object) -> None:
        state = self.scope.state
        if self.first_step is None and isinstance(error, FileExistsError):
            return  # The folder is another run's.
        stopped = "paused" if state.paused else "ended"
        self.attempt["status"] = stopped if state.stop_reason and error is None else "failed"
        self.attempt["error"] = None if error is None else _summary(error)
        self.write(state)

    @contextlib.contextmanager
    def failing_late(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.attempt["status"] in ("paused", "ended"):
                self.close(None, error, None)
            raise

    def write(self, state: State) -> None:
        with self.tolerating():
            earlier, attempt = self._earlier(), self._attempt(state)
            # An attempt that fails before its start knows less than the record does.
            figures = {} if earlier and self.first_step is None else self._figures(state)
            record = {"format": 1, "status": None} | earlier | figures
            record["status"] = attempt["status"]
            record["attempts"] = [*earlier.get("attempts", ()), attempt]
            content = json.dumps(record, indent=2).encode() + b"\n"
            stores.replace(self.path, lambda file: file.write(content))

    def _figures(self, state: State) -> dict[str, Any]:
        numbers = {name: value for name, value in state.metrics.items() if is_scalar(value)}
        with contextlib.suppress(RuntimeError):  # The error to record may be that of the device.
            numbers = metrics.to_host(numbers)
        return {
            "run_id": self.scope.run_id,
            "step": state.step,
            "max_steps": state.max_steps,
            "stop_reason": state.stop_reason,
            "seconds": round(state.timing.elapsed, 3),
            "best": configs.plain({name: best._asdict() for name, best in state.best.items()}),
            "metrics": configs.plain({k: v for k, v in numbers.items() if not hasattr(v, "dtype")}),
            "config": self.config,
        }

    def _attempt(self, state: State) -> dict[str, Any]:
        started, verdict = self.first_step is not None, None
        if self.scope.resumed_from:
            verdict = self.verdict.outcome or ("inexact" if self.verdict.warned else "not verified")
        return self.attempt | {
            "updated": _now(),
            "first_step": self.first_step,
            "last_step": state.step if started else None,
            "stop_reason": state.stop_reason if started else None,
            "verdict": verdict,
        }


def _summary(error: BaseException) -> str:
    """Its type, message and notes. A traceback would show lines of the script."""
    return configs.text("".join(traceback.format_exception_only(error)).strip()[:2000])


_GIT_STATUS = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["fnhooks"] = importlib.metadata.version("fnhooks")
    return found


def git() -> dict[str, Any] | None:
    """Of the script's folder. Where an installed program runs the code, of the current one."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    is_users = script.is_file() and not script.is_relative_to(sys.prefix)
    try:
        status = subprocess.run(
            _GIT_STATUS.split(),
            cwd=script.resolve().parent if is_users else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    commit = re.match(rb"# branch\.oid ([0-9a-f]+)\n", status)
    dirty = any(not line.startswith(b"#") for line in status.splitlines())
    return {"commit": commit[1].decode(), "dirty": dirty} if commit else None
