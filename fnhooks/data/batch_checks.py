"""Comparing the batches that a resume fetches again with the fingerprints in the position.

The epoch's first batch is fetched just as it was, so other tensors or text in it get a warning.
Weaker signs go to the logger: a later batch, and an attribute of a batch that is an object.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fnhooks.data import fingerprints
from fnhooks.data.fingerprints import Fingerprint
from fnhooks.data.positions import EpochStart, Position
from fnhooks.data.resume_status import EXTRAS_REMEDY, ResumeStatus
from fnhooks.wrappers import tensors

_ANOTHER_FIRST_BATCH = (
    "the epoch begins with another batch than it did. Either the data has changed, or it draws on "
    "something that is not saved: seed it, use no persistent workers with a random dataset, or "
    + EXTRAS_REMEDY
)
_ANOTHER_REPLAYED_BATCH = (
    "the replay of this epoch gave another batch {number} than the run had trained on. If the data "
    "keeps anything from batch to batch, such as a shuffled order or a buffer, give it a generator "
    "of its own, as with DataLoader(..., generator=torch.Generator().manual_seed(0)), and draw "
    "from that nowhere else but under evaluate. If it keeps nothing, the resume is exact; pass "
    "live(data) to skip the replay"
)


def check_first_batch(
    status: ResumeStatus, target: Position, batch: Any, lost_state: list[str]
) -> None:
    """Report a changed first batch. If the batch cannot be compared, report any lost state."""
    epoch_start = target.epoch_start
    differs = _first_batch_differs(epoch_start, batch)
    if differs is None:
        differs = bool(lost_state)
    if differs:
        status.suspect(lost_state[0] if lost_state else _ANOTHER_FIRST_BATCH)
        return
    has_saved_first_batch = epoch_start is not None and epoch_start.first_batch is not None
    if has_saved_first_batch and _attributes_differ(target.recent_batches.get(1), batch):
        status.note_replay_differs(_ANOTHER_FIRST_BATCH)


def checking_recent_batches(
    first_batch: Any, later_batches: Iterator[Any], target: Position, status: ResumeStatus
) -> Iterator[Any]:
    """Pass on an epoch's batches from the second on, and compare those that have a fingerprint.

    The first batch cannot show what the data draws later from a global generator. In the run, the
    model's dropout drew from that generator in between, and in a replay it does not.
    """
    first_pair = None
    if saved_first := target.recent_batches.get(1):
        first_pair = (saved_first, fingerprints.with_attributes(first_batch))
        if fingerprints.differ(*first_pair, in_detail=False):  # As for data that uses the model.
            status.note_replay_differs(_ANOTHER_REPLAYED_BATCH.format(number=1))
    for number, batch in enumerate(later_batches, 2):
        saved = target.recent_batches.get(number)
        if saved and _later_batch_differs(saved, batch, first_pair):
            status.note_replay_differs(_ANOTHER_REPLAYED_BATCH.format(number=number))
        yield batch


def _attributes_differ(saved: Fingerprint | None, batch: Any) -> bool:
    if not saved:
        return False
    return bool(fingerprints.differ(saved, fingerprints.with_attributes(batch), in_detail=False))


def _later_batch_differs(
    saved: Fingerprint, batch: Any, first_pair: tuple[Fingerprint, Fingerprint] | None
) -> bool:
    """`first_pair` is the first batch's fingerprint in the run and in the replay."""
    current = fingerprints.with_attributes(batch)
    if fingerprints.differ(saved, current, in_detail=False):
        return True
    if first_pair is None:
        return False
    return fingerprints.differ_where_repeatable(saved, current, first_pair)


def _first_batch_differs(epoch_start: EpochStart | None, batch: Any) -> bool | None:
    """Whether the epoch began with another batch than this, or None if nothing can tell."""
    saved = epoch_start.first_batch if epoch_start else None
    if isinstance(saved, int):
        return saved != fingerprints.digest(batch, _is_in_older_digest)
    if isinstance(saved, list):
        return fingerprints.differ(saved, fingerprints.of_batch(batch), in_detail=False)
    return None


def _is_in_older_digest(leaf: Any) -> bool:
    """Older checkpoints have one integer for the first batch, which covers only these leaves."""
    return tensors.is_on_host(leaf) and not isinstance(leaf, str | float)
