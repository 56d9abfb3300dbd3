"""A run's JSON Lines log: writing it, cutting it back for a resume, and reading it."""

from __future__ import annotations

import codecs
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from fnhooks.base import arguments
from fnhooks.storage import files, folders


def lines(path: Path) -> Iterator[tuple[str, dict[str, Any] | None]]:
    """Each line that is not blank, with its row if it is one, however an editor saved the file."""
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="surrogateescape") as file:
        yield from ((line, _row(line)) for line in file if line.strip())


def _row(line: str) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
        return {**row, "step": arguments.whole("step", float(row["step"]), minimum=0)}
    except (ValueError, TypeError, KeyError):
        return None


def _encoded(row: dict[str, Any]) -> bytes:
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
    return json.dumps(finite, allow_nan=False).encode() + b"\n"


class Writer:
    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        path.open("r+b").close()  # An unwritable log is found now.
        self.path = path
        self.file: BinaryIO | None = None
        self.last: dict[str, Any] = {}
        self.last_at = self.end = 0  # Where the last row begins, and where the next one will.

    def start(self, step: int, resumed: bool) -> None:
        """Keep the rows up to `step`. The log of another run is moved aside whole."""
        if not resumed and self.path.stat().st_size:
            steps = (row["step"] for _, row in lines(self.path) if row)
            if step == 0 or any(logged > step for logged in steps):
                folders.set_aside(self.path)
                self.path.touch()
        for line, row in self._kept(step):
            self.last, self.last_at, self.end = row or {}, self.end, self.end + len(line)
        with self.path.open("rb") as file:
            unchanged = all(file.read(len(line)) == line for line, _ in self._kept(step))
        if not unchanged:
            files.replace(self.path, lambda new: new.writelines(l for l, _ in self._kept(step)))  # noqa: E741
        self.file = self.path.open("r+b", buffering=0)
        self.file.truncate(self.end)

    def _kept(self, step: int) -> Iterator[tuple[bytes, dict[str, Any] | None]]:
        then_nothing = itertools.chain(lines(self.path), [("", None)])
        for (line, row), (after, _) in itertools.pairwise(then_nothing):
            # A kill can tear only the last line. Any other that is no row is the user's, and stays.
            torn = not after and line.startswith(("{", "\0"))
            if row["step"] <= step if row else not torn:
                yield line.rstrip().encode(errors="surrogateescape") + b"\n", row

    def write(self, row: dict[str, Any], repeated: bool) -> None:
        assert self.file
        at = self.end
        if self.last.get("step") == row["step"]:
            row, at = self.last | row | (self.last if repeated else {}), self.last_at
        line = _encoded(row)
        self.file.seek(at)  # Not appended, so that a write that failed halfway is overwritten.
        if self.file.write(line) != len(line):
            raise OSError(f"could not write a whole row to {self.path}; is the disk full?")
        self.last, self.last_at, self.end = row, at, self.file.truncate()

    def close(self) -> None:
        if self.file:
            self.file.close()
