"""Reading a JSON Lines log."""

from __future__ import annotations

import codecs
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnhooks.base import arguments
from fnhooks.base.messages import warn

Row = dict[str, Any]


def lines(path: Path) -> Iterator[tuple[str, Row | None]]:
    """Each line that is not blank, with its row if it is one, however an editor saved the file."""
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape") as file:
        yield from ((line, _row(line)) for line in file if line.strip())


def _row(line: str) -> Row | None:
    try:
        row = json.loads(line)
        return {**row, "step": arguments.whole("step", float(row["step"]), minimum=0)}
    except (ValueError, TypeError, KeyError):
        return None


def whole_lines(path: Path) -> Iterator[tuple[str, Row | None]]:
    """All but a last line that a kill has torn. Any other that is no row is the user's."""
    then_nothing = itertools.chain(lines(path), [("", None)])
    for (line, row), (after, _) in itertools.pairwise(then_nothing):
        if row or after or not line.startswith(("{", "\0")) or line.rstrip().endswith("}"):
            yield line, row


def check_form(path: Path) -> None:
    """Refuse a log whose rows have been saved in another form than one a line."""
    first, rows, lost = "", 0, []
    for line, row in whole_lines(path):
        first, rows = first or line.lstrip(), rows + bool(row)
        if not row and not line.lstrip().startswith(("#", "//")) and '"step"' in line.lower():
            lost.append(line.strip())
    if lost and (not rows or first.startswith("[")):
        raise ValueError(
            f'{path} must be JSON Lines, with one object a line that has a "step", but it holds '
            f"{lost[0][:60]!r}. If it is one JSON array or is indented, save it as lines again "
            "(with pandas: to_json(orient='records', lines=True)), or move it away"
        )
    if lost:
        warn(f"{path} has {len(lost)} line(s) that are no rows, such as {lost[0][:60]!r}")
