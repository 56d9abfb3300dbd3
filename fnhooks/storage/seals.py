"""The checksum that ends each file, by which a damaged one is known."""

from __future__ import annotations

import contextlib
import os
import struct
import sys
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


def _checksum(file: BinaryIO, size: int = sys.maxsize) -> int:
    checksum = 0
    while size and (chunk := file.read(min(size, 1 << 20))):
        checksum, size = zlib.crc32(chunk, checksum), size - len(chunk)
    return checksum


def checksum(path: Location) -> int:
    with path.open("rb") as file:
        return _checksum(file)


def is_sound(file: BinaryIO) -> bool:
    body = max(0, file.seek(0, os.SEEK_END) - len(_seal(0)))
    file.seek(0)
    checksum, tail = zlib.crc32(_NO_COMMENT, _checksum(file, body)), file.read()
    if tail == _seal(checksum):
        return True
    # A file that a user has loaded and saved again has no seal, but the archive's own checksums.
    if tail[-22:].startswith(_ZIP_END) and tail.endswith(_NO_COMMENT):
        with contextlib.suppress(*BAD_ARCHIVE), archive(file) as opened:
            return opened.testzip() is None
    return False


def archive(file: BinaryIO) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        if isinstance(error.__context__, OSError):  # It could not be read, which is no damage.
            raise error.__context__ from None
        raise
