"""The checksum that ends each file, by which a damaged one is known."""

from __future__ import annotations

import contextlib
import io
import os
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO, cast

import torch

from fnhooks.storage.stores import Location

BAD_ARCHIVE = (zipfile.BadZipFile, NotImplementedError, ValueError, EOFError, zlib.error)

_ZIP_END = b"PK\x05\x06"
_NO_COMMENT = b"\0\0"  # How every zip archive that `torch.save` writes ends.
_PIECE = 1 << 22  # A store's client buffers all that it is handed at once.
_WORTH_A_THREAD = 1 << 20
_IN_CACHE = 1 << 19  # So much is summed while it is still in the processor's cache.


def _seal(checksum: int) -> bytes:
    """Takes the place of the empty comment of the archive, where `torch.load` ignores it."""
    comment = b"fnhooks crc32 %08x" % checksum
    return struct.pack("<H", len(comment)) + comment


class _Sealing:
    """A file that is summed as it is written, and sealed with no seek: bucket mounts have none."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum, self.tail = file, 0, b""
        self.error: BaseException | None = None

    def write(self, chunk: bytes) -> int:
        try:
            wait = self._begin_sum(view := memoryview(chunk).cast("B"))
            try:
                self._write(view)
            finally:
                wait()
            return len(view)
        except BaseException as error:
            self.error = self.error or error  # Its traceback keeps the memory alive for the sum.
            raise

    def _begin_sum(self, view: memoryview) -> Callable[[], None]:
        """A large chunk is summed while it is written. Returns what waits for the sum."""

        def add() -> None:
            self.checksum = zlib.crc32(view, self.checksum)

        if len(view) >= _WORTH_A_THREAD:
            with contextlib.suppress(RuntimeError):  # Python starts no thread as it shuts down.
                (thread := threading.Thread(target=add)).start()
                return thread.join
        add()
        return lambda: None

    def _write(self, view: memoryview) -> None:
        if len(view) < (held := len(_NO_COMMENT)):
            view, self.tail = memoryview(self.tail + view), b""
        self.file.write(self.tail)
        body, self.tail = view[:-held], bytes(view[-held:])  # The seal replaces the last ones.
        for start in range(0, len(body), _PIECE):
            self.file.write(body[start : start + _PIECE])

    def flush(self) -> None:
        pass


def save(content: Any, file: BinaryIO) -> None:
    sealing = _Sealing(file)
    try:
        torch.save(content, cast(BinaryIO, sealing))
    except RuntimeError:  # torch reports a full disk as "unexpected pos".
        if sealing.error:
            raise sealing.error from None
        raise
    file.write(_seal(sealing.checksum))


def checksum(path: Location) -> int:
    total = 0
    with path.open("rb") as file:
        while chunk := file.read(_IN_CACHE):
            total = zlib.crc32(chunk, total)
    return total


class Checking(io.RawIOBase):
    """A file that is summed as it is read, so that one pass loads it and checks it.

    `torch.load` reads the archive's directory at the end, and then the rest from front to back.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file: Any = file
        self._body = max(0, file.seek(0, os.SEEK_END) - len(_seal(0)))
        self._checksum = self._summed = file.seek(0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return int(self._file.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        view, start, done = memoryview(buffer).cast("B"), self._file.tell(), 0
        if 0 < start - self._summed < _IN_CACHE:  # It has passed over a header or a short record.
            self._sum_up_to(start)
            self._file.seek(start)
        while count := self._file.readinto(view[done : done + _IN_CACHE]):
            if 0 <= (known := self._summed - (start + done)) < count:
                self._add(view[done + known : done + count])
            done += count
        return done

    def _add(self, chunk: Any) -> None:
        chunk = chunk[: self._body - self._summed]
        self._checksum, self._summed = zlib.crc32(chunk, self._checksum), self._summed + len(chunk)

    def _sum_up_to(self, end: int) -> None:
        self._file.seek(self._summed)
        while chunk := self._file.read(min(_IN_CACHE, min(end, self._body) - self._summed)):
            self._add(chunk)

    def is_sound(self) -> bool:
        """It reads whatever has not been summed."""
        self._sum_up_to(self._body)
        tail = self._file.read()
        if tail == _seal(zlib.crc32(_NO_COMMENT, self._checksum)):
            return True
        # A file that a user has loaded and saved again has no seal, but the zip's own checksums.
        if tail[-22:].startswith(_ZIP_END) and tail.endswith(_NO_COMMENT):
            with contextlib.suppress(*BAD_ARCHIVE), archive(self._file) as opened:
                return opened.testzip() is None
        return False


def archive(file: BinaryIO) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, OSError):  # It could not be read, which is no damage.
            raise error.__context__ from None
        raise
