"""The same place in data that is cut into other batches, or shared among other ranks."""

from __future__ import annotations

import attrs

from fnhooks.base import ranks
from fnhooks.base.resume_status import ResumeStatus
from fnhooks.data import loaders
from fnhooks.data.cursor import Cursor
from fnhooks.data.positions import Position, Sharing

_RANKS_CHANGED = "the number of ranks has changed"


def warn_of_other_ranks(status: ResumeStatus, ranks_then: int, ranks_now: int) -> None:
    """Tell the user that the data order differs, because the number of ranks has changed."""
    status.intended_change = _RANKS_CHANGED
    _warn_of_other_order(status, _describe_ranks(ranks_then, ranks_now))


def _warn_of_other_order(status: ResumeStatus, change: str, advice: str = "") -> None:
    status.inexact(f"{change}, so the data order differs. Weights and optimizer are loaded{advice}")


def _describe_ranks(ranks_then: int | None, ranks_now: int) -> str:
    return f"the checkpoint is from {ranks_then} rank(s) and this run has {ranks_now}"


def rebatched(place: Position, cursor: Cursor, status: ResumeStatus) -> Position:
    """Of several loaders, some may not be trained on, so only the data's length tells then."""
    now = list(map(loaders.batch_size, cursor.data_parts.loaders))
    then, sharing = place.batch_sizes or now, cursor.sharing
    regrouped = place.sharing and sharing and place.sharing.replicas != sharing.replicas
    if place.ranks or regrouped:
        return _among_todays_ranks(place, cursor, status)
    resized = then != now and len(then) == len(now) == 1
    if not resized and place.length in (None, cursor.length):
        return place
    if resized or not place.taken:
        status.intended_change = (
            "the batch size has changed" if resized else "the data has another length"
        )
    length, place = (
        place.length,
        attrs.evolve(place.unchecked(), length=cursor.length, batch_sizes=now),
    )
    if not place.taken:
        return attrs.evolve(place, peek=None)
    if not resized:
        status.inexact(f"the data had {length} batches and now has {cursor.length}")
        return attrs.evolve(place, shift=0, lag=0)
    if then[0] and now[0]:
        place = _after(place, place.taken * then[0] - place.shift, now[0])
    if not (then[0] and loaders.can_rebatch(cursor.data, cursor.data_parts.loaders[0])):
        status.inexact(
            f"the batch size was {then} and is now {now}, and this data cannot go on from the "
            "same sample. Change it at an epoch's end, or use a plain DataLoader"
        )
        return attrs.evolve(place, shift=0, lag=0)
    return place


def _after(place: Position, samples: int, batch_size: int) -> Position:
    taken = -(-samples // batch_size)
    return attrs.evolve(place, taken=taken, shift=taken * batch_size - samples, peek=None)


def _among_todays_ranks(place: Position, cursor: Cursor, status: ResumeStatus) -> Position:
    """The ranks share what is left of the epoch's order. No rank's generators fit that."""
    size, now = ranks.world().size, cursor.sharing
    then = _sharing_then(place, now)
    sizes = list(map(loaders.batch_size, cursor.data_parts.loaders))
    anew = Position(
        epoch=place.epoch, taken=0, length=cursor.length, batch_sizes=sizes, sharing=now
    )
    status.intended_change = _RANKS_CHANGED
    change = _describe_ranks(place.ranks, size)
    if not place.ranks:
        change = "the data is shared among another number of ranks"
    if not (then and now and then[1:] == now[1:] and place.batch_sizes):
        advice = ". To keep the order, give both runs a DataLoader with a DistributedSampler"
        _warn_of_other_order(status, change, advice)
        if place.length and cursor.length:  # The same share of the epoch is left.
            return attrs.evolve(anew, taken=place.taken * cursor.length // place.length)
        return attrs.evolve(anew, taken=place.taken * (place.ranks or size) // size)
    status.inexact(f"{change}; the samples are the same, and the bits are not")
    done = (place.taken * (place.batch_sizes[0] or 0) - place.shift) * then.replicas + place.lag
    batches = cursor.data_parts.loaders[0].batch_sampler
    sampler = batches.sampler
    whole, rest = divmod(max(0, now.samples - done), now.replicas)
    left = whole + (rest > 0 and not getattr(sampler, "drop_last", False))
    if not place.taken or not (passed := len(sampler) - left):
        return anew
    anew = attrs.evolve(anew, lag=done - passed * now.replicas)
    return _after(anew, passed, batches.batch_size)


def _sharing_then(place: Position, now: Sharing | tuple[()]) -> Sharing | None:
    """An earlier release did not store it, but the data's length shows a sampler like today's."""
    if place.sharing is not None or not (now and place.ranks and place.batch_sizes):
        return place.sharing or None
    batches = now.samples / place.ranks / (place.batch_sizes[0] or 1)
    is_alike = place.ranks > 1 and abs(batches - (place.length or 0)) < 1
    return now._replace(replicas=place.ranks) if is_alike else None


def check_length(place: Position, cursor: Cursor, status: ResumeStatus) -> None:
    """For a run that had ended: with other data, its result is not this script's."""
    if place.length not in (None, cursor.length) and not status.warned:
        status.inexact(
            f"the data had {place.length} batches and now has {cursor.length}, but the result is "
            "that of the run which has ended. Give a new run a folder of its own"
        )
