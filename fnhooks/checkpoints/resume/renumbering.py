"""Finding what a hook has stored, after hooks of its kind were added, removed or reordered.

Hooks that want the same key get `key`, `key#2` and so on, in their order. So a checkpoint also
describes the owner of each key, and a resume gives each entry to the hook that is most like it.
"""

from __future__ import annotations

import difflib
import itertools
import re
from collections.abc import Mapping
from typing import Any

from toolz import groupby

from fnhooks.engine import notes


def best_matches(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """Pair old keys with new ones, the most alike descriptions first.

    They need not be equal, since a description may hold a file's path, and the folder may be moved.
    """

    def likeness(pair: tuple[str, str]) -> tuple[float, bool]:
        old_key, new_key = pair
        matcher = difflib.SequenceMatcher(None, old[old_key], new[new_key], autojunk=False)
        return matcher.ratio(), old_key == new_key

    matches: dict[str, str] = {}
    for old_key, new_key in sorted(itertools.product(old, new), key=likeness, reverse=True):
        if old_key not in matches and new_key not in matches.values():
            matches[old_key] = new_key
    return matches


def renumber(saved: dict[str, Any], owners: Mapping[str, str]) -> None:
    """Change the keys of a checkpoint's memory and notes to those that their owners have now."""
    saved_owners = saved["notes"].get(notes.KEY_OWNERS, {})
    keys_now = groupby(_without_number, owners)
    renames: dict[str, str | None] = {}  # From an old key to the new one, or to None to drop it.
    for family, old_keys in groupby(_without_number, saved_owners).items():
        new_keys = keys_now.get(family, [])
        if len(old_keys) == len(new_keys) == 1:
            continue
        old = {key: saved_owners[key] for key in old_keys}
        new = {key: owners[key] for key in new_keys}
        # Drop what is stored under today's keys, unless a match moves it to another.
        renames |= dict.fromkeys(new_keys)
        renames |= best_matches(old, new)
    if not renames:
        return
    saved["notes"] = _renamed(saved["notes"], renames)
    for part in (saved, *saved["ranks"]):
        if "memory" in part:
            part["memory"] = _renamed(part["memory"], renames)


def _without_number(key: str) -> str:
    return re.sub(r"#\d+$", "", key)


def _renamed(entries: Mapping[str, Any], renames: Mapping[str, str | None]) -> dict[str, Any]:
    pairs = [(renames.get(key, key), value) for key, value in entries.items()]
    return {key: value for key, value in pairs if key is not None}
