"""What a folder tells of its run: by its record, or else by its files. It only reads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fnhooks.reports import configs, record
from fnhooks.storage import folders, locks, stores
from fnhooks.storage.stores import Location

_FIELDS = ("status", "step", "max_steps", "stop_reason", "seconds", "config")


def summary(folder: Location) -> dict[str, Any]:
    """In the form of a record, with the `folder` and its `files`."""
    names = sorted(name for name in stores.names(folder) if not name.startswith("."))
    found = _stored(folder, names)
    if found["status"] in ("running", "unknown") and isinstance(folder, Path):
        if is_live := locks.is_held(folder):
            found["status"] = "running"
        elif is_live is False:
            found = _stored(folder, names)  # It may have ended just now.
            for one in [found, *found["attempts"]]:
                if one.get("status") in ("running", "unknown"):
                    one["status"] = "killed"
    return {"folder": str(folder)} | dict.fromkeys(_FIELDS) | found | {"files": names}


def _stored(folder: Location, names: list[str]) -> dict[str, Any]:
    own, fault = None, f"it has no {record.NAME} and no checkpoint that can be read"
    if record.NAME in names:
        try:
            own = record.read(folder / record.NAME)
        except ValueError as error:
            fault = f"its {record.NAME} is no record of a run: {error}"
    saved = folders.newest_header(folder)
    if own and (not saved or saved["step"] <= own["step"] or own["status"] == "running"):
        return own
    if not saved:
        raise FileNotFoundError(f"there is no run in {folder}: {fault}")
    stopped = "paused" if saved["paused"] else "ended"
    numbers = {k: v for k, v in saved["metrics"].items() if isinstance(v, int | float)}
    return {key: saved.get(key) for key in ("run_id", *_FIELDS)} | {
        "status": stopped if saved["stop_reason"] else "unknown",
        "seconds": saved["timing"]["elapsed"],
        "best": configs.plain(saved["best"]),
        "metrics": configs.plain(numbers),
        "attempts": own["attempts"] if own else [],
    }
