"""Writing a run's TensorBoard events, and taking back those after the checkpoint for a resume.

TensorBoard's own way to take events back is `purge_step`, but that would also hide the events of
other writers in the folder, such as the user's. So our event files have the suffix `.fnhooks`, and
a resume truncates those files themselves. A checkpoint names the run's files, so it can tell them
from those of another run that has had the folder since.

Events are appended here and not by a `SummaryWriter`, whose thread dies of one failed write.
"""

from __future__ import annotations

import importlib
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks.checkpoints.storage import stores
from fnhooks.logs.jsonlines import Row
from fnhooks.logs.media import Media, bin_edges, drawing, finite_values, to_pil_image

_ALL_FILES = "events.out.tfevents.*"

# An event file is a series of records: the length, its checksum, the event, and its checksum.
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES

# The names of a run's files, each with the last step that counts in it, or None for all.
OwnFiles: TypeAlias = dict[str, int | None]


class EventFileWriter:
    """Writes rows to a new event file. `start` must be called first."""

    def __init__(self, folder: Path, number: str) -> None:
        """`number` is "" for a run's first sink on this folder, "2" for its second, and so on."""
        folder.mkdir(parents=True, exist_ok=True)
        # TensorBoard reads files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{os.getpid()}.fnhooks{number}"
        self._path = folder / name
        self._size = 0  # Of the whole rows in the file.
        self._last_kept_step = -1
        # The tags that the files already have at that step, each with its value if it is a scalar.
        self._kept_values: dict[str, float | None] = {}

    def start(self, last_kept_step: int, own_files: OwnFiles, has_logged: bool) -> OwnFiles:
        """Leave only this run's events up to `last_kept_step`. Returns the run's files after that.

        If the run `has_logged` but no file has our suffix, only a purge takes its events back.
        """
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog

        self._last_kept_step = last_kept_step
        folder = self._path.parent
        files = our_files(folder)
        kept: OwnFiles = {self._path.name: None}
        for path in files:
            if path.name not in own_files:
                self._take_back(path, after=-1)
            elif path.suffix == self._path.suffix:
                limit = own_files[path.name]
                if limit is None or limit > last_kept_step:
                    limit = last_kept_step
                _put_back(path)  # Another run may have taken back events that count.
                kept[path.name] = self._take_back(path, after=limit)
        events = []
        if has_logged and not files:
            for path in folder.glob(_ALL_FILES):
                for _, event in _read_events(path):
                    self._note_values(event)
                restart = SessionLog(status=SessionLog.START)
                events = [Event(step=last_kept_step + 1, session_log=restart)]
        self._append(events)
        return own_files | kept

    def _take_back(self, path: Path, after: int) -> int:
        """Remove the file's events after that step. Returns the last step that is left, or -1."""
        last_step = -1
        for offset, event in _read_events(path):
            if event.step > after:
                _truncate(path, offset)
                break
            last_step = event.step
            self._note_values(event)
        return last_step

    def _note_values(self, event: Any) -> None:
        if event.step == self._last_kept_step:
            for value in event.summary.value:
                is_scalar = value.HasField("simple_value")
                self._kept_values[value.tag] = value.simple_value if is_scalar else None

    def write(self, row: Row, repeated: bool) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        step = row.pop("step")
        events = []
        for name, value in row.items():
            if not self._is_written(name, value, step, repeated):
                with drawing(name):
                    events.append(Event(step=step, summary=_summary(name, value)))
        self._append(events)

    def _is_written(self, name: str, value: Any, step: int, repeated: bool) -> bool:
        """Whether the files had this value before the resume. TensorBoard would show it twice."""
        tag = f"{name}/text_summary" if isinstance(value, str) else name
        if step != self._last_kept_step or tag not in self._kept_values:
            return False
        kept_value = self._kept_values[tag]
        if repeated or kept_value is None:  # Only scalars can be compared.
            return True
        # The file holds single precision.
        return math.isnan(value) or math.isclose(kept_value, value, rel_tol=1e-6)

    def _append(self, events: list[Any]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._path.parent.mkdir(parents=True, exist_ok=True)  # Someone may have cleared the folder.
        with self._path.open("ab") as file:
            if file.tell() > self._size:  # A write has failed halfway.
                file.truncate(self._size)
            if file.seek(0, os.SEEK_END) == 0:
                self._size = 0
                events = [Event(file_version="brain.Event:2"), *events]
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())
            size = file.tell()
        self._size = size


def _summary(name: str, value: Any) -> Any:
    """The value as TensorBoard stores it, or None if there is nothing to draw."""
    import numpy

    summary: Any = importlib.import_module("torch.utils.tensorboard.summary")
    if isinstance(value, str):
        return summary.text(name, value)
    if not isinstance(value, Media):
        return summary.scalar(name, value)
    if value.kind == "image":
        pixels = numpy.asarray(to_pil_image(value.value))
        return summary.image(name, pixels, dataformats="HWC")
    values = finite_values(value.value)
    return summary.histogram(name, values, bin_edges(values)) if len(values) else None


def our_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob(_ALL_FILES) if path.suffix.startswith(".fnhooks")]


def _read_events(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield `(offset, event)` for each event that holds values, up to any that a kill has torn."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    with path.open("rb") as file:
        file_size = path.stat().st_size
        offset = 0
        while offset + _HEADER_BYTES <= file_size:
            header = file.read(_HEADER_BYTES)
            length = int.from_bytes(header[:_LENGTH_BYTES], "little")
            record_end = offset + _HEADER_BYTES + length + _CHECKSUM_BYTES
            if record_end > file_size:
                return
            body = file.read(length + _CHECKSUM_BYTES)
            try:
                event = Event.FromString(body[:length])
            except DecodeError:
                return
            if event.HasField("summary"):
                yield offset, event
            offset = file.tell()


def _backup_path(path: Path) -> Path:
    """Where the events go that are taken back from this file. TensorBoard ignores that name."""
    return path.with_name("taken-back." + path.stem.partition("tfevents.")[2])


def _truncate(path: Path, offset: int) -> None:
    """Cut an event file at `offset`. The rest may be another run's, so it goes to the backup."""
    backup = _backup_path(path)
    later_events = backup.read_bytes() if backup.exists() else b""
    with path.open("rb") as file:
        file.seek(offset)
        stores.write_atomically(backup, lambda new: new.writelines([file.read(), later_events]))
    os.truncate(path, offset)


def _put_back(path: Path) -> None:
    backup = _backup_path(path)
    if backup.exists():
        parts = [path.read_bytes(), backup.read_bytes()]
        stores.write_atomically(path, lambda new: new.writelines(parts))
        backup.unlink()
