"""The same place in data that is cut into other batches than when it was saved."""

from __future__ import annotations

import attrs

from fnhooks.data import loaders
from fnhooks.data.cursor import Cursor
from fnhooks.data.places import Place
from fnhooks.verdicts import Verdict


def in_todays_batches(place: Place, cursor: Cursor, verdict: Verdict) -> Place:
    """Of several loaders, some may not be trained on, so only the data's length tells then."""
    now = list(map(loaders.batch_size, cursor.contents.loaders))
    then = place.batch_sizes or now
    resized = then != now and len(then) == len(now) == 1
    if not resized and place.length in (None, cursor.length):
        return place
    if resized or not place.taken:
        verdict.change = "the batch size has changed" if resized else "the data has another length"
    length, place = (
        place.length,
        attrs.evolve(place.unchecked(), length=cursor.length, batch_sizes=now),
    )
    if not place.taken:
        return attrs.evolve(place, peek=None)
    if not resized:
        verdict.inexact(f"the data had {length} batches and now has {cursor.length}")
        return attrs.evolve(place, shift=0)
    shift = 0
    if then[0] and now[0]:
        samples = place.taken * then[0] - place.shift
        place, shift = (
            attrs.evolve(place, taken=-(-samples // now[0]), peek=None),
            -samples % now[0],
        )
    if not (then[0] and loaders.can_rebatch(cursor.data, cursor.contents.loaders[0])):
        shift = 0
        verdict.inexact(
            f"the batch size was {then} and is now {now}, and this data cannot go on from the "
            "same sample. Change it at an epoch's end, or use a plain DataLoader"
        )
    return attrs.evolve(place, shift=shift)


def check_length(place: Place, cursor: Cursor, verdict: Verdict) -> None:
    """For a run that had ended: with other data, its result is not this script's."""
    if place.length not in (None, cursor.length) and not verdict.warned:
        verdict.inexact(
            f"the data had {place.length} batches and now has {cursor.length}, but the result is "
            "that of the run which has ended. Give a new run a folder of its own"
        )
