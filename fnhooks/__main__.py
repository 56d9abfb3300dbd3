"""`python -m fnhooks FOLDER...`, which compares the runs in some folders in a table.

A run here is a dict in the form of a `run.json`. People may have edited that file, so only what
`read_record` checks is taken for granted.
"""

from __future__ import annotations

import argparse
import json
import signal
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

from fnhooks.base import arguments
from fnhooks.base.formatting import clipped, format_duration, format_number, format_table
from fnhooks.base.messages import redacted
from fnhooks.reports import configs
from fnhooks.reports.runs import summary
from fnhooks.storage import stores

Run: TypeAlias = dict[str, Any]
Table: TypeAlias = list[list[Any]]  # The first row is the header, and None is an empty cell.

_DESCRIPTION = "Print a row for each run. For a single run, also print its attempts and its files."
_CONFIG_WIDTH = 40
_REASON_WIDTH = 80


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status, which is 1 if any folder could not be read."""
    parser = argparse.ArgumentParser("python -m fnhooks", description=_DESCRIPTION)
    parser.add_argument("folders", metavar="FOLDER", nargs="+", help="a run's folder or URL")
    parser.add_argument("--json", action="store_true", help="print a list of the whole records")
    options = parser.parse_args(argv)

    runs = []
    for folder in options.folders:
        try:
            runs.append(_read_run(folder))
        except (OSError, ValueError, ImportError) as error:
            print(f"fnhooks: {_printable(str(error))}", file=sys.stderr)

    if options.json:
        print(json.dumps(runs, indent=2))
    elif runs:
        _print_table(_runs_table(runs))
        if len(options.folders) == 1:
            _print_details(runs[0])
    return 0 if len(runs) == len(options.folders) else 1


def _read_run(folder: str) -> Run:
    """The run is named as the user typed its folder, but without the secrets of a URL."""
    name = redacted(folder) if arguments.as_url(folder) else folder
    run = summary(stores.location("FOLDER", folder))
    run["folder"] = name
    return run


def _runs_table(runs: list[Run]) -> Table:
    """A row for each run, with a column for each best metric and each config key that differs."""
    best_names = list(dict.fromkeys(name for run in runs for name in run["best"]))
    config_columns = configs.differences([run["config"] or {} for run in runs])
    best_headers = [f"best {name}" for name in best_names]
    table: Table = [["run", "status", "step", *best_headers, "time", *config_columns, "why"]]
    for index, run in enumerate(runs):
        last_step = run["expected_steps"] or run["max_steps"]  # Older records lack the first.
        step = f"{run['step']}/{last_step}" if last_step else run["step"]
        row = [run["folder"], run["status"], step]
        for name in best_names:
            best = run["best"].get(name, {})
            row.append(format_number(best.get("value")))
        seconds = arguments.as_scalar(run["seconds"])
        row.append(None if seconds is None else format_duration(seconds))
        for values in config_columns.values():
            row.append(clipped(str(values[index]), _CONFIG_WIDTH))
        row.append(clipped(str(_why_run_stopped(run) or ""), _REASON_WIDTH))
        table.append(row)
    return table


def _print_details(run: Run) -> None:
    if run["attempts"]:
        print()
        _print_table(_attempts_table(run["attempts"]))
    print()
    file_rows = [[name] for name in run["files"]]
    _print_table([["files"], *file_rows])


def _attempts_table(attempts: list[dict[str, Any]]) -> Table:
    table: Table = [["attempt", "started", "steps", "status", "resume", "commit", "why"]]
    for number, attempt in enumerate(attempts, start=1):
        steps = None
        if attempt.get("first_step") is not None:
            steps = f"{attempt['first_step']}-{attempt.get('last_step')}"
        row = [
            number,
            attempt.get("started"),
            steps,
            attempt.get("status"),
            attempt.get("verdict"),
            _short_commit(attempt.get("git")),
            _error_or_stop_reason(attempt),
        ]
        table.append(row)
    return table


def _short_commit(git: Any) -> str:
    if not isinstance(git, dict):
        return ""
    commit = str(git.get("commit", ""))[:8]
    return f"{commit}+dirty" if git.get("dirty") else commit


def _why_run_stopped(run: Run) -> Any:
    if run["status"] == "failed" and run["attempts"]:  # Only the attempt holds the error.
        return _error_or_stop_reason(run["attempts"][-1])
    return _error_or_stop_reason(run)


def _error_or_stop_reason(run_or_attempt: dict[str, Any]) -> Any:
    error = run_or_attempt.get("error")
    if error:
        first_line, _, _ = str(error).partition("\n")
        return first_line
    return run_or_attempt.get("stop_reason")


def _print_table(table: Table) -> None:
    rows = []
    for row in table:
        rows.append(["" if cell is None else _printable(str(cell)) for cell in row])
    print(format_table(rows))


def _printable(text: str) -> str:
    """A control character could steer the terminal, so it is shown as its escape."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly when `| head` closes the pipe.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
