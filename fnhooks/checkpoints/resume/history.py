"""Which checkpoint a run resumes from: `choose` decides, and `History` lists and reads.

A run may save often to a local disk and now and then to a bucket:

    resume=["/scratch/run", "s3://bucket/run"]

The first entry that has a checkpoint says which run this is. Of all that run's checkpoints, the
newest usable one is loaded, wherever it is. A folder that the run saves to must not hold
checkpoints that it does not continue, since it would overwrite or remove them.

A "place" is a folder or a single file, named by its `stores.identity`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
from toolz import unique

from fnhooks.checkpoints.storage import archives, files, folders, stores
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.engine import notes, ranks
from fnhooks.engine.scope import Scope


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
    missing: str | None = None  # On a fresh start, an entry that can only be misspelt.


def choose(
    listing: Mapping[str, Contents],
    resume: Sequence[str],
    folders: Sequence[str],
    state: tuple[str, int] = ("", 0),
    absent: Collection[str] = (),
) -> Plan:
    """Decide where a run goes on.

    Args:
        listing: The places that hold checkpoints, in the order of `resume` and then `folders`.
        resume: The entries of `resume=`.
        folders: The folders that the run saves to.
        state: The run id and the step of the state that `fit` was given. Without `resume=`, a
            state that an earlier `fit` returned may go on in that run's folders.
        absent: The entries of `resume=` that do not exist at all.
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

    missing = [place for place in resume if place not in folders and place in absent]
    return Plan(missing=missing[-1] if missing else None)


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


_FILE_SUFFIXES = (".pt", ".pth", ".ckpt")


@attrs.define
class History:
    """Where a run may resume from, and where it did."""

    entries: list[Location] = attrs.Factory(list)  # The places that `resume=` names.
    loaded_file: Location | None = None  # The checkpoint that was loaded.
    # Whether that checkpoint is from a run that could still go on by itself, apart from this one.
    is_branch: bool = False

    def first_source(self) -> Location | None:
        """The first entry that has a checkpoint, or the very first if none has."""
        if not self.entries:
            return None
        first_index = 0
        for index, entry in enumerate(self.entries):
            if _names_a_file(entry) or folders.checkpoints(entry):
                first_index = index
                break
        first_index = ranks.broadcast(first_index, "where to resume from")
        return self.entries[first_index]

    def load(
        self,
        scope: Scope,
        run_folders: folders.RunFolders,
        is_finite: Callable[[dict[str, Any]], bool],
    ) -> dict[str, Any] | None:
        """Read the run's newest intact and finite checkpoint. Return None if it has none."""
        places = [*self.entries, *run_folders.saved_to()]
        decision = self._decide(scope, run_folders.saved_to()) if scope.is_main else (Plan(), [])
        plan, names = ranks.broadcast(decision, "the checkpoints")
        if plan.refused:
            folder = str(places[names.index(plan.refused)])
            raise FileExistsError(
                f"{folder} holds checkpoints that this run does not continue. To go on from them, "
                f"name that folder first, as in resume=[{folder!r}]; or use another folder"
            )
        if plan.missing:
            raise FileNotFoundError(
                f"resume names {places[names.index(plan.missing)]}, which does not exist and which "
                "this run does not save to, so the run would start afresh. Check that name. To "
                "save there, add a checkpoint hook for that folder"
            )
        if not plan.candidates:
            return None

        candidates: dict[Location, Candidate] = {}
        for found in plan.candidates:
            place = places[names.index(found.place)]
            path = place if found.is_file else folders.checkpoint_path(place, found.step)
            candidates.setdefault(path, found)
        path = next(iter(candidates))
        if len(plan.candidates) == 1 and candidates[path].is_file:  # There is no fallback.
            saved = files.read_on_all_ranks(path)
            if not is_finite(saved):
                raise _not_finite([path])
        else:
            path, saved = read_first_usable(list(candidates), is_finite, run_folders.mark_unusable)
        self.loaded_file = path
        self.is_branch = candidates[path].is_branch
        return saved

    def _decide(self, scope: Scope, save_folders: list[Location]) -> tuple[Plan, list[str]]:
        """The plan, and the name that it has for each entry and each folder. Rank 0 calls it."""
        resume = [stores.identity(entry) for entry in self.entries]
        saved_to = [stores.identity(folder) for folder in save_folders]
        listing = _listing([*self.entries, *save_folders], saved_to)
        is_fresh = listing.keys().isdisjoint(resume)
        entries = zip(resume, self.entries, strict=True)
        absent = [name for name, entry in entries if is_fresh and not entry.exists()]
        plan = choose(listing, resume, saved_to, (scope.run_id, scope.state.step), absent)
        return plan, resume + saved_to

    def branch_point(self, scope: Scope) -> Location | None:
        """The parent's checkpoint that this run began from, if `resume=` still leads to it."""
        step = scope.notes.get(notes.BRANCH_STEP)
        if step is None:
            return None
        # Each entry may be the file itself, or the folder that holds it.
        paths = self.entries + [folders.checkpoint_path(entry, step) for entry in self.entries]
        matches = []
        if scope.is_main:
            matches = [i for i, path in enumerate(paths) if _is_branch_point(path, step, scope)]
        matches = ranks.broadcast(matches, "a branch point")
        return paths[matches[0]] if matches else None


def _listing(places: list[Location], saved_to: list[str]) -> dict[str, Contents]:
    """What each place holds. Empty ones are left out.

    A place may be out of reach only if an earlier one has a checkpoint, and the run does not save
    to it.
    """
    listing: dict[str, Contents] = {}
    for place in unique(places, key=stores.identity):
        name = stores.identity(place)
        try:
            contents = _contents_of(place)
        except OSError as error:
            has_checkpoint = any(earlier.run_id for earlier in listing.values())
            if name in saved_to or not has_checkpoint:
                raise
            files.pass_over(f"cannot see whether {place} has a newer checkpoint: {error}")
            continue
        if contents.steps:
            listing[name] = contents
    return listing


def _contents_of(place: Location) -> Contents:
    parent = stores.identity(place.parent) if place.is_file() else None
    paths = {folders.step_in_name(place) or 0: place} if parent else folders.checkpoints(place)
    header = folders.newest_header_among(paths)
    if header is None:
        is_damaged = all(archives.is_damaged(path) for path in paths.values() if path.is_file())
        return Contents(None, list(paths), is_damaged, parent)
    if not parent:
        return Contents(header["run_id"], list(paths))
    is_outdated = max(folders.checkpoints(place.parent), default=0) > header["step"]
    return Contents(header["run_id"], [header["step"]], parent=parent, is_outdated=is_outdated)


def read_first_usable(
    paths: list[Location],
    is_finite: Callable[[dict[str, Any]], bool],
    on_skipped: Callable[[Location], None] = lambda path: None,
) -> tuple[Location, dict[str, Any]]:
    """Read the first checkpoint that is intact and finite. All ranks must call this."""
    non_finite: list[Location] = []
    for path in paths:
        saved = files.unless_damaged(files.read_on_all_ranks, path)
        if saved is None:
            on_skipped(path)
            continue
        if is_finite(saved):
            for skipped in non_finite:
                files.pass_over(f"weights or statistics are not finite in {skipped}")
            return path, saved
        non_finite.append(path)
        on_skipped(path)
        del saved  # Free its memory before the next one is read.

    if non_finite:
        raise _not_finite(non_finite)
    where = " and ".join(unique(str(path.parent) for path in paths))
    names = ", ".join(path.name for path in reversed(paths))
    raise files.DamagedFile(
        f"every checkpoint in {where} is damaged: {names}. "
        "Restore one from a backup, or move them away to start afresh"
    )


def _not_finite(paths: list[Location]) -> FloatingPointError:
    return FloatingPointError(
        f"weights or statistics are not finite in {', '.join(map(str, paths))}. "
        "Go on from an earlier checkpoint, or start afresh in another folder"
    )


def _is_branch_point(path: Location, step: int, scope: Scope) -> bool:
    header = archives.read_header(path) if path.is_file() else None
    if header is None:
        return False
    parent_id = scope.notes.get(notes.PARENT_RUN, header["run_id"])
    return bool(header["step"] == step and header["run_id"] == parent_id)


def _names_a_file(entry: Location) -> bool:
    """Whether the entry is a file. Raises if it was meant to be one, and is not there."""
    if entry.is_file():
        return True
    if entry.suffix in _FILE_SUFFIXES and not entry.exists():
        raise FileNotFoundError(f"resume must be a folder or an existing file, got {str(entry)!r}")
    if entry.is_symlink() and not entry.exists():
        raise FileNotFoundError(f"resume must not be a link that leads nowhere, got {str(entry)!r}")
    return False
