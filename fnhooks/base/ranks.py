"""How the ranks of one run talk. With a single process, every function here returns at once."""

from __future__ import annotations

import contextlib
import datetime
import functools
import pickle
import struct
import weakref
import zlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

# Long, because ranks wait here for a debug shell or one rank's evaluation. A rank that dies
# closes its sockets, which ends the wait at once.
_TIMEOUT = datetime.timedelta(days=1)
_HEADER = struct.Struct("II")  # The topic's checksum, and the size of the message.
_SLOT = 128
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By default group.


class World(NamedTuple):
    rank: int = 0
    size: int = 1
    group: Any = None
    alone: bool = False  # Inside `main_process`, while other ranks exist.


_world: ContextVar[World] = ContextVar("fnhooks.world", default=World())  # noqa: B039
world = _world.get


def is_main() -> bool:
    return world().rank == 0


def _group(default: Any) -> Any:
    """One for the process, until torch ends it with the rest. Ending one can deadlock torch 2.7."""
    if default not in _groups:
        _groups[default] = weakref.ref(dist.new_group(backend="gloo", timeout=_TIMEOUT))
    return _groups[default]()


@contextlib.contextmanager
def joined() -> Iterator[None]:
    """Let the ranks talk during a run, over gloo on the CPU so that no GPU has to wait."""
    launched = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    if world().alone or not launched:
        yield
        return
    token = _world.set(World(dist.get_rank(), dist.get_world_size(), _group(dist.group.WORLD)))
    try:
        yield
    finally:
        _world.reset(token)


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Act as a single process: the other ranks are not running this code."""
    token = _world.set(World(alone=world().alone or world().size > 1))
    try:
        yield
    finally:
        _world.reset(token)


def gather(value: T, topic: str = "gather") -> list[T]:
    """Every rank's value, as a list in rank order. All ranks must call it at the same point.

    Outside a run, it sees only its own rank.

    Args:
        value: Anything that can be pickled.
        topic: Ranks that meet with different topics get an error instead of a hang.

    Examples:
        >>> gather(0.5)
        [0.5]
    """
    if world().size == 1:
        return [value]
    message, checksum = pickle.dumps(value), zlib.crc32(topic.encode())
    # Every exchange opens with a slot of one size, so ranks that are out of step get an error
    # rather than a hang. Most messages fit into the slot and need no second round.
    slots = _exchange((_HEADER.pack(checksum, len(message)) + message)[:_SLOT], _SLOT)
    checksums, sizes = zip(*map(_HEADER.unpack_from, slots), strict=True)
    if set(checksums) != {checksum}:
        raise RuntimeError(
            f"the ranks are out of step: rank {world().rank} waits to agree on {topic!r} and "
            "another rank on something else. Give every rank the same hook, and use "
            "main_process(hook), not `if rank == 0`, for work on one rank"
        )
    if max(sizes) > _SLOT - _HEADER.size:
        return [pickle.loads(slot) for slot in _exchange(message, max(sizes))]
    return [pickle.loads(slot[_HEADER.size :]) for slot in slots]


def summed(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over the ranks, on the tensor's device. The host does not wait for it."""
    if world().size > 1:
        dist.all_reduce(tensor := tensor.clone(), group=world().group if tensor.is_cpu else None)
    return tensor


def wait(topic: str) -> None:
    """Wait for rank 0's slow work here, where no time-out of the training's group applies."""
    gather(None, topic)


def _exchange(message: bytes, width: int) -> list[bytearray]:
    _, size, group, _ = world()
    mine, received, input, output = _slots(size) if width == _SLOT else _pair(size * width)
    mine[:] = message.ljust(width, b"\0") * size
    dist.all_to_all_single(output, input, group=group)
    return [received[start : start + width] for start in range(0, size * width, width)]


def _pair(length: int) -> tuple[bytearray, bytearray, torch.Tensor, torch.Tensor]:
    a, b = bytearray(length), bytearray(length)
    return a, b, torch.frombuffer(a, dtype=torch.uint8), torch.frombuffer(b, dtype=torch.uint8)


@functools.cache
def _slots(size: int) -> tuple[bytearray, bytearray, torch.Tensor, torch.Tensor]:
    return _pair(size * _SLOT)
