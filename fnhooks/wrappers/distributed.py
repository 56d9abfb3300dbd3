"""How the ranks of a `torch.distributed` job exchange values."""

from __future__ import annotations

import datetime
import pickle
import struct
import weakref
import zlib
from typing import Any

import torch
import torch.distributed as dist

from fnhooks.base import ranks

# Long, because ranks wait here for a debug shell or one rank's evaluation. A rank that dies
# closes its sockets, which ends the wait at once.
_TIMEOUT = datetime.timedelta(days=1)
_HEADER = struct.Struct("II")  # The topic's checksum, and the size of the message.
_SLOT = 48
_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # By default group.


def _group(default: Any) -> Any:
    """One for the process, until torch ends it with the rest. Ending one can deadlock torch 2.7."""
    if default not in _groups:
        _groups[default] = weakref.ref(dist.new_group(backend="gloo", timeout=_TIMEOUT))
    return _groups[default]()


def all_reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum over the ranks, on the tensor's device. The host does not wait for it."""
    if ranks.world().size > 1:
        dist.all_reduce(
            tensor := tensor.clone(), group=ranks.world().group if tensor.is_cpu else None
        )
    return tensor


def rank_and_size() -> tuple[int, int]:
    """Of the process, also outside a run."""
    is_launched = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if is_launched else (0, 1)


def current_world() -> ranks.World:
    """The ranks that a run begins on. They talk over gloo on the CPU, so that no GPU waits."""
    rank, size = rank_and_size()
    if ranks.world().alone or size == 1:
        return ranks.world()
    return ranks.World(rank, size, _gather, _group(dist.group.WORLD))


def _gather(value: Any, topic: str) -> list[Any]:
    message, checksum = pickle.dumps(value), zlib.crc32(topic.encode())
    # Every exchange opens with a slot of one size, so ranks that are out of step get an error
    # rather than a hang. A flag or a number fits into it. Only longer news needs a second round.
    slots = _everyones((_HEADER.pack(checksum, len(message)) + message)[:_SLOT].ljust(_SLOT))
    checksums, sizes = zip(*map(_HEADER.unpack_from, slots), strict=True)
    if set(checksums) != {checksum}:
        raise RuntimeError(
            f"the ranks are out of step: rank {ranks.world().rank} waits to agree on {topic!r} and "
            "another rank on something else. Give every rank the same hook, and use "
            "main_process(hook), not `if rank == 0`, for work on one rank"
        )
    if max(sizes) > _SLOT - _HEADER.size:
        return [pickle.loads(slot) for slot in _everyones(message.ljust(max(sizes)))]
    return [pickle.loads(slot[_HEADER.size :]) for slot in slots]


def _everyones(message: bytes) -> list[bytes]:
    """Each rank's message, of one length, by Bruck's all-gather: a rank sends log2(n) times.

    In gloo's own collectives, a rank either sends n times or waits for a ring of n ranks.
    """
    (rank, size), width = ranks.world()[:2], len(message)
    held = message  # This rank's, and those of the ranks after it.
    while (count := len(held) // width) < size:
        held += _swapped(held[: (size - count) * width], count)
    starts = ((other - rank) % size * width for other in range(size))
    return [held[start : start + width] for start in starts]


def _swapped(message: bytes, distance: int) -> bytearray:
    """Send to the rank that is so far before this one, and receive from the one so far after."""
    rank, size, _, group, _ = ranks.world()
    mine, theirs = bytearray(message), bytearray(len(message))
    receipt = group.recv([torch.frombuffer(theirs, dtype=torch.uint8)], (rank + distance) % size, 0)
    group.send([torch.frombuffer(mine, dtype=torch.uint8)], (rank - distance) % size, 0).wait()
    receipt.wait()
    return theirs
