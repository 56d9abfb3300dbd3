"""Writing a run's TensorBoard events, and taking back those after the checkpoint for a resume.

TensorBoard's own way to take events back is `purge_step`, but that would also hide the events of
other writers in the folder, such as the user's. So our event files have the suffix `.fnhooks`, and
a resume truncates those files themselves.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fnhooks.logs.jsonlines import Row
from fnhooks.logs.media import Media, bin_edges, errors_deferred, finite_values, to_pil_image

# An event file is a series of records: the length, its checksum, the event, and its checksum.
_LENGTH_BYTES = 8
_CHECKSUM_BYTES = 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES

# A `SummaryWriter` has fixed bins for histograms, and drops the values beyond them.
_NARROWEST_DEFAULT_BIN = 1e-12
_END_OF_DEFAULT_BINS = 9e19


class EventFileWriter:
    """Writes rows with a `SummaryWriter`. `rewind` opens that, so it must be called first."""

    def __init__(self, folder: Path, number: str) -> None:
        """`number` is "" for a run's first sink on this folder, "2" for its second, and so on."""
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._suffix = f".fnhooks{number}"
        self._summary_writer: Any = None
        self._open_files: set[Path] = set()
        self._last_kept_step = -1
        # The tags that the files already have at that step, each with its value if it is a scalar.
        self._kept_values: dict[str, float | None] = {}

    def rewind(self, last_kept_step: int, has_logged: bool) -> None:
        """Take back the events after `last_kept_step`, and open a new event file."""
        self._last_kept_step = last_kept_step
        all_files = sorted(self._folder.glob("events.out.tfevents.*"))
        our_files = [path for path in all_files if path.suffix == self._suffix]
        purge_step = None
        if our_files:
            for path in our_files:
                self._scan(path, truncate=True)
        elif has_logged and all_files:
            # The run's files have no suffix, so only a purge takes those events back.
            for path in all_files:
                self._scan(path, truncate=False)
            purge_step = last_kept_step + 1
        self._open(purge_step)

    def _scan(self, path: Path, truncate: bool) -> None:
        """Note the file's values at the last kept step. With `truncate`, remove later events."""
        for offset, event in _read_events(path):
            if truncate and event.step > self._last_kept_step:
                _truncate(path, offset)
                return
            if event.step == self._last_kept_step:
                for value in event.summary.value:
                    is_scalar = value.HasField("simple_value")
                    self._kept_values[value.tag] = value.simple_value if is_scalar else None

    def _open(self, purge_step: int | None = None) -> None:
        from torch.utils.tensorboard import SummaryWriter

        pattern = f"*{self._suffix}"
        files_before = set(self._folder.glob(pattern))
        self._summary_writer = SummaryWriter(
            self._folder, purge_step=purge_step, filename_suffix=self._suffix
        )
        self._open_files = set(self._folder.glob(pattern)) - files_before

    def write(self, row: Row, repeated: bool) -> None:
        if not all(path.exists() for path in self._open_files):  # Someone has cleared the folder.
            self.close()
            self._open()
        step = row.pop("step")
        with errors_deferred() as attempt:
            for name, value in row.items():
                if not self._is_written(name, value, step, repeated):
                    attempt(self._add, name, value, step)
            self._summary_writer.flush()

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

    def _add(self, name: str, value: Any, step: int) -> None:
        import numpy

        if isinstance(value, str):
            self._summary_writer.add_text(name, value, step)
        elif not isinstance(value, Media):
            self._summary_writer.add_scalar(name, value, step)
        elif value.kind == "image":
            pixels = numpy.asarray(to_pil_image(name, value.value))
            self._summary_writer.add_image(name, pixels, step, dataformats="HWC")
        else:
            self._add_histogram(name, finite_values(name, value.value), step)

    def _add_histogram(self, name: str, values: Any, step: int) -> None:
        if len(values) == 0:
            return
        fits_default_bins = _NARROWEST_DEFAULT_BIN < abs(values).max() < _END_OF_DEFAULT_BINS
        bins = "tensorflow" if fits_default_bins else bin_edges(values)
        self._summary_writer.add_histogram(name, values, step, bins=bins)

    def close(self) -> None:
        if self._summary_writer is not None:
            self._summary_writer.close()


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


def _truncate(path: Path, offset: int) -> None:
    """Cut an event file at `offset`.

    The rest may be another run's, so it is moved to a file whose name TensorBoard ignores.
    """
    time_and_host = path.stem.partition("tfevents.")[2]
    backup_path = path.with_name(f"taken-back.{time_and_host}")
    with path.open("rb") as file, backup_path.open("ab") as backup:
        file.seek(offset)
        backup.write(file.read())
    os.truncate(path, offset)
