"""Reading and writing a JSON Lines log, which has one row of metrics on each line.

A resume cuts the file back to its checkpoint, so that each step is in it once. But it must never
destroy the rows of another run, and a row does not say which run wrote it. So a checkpoint keeps a
note with its first and last rows, by which the run knows its log again. Any other log at the
path is set aside, which means that it is renamed with a number.

Say run A saves at step 200, and then a new run B starts with the same path. B sets A's log aside.
When A is resumed, it sees that one more log has been set aside than its note says, and finds its
last row in that one. So it sets B's log aside, copies its own back, and cuts that to step 200.

People also edit logs, even during a run. Their comments and line endings are tolerated.
"""

from __future__ import annotations

import codecs
import contextlib
import enum
import json
import math
import os
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from fnhooks.checkpoints.storage import folders, stores
from fnhooks.engine import arguments
from fnhooks.engine.messages import warn

Row: TypeAlias = dict[str, Any]
_ARRAY_OR_INDENTED = re.compile(rb'\s*(\[\s*\{\s*"|\{\s*\n\s+")')


class WrittenBy(enum.Enum):
    """Who wrote the rows that a run finds at its log's path when it starts."""

    # The run has written nothing here. Whatever is there is set aside.
    UNRELATED_RUN = enum.auto()
    # The run is being resumed. Its rows after the checkpoint are deleted.
    THIS_RUN = enum.auto()
    # The run goes on from another one's state. If that one has later rows, a copy keeps them.
    PARENT_RUN = enum.auto()
    # The run is a branch of one that may be resumed too. So a copy is kept in any case.
    PARENT_THAT_MAY_GO_ON = enum.auto()


class JsonLinesWriter:
    """Writes a log. No file is held open, so whatever people do, the next row goes to `path`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reservation = path.with_name(f".{path.name}.reserved")
        self._first_row: Row = {}
        self._last_row: Row = {}  # The last one in the file.
        self._latest_row: Row = {}  # The same, unless its write has failed.
        self._last_row_offset = 0
        self._end_offset = 0  # Where the next row will begin.
        self._status_after_write: object = None  # To notice that someone has changed the file.
        self._logs_set_aside = 0  # How many there were beside this log when the run started.
        self._create_if_missing()
        path.open("r+b").close()  # A log that cannot be written fails now, not at the first row.

    def note(self) -> dict[str, Any]:
        """What a checkpoint stores, to know this log again."""
        return {
            "path": str(self.path),
            "first": _numbers(self._first_row),
            "last": _numbers(self._last_row),
            "earlier_logs": self._logs_set_aside,
        }

    def reserve_if_empty(self) -> None:
        """A checkpoint knows an empty log by no row, so have the next run set that aside too."""
        if not self._last_row:
            with contextlib.suppress(OSError):  # The log's full disk must not cost a checkpoint.
                self._reservation.touch()

    def start(
        self,
        step: int,
        last_kept_step: int,
        written_by: WrittenBy,
        note: Mapping[str, Any] | None,
    ) -> None:
        """Leave only this run's rows up to `last_kept_step` in the file, and save any others'.

        Args:
            step: The step at which the run starts, such as 250 for a checkpoint of that step.
            last_kept_step: Where the log's open window began: 200 then, with a row every 100 steps.
            written_by: Whose rows the run expects at the path. `note` can prove that wrong.
            note: What `self.note()` returned before the run was saved or stopped, if anything.
        """
        is_fresh_run = written_by is WrittenBy.UNRELATED_RUN and step == 0
        rows = {}
        if not is_fresh_run:  # A fresh run sets the file aside, whatever it holds.
            check_is_json_lines(self.path)
            rows = _rows_by_step(self.path)
        parent_may_go_on = written_by is WrittenBy.PARENT_THAT_MAY_GO_ON
        if parent_may_go_on:
            written_by = WrittenBy.PARENT_RUN

        # First decide who really wrote the file that is at the path now.
        copy_from: Any = None  # A log that was set aside, and that holds the rows to go on from.
        if note and note["earlier_logs"] < folders.set_aside_count(self.path):
            # Another run has had this path since, and has set this run's log aside.
            set_aside_log = folders.numbered_path(self.path, note["earlier_logs"] + 1)
            if _has_row(_rows_by_step(set_aside_log), note["last"]):
                copy_from = set_aside_log
                written_by = WrittenBy.UNRELATED_RUN
            elif _has_row(rows, note["last"]):
                written_by = WrittenBy.PARENT_RUN
            else:
                written_by = WrittenBy.UNRELATED_RUN
        elif note and self._is_another_log(rows, note, written_by, step):
            written_by = WrittenBy.UNRELATED_RUN

        # Then save any other run's rows, before the file is cut.
        is_in_use = self.path.stat().st_size or self._reservation.exists()
        if written_by is WrittenBy.UNRELATED_RUN and is_in_use:
            self._reservation.unlink(missing_ok=True)
            folders.set_aside(self.path)
        elif written_by is WrittenBy.PARENT_RUN and rows:
            if max(rows) > step:
                copy_from = folders.set_aside(self.path)
            elif parent_may_go_on:
                self._set_copy_aside()
        if copy_from:
            shutil.copyfile(copy_from, self.path)
        self._logs_set_aside = folders.set_aside_count(self.path)
        self._cut_back(last_kept_step)
        self._latest_row = self._last_row

    def _is_another_log(
        self, rows: Mapping[int, Row], note: Mapping[str, Any], written_by: WrittenBy, step: int
    ) -> bool:
        """Whether `rows` cannot be those of the log that `note` describes."""
        if _has_row(rows, note["last"]):
            return False
        logged_elsewhere = note["path"] != str(self.path)
        if written_by is WrittenBy.PARENT_RUN and logged_elsewhere:
            return True
        if not rows:
            return False
        if note.get("first") == {}:  # The run had written no row before this step.
            return min(rows) < step
        if note.get("first") and not _has_row(rows, note["first"]):
            return True
        # People may have removed the row, but hardly from the middle of the log.
        noted_step: int = note["last"].get("step", -1)
        return min(rows) <= noted_step <= max(rows)

    def _set_copy_aside(self) -> None:
        """By this copy, the parent run will know that the rows which follow are not its own."""
        number = folders.set_aside_count(self.path) + 1
        shutil.copyfile(self.path, folders.numbered_path(self.path, number))

    def write(self, row: Row, repeated: bool) -> None:
        """Append a row, or merge it into the last one if that has the same step.

        In a merge the new values win, unless the row is `repeated`.
        """
        if self._file_status() != self._status_after_write:
            # Someone has edited the file, or a write has failed halfway.
            self._cut_back(math.inf)
        if self._latest_row.get("step") == row["step"]:
            row = self._latest_row | row
            if repeated:
                row |= self._latest_row
        self._latest_row = row
        replaces_last_row = self._last_row.get("step") == row["step"]
        offset = self._last_row_offset if replaces_last_row else self._end_offset
        line = _encode_row(row)
        with self.path.open("r+b") as file:
            file.seek(offset)
            file.write(line)
            file.truncate()
        status = self._file_status()
        if not self._last_row:
            self._reservation.unlink(missing_ok=True)
        if self._first_row.get("step", row["step"]) == row["step"]:
            self._first_row = row
        self._last_row = row
        self._last_row_offset = offset
        self._end_offset = offset + len(line)
        self._status_after_write = status

    def _cut_back(self, last_kept_step: float) -> None:
        """Remove the later rows and a torn last line, and find where the next row goes."""
        self._create_if_missing()
        lines = _complete_lines(self.path)
        kept = [line for line in lines if line.row is None or line.row["step"] <= last_kept_step]
        content = b"".join(map(_encode_line, kept))
        if self.path.read_bytes().startswith(content):
            os.truncate(self.path, len(content))
        else:  # After an edit, such as new line endings or a blank line.
            stores.write_atomically(self.path.resolve(), lambda file: file.write(content))
        self._status_after_write = self._file_status()
        self._first_row = next((line.row for line in kept if line.row), {})
        self._last_row = (kept[-1].row or {}) if kept else {}
        self._last_row_offset = content.rfind(b"\n", 0, -1) + 1
        self._end_offset = len(content)

    def _create_if_missing(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.open("ab").close()

    def _file_status(self) -> object:
        """A value that changes whenever the file does."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return (status.st_ino, status.st_size, status.st_mtime_ns)


def _encode_row(row: Row) -> bytes:
    """JSON has no NaN or infinity, so those become `null`."""
    finite_row = dict(row)
    for name, value in row.items():
        if isinstance(value, float) and not math.isfinite(value):
            finite_row[name] = None
    return json.dumps(finite_row, allow_nan=False).encode() + b"\n"


def _encode_line(line: Line) -> bytes:
    return line.text.rstrip().encode(errors="surrogateescape") + b"\n"


def _has_row(rows: Mapping[int, Row], noted_row: Row) -> bool:
    """Whether the row that was written is among `rows`, though a program may have rounded it."""
    row = rows.get(noted_row.get("step", -1))
    if row is None:
        return False
    numbers = _numbers(row)
    return all(
        math.isclose(noted, numbers.get(name, noted), rel_tol=1e-4, abs_tol=1e-9)
        for name, noted in _numbers(noted_row).items()
    )


def _numbers(row: Row) -> dict[str, float]:
    """The finite numbers of a row, which may hold anything after an edit."""
    return {
        name: value
        for name, value in row.items()
        if isinstance(value, int | float) and abs(value) <= sys.float_info.max
    }


# Reading.


class Line(NamedTuple):
    text: str
    row: Row | None  # None unless the text is a JSON object with a "step".


def read_lines(path: Path) -> Iterator[Line]:
    """Each line that is not blank. Bytes that are no UTF-8, as in a comment, are kept."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for text in file:
            if text.strip():
                yield Line(text, _parse_row(text))


def _parse_row(text: str) -> Row | None:
    try:
        row = json.loads(text)
        step = arguments.integer("step", float(row["step"]), minimum=0)
        return {**row, "step": step}
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return None


def _rows_by_step(path: Path) -> dict[int, Row]:
    return {line.row["step"]: line.row for line in read_lines(path) if line.row is not None}


def _complete_lines(path: Path) -> list[Line]:
    """All lines but a last one that a kill has torn. Other lines without a row are the user's."""
    lines = list(read_lines(path))
    return lines[:-1] if lines and _is_torn(lines[-1]) else lines


def _is_torn(line: Line) -> bool:
    """Whether it is the beginning of a row, or the zero bytes that a crash can leave."""
    if line.row is not None:
        return False
    return line.text.startswith(("{", "\0")) and not line.text.rstrip().endswith("}")


def check_is_json_lines(path: Path) -> None:
    """Refuse a log that was saved in another form, and warn of single damaged rows."""
    with path.open("rb") as file:
        head = file.read(4096)
    is_marked_utf16 = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if is_marked_utf16 and '"step"' in head.decode("utf-16", errors="ignore"):
        raise ValueError(f"{path} must be UTF-8, but is UTF-16; save it as UTF-8 again")
    if _ARRAY_OR_INDENTED.match(head.removeprefix(codecs.BOM_UTF8)):
        raise ValueError(
            f"{path} must be JSON Lines, with one object a line, but is one JSON array or is "
            "indented. Save it as lines again (with pandas: to_json(orient='records', "
            "lines=True)), or move it away"
        )
    texts = [line.text.strip() for line in _complete_lines(path) if line.row is None]
    damaged = [text for text in texts if '"step"' in text.lower() and text[0] not in "#/"]
    if damaged:
        warn(
            f"{path} has {len(damaged)} line(s) that are no rows, such as {damaged[0][:60]!r}. A "
            "row is a JSON object with the key 'step'. Correct or delete those lines"
        )
