"""Reading the runs under a folder. Nothing here writes.

A run is read from its `run.json`. Only if there is none, or a checkpoint is newer, is the header of
that checkpoint read. No weights are loaded.
"""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks.checkpoints.storage import folders, stores
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.engine import arguments
from fnhooks.engine.messages import masked
from fnhooks.runs import configs

RECORD_NAME = "run.json"

Run: TypeAlias = dict[str, Any]  # In the form of a `run.json`.
Parts: TypeAlias = tuple[str, ...]  # The names that lead from the searched folder to one under it.

# The keys without which a file is no record, with their types.
_REQUIRED_KEYS = {"status": str, "step": int, "best": dict, "config": dict | None, "attempts": list}
# Every run that is found has these keys, if only with None.
_FIELDS = ("run_id", "step", "max_steps", "expected_steps", "stop_reason", "seconds", "config")
_MAY_BE_RUNNING = ("running", "unknown")
_MAX_RECORD_DEPTH = arguments.MAX_DEPTH + 5  # An attempt holds parts of configs.


def read_record(path: Location) -> Run | None:
    """Read a `run.json`, with secrets masked. None is another tool's, and damage a `ValueError`."""
    if not path.is_file():
        raise ValueError("it is no plain file")
    try:
        with path.open("rb") as file:
            record = json.loads(file.read().decode("utf-8-sig"))
        is_too_deep = _depth(record) > _MAX_RECORD_DEPTH
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise ValueError(f"it is nested more than {arguments.MAX_DEPTH} levels deep")
    is_ours = isinstance(record, dict) and ("attempts" in record or "best" in record)
    if not is_ours:
        return None
    for key, expected_type in _REQUIRED_KEYS.items():
        if key not in record or not isinstance(record[key], expected_type):
            raise ValueError(f"its {key!r} is missing, or has the wrong type")
    entries = [*record["attempts"], *record["best"].values()]
    if not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("its 'attempts' and 'best' must hold objects")
    return dict(masked(record))


def _depth(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def find_runs(root: Location, errors: list[Exception]) -> dict[Parts, Run]:
    """The run in `root`, or else the runs under it, sorted by path. Each has the key `files` too.

    What cannot be read is added to `errors`, and the search goes on.
    """
    runs: dict[Parts, Run] = {}
    for parts, folder in _walk(root, errors):
        try:
            run = _run_in(folder)
        except (OSError, ValueError) as error:
            errors.append(error)
            continue
        except (LookupError, TypeError, AttributeError, RecursionError) as error:
            errors.append(ValueError(f"the checkpoint in {folder} is damaged: {error!r}"))
            continue
        if run is None:
            continue
        if not parts:
            return {parts: run}
        if not _is_part_of_outer_run(run, parts, runs):
            runs[parts] = run
    return dict(sorted(runs.items()))


def _walk(root: Location, errors: list[Exception]) -> Iterator[tuple[Parts, Location]]:
    """Yield `root` and each folder under it once. Links come last, so real names are preferred."""
    pending: collections.deque[tuple[Parts, Location]] = collections.deque([((), root)])
    # A link to a folder above the root would lead out of the sweep.
    seen = set(map(str, root.resolve().parents)) if isinstance(root, Path) else set()
    while pending:
        parts, folder = pending.popleft()
        identity = stores.identity(folder)
        if identity in seen:
            continue
        seen.add(identity)
        try:
            names = _subfolder_names(folder)
        except OSError as error:
            errors.append(error)
            continue
        yield parts, folder
        for name in reversed(names):
            child = folder / name
            entry = ((*parts, name), child)
            if child.is_symlink():
                pending.append(entry)
            else:
                pending.appendleft(entry)


def _subfolder_names(folder: Location) -> list[str]:
    """Hidden folders and those of a checkpoint's shards are left out."""
    if isinstance(folder, Path):
        names = [name for name in stores.list_names(folder) if os.path.isdir(folder / name)]
    else:
        names = folder.folder_names()
    return sorted(
        name for name in names if not name.startswith(".") and folders.owner_of(name) is None
    )


def _is_part_of_outer_run(run: Run, parts: Parts, runs: dict[Parts, Run]) -> bool:
    """Whether the folder only holds checkpoints of a run that was found in a folder around it."""
    if RECORD_NAME in run["files"]:
        return False
    outer_folders = [parts[:length] for length in range(len(parts))]
    return any(runs[outer]["run_id"] == run["run_id"] for outer in outer_folders if outer in runs)


def _run_in(folder: Location) -> Run | None:
    file_names = sorted(name for name in stores.list_names(folder) if not name.startswith("."))
    run = _read_run(folder, file_names)
    if run and run["status"] in _MAY_BE_RUNNING and isinstance(folder, Path):
        # A killed run cannot say so, but a live one holds the folder's lock.
        is_locked = stores.is_locked(folder)  # None if that cannot be told.
        if is_locked:
            run["status"] = "running"
        elif is_locked is False:
            run = _read_run(folder, file_names) or run  # It may have ended just now.
            mark_as_killed([run, *run["attempts"]])
    return run and {**dict.fromkeys(_FIELDS), **run, "files": file_names}


def mark_as_killed(runs_or_attempts: Iterable[dict[str, Any]]) -> None:
    """Correct the status of those that never said how they stopped."""
    for entry in runs_or_attempts:
        if entry.get("status") in _MAY_BE_RUNNING:
            entry["status"] = "killed"


def _read_run(folder: Location, file_names: list[str]) -> Run | None:
    """None if the folder has neither a record nor a checkpoint."""
    record = None
    problem = None
    if RECORD_NAME in file_names:
        try:
            record = read_record(folder / RECORD_NAME)
        except (OSError, ValueError) as error:
            problem = f"its {RECORD_NAME} is no record of a run in UTF-8: {error}"
    steps = folders.checkpoints(folder)
    if record and (record["status"] == "running" or record["step"] >= max(steps, default=0)):
        return record
    header = folders.newest_header(folder) if steps else None
    if header and (record is None or header["step"] > record["step"]):
        return _from_checkpoint(header, record["attempts"] if record else [])
    if record is None and (problem or steps):
        cause = problem or f"it has no {RECORD_NAME} and no checkpoint that can be read"
        raise ValueError(f"there is no run in {folder}: {cause}")
    return record


def _from_checkpoint(header: Mapping[str, Any], attempts: list[Any]) -> Run:
    if not header["stop_reason"]:
        status = "unknown"
    elif header["paused"]:
        status = "paused"
    else:
        status = "ended"
    numbers = {
        name: value for name, value in header["metrics"].items() if isinstance(value, int | float)
    }
    fields: Run = masked({key: header.get(key) for key in _FIELDS})
    return fields | {
        "status": status,
        "seconds": header["timing"]["elapsed"],
        "best": configs.to_json_value(header["best"]),
        "metrics": configs.to_json_value(numbers),
        "attempts": attempts,
    }
