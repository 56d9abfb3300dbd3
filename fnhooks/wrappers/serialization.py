"""`torch.save` and `torch.load`, made independent of the settings that a user has made in torch.

The settings are never patched. In torch 2.7 all threads share them, so the user's code would see
the change while we save in the background.
"""

from __future__ import annotations

import contextlib
import copyreg
import io
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, TypeAlias

import torch
from toolz import get_in
from torch.utils.serialization import config

from fnhooks.wrappers import tensors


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


# `load` puts all tensors on the CPU. `load_state_dict` copies weights to their devices, but nothing
# does so for a tensor in `state.memory`, for example. So a checkpoint stores a device map, with the
# keys that lead to each such tensor:
#
#     [(("memory", "running_mean"), "cuda:0"), ...]

KeyPath: TypeAlias = tuple[Any, ...]
DeviceMap: TypeAlias = list[tuple[KeyPath, str]]  # Plain tuples, because they are stored.


def find_device_tensors(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Yield the path and the device of each tensor in `value` that is on an accelerator.

    Sharded tensors are left out, since they are put on their devices as they are read.
    """
    if isinstance(value, torch.Tensor):
        if not (value.is_cpu or value.is_meta or tensors.is_sharded(value)):
            yield path, str(value.device)
        return
    for key, item in _items(value):
        if type(item) not in (int, float, str):  # This keeps long lists of numbers quick.
            yield from find_device_tensors(item, (*path, key))


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    return ()


def not_moved_by_load_state_dict(state_dicts: dict[str, Any]) -> DeviceMap:
    """The device map of the tensors in state dicts that `load_state_dict` does not move.

    They are the tensors in an optimizer's `param_groups`, and in a module's extra state.
    """
    device_map = []
    for path, device in find_device_tensors(state_dicts):
        is_extra_state = any(str(key).endswith("_extra_state") for key in path)
        if "param_groups" in path or is_extra_state:
            device_map.append((path, device))
    return device_map


def restore_devices(
    saved: dict[str, Any],
    device_map: DeviceMap,
    saved_devices: Mapping[str, int],
    current_devices: Mapping[str, int],
) -> None:
    """Move the tensors in `saved` to their devices, in place.

    `saved_devices` and `current_devices` give this rank's own device of each type, at the save and
    now. A tensor that was on the rank's own device, or on one that no longer exists, goes to the
    rank's current one. If the machine has no device of that type, the tensor stays on the CPU.
    """
    for path, device_name in device_map:
        device_type, _, index_text = device_name.partition(":")
        backend = getattr(torch, device_type, None)
        tensor = get_in(path, saved)
        if not isinstance(tensor, torch.Tensor) or not backend or not backend.is_available():
            continue
        index = int(index_text or 0)
        if index == saved_devices.get(device_type) or index >= backend.device_count():
            index = current_devices.get(device_type, 0)
        _set_in(saved, path, tensor.to(torch.device(device_type, index)))


def _set_in(container: Any, path: KeyPath, value: Any) -> Any:
    """Set the item at `path`, and return the container. A tuple on the way is rebuilt."""
    key = path[0]
    if len(path) > 1:
        value = _set_in(container[key], path[1:], value)
    if isinstance(container, tuple):
        return (*container[:key], value, *container[key + 1 :])
    container[key] = value
    return container
