"""The zip archive that each file is: the checksum at its end, and the header in it.

`torch.save` writes a zip archive. Its last two bytes give the length of the archive's comment,
which is zero. The trailer replaces those two bytes with a real comment, which `torch.load` ignores:

    from torch.save    <body> 00 00
    in our file        <body> 16 00 "fnhooks crc32 1c291ca3"

The checksum is the CRC-32 of all that `torch.save` wrote, the two zeros included. It is computed
while the file is written or read, so neither takes a second pass.
"""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, TypeVar, cast

from fnhooks.checkpoints import upgrades
from fnhooks.checkpoints.storage.stores import Location

T = TypeVar("T")

_END_RECORD_SIGNATURE = b"PK\x05\x06"  # The record that ends a zip archive begins with this.
_END_RECORD_BYTES = 22
_EMPTY_COMMENT = b"\0\0"

_WRITE_BYTES = 4 * 2**20  # A store's client buffers all that it is handed at once.
_READ_BYTES = 512 * 2**10  # So much can be summed while it is still in the processor's cache.
_MIN_BYTES_FOR_THREAD = 2**20
_HEADER_BUFFER_BYTES = 256 * 2**10


def save(content: Any, file: BinaryIO) -> None:
    """Call `torch.save`, and end the file with the trailer."""
    from fnhooks.wrappers import serialization  # The command line reads headers without torch.

    writer = _ChecksumWriter(file)
    try:
        serialization.save(content, cast(BinaryIO, writer))
    except RuntimeError:  # torch reports a full disk as "unexpected pos".
        if writer.first_error:
            raise writer.first_error from None
        raise
    file.write(_trailer(writer.checksum))


def checksum(path: Location) -> int:
    """The CRC-32 of a whole file of any kind."""
    crc = 0
    with path.open("rb") as file:
        while chunk := file.read(_READ_BYTES):
            crc = zlib.crc32(chunk, crc)
    return crc


def _trailer(crc: int) -> bytes:
    comment = b"fnhooks crc32 %08x" % crc
    return struct.pack("<H", len(comment)) + comment


class _ChecksumWriter:
    """A file that sums what is written to it, and passes on all but the last two bytes.

    The trailer can then replace those two without a seek, which mounted buckets do not have.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.checksum = 0
        self.first_error: BaseException | None = None
        self._file = file
        self._withheld = b""

    def write(self, chunk: bytes) -> int:
        try:
            view = memoryview(chunk).cast("B")
            thread = self._start_summing(view)
            try:
                self._pass_on(view)
            finally:
                if thread:
                    thread.join()
            return len(view)
        except BaseException as error:
            # The error's traceback also keeps the chunk alive, for a thread that still sums it.
            if self.first_error is None:
                self.first_error = error
            raise

    def flush(self) -> None:
        pass

    def _start_summing(self, view: memoryview) -> threading.Thread | None:
        """Sum a small chunk now. Sum a large one in a thread, while it is being written."""
        if len(view) >= _MIN_BYTES_FOR_THREAD:
            with contextlib.suppress(RuntimeError):  # Python starts no thread as it shuts down.
                thread = threading.Thread(target=self._add_to_checksum, args=[view])
                thread.start()
                return thread
        self._add_to_checksum(view)
        return None

    def _add_to_checksum(self, view: memoryview) -> None:
        self.checksum = zlib.crc32(view, self.checksum)

    def _pass_on(self, view: memoryview) -> None:
        to_withhold = len(_EMPTY_COMMENT)
        if len(view) < to_withhold:  # Some of the bytes withheld earlier are still among the last.
            view = memoryview(self._withheld + view)
            self._withheld = b""
        self._file.write(self._withheld)
        self._withheld = bytes(view[-to_withhold:])
        body = view[:-to_withhold]
        for start in range(0, len(body), _WRITE_BYTES):
            self._file.write(body[start : start + _WRITE_BYTES])


class ChecksumReader(io.RawIOBase):
    """A file that sums what is read from it, so that one pass both loads and checks it.

    A CRC must take the bytes in order. `torch.load` reads the archive's directory at the end, and
    then the rest from front to back. So a read is summed only if it continues the bytes summed so
    far, and `is_intact` reads whatever is left.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.failure: OSError | None = None  # A failed read, which torch reports as another error.
        self._file: Any = file
        file_size = file.seek(0, os.SEEK_END)
        file.seek(0)
        self._body_size = max(0, file_size - len(_trailer(0)))
        self._bytes_summed = 0
        self._checksum = 0  # It covers the first `_bytes_summed` bytes of the file.

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        try:
            return self._read_and_sum(memoryview(buffer).cast("B"))
        except OSError as error:
            self.failure = error
            raise

    def _read_and_sum(self, view: memoryview) -> int:
        start = self._file.tell()
        skipped = start - self._bytes_summed
        if 0 < skipped < _READ_BYTES:  # torch has passed over a header or a short record.
            self._sum_up_to(start)
            self._file.seek(start)

        filled = 0
        while count := self._file.readinto(view[filled : filled + _READ_BYTES]):
            chunk = view[filled : filled + count]
            first_unsummed = self._bytes_summed - (start + filled)  # This is an index into `chunk`.
            if 0 <= first_unsummed < count:
                self._add_to_checksum(chunk[first_unsummed:])
            filled += count
        return filled

    def is_intact(self) -> bool:
        """Whether the file matches its checksum. This reads whatever has not been summed yet."""
        self._sum_up_to(self._body_size)
        tail = self._file.read()
        if tail == _trailer(zlib.crc32(_EMPTY_COMMENT, self._checksum)):
            return True

        # A file that a user has loaded and saved again has no trailer, but the zip's checksums.
        end_record = tail[-_END_RECORD_BYTES:]
        if end_record.startswith(_END_RECORD_SIGNATURE) and end_record.endswith(_EMPTY_COMMENT):
            matches = _read_unless_damaged(self._file, lambda archive: archive.testzip() is None)
            return matches or _lacks_checksums(self._file)
        return False

    def _sum_up_to(self, end: int) -> None:
        end = min(end, self._body_size)
        self._file.seek(self._bytes_summed)
        while chunk := self._file.read(min(_READ_BYTES, end - self._bytes_summed)):
            self._add_to_checksum(chunk)

    def _add_to_checksum(self, chunk: Any) -> None:
        within_body = chunk[: self._body_size - self._bytes_summed]
        self._checksum = zlib.crc32(within_body, self._checksum)
        self._bytes_summed += len(within_body)


# Reading only the header: the plain data, such as the step and the run's id.


def is_damaged(path: Location) -> bool:
    """Whether the file fails its checksum. This reads all of it, but none of its shards."""
    with path.open("rb") as file:
        return not ChecksumReader(file).is_intact()


def read_header(path: Location) -> dict[str, Any] | None:
    """Return a file's plain data without reading its tensors, or None if even that is damaged.

    The plain data has a checksum of its own, so what is returned is what was saved.
    """
    pickled = read_pickle(path)
    if pickled is None:
        return None
    try:
        saved = _HeaderUnpickler(io.BytesIO(pickled)).load()
    except (pickle.UnpicklingError, ValueError, EOFError, AttributeError, TypeError):
        return None
    is_ours = isinstance(saved, dict) and {"format", "kind", "run_id", "step"} <= saved.keys()
    if not is_ours:
        return None
    upgrades.upgrade(saved)
    return dict(saved)


def read_pickle(path: Location) -> bytes | None:
    """The archive's pickle, checked against its own CRC. None if it is damaged or gone."""
    try:
        with path.open("rb", _HEADER_BUFFER_BYTES) as file:
            pickled = _read_unless_damaged(file, _pickle_in)
            if pickled is not None or not _lacks_checksums(file):
                return pickled
            # It was saved with `compute_crc32` off, so only the whole file can be checked.
            is_intact = ChecksumReader(file).is_intact()
            return _read_unless_damaged(file, _unchecked_pickle_in) if is_intact else None
    except (FileNotFoundError, IsADirectoryError):
        return None


class _HeaderUnpickler(pickle.Unpickler):
    """Builds only plain data, and so can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        return _Ignored

    def persistent_load(self, key: Any) -> None:
        return None  # This is where torch would read a tensor's storage.


class _Ignored:
    """Replaces every class and function that a pickle names, and ignores what it is given."""

    def __init__(self, *args: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass

    def __setitem__(self, key: Any, value: Any) -> None:
        pass


# Reading the zip's members, when any byte may be damaged.
#
# The type of an error does not tell damage from a failure of the disk: a damaged offset makes
# `seek` raise `OSError`, and `zipfile` turns a failed read into `BadZipFile`. So we go by where the
# error arose. A failed read is raised as it is, and whatever else `zipfile` trips over is damage.


def _lacks_checksums(file: BinaryIO) -> bool:
    """Whether the archive was saved with torch's `compute_crc32` off, which makes all CRCs zero."""
    members = _read_unless_damaged(file, zipfile.ZipFile.infolist)
    if not members:
        return False
    return all(member.CRC == 0 for member in members)


def _unchecked_pickle_in(archive: zipfile.ZipFile) -> bytes:
    for member in archive.infolist():
        del member.CRC  # Then `zipfile` compares none.
    return _pickle_in(archive)


def _pickle_in(archive: zipfile.ZipFile) -> bytes:
    (member,) = [info for info in archive.infolist() if info.filename.endswith("/data.pkl")]
    is_stored = member.compress_type == zipfile.ZIP_STORED
    if is_stored and member.compress_size != member.file_size:
        # To go by a damaged size could read all the tensors into memory.
        raise zipfile.BadZipFile("the pickle's two sizes differ")
    return archive.read(member)


def _read_unless_damaged(file: BinaryIO, read: Callable[[zipfile.ZipFile], T]) -> T | None:
    bounded = _BoundedFile(file)
    try:
        with zipfile.ZipFile(cast(BinaryIO, bounded)) as archive:
            return read(archive)
    except MemoryError:  # No read goes beyond the file, so the machine is to blame.
        raise
    except Exception:
        if bounded.failure:
            raise bounded.failure from None
        return None


class _BoundedFile:
    """A file that asks the disk or store only for bytes that exist, and notes when that fails."""

    def __init__(self, file: BinaryIO) -> None:
        self.failure: Exception | None = None
        self._file = file
        self._size = file.seek(0, os.SEEK_END)
        self.seek = file.seek  # It reads nothing, so it fails only for a damaged offset.
        self.tell = file.tell
        self.seekable = file.seekable

    def read(self, size: int = -1) -> bytes:
        remaining = max(0, self._size - self.tell())
        try:
            return self._file.read(remaining if size < 0 else min(size, remaining))
        except Exception as error:
            self.failure = error
            raise
