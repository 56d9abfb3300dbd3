"""Summing up the run in a folder, for `python -m fnhooks`. Nothing here writes.

The summary comes from the folder's `run.json`. If there is none, or it is out of date, it comes
from the header of the newest checkpoint, so no weights are loaded.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fnhooks.runs import configs
from fnhooks.runs.record import RECORD_NAME
from fnhooks.runs.record import read_record
from fnhooks.checkpoints.storage import folders
from fnhooks.checkpoints.storage import locks
from fnhooks.checkpoints.storage import stores
from fnhooks.checkpoints.storage.stores import Location

# Every summary has these keys, if only with None.
_FIELDS = ("status", "step", "max_steps", "expected_steps", "stop_reason", "seconds", "config")
_MAY_BE_RUNNING = ("running", "unknown")


def summary(folder: Location) -> dict[str, Any]:
    """The run in the form of a `run.json`, with the keys `folder` and `files` added."""
    file_names = sorted(name for name in stores.list_names(folder) if not name.startswith("."))
    run = _read_run(folder, file_names)
    if run["status"] in _MAY_BE_RUNNING and isinstance(folder, Path):
        # A killed run cannot say so, but a live one holds the folder's lock.
        is_locked = locks.is_locked(folder)  # None if that cannot be told.
        if is_locked:
            run["status"] = "running"
        elif is_locked is False:
            run = _read_run(folder, file_names)  # The run may have ended just now.
            _mark_as_killed(run)
    return {"folder": str(folder), **dict.fromkeys(_FIELDS), **run, "files": file_names}


def _mark_as_killed(run: dict[str, Any]) -> None:
    for run_or_attempt in [run, *run["attempts"]]:
        if run_or_attempt.get("status") in _MAY_BE_RUNNING:
            run_or_attempt["status"] = "killed"


def _read_run(folder: Location, file_names: list[str]) -> dict[str, Any]:
    record = None
    problem = f"it has no {RECORD_NAME} and no checkpoint that can be read"
    if RECORD_NAME in file_names:
        try:
            record = read_record(folder / RECORD_NAME)
        except ValueError as error:
            problem = f"its {RECORD_NAME} is no record of a run: {error}"
    header = folders.newest_header(folder)
    if not header:
        if record is None:
            raise FileNotFoundError(f"there is no run in {folder}: {problem}")
        return record
    if record is None:
        return _from_checkpoint(header, attempts=[])
    record_is_current = header["step"] <= record["step"] or record["status"] == "running"
    if record_is_current:
        return record
    return _from_checkpoint(header, record["attempts"])


def _from_checkpoint(header: Mapping[str, Any], attempts: list[Any]) -> dict[str, Any]:
    if not header["stop_reason"]:
        status = "unknown"
    elif header["paused"]:
        status = "paused"
    else:
        status = "ended"
    numbers = {
        name: value for name, value in header["metrics"].items() if isinstance(value, int | float)
    }
    run = {key: header.get(key) for key in ("run_id", *_FIELDS)}
    run["status"] = status
    run["seconds"] = header["timing"]["elapsed"]
    run["best"] = configs.to_json_value(header["best"])
    run["metrics"] = configs.to_json_value(numbers)
    run["attempts"] = attempts
    return run
