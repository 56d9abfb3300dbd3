"""`torch.save` and `torch.load`, made independent of the settings that a user has made in torch.

The settings are never patched. In torch 2.7 all threads share them, so the user's code would see
the change while we save in the background.
"""

from __future__ import annotations

import contextlib
import copyreg
import io
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch
from torch.utils.serialization import config


def save(content: Any, file: IO[bytes]) -> None:
    """Save with a CRC for each member of the archive. That is how a header is checked alone."""
    with without_skip_data():
        if torch.serialization.get_crc32_options():
            torch.save(content, file)
        else:
            _save_with_crc32(content, file)


def _save_with_crc32(content: Any, file: Any) -> None:
    """Do what `torch.save` does, which has no argument to override `compute_crc32`."""
    compute_crc32 = True
    archive = torch._C.PyTorchFileWriter(file, compute_crc32, config.save.storage_alignment)
    protocol = torch.serialization.DEFAULT_PROTOCOL
    omit_byte_order = False
    try:
        torch.serialization._save(content, archive, pickle, protocol, omit_byte_order)  # type: ignore[no-untyped-call]
    finally:
        archive.write_end_of_file()


def load(file: Path | IO[bytes]) -> Any:
    """Load into the CPU's own memory, and run no code.

    torch cannot map an open file, and training would write into a file that is mapped as shared.
    """
    with without_skip_data():
        return torch.load(file, map_location="cpu", weights_only=True, mmap=False)


def dumps(value: Any) -> bytes:
    """Like `pickle.dumps`, whose tensors `pickle.loads` cannot read if `load.mmap` is set."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file)
    pickler.dispatch_table = copyreg.dispatch_table | _STORAGE_REDUCERS
    pickler.dump(value)
    return file.getvalue()


def _reduce_storage(storage: Any) -> Any:
    with without_skip_data():
        _, saved = storage.__reduce__()  # torch pickles a storage as the bytes of `torch.save`.
    return _load_storage, saved


def _load_storage(saved: bytes) -> Any:
    with without_skip_data():
        return torch.load(io.BytesIO(saved), weights_only=False, mmap=False)


_STORAGE_REDUCERS: dict[type, Any] = {
    torch.TypedStorage: _reduce_storage,
    torch.UntypedStorage: _reduce_storage,
}


@contextlib.contextmanager
def without_skip_data() -> Iterator[None]:
    """Suspend `torch.serialization.skip_data`, under which tensors would hold random memory."""
    this_thread = torch.serialization._serialization_tls
    was_skipping = this_thread.skip_data
    this_thread.skip_data = False
    try:
        yield
    finally:
        this_thread.skip_data = was_skipping
