"""The command line, which prints a table of runs. It must start without importing torch.

A run here is a dict in the form of a `run.json`. People may have edited that file, so only what
`read_record` checks is taken for granted.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import posixpath
import sys
from collections.abc import Sequence
from functools import reduce
from operator import truediv
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks import __version__
from fnhooks.checkpoints.storage import stores
from fnhooks.engine import arguments
from fnhooks.engine.formatting import format_duration, format_number, format_table
from fnhooks.engine.messages import clipped, printable, redacted, scrubbed
from fnhooks.runs import configs, curves, sweeps
from fnhooks.runs.sweeps import RECORD_NAME, Run

Table: TypeAlias = list[list[Any]]  # The first row is the header, and None is an empty cell.

_DESCRIPTION = "Print a row for each run. For a single run, also print its attempts and its files."
_CONFIG_WIDTH = 40
_REASON_WIDTH = 80


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 if any folder could not be read, and 2 if an option fails."""
    options = _parser().parse_args(argv)
    errors: list[Exception] = []
    found = []
    for folder in options.folders:
        try:
            found += _read_folder(folder, errors)
        except (OSError, ValueError, ImportError) as error:
            errors.append(error)
    runs = [run for _, run in found]
    names = [_shown_name(folder) for folder in options.folders]
    if not runs and not errors:
        errors.append(ValueError(f"FOLDER must be a folder, got the file {names[0]}"))
    for problem in errors:
        _print_error(problem)
    try:
        if runs and options.sort is not None:
            runs = _sorted_runs(runs, options.sort)
        if runs and options.plot is not None:
            for name in curves.plot(found, options.plot, options.out):
                _print_error(f"{name} is not drawn, since it has no {options.plot}")
    except (OSError, ValueError, ImportError) as error:
        _print_error(error)
        return 2

    if options.json:
        print(json.dumps(runs, indent=2))
    elif runs:
        _print_table(_runs_table(runs))
        if names == [runs[0]["folder"]]:
            _print_details(runs[0])
    return 1 if errors else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m fnhooks", description=_DESCRIPTION)
    parser.add_argument(
        "folders", metavar="FOLDER", nargs="+", help="the folder or URL of a run, or of many"
    )
    parser.add_argument("--sort", metavar="COLUMN", help="sort by this column, smallest first")
    parser.add_argument("--json", action="store_true", help="print a list of the whole records")
    parser.add_argument("--plot", metavar="METRIC", help="also draw this metric of each run")
    parser.add_argument("--out", default="curves.png", help="the file for --plot (%(default)s)")
    parser.add_argument("--version", action="version", version=f"fnhooks {__version__}")
    return parser


def _read_folder(folder: str, errors: list[Exception]) -> list[tuple[stores.Location, Run]]:
    """The runs in and under the folder. Those that cannot be read are added to `errors`."""
    place = stores.location("FOLDER", folder)
    if _is_other_file(place):  # A shell's `runs/*` names files too.
        return []
    error_count = len(errors)
    found = sweeps.find_runs(place, errors)
    if not found and len(errors) == error_count:
        raise FileNotFoundError(
            f"there is no run in {place}: neither it nor a folder under it has a checkpoint, "
            f"or a {RECORD_NAME} that run_record wrote"
        )
    name = _shown_name(folder)
    return [
        (reduce(truediv, parts, place), run | {"folder": posixpath.join(name, *parts)})
        for parts, run in found.items()
    ]


def _is_other_file(place: stores.Location) -> bool:
    if isinstance(place, Path):
        return os.path.lexists(place) and not place.is_dir()
    return place.is_file()


def _shown_name(folder: str) -> str:
    """A folder as the user typed it, but without the secrets of a URL."""
    return redacted(folder) if arguments.as_url(folder) else folder


def _sorted_runs(runs: list[Run], column: str) -> list[Run]:
    if not any(column in _values_by_column(run) for run in runs):
        header = _runs_table(runs)[0]
        raise ValueError(f"--sort must be one of {', '.join(map(repr, header))}, got {column!r}")
    return sorted(runs, key=lambda run: _sort_key(_values_by_column(run).get(column)))


def _values_by_column(run: Run) -> dict[str, Any]:
    """The values behind a run's cells. A best value also goes by its metric's name alone."""
    best_values = {name: best.get("value") for name, best in run["best"].items()}
    return {
        **best_values,
        **dict(configs.flatten(run["config"] or {})),
        **{f"best {name}": value for name, value in best_values.items()},
        "run": run["folder"],
        "status": run["status"],
        "step": run["step"],
        "time": run["seconds"],
        "why": _why_run_stopped(run),
    }


def _sort_key(value: Any) -> tuple[int, Any]:
    """Numbers come first, then text, and then NaN and missing values."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            value = float(value)  # A record has "inf" as text, and YAML reads 1e-3 as text.
    is_nan = value != value
    if value is None or is_nan:
        return (2, 0)
    if isinstance(value, int | float):
        return (0, value)
    return (1, str(value))


def _runs_table(runs: list[Run]) -> Table:
    """A row for each run, with a column for each best metric and each config key that differs."""
    best_names = list(dict.fromkeys(name for run in runs for name in run["best"]))
    config_columns = configs.differences([run["config"] or {} for run in runs])
    best_headers = [f"best {name}" for name in best_names]
    table: Table = [["run", "status", "step", *best_headers, "time", *config_columns, "why"]]
    for index, run in enumerate(runs):
        last_step = run["expected_steps"] or run["max_steps"]  # A record may lack the first.
        step = f"{run['step']}/{last_step}" if last_step else run["step"]
        row = [run["folder"], run["status"], step]
        for name in best_names:
            best = run["best"].get(name, {})
            row.append(format_number(best.get("value")))
        seconds = arguments.as_scalar(run["seconds"])
        is_duration = seconds is not None and abs(seconds) <= sys.float_info.max
        row.append(format_duration(seconds or 0) if is_duration else None)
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
    _print_table([[name] for name in ["files", *run["files"]]])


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
    if git.get("dirty") is None:  # A stored record may not know.
        return f"{commit}+?"
    return f"{commit}+dirty" if git["dirty"] else commit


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


def _print_error(error: Exception | str) -> None:
    print(f"fnhooks: {printable(scrubbed(str(error)))}", file=sys.stderr)


def _print_table(table: Table) -> None:
    rows = []
    for row in table:
        rows.append(["" if cell is None else printable(str(cell)) for cell in row])
    print(format_table(rows))
