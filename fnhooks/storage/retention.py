"""Which of a folder's checkpoints are kept. It decides from their headers, and touches no file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Entry(NamedTuple):
    run_id: str | None = None  # None: the file cannot be read.
    finite: bool = False
    scheduled: bool = True  # Not written only because the run stopped there.
    milestone: bool = False

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Entry:
        finite, scheduled = not saved.get("non_finite"), saved.get("scheduled", True)
        return cls(saved["run_id"], finite, scheduled, saved.get("milestone", False))


Stretches = Sequence[Sequence[int]]  # Of each roll-back, the steps that it went to and from.


def candidates(entries: Mapping[int, Entry], keep: int | None, abandoned: Stretches) -> list[int]:
    """What a roll-back may go to, oldest first: the same whether or not the run was ever cut."""
    usable = [
        step
        for step, entry in sorted(entries.items())
        if entry.finite and entry.scheduled and not any(to < step < of for to, of in abandoned)
    ]
    newest = {*[step for step in usable if not entries[step].milestone][-(keep or 0) :]}
    return [step for step in usable if step in newest or entries[step].milestone]


def surplus(entries: Mapping[int, Entry], keep: int, abandoned: Stretches | None) -> list[int]:
    """What to remove. `abandoned` is None in a run that never rolls back to this folder.

    A checkpoint that is not finite never pushes out a finite one.
    """
    entries = {step: entry for step, entry in entries.items() if not entry.milestone}
    finite = [step for step, entry in sorted(entries.items()) if entry.finite]
    kept = set(finite[-keep:] if abandoned is None else candidates(entries, keep, abandoned))
    kept |= set(finite[-1:])  # Where a resume goes on.
    since = [step for step in sorted(entries) if step > max(finite, default=-1)]
    return sorted(entries.keys() - kept - set(since[-max(1, keep - len(kept)) :]))
