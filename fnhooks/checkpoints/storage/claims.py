"""One writer for a folder in a store: the newest run owns it, and an older one stops.

A store has no lock that ends with its process, so a new run cannot wait for an old one. Instead,
each run puts a claim into the folder, numbered one higher than those that it finds:

    .fnhooks-owner-000000002-3fa85f6457174562

The claim whose name sorts last owns the folder, and a run checks that before each change. The
random end decides between two runs that start at once, so the store needs no conditional writes.
"""

from __future__ import annotations

import contextlib
import os
import re
from typing import Any

from fnhooks.checkpoints.storage.urls import TEMPORARY_SUFFIX, Guard, TakenOverError, Url

_CLAIM_NAME = re.compile(r"\.fnhooks-owner-(?P<number>\d{9})-[0-9a-f]+")


class Claim(contextlib.AbstractContextManager["Claim"]):
    """One run's claim to one folder, for the length of a `with` block."""

    def __init__(self, folder: Url) -> None:
        self._folder = folder.unguarded()
        self._guards: list[Guard] = []
        number = max(self._claims().values(), default=0) + 1
        self._file = self._folder / f".fnhooks-owner-{number:09d}-{os.urandom(8).hex()}"

    def __enter__(self) -> Claim:
        # The rename copies and removes, so a driver that cannot do either is found now.
        draft = self._folder / f"{self._file.name}{TEMPORARY_SUFFIX}"
        draft.replace(lambda file: file.write(b"0"))
        draft.rename(self._file)
        if self._file.name not in self._claims():
            self._file.unlink()
            raise ValueError(
                f"folder must list what is written to it, but {self._folder} does not: a file that "
                "was written there is missing from its listing, so a resume could not find the "
                "checkpoints"
            )
        return self

    def __exit__(self, *_: object) -> None:
        for guard in self._guards:
            guard.is_in_use = False
        with contextlib.suppress(OSError):  # A claim that stays is in no later run's way.
            if self._file.name == max(self._claims(), default=None):
                for guard in self._guards:
                    guard.check = lambda: None
            self._file.unlink()

    def protect(self, folder: Any) -> None:
        """Check this claim before each change through this `Url`, or one that is made from it."""
        guard = folder.guard
        if guard.is_in_use and guard.check != self._check:  # Two runs have the same hook.
            raise RuntimeError(f"another live run of this process is using {folder}; stop it first")
        guard.check = self._check
        guard.is_in_use = True
        self._guards.append(guard)

    def _check(self) -> None:
        names = sorted(self._claims())
        if names[-1:] != [self._file.name]:
            raise TakenOverError(
                f"a newer run has taken {self._folder} over, or {self._file.name} was deleted "
                "there, so this run stops. Give each live run a folder of its own"
            )
        # Only now, so that a run that is refused at its start leaves the older one its folder.
        for name in names[:-1]:
            (self._folder / name).unlink()

    def _claims(self) -> dict[str, int]:
        """The number of each claim in the folder. This raises if the store is out of reach."""
        matches = map(_CLAIM_NAME.fullmatch, self._folder.names())
        return {match[0]: int(match["number"]) for match in matches if match}
