"""Print a row for each run. For a single run, also print its attempts and its files."""

from __future__ import annotations

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from typing import Any

from fnhooks.base import arguments
from fnhooks.base.formatting import show_number, show_seconds
from fnhooks.base.messages import redacted
from fnhooks.reports import configs, runs
from fnhooks.storage import stores

Run = dict[str, Any]


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m fnhooks", description=__doc__)
    parser.add_argument("folders", metavar="FOLDER", nargs="+", help="a run's folder or URL")
    parser.add_argument("--json", action="store_true", help="print a list of the whole records")
    options, found = parser.parse_args(argv), []
    for text in options.folders:
        try:
            shown = redacted(text) if arguments.url(text) else text
            found.append(runs.summary(stores.location("FOLDER", text)) | {"folder": shown})
        except (OSError, ValueError, ImportError) as error:
            print(f"fnhooks: {_printable(str(error))}", file=sys.stderr)
    if options.json:
        print(json.dumps(found, indent=2))
    elif found:
        _print(_runs(found))
        if len(options.folders) == 1:
            _print_details(found[0])
    return int(len(found) < len(options.folders))


def _runs(found: list[Run]) -> list[list[Any]]:
    bests = list(dict.fromkeys(name for run in found for name in run["best"]))
    differing = configs.differing([run["config"] or {} for run in found])
    rows = [
        ["run", "status", "step", *(f"best {name}" for name in bests), "time", *differing, "why"]
    ]
    for index, run in enumerate(found):
        step = f"{run['step']}/{run['max_steps']}" if run["max_steps"] else run["step"]
        values = (run["best"].get(name, {}).get("value") for name in bests)
        seconds = arguments.scalar(run["seconds"])
        row = [run["folder"], run["status"], step, *map(show_number, values)]
        row.append(None if seconds is None else show_seconds(seconds))
        row += [_clipped(column[index], 40) for column in differing.values()]
        last = run["attempts"][-1] if run["status"] == "failed" and run["attempts"] else run
        rows.append([*row, _clipped(_why(last) or "", 80)])
    return rows


def _print_details(run: Run) -> None:
    rows: list[list[Any]] = [["attempt", "started", "steps", "status", "resume", "commit", "why"]]
    for number, attempt in enumerate(run["attempts"], 1):
        first, last, git = map(attempt.get, ("first_step", "last_step", "git"))
        steps = None if first is None else f"{first}-{last}"
        git = git if isinstance(git, dict) else {}
        commit = str(git.get("commit", ""))[:8] + "+dirty" * bool(git.get("dirty"))
        status, verdict = attempt.get("status"), attempt.get("verdict")
        rows.append([number, attempt.get("started"), steps, status, verdict, commit, _why(attempt)])
    for table in ([rows] if run["attempts"] else []) + [[["files"], *zip(run["files"])]]:
        print()
        _print(table)


def _why(run_or_attempt: Run) -> Any:
    error = run_or_attempt.get("error")
    return str(error).partition("\n")[0] if error else run_or_attempt.get("stop_reason")


def _clipped(value: Any, width: int) -> str:
    text = str(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def _printable(text: str) -> str:
    """A control character could steer the terminal, so it is shown as its escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _print(rows: Sequence[Sequence[Any]]) -> None:
    cells = [["" if cell is None else _printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # As in `| head`.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
