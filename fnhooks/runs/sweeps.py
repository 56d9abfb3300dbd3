"""Finding the runs under a folder, for `python -m fnhooks`. Nothing here writes."""

from __future__ import annotations

import collections
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks.runs.record import RECORD_NAME
from fnhooks.runs.summaries import summary
from fnhooks.checkpoints.storage import folders
from fnhooks.checkpoints.storage import stores
from fnhooks.checkpoints.storage.stores import Location

# The names that lead from the folder that is searched to a folder under it.
Parts: TypeAlias = tuple[str, ...]
OnError: TypeAlias = Callable[[Exception], None]


def find_runs(root: Location, on_error: OnError) -> dict[Parts, dict[str, Any]]:
    """The summary of `root` if it is a run, and else those of the runs under it, sorted by path.

    What cannot be read goes to `on_error`, and the search goes on.
    """
    runs: dict[Parts, dict[str, Any]] = {}
    for parts, folder in _walk(root, on_error):
        try:
            if not _holds_a_run(folder):
                continue
            run = summary(folder)
        except (OSError, ValueError) as error:
            on_error(error)
            continue
        if not parts:
            return {parts: run}
        if not _is_part_of_outer_run(run, parts, runs):
            runs[parts] = run
    return dict(sorted(runs.items()))


def _walk(root: Location, on_error: OnError) -> Iterator[tuple[Parts, Location]]:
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
            on_error(error)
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
    visible = [name for name in names if not name.startswith(".")]
    return sorted(name for name in visible if folders.owner_of(name) is None)


def _holds_a_run(folder: Location) -> bool:
    names = stores.list_names(folder)
    if any(folders.step_in_name(folder / name) is not None for name in names):
        return True
    return RECORD_NAME in names and not _is_of_another_tool(folder / RECORD_NAME)


def _is_of_another_tool(path: Location) -> bool:
    """Other tools write a `run.json` too. One that is no JSON at all may be a damaged record."""
    with path.open("rb") as file:
        try:
            content = json.loads(file.read())
        except ValueError:
            return False
    is_ours = isinstance(content, dict) and ("attempts" in content or "best" in content)
    return not is_ours


def _is_part_of_outer_run(
    run: dict[str, Any], parts: Parts, runs: dict[Parts, dict[str, Any]]
) -> bool:
    """Whether the folder only holds checkpoints of a run that was found in a folder around it."""
    if RECORD_NAME in run["files"]:
        return False
    outer_folders = [parts[:length] for length in range(len(parts))]
    outer_run_ids = [runs[outer]["run_id"] for outer in outer_folders if outer in runs]
    return run["run_id"] in outer_run_ids
