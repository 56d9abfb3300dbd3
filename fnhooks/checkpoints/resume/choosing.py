"""Which checkpoints a run may resume from, decided from a listing alone.

A run may save often to a local disk and now and then to a bucket:

    resume=["/scratch/run", "s3://bucket/run"]

The first entry that has a checkpoint says which run this is. Of all that run's checkpoints, the
newest usable one is loaded, wherever it is. A folder that the run saves to must not hold
checkpoints that it does not continue, since it would overwrite or remove them.

A "place" is a folder or a single file, named by its `stores.identity`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Contents(NamedTuple):
    """The checkpoints that one place holds."""

    run_id: str | None  # None if no header can be read.
    steps: list[int]  # Oldest first.
    is_damaged: bool = False  # Whether damage is why no header can be read.
    parent: str | None = None  # For a single file, its folder.
    is_outdated: bool = False  # For a single file, whether its folder has a newer checkpoint.


class Candidate(NamedTuple):
    place: str
    step: int
    is_file: bool = False  # Whether the place is the checkpoint itself.
    is_branch: bool = False  # Whether its run could still go on by itself, apart from this one.


class Plan(NamedTuple):
    candidates: Sequence[Candidate] = ()  # To try in this order. With none, the run starts afresh.
    refused: str | None = None  # A folder that the run must not save to.
    missing: str | None = None  # On a fresh start, an entry that is probably misspelt.


def choose(
    listing: Mapping[str, Contents],
    resume: Sequence[str],
    folders: Sequence[str],
    state: tuple[str, int] = ("", 0),
) -> Plan:
    """Decide where a run goes on.

    Args:
        listing: The places that hold checkpoints, in the order of `resume` and then `folders`.
        resume: The entries of `resume=`.
        folders: The folders that the run saves to.
        state: The run id and the step of the state that `fit` was given. Without `resume=`, a
            state that an earlier `fit` returned may go on in that run's folders.
    """
    if resume:
        sources, continued = _places_of_the_run(listing, resume, folders)
    else:
        run_id, step = state
        sources = []
        continued = [
            place
            for place, contents in listing.items()
            if contents.run_id == run_id and contents.steps[-1] <= step
        ]

    refused = [place for place in listing if place in folders and place not in continued]
    # Loading a damaged file raises an error that says more than a refusal of its folder would.
    damaged_files = [
        place for place in sources if listing[place].parent and listing[place].is_damaged
    ]
    has_only_damaged_files = bool(sources) and damaged_files == sources
    if refused and not has_only_damaged_files:
        return Plan(refused=refused[0])
    if sources:
        return Plan(_candidates({place: listing[place] for place in sources}, folders))

    not_saved_to = [place for place in resume if place not in folders]
    has_other_places = bool(folders) or len(resume) > 1
    return Plan(missing=not_saved_to[-1] if not_saved_to and has_other_places else None)


def _places_of_the_run(
    listing: Mapping[str, Contents], resume: Sequence[str], folders: Sequence[str]
) -> tuple[list[str], list[str]]:
    """The places to load from, and the places with checkpoints that the run may save to."""
    entries = [place for place in listing if place in resume]
    readable = [place for place in entries if listing[place].run_id]
    if not readable:
        return entries, entries
    first = listing[readable[0]]
    # A place whose headers are all damaged may be this run's too.
    named = [place for place in entries if listing[place].run_id in (None, first.run_id)]
    if (first.parent or readable[0]) not in folders:
        return named, named

    # The run goes on in its own folder, so `resume=` need not name its other folders.
    unnamed = [
        place
        for place, contents in listing.items()
        if place not in resume and (contents.run_id == first.run_id or contents.is_damaged)
    ]
    if not first.parent:
        return named + unnamed, named + unnamed

    # `resume=` names one file. The run may save beside it only if no checkpoint there is newer.
    if first.parent in unnamed and listing[first.parent].steps[-1] != first.steps[-1]:
        unnamed.remove(first.parent)
    return named, named + unnamed


def _candidates(sources: Mapping[str, Contents], folders: Sequence[str]) -> list[Candidate]:
    """The newest comes first. A run branches if it goes back by name, or saves only elsewhere."""
    homes = {contents.parent or place for place, contents in sources.items() if contents.run_id}
    saves_elsewhere = bool(folders) and homes.isdisjoint(folders)
    candidates = [
        Candidate(place, step, bool(contents.parent), saves_elsewhere or contents.is_outdated)
        for place, contents in sources.items()
        for step in contents.steps
    ]
    return sorted(candidates, key=lambda candidate: candidate.step, reverse=True)
