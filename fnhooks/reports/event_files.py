"""Writing a run's TensorBoard events, and taking them back for a resume.

TensorBoard's `purge_step` would hide the events of other writers in the folder too. So this run's
files are known by their suffix, and are cut back themselves.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnhooks.reports import media
from fnhooks.reports.jsonlines import Row

_HEADER, _FOOTER = 12, 4  # A record's length with its checksum, and the checksum of its content.


class Writer:
    def __init__(self, folder: Path, number: str) -> None:
        """`number` tells a run's second sink on this folder from its first."""
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.suffix = folder, f".fnhooks{number}"
        self.writer: Any = None
        self.files: set[Path] = set()
        self.first_step = -1
        self.written: dict[str, float | None] = {}  # At that step, by tag. Of a number, its value.

    def rewind(self, kept: int, logged: bool) -> None:
        paths, self.first_step = sorted(self.folder.glob("events.out.tfevents.*")), kept
        own = [path for path in paths if path.suffix == self.suffix]
        for path in own or paths * logged:
            for offset, event in _events(path):
                if event.step > kept and own:
                    _cut(path, offset)
                    break
                if event.step == kept:
                    self.written |= {one.tag: _number(one) for one in event.summary.value}
        # Earlier releases gave their files no suffix, so only a purge takes those events back.
        self._open(purge_step=kept + 1 if logged and paths and not own else None)

    def _open(self, purge_step: int | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        before = set(self.folder.glob(f"*{self.suffix}"))
        self.writer = SummaryWriter(self.folder, purge_step=purge_step, filename_suffix=self.suffix)
        self.files = set(self.folder.glob(f"*{self.suffix}")) - before

    def write(self, row: Row, repeated: bool) -> None:
        if not all(map(Path.exists, self.files)):  # Someone has cleared the folder.
            self.close()
            self._open()
        step = row.pop("step")
        try:
            # Pictures last, since one may fail.
            for name, value in sorted(row.items(), key=lambda item: type(item[1]) is media.Media):
                if step != self.first_step or not self._has(name, value, repeated):
                    self._add(name, value, step)
        finally:
            self.writer.flush()

    def _has(self, name: str, value: Any, repeated: bool) -> bool:
        tag = f"{name}/text_summary" if isinstance(value, str) else name
        if tag not in self.written:
            return False
        old = self.written[tag]
        return repeated or old is None or value != value or math.isclose(old, value, rel_tol=1e-6)

    def _add(self, name: str, value: Any, step: int) -> None:
        import numpy

        if isinstance(value, str):
            self.writer.add_text(name, value, step)
        elif not isinstance(value, media.Media):
            self.writer.add_scalar(name, value, step)
        elif value.kind == "image":
            pixels = numpy.asarray(media.image(name, value.value))
            self.writer.add_image(name, pixels, step, dataformats="HWC")
        elif len(values := media.finite_values(value.value)):
            self.writer.add_histogram(name, values, step)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()


def _events(path: Path) -> Iterator[tuple[int, Any]]:
    """Each event that holds values, with its offset, up to any that a kill has torn."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    with path.open("rb") as file:
        size, offset = path.stat().st_size, 0
        while offset + _HEADER <= size:
            length = int.from_bytes(file.read(_HEADER)[:8], "little")
            if offset + _HEADER + length + _FOOTER > size:
                return
            try:
                event = Event.FromString(file.read(length + _FOOTER)[:length])
            except DecodeError:
                return
            if event.HasField("summary"):
                yield offset, event
            offset = file.tell()


def _number(value: Any) -> float | None:
    return value.simple_value if value.HasField("simple_value") else None


def _cut(path: Path, offset: int) -> None:
    """The rest moves to a file that TensorBoard does not read. It may be another run's."""
    with path.open("rb") as file:
        file.seek(offset)
        with path.with_name(f"taken-back.{path.stem.partition('tfevents.')[2]}").open("ab") as rest:
            rest.write(file.read())
    os.truncate(path, offset)
