"""Reading the zip archive that `torch.save` writes, when any of its bytes may be damaged.

The type of an error does not tell damage from a failure of the disk: a damaged offset makes `seek`
raise `OSError`, and `zipfile` turns a failed read into `BadZipFile`. So we go by where the error
arose. A failed read is raised as it is, and whatever else `zipfile` trips over is damage.
"""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable
from typing import BinaryIO, TypeVar, cast

T = TypeVar("T")


def read_pickle(file: BinaryIO) -> bytes | None:
    """The archive's pickle, checked against its own CRC. None if it cannot be read for damage."""
    return _read_unless_damaged(file, _pickle_in)


def is_intact(file: BinaryIO) -> bool:
    """Whether every member of the archive matches its own CRC."""
    return bool(_read_unless_damaged(file, lambda archive: archive.testzip() is None))


def lacks_checksums(file: BinaryIO) -> bool:
    """Whether the archive was saved with torch's `compute_crc32` off, which makes all CRCs zero."""
    members = _read_unless_damaged(file, zipfile.ZipFile.infolist)
    if not members:
        return False
    return all(member.CRC == 0 for member in members)


def read_unchecked_pickle(file: BinaryIO) -> bytes | None:
    """The pickle of an archive that `lacks_checksums`."""
    return _read_unless_damaged(file, _unchecked_pickle_in)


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
        self._position = 0

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}
        position = origins[whence] + offset
        if not 0 <= position <= self._size:
            raise OSError(f"offset {position} is outside the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        remaining = self._size - self._position
        count = remaining if size < 0 else min(size, remaining)
        try:
            self._file.seek(self._position)
            chunk = self._file.read(count)
        except Exception as error:
            self.failure = error
            raise
        self._position += len(chunk)
        return chunk
