"""Reading a JSON Lines log."""

from __future__ import annotations

import codecs
import itertools
import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fnhooks.base import arguments
from fnhooks.base.messages import warn
from fnhooks.storage import folders, stores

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


def _encoded(row: Row) -> bytes:
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite, allow_nan=False).encode() + b"\n"


class Writer:
    """It holds no file open, so whatever people do to the log, the next row goes to its path."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.last: Row = {}
        self.last_at = self.end = 0  # Where the last row begins, and where the next one will.
        self.stamp: object = None  # What the file looked like after the last write.
        self.earlier_logs = 0
        self._make()
        path.open("r+b").close()  # An unwritable log is found now.

    def _make(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.open("ab").close()

    def note(self) -> dict[str, Any]:
        """What a checkpoint keeps, to know this log again. Rows have no column for their run."""
        return {"path": str(self.path), "last": self.last, "earlier_logs": self.earlier_logs}

    def start(self, step: int, kept: int, claim: str, note: Mapping[str, Any] | None) -> None:
        """Keep the rows up to `kept`, but never destroy those of another run.

        `claim` is what the run knows: that it has written "nothing" here, that it "wrote" here,
        or that it "forks" from a run that did, whose later rows must then stay. One that "branches"
        forks from a run that may yet go on.
        """
        branches, claim = claim == "branches", claim.replace("branches", "forks")
        if claim != "nothing" or step:
            check_form(self.path)
        rows, source = _by_step(self.path), None
        if note and note["earlier_logs"] < folders.set_aside_count(self.path):
            # Another run has had this path since, and has set this one's log aside.
            own = folders.numbered_path(self.path, note["earlier_logs"] + 1)
            source = own if _holds(_by_step(own), note["last"]) else None
            claim = "forks" if not source and _holds(rows, note["last"]) else "nothing"
        elif note and not _holds(rows, note["last"]):
            # People may have removed the row, but hardly from the middle of the log.
            at = note["last"].get("step", -1)
            elsewhere = note["path"] != str(self.path) and claim == "forks"
            if elsewhere or min(rows, default=math.inf) <= at <= max(rows):
                claim = "nothing"
        if claim == "nothing" and self.path.stat().st_size:
            folders.set_aside(self.path)
        elif claim == "forks" and max(rows, default=-1) > step:
            source = folders.set_aside(self.path)
        elif claim == "forks" and branches and rows:
            # By this copy, the parent will know that the rows which follow are not its own.
            number = folders.set_aside_count(self.path) + 1
            shutil.copyfile(self.path, folders.numbered_path(self.path, number))
        if source:
            shutil.copyfile(source, self.path)
        self.earlier_logs = folders.set_aside_count(self.path)
        self._cut_back(kept)

    def _cut_back(self, step: float) -> None:
        self._make()

        def kept() -> Iterator[tuple[bytes, Row | None]]:
            for line, row in whole_lines(self.path):
                if row is None or row["step"] <= step:
                    yield line.rstrip().encode(errors="surrogateescape") + b"\n", row

        self.last, self.last_at, self.end = {}, 0, 0
        with self.path.open("rb") as file:
            unchanged = True
            for line, row in kept():
                self.last, self.last_at, self.end = row or {}, self.end, self.end + len(line)
                unchanged = unchanged and file.read(len(line)) == line
        if unchanged:
            os.truncate(self.path, self.end)
        else:
            stores.replace(
                self.path.resolve(), lambda new: new.writelines(text for text, _ in kept())
            )
        self.stamp = self._stamp()

    def _stamp(self) -> object:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def write(self, row: Row, repeated: bool) -> None:
        if self._stamp() != self.stamp:  # Someone has edited it, or a write failed halfway.
            self._cut_back(math.inf)
        at = self.end
        if self.last.get("step") == row["step"]:
            row, at = self.last | row | (self.last if repeated else {}), self.last_at
        line = _encoded(row)
        with self.path.open("r+b") as file:
            file.seek(at)
            file.write(line)
            file.truncate()
        self.last, self.last_at, self.end, self.stamp = row, at, at + len(line), self._stamp()


def _by_step(path: Path) -> dict[int, Row]:
    return {row["step"]: row for _, row in lines(path) if row}


def _holds(rows: Mapping[int, Row], noted: Row) -> bool:
    """Whether the row that was written is there, though a program may have rounded it since."""
    if (found := rows.get(noted.get("step", -1))) is None:
        return False
    pairs = ((value, found.get(name)) for name, value in noted.items())
    numbers = (
        (a, b) for a, b in pairs if isinstance(a, int | float) and isinstance(b, int | float)
    )
    return all(math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-9) for a, b in numbers if a == a)
