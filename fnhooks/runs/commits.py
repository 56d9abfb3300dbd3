"""Finding the git commit of the user's code, for the record of a run.

Git refuses a checkout of another owner, since `git status` runs programs that the checkout names.
We leave that refusal in force, and then only read the commit's id from its plain files.
"""

from __future__ import annotations

import contextlib
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from fnhooks.engine.scope import advise_once


_TIMEOUT_SECONDS = 10
_COMMIT_ID = re.compile(r"[0-9a-f]{40,64}")


class _GitFailed(Exception):
    """Its text gives the reason and the remedy."""


def current_commit() -> dict[str, Any] | None:
    """The `commit`, and whether tracked files are `dirty`. None outside a checkout.

    If git gives no answer, the user is told, and `dirty` is None.
    """
    folder = _code_folder()
    if folder is None:
        return None
    commit = None
    try:
        # Unlike `status`, this is quick in a checkout of any size. It is empty before any commit.
        commit = _git(folder, "rev-parse --revs-only HEAD")
        if not commit:
            return None
        changes = _git(folder, "status --porcelain --untracked-files=no")
        return {"commit": commit, "dirty": bool(changes)}
    except _GitFailed as failure:
        git_entry = _find_git_entry(folder)
        if not commit and git_entry is None:
            return None
        if not commit and git_entry is not None:
            commit = _read_commit(git_entry)
        unknown = "whether files have changed" if commit else "the commit"
        advise_once("git", f"run_record cannot learn from git {unknown} in {folder}: {failure}")
    return {"commit": commit, "dirty": None} if commit else None


def _code_folder() -> Path | None:
    """The script's folder. For an installed program, such as pytest, the current folder."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    if script.is_file() and not script.is_relative_to(sys.prefix):
        return script.resolve().parent
    try:
        return Path.cwd()
    except OSError:  # It has been removed.
        return None


def _git(folder: Path, command: str) -> str:
    try:
        process = subprocess.run(
            ["git", "--no-optional-locks", *command.split()],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise _GitFailed(
            f"git took over {_TIMEOUT_SECONDS} s. Run `git status` there once before the job, "
            "which refreshes its index, or move the checkout to a faster disk"
        ) from None
    except OSError as error:
        raise _GitFailed(f"git cannot be started ({error}). Install it") from None
    if process.returncode != 0:
        raise _GitFailed(f"git says: {' '.join(process.stderr.split())}")
    return process.stdout.strip()


def _find_git_entry(folder: Path) -> Path | None:
    """The `.git` of the checkout that holds `folder`. In a linked worktree, that is a file."""
    for parent in [folder, *folder.parents]:
        entry = parent / ".git"
        if _text_of(entry) or _text_of(entry / "HEAD"):
            return entry
    return None


def _read_commit(git_entry: Path) -> str | None:
    """Follow HEAD through git's files. None if that leads to no commit."""
    link = _text_of(git_entry).removeprefix("gitdir: ")
    git_folder = git_entry.parent / link if link else git_entry
    head = _text_of(git_folder / "HEAD")
    if head.startswith("ref: "):
        shared_folder = git_folder / _text_of(git_folder / "commondir")
        head = _read_branch(shared_folder, head.removeprefix("ref: "))
    return head if _COMMIT_ID.fullmatch(head) else None


def _read_branch(git_folder: Path, branch: str) -> str:
    if commit := _text_of(git_folder / branch):
        return commit
    for line in _text_of(git_folder / "packed-refs").splitlines():
        commit, _, name = line.partition(" ")
        if name == branch:
            return commit
    return ""


def _text_of(path: Path) -> str:
    """The text of a plain file. It is empty if there is none that can be read."""
    with contextlib.suppress(OSError, ValueError):
        if path.is_file():
            return path.read_text(encoding="utf-8").strip()
    return ""
