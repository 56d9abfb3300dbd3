"""The code that a run is made with: the versions, and the script's commit."""

from __future__ import annotations

import contextlib
import importlib.metadata
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import torch

_GIT_STATUS = "git --no-optional-locks status --porcelain=v2 --branch --untracked-files=no"


def versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "torch": str(torch.__version__)}
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        found["fnhooks"] = importlib.metadata.version("fnhooks")
    return found


def git() -> dict[str, Any] | None:
    """Of the script's folder. Where an installed program runs the code, of the current one."""
    script = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    is_users = script.is_file() and not script.is_relative_to(sys.prefix)
    try:
        status = subprocess.run(
            _GIT_STATUS.split(),
            cwd=script.resolve().parent if is_users else None,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=10,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    commit = re.match(rb"# branch\.oid ([0-9a-f]+)\n", status)
    dirty = any(not line.startswith(b"#") for line in status.splitlines())
    return {"commit": commit[1].decode(), "dirty": dirty} if commit else None
