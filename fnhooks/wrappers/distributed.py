"""Exchange Python values between the ranks of a `torch.distributed` job.

This is what `ranks.gather` and `ranks.broadcast` do on several ranks. They use a gloo group of
their own on the CPU, so that no GPU waits. `links.py` decides how long a rank waits for another.

Every exchange begins with a packet of one fixed size from each rank:

    | checksum of the topic | length of the pickle | the first 248 bytes of the pickle |

So ranks that have reached different exchanges can still read each other's packets, and raise an
error instead of hanging. A few numbers fit into the packet. Only if some rank's pickle is
longer does a second round follow, with the whole pickles.
"""

from __future__ import annotations

import datetime
import functools
import pickle
import struct
import weakref
import zlib
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from fnhooks.engine import ranks
from fnhooks.engine.kinds import modules_by_name
from fnhooks.wrappers import parallel, serialization, tensors
from fnhooks.wrappers.links import LONG_WAIT, Link
from fnhooks.wrappers.parallel import rank_and_size

_HEADER = struct.Struct("II")  # The checksum of the topic, and the length of the pickle.
_PACKET_BYTES = 256
_INLINE_BYTES = _PACKET_BYTES - _HEADER.size

# For each default process group, our links by their time-out.
_links: weakref.WeakKeyDictionary[Any, dict[datetime.timedelta, Link]] = weakref.WeakKeyDictionary()


def connected_world(model: Any) -> ranks.World:
    """All the ranks of the job, for a run with this model or dict of models."""
    rank, size = rank_and_size()
    link = _link(_training_timeout(model))
    return ranks.World(
        rank,
        size,
        exchange=functools.partial(_gather, link),
        broadcast=functools.partial(_broadcast, link),
        link=link,
    )


def _training_timeout(model: Any) -> datetime.timedelta:
    """The time-out of the process group of the model's DDP or mesh, or else of the default."""
    groups: list[Any] = []
    for root in modules_by_name(model).values():
        groups += [ddp.process_group for ddp in parallel.ddps_in(root)]
        sharded: list[Any] = list(filter(tensors.is_sharded, root.parameters()))
        for mesh in {parameter.device_mesh for parameter in sharded}:
            has_this_rank = mesh.get_coordinate() is not None
            if has_this_rank:
                groups += mesh.get_all_groups()
    timeouts = []
    for group in groups or [dist.group.WORLD]:
        timeouts += _backend_timeouts(group)
    return max(timeouts, default=dist.constants.default_pg_timeout)


def _backend_timeouts(group: Any) -> list[datetime.timedelta]:
    """torch has no public way to read these. A backend such as MPI has none."""
    backends = [group._get_backend(device) for device in group._device_types]
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps each backend.
    backends = [getattr(backend, "wrapped_pg", backend) for backend in backends]
    options: list[Any] = [getattr(backend, "options", None) for backend in backends]
    return [option._timeout for option in options if hasattr(option, "_timeout")]


def group_for_saves() -> Any:
    """A process group whose collectives wait for a slow disk. All ranks must call it.

    gloo has one time-out for connecting and for collectives, so this is a group of its own.
    """
    if ranks.world().size == 1:
        return None
    ranks.barrier("a group for saves")
    return _link(LONG_WAIT).group()


def _link(timeout: datetime.timedelta) -> Link:
    """Our connections, which runs share until torch destroys them along with the default group.

    We never destroy a group ourselves, since that can deadlock torch 2.7.
    """
    links = _links.setdefault(dist.group.WORLD, {})
    if timeout not in links:
        links[timeout] = Link(_connect(timeout), timeout, _message_lengths())
    return links[timeout]


def _connect(timeout: datetime.timedelta) -> Any:
    try:
        return dist.new_group(backend="gloo", timeout=timeout)
    except RuntimeError as error:
        raise RuntimeError(
            f"rank {dist.get_rank()} could not connect to the other ranks over gloo, which fnhooks "
            "uses beside the training's process group. On every node, set GLOO_SOCKET_IFNAME to "
            "the network interface that reaches the other nodes; gloo ignores NCCL_SOCKET_IFNAME. "
            "Every rank must also enter the run within the training group's time-out of "
            f"{timeout.total_seconds():g} s. It was: {error}"
        ) from error


def _message_lengths() -> dict[int, int]:
    """How many bytes of packets `_all_gather_bytes` sends to which rank."""
    rank, size = rank_and_size()
    lengths = {}
    distance = 1
    while distance < size:
        lengths[(rank - distance) % size] = min(distance, size - distance) * _PACKET_BYTES
        distance *= 2
    return lengths


def _gather(link: Link, value: Any, topic: str) -> list[Any]:
    pickled = serialization.dumps(value)
    lengths, pickles = _exchange_packets(link, pickled, topic, kind="gather")
    if max(lengths) > _INLINE_BYTES:
        pickles = _all_gather_bytes(pickled.ljust(max(lengths)), link.swap_payloads)
    return [pickle.loads(padded) for padded in pickles]  # `loads` ignores the padding.


def _broadcast(link: Link, value: Any, topic: str) -> Any:
    pickled = serialization.dumps(value) if ranks.is_main() else b""
    lengths, pickles = _exchange_packets(link, pickled, topic, kind="broadcast")
    if lengths[0] <= _INLINE_BYTES:
        return pickle.loads(pickles[0])
    return pickle.loads(_pass_down(link, pickled, lengths[0]))


def _pass_down(link: Link, payload: bytes, length: int) -> bytes:
    """Hand rank 0's bytes down a binary tree of the ranks.

    It is no collective, since under TORCH_DISTRIBUTED_DEBUG=DETAIL torch compares the number of a
    group's calls at each one, and our notices make that number differ between the ranks.
    """
    world = ranks.world()
    if world.rank > 0:
        payload = link.read_payload(length, source=(world.rank - 1) // 2)
    children = [rank for rank in (2 * world.rank + 1, 2 * world.rank + 2) if rank < world.size]
    link.send_payload(payload, children)
    return payload


def _exchange_packets(
    link: Link, pickled: bytes, topic: str, kind: str
) -> tuple[list[int], list[bytes]]:
    """Meet the other ranks. Returns the length and the first bytes of each one's pickle."""
    topic_checksum = zlib.crc32(f"{kind} {topic}".encode())
    header = _HEADER.pack(topic_checksum, len(pickled))
    our_packet = (header + pickled[:_INLINE_BYTES]).ljust(_PACKET_BYTES)
    with link.exchanging(topic):
        packets = _all_gather_bytes(our_packet, functools.partial(_send_and_receive, link))

    lengths = []
    for packet in packets:
        their_checksum, length = _HEADER.unpack_from(packet)
        if their_checksum != topic_checksum:
            raise ranks.OutOfStep(
                f"the ranks are out of step: rank {ranks.world().rank} waits to agree on {topic!r} "
                "and another rank on something else. Give every rank the same hook, and use "
                "main_process(hook), not `if rank == 0`, for work on one rank"
            )
        lengths.append(length)
    return lengths, [packet[_HEADER.size :] for packet in packets]


def _all_gather_bytes(message: bytes, swap: Callable[[bytes, int, int], bytes]) -> list[bytes]:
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
        destination = (world.rank - have) % world.size
        source = (world.rank + have) % world.size
        collected += swap(collected[: missing * length], destination, source)
    messages = []
    for rank in range(world.size):
        position = (rank - world.rank) % world.size
        messages.append(collected[position * length : (position + 1) * length])
    return messages


def _send_and_receive(link: Link, packets: bytes, destination: int, source: int) -> bytes:
    link.send(packets, destination)
    return link.receive(len(packets), source)
