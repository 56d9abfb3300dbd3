"""Operations that work on any tensor: sharded over ranks (a `DTensor`), sparse or on a device."""

from __future__ import annotations

import cmath
import copy
import ctypes
import dataclasses
import functools
import inspect
import math
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Mapping, MutableMapping
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from fnhooks.engine import arguments
from fnhooks.engine.frozen import FrozenDict

_SAMPLE_ELEMENTS = 4096  # So many elements go into a quick checksum.
_MAX_CHUNK_WORDS = 2**20  # How many 32-bit words a checksum on a device handles at a time.
# Two arbitrary odd numbers, which scramble a word's position into its weight in a checksum.
_FIRST_MULTIPLIER = 0x2545F4914F6CDD1D
_SECOND_MULTIPLIER = 0x369DEA0F31A53F85


# Shards


def is_sharded(value: Any) -> bool:
    """Whether `value` is a `DTensor`."""
    module = sys.modules.get("torch.distributed.tensor")  # If it is not imported, there are none.
    return module is not None and isinstance(value, module.DTensor)


def is_split(value: Any) -> bool:
    """Whether `value` is a `DTensor` of which other ranks hold parts that this rank lacks."""
    if not is_sharded(value):
        return False
    dimensions = zip(value.placements, value.device_mesh.shape, strict=True)
    return any(size > 1 and not placement.is_replicate() for placement, size in dimensions)


def local_shard(tensor: Any) -> Any:
    """This rank's shard of a sharded tensor. Any other tensor is returned as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def cpu_copy(tensor: Any) -> Any:
    """A copy of this rank's shard on the CPU, where it takes no device memory."""
    return local_shard(tensor.detach()).to("cpu", copy=True)


def gather_full(tensor: Any) -> Any:
    """The full tensor, gathered from its shards if it is sharded. All ranks must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def mesh_ranks(sharded: Any) -> list[int]:
    """The ranks that hold a shard of this `DTensor`."""
    return list(sharded.device_mesh.mesh.flatten().tolist())


def any_across_mesh(flag: bool, tensor: Any) -> bool:
    """Whether `flag` is true on any rank that holds a shard of `tensor`. They must all call it."""
    if not is_sharded(tensor):
        return flag
    from torch.distributed.tensor import DTensor, Partial

    mesh = tensor.device_mesh
    vote = local_shard(tensor).new_full((), flag, dtype=torch.float32)
    # `full_tensor` sums a partial tensor over the mesh.
    votes = DTensor.from_local(vote, mesh, [Partial()] * mesh.ndim).full_tensor()
    return bool(votes)


# NaN and infinity


def all_finite(tensors: Iterable[Any]) -> bool:
    """Whether no tensor holds NaN or infinity. Of a sharded one, only this rank's shard counts.

    As long as all is finite, this waits for each device only once.
    """
    return all_finite_and_read(tensors, None)[0]


def all_finite_and_read(tensors: Iterable[Any], scalar: Any) -> tuple[bool, float | None]:
    """`all_finite`, and the value of a plain tensor with one element, for the same wait."""
    summable = [_summable_values(tensor) for tensor in tensors]
    total = 0.0
    on_devices = []
    for tensor in summable:
        if tensor.is_cpu:
            total += tensor.sum().item()
        elif not tensor.is_meta:
            on_devices.append(tensor)
    value = None
    is_readable = type(scalar) is torch.Tensor and not scalar.is_meta
    if on_devices:
        norm = torch.nn.utils.get_total_norm(on_devices)
        if is_readable and scalar.device == norm.device:
            norm, value = torch.stack([norm, scalar.detach().reshape(())]).tolist()
        total += float(norm)
    if is_readable and value is None:
        value = scalar.item()
    # The total may only have overflowed, so look at each element.
    is_finite = cmath.isfinite(total) or all(bool(one.isfinite().all()) for one in summable)
    return is_finite, value


def _summable_values(tensor: Any) -> Any:
    """The tensor's values on this rank, as a dense tensor that `sum` and `norm` accept."""
    if type(tensor) is torch.Tensor and tensor.dtype is torch.float32 and not tensor.is_sparse:
        return tensor  # The usual case, which may come up at every step.
    if tensor.requires_grad:
        tensor = tensor.detach()
    tensor = local_shard(tensor)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    if tensor.itemsize == 1:  # The 8-bit dtypes lack those kernels.
        tensor = tensor.float()
    return tensor


# Checksums


def checksum(tensor: torch.Tensor) -> int:
    """A checksum of the dtype, the shape and every element, computed on the tensor's device.

    It needs less memory than the tensor takes. Equal tensors on the CPU and on an accelerator may
    have different checksums.
    """
    description = [tensor.dtype, tensor.shape, _hash_values(tensor)]
    return zlib.crc32(repr(description).encode())


def _hash_values(tensor: Any) -> object:
    if tensor.is_meta or not tensor.numel():
        return None
    if tensor.is_quantized:
        return _hash_values(tensor.dequantize())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return _hash_values(sparse.indices()), _hash_values(sparse.values())
    is_whole_words = tensor.nbytes % 4 == 0
    if tensor.is_cpu or not is_whole_words:
        return zlib.crc32(bytes_of(tensor))
    return _weighted_sums(tensor)


def _weighted_sums(tensor: Any) -> list[int]:
    """Read the tensor's memory as 32-bit words, and return a weighted sum of each chunk of them."""
    raw_bytes = tensor.resolve_conj().contiguous().reshape(-1).view(torch.uint8)
    if raw_bytes.storage_offset() % 4:  # A view as words must be aligned.
        raw_bytes = raw_bytes.clone()
    words = raw_bytes.view(torch.int32)
    # The weights and the products are int64. Small chunks keep them below the tensor's own size.
    chunk_size = min(_MAX_CHUNK_WORDS, len(words) // 8 + 1)
    # Each position has its own weight. Otherwise a swap of two rows would go unnoticed.
    weights = torch.arange(1, chunk_size + 1, device=tensor.device)
    weights.mul_(_FIRST_MULTIPLIER)
    weights.bitwise_xor_(weights >> 29)
    weights.mul_(_SECOND_MULTIPLIER)
    sums = [(chunk * weights[: len(chunk)]).sum() for chunk in words.split(chunk_size)]
    return torch.stack(sums).tolist()


def is_on_host(leaf: Any) -> bool:
    """Whether `leaf` can be read without waiting for a device."""
    return not isinstance(leaf, torch.Tensor) or leaf.is_cpu


def bytes_of(tensor: Any) -> Any:
    """A dense tensor's bytes on the CPU, as a buffer. This works without NumPy."""
    on_cpu = tensor if tensor.is_cpu else tensor.cpu()
    contiguous = on_cpu.detach().resolve_conj().contiguous()
    buffer = (ctypes.c_char * contiguous.nbytes).from_address(contiguous.data_ptr())
    buffer.owner = contiguous  # Keep the memory alive for as long as the buffer.
    return buffer


def quick_checksum(leaf: Any) -> int | None:
    """A checksum of a number or a text, or of some elements of a tensor or array on the host.

    It is the same in any process. Anything else has None.
    """
    numpy = sys.modules.get("numpy")
    is_numpy = numpy is not None and issubclass(type(leaf), numpy.ndarray | numpy.generic)
    if is_numpy and leaf.dtype.kind in "biufc":  # Bool, int, unsigned, float or complex.
        return zlib.crc32(_subsample(leaf).tobytes())
    if issubclass(type(leaf), int):
        return zlib.crc32(hex(leaf).encode())
    if issubclass(type(leaf), float | str | bytes):
        return zlib.crc32(ascii(leaf).encode())
    if issubclass(type(leaf), torch.Tensor):
        return _quick_checksum_of_tensor(leaf)
    return None


def _quick_checksum_of_tensor(tensor: Any) -> int | None:
    # Such a subclass, as `DTensor` is, computes every operation itself, even a view.
    is_emulated = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    with torch._C.DisableTorchFunctionSubclass():  # So no code of a subclass runs.
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if is_emulated or not is_dense or not tensor.is_cpu or torch.nn.parameter.is_lazy(tensor):
            return None
        return zlib.crc32(bytes_of(_subsample(tensor.detach())))


def _subsample(array: Any) -> Any:
    """A view of at most `_SAMPLE_ELEMENTS` elements, spread over the whole tensor or array."""
    while math.prod(array.shape) > _SAMPLE_ELEMENTS:
        stride = math.ceil(math.prod(array.shape) / _SAMPLE_ELEMENTS)
        longest_dim = array.shape.index(max(array.shape))
        index = [slice(None)] * longest_dim + [slice(None, None, stride)]
        array = array[tuple(index)]
    return array


def version(tensor: Any) -> int:
    """A count of the changes in place, which is read without waiting for the device."""
    return int(tensor._version)


def without_autocast() -> Any:
    """A block in which autocast is off for every type of device."""
    return torch._C._DisableAutocast()


# Moving a batch to a device, whatever containers its tensors are in

T = TypeVar("T")
Device = torch.device | str | int


def to_device(batch: T, device: Device, *, non_blocking: bool = False) -> T:
    """A copy of the batch with every tensor in it on `device`.

    Args:
        batch: A tensor, or any nesting of mappings, sequences and dataclasses. Objects with a
            `to` method of their own are moved by that method.
        device: The device to move the tensors to.
        non_blocking: As for `Tensor.to`.

    Examples:
        >>> to_device({"x": [torch.ones(2)], "name": "a"}, "meta")
        {'x': [tensor(..., device='meta', size=(2,))], 'name': 'a'}
    """
    non_blocking = arguments.flag("non_blocking", non_blocking)
    moved: T = _move(batch, device, non_blocking)
    return moved


def to_device_async(batch: T, device: Device | None) -> T:
    """`to_device` without waiting for the copy, on devices where later work is sure to wait."""
    if device is None:
        return batch
    is_safe = torch.device(device).type not in ("cpu", "mps")
    return to_device(batch, device, non_blocking=is_safe)


def _move(value: Any, device: Device, non_blocking: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=non_blocking)

    if callable(getattr(value, "to", None)):  # A PackedSequence, or a tokenizer's output.
        if non_blocking and _takes_non_blocking(value.__class__):
            return value.to(device, non_blocking=True)
        return value.to(device)

    if isinstance(value, Mapping):
        is_writable = isinstance(value, MutableMapping) and not isinstance(value, FrozenDict)
        moved: Any = copy.copy(value) if is_writable else {}  # A copy keeps the mapping's class.
        for key, item in value.items():
            moved[key] = _move(item, device, non_blocking)
        return moved

    if isinstance(value, list | tuple | deque):
        items = (_move(item, device, non_blocking) for item in value)
        if isinstance(value, deque):
            return deque(items, value.maxlen)
        if hasattr(value, "_make"):  # A named tuple.
            return value._make(items)
        return type(value)(items)

    if dataclasses.is_dataclass(type(value)):
        moved = copy.copy(value)
        for name, item in _attributes_to_move(moved).items():
            item = _move(item, device, non_blocking)
            object.__setattr__(moved, name, item)  # The dataclass may be frozen.
        return moved

    return value


def _attributes_to_move(instance: Any) -> dict[str, Any]:
    """A dataclass's fields, and its other tensors, such as a mask that `__post_init__` has made.

    Any other attribute stays the same object, since all batches may share it, as a vocabulary.
    """
    stored = getattr(instance, "__dict__", {})
    attributes = {name: value for name, value in stored.items() if torch.is_tensor(value)}
    for field in dataclasses.fields(instance):
        if hasattr(instance, field.name):  # One with `init=False` may be unset.
            attributes[field.name] = getattr(instance, field.name)
    return attributes


@functools.cache
def _takes_non_blocking(kind: type) -> bool:
    if kind is PackedSequence:  # Its `to` takes `**kwargs`.
        return True
    to = getattr(kind, "to", None)
    return inspect.isfunction(to) and "non_blocking" in inspect.signature(to).parameters
