"""Exchange Python values between the ranks of a `torch.distributed` job.

This is what `ranks.gather` does on several ranks. It uses a gloo group of its own on the CPU, so
that no GPU waits and the time-out of the training's group does not apply.

Every exchange begins with a packet of one fixed size from each rank:

    | checksum of the topic | length of the pickle | the first 40 bytes of the pickle |

So ranks that have reached different exchanges can still read each other's packets, and raise an
error instead of hanging. A flag or a number fits into the packet. Only if some rank's pickle is
longer does a second round follow, with the whole pickles.
"""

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

# The time-out is long because ranks wait here for a debug shell or for one rank's evaluation.
# A rank that dies closes its sockets, which ends the wait at once.
_TIMEOUT = datetime.timedelta(days=1)
_HEADER = struct.Struct("II")  # The checksum of the topic, and the length of the pickle.
_PACKET_BYTES = 48

# For each default process group, a weak reference to our gloo group.
_gloo_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def rank_and_size() -> tuple[int, int]:
    """The rank of this process and the number of ranks, also outside a run."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def world_for_new_run() -> ranks.World:
    """The ranks that take part in a run that begins now."""
    rank, size = rank_and_size()
    if ranks.world().alone or size == 1:
        return ranks.world()
    return ranks.World(rank, size, exchange=_gather, group=_gloo_group())


def _gloo_group() -> Any:
    """Our process group, which all runs share until torch destroys it along with the default one.

    We never destroy it ourselves, since that can deadlock torch 2.7.
    """
    default_group = dist.group.WORLD
    if default_group not in _gloo_groups:
        group = dist.new_group(backend="gloo", timeout=_TIMEOUT)
        _gloo_groups[default_group] = weakref.ref(group)
    return _gloo_groups[default_group]()


def all_reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of `tensor` over the ranks, on its device. The host does not wait for the device."""
    world = ranks.world()
    if world.size == 1:
        return tensor
    total = tensor.clone()
    group = world.group if total.is_cpu else None  # None is the training's default group.
    dist.all_reduce(total, group=group)
    return total


def _gather(value: Any, topic: str) -> list[Any]:
    pickled = pickle.dumps(value)
    topic_checksum = zlib.crc32(topic.encode())
    header = _HEADER.pack(topic_checksum, len(pickled))
    our_packet = (header + pickled)[:_PACKET_BYTES].ljust(_PACKET_BYTES)
    packets = _all_gather_bytes(our_packet)

    longest = 0
    for packet in packets:
        their_checksum, length = _HEADER.unpack_from(packet)
        if their_checksum != topic_checksum:
            raise RuntimeError(
                f"the ranks are out of step: rank {ranks.world().rank} waits to agree on {topic!r} "
                "and another rank on something else. Give every rank the same hook, and use "
                "main_process(hook), not `if rank == 0`, for work on one rank"
            )
        longest = max(longest, length)

    if _HEADER.size + longest <= _PACKET_BYTES:
        pickles = [packet[_HEADER.size :] for packet in packets]
    else:
        pickles = _all_gather_bytes(pickled.ljust(longest))
    return [pickle.loads(padded) for padded in pickles]  # `loads` ignores the padding.


def _all_gather_bytes(message: bytes) -> list[bytes]:
    """Return each rank's message, in rank order. All messages must have the same length.

    This is Bruck's all-gather, in which each of n ranks sends log2(n) times. In gloo's own
    collectives, a rank either sends n times or waits for a ring of n ranks.

    Each round doubles what a rank has. Rank 1 of 5 begins with [1]. It gets [2] from rank 2, then
    [3, 4] from rank 3, and then the one that is still missing, [0], from rank 0.
    """
    world = ranks.world()
    length = len(message)
    collected = message  # The messages of this rank and of the ranks after it, wrapping around.
    while len(collected) < world.size * length:
        have = len(collected) // length
        missing = world.size - have
        collected += _send_and_receive(collected[: missing * length], distance=have)
    messages = []
    for rank in range(world.size):
        position = (rank - world.rank) % world.size
        messages.append(collected[position * length : (position + 1) * length])
    return messages


def _send_and_receive(message: bytes, distance: int) -> bytearray:
    """Send `message` to `rank - distance`, and return as many bytes from `rank + distance`."""
    world = ranks.world()
    source = (world.rank + distance) % world.size
    destination = (world.rank - distance) % world.size
    outgoing = bytearray(message)
    incoming = bytearray(len(message))
    tag = 0
    receiving = world.group.recv([torch.frombuffer(incoming, dtype=torch.uint8)], source, tag)
    sending = world.group.send([torch.frombuffer(outgoing, dtype=torch.uint8)], destination, tag)
    sending.wait()
    receiving.wait()
    return incoming
