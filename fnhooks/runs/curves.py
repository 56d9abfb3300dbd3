"""Drawing one metric of many runs from their JSON Lines logs. It needs no torch."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks.checkpoints.storage import folders
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.engine import notes
from fnhooks.engine.messages import clipped, printable
from fnhooks.logs.jsonlines import Row, read_lines
from fnhooks.runs import configs
from fnhooks.runs.sweeps import RECORD_NAME, Run

Curve: TypeAlias = dict[int, float]  # By step. NaN leaves a gap.

_LABEL_WIDTH = 60
_VALUE_WIDTH = 24
_MOST_DOTS = 30
_LOG_SCALE_RATIO = 30  # Beyond it, a few large values would flatten all the curves.
_LINE_STYLES = ("-", "--", ":", "-.")


def plot(found: Sequence[tuple[Location, Run]], metric: str, out: str) -> list[str]:
    """Draw the metric of each run in its folder. Returns the names of the runs that lack it."""
    runs = []
    curves = []
    left_out = []
    logged_names: set[str] = set()
    for folder, run in found:
        curves_by_name = _read_curves(folder, run)
        logged_names.update(curves_by_name)
        if metric in curves_by_name:
            runs.append(run)
            curves.append(curves_by_name[metric])
        else:
            left_out.append(run["folder"])
    if not runs:
        raise ValueError(
            f"--plot must be a metric that log(jsonl(path)) wrote, one of {sorted(logged_names)}, "
            f"got {metric!r}"
        )
    _draw(curves, labels(runs), metric, out)
    return left_out


def _read_curves(folder: Location, run: Run) -> dict[str, Curve]:
    """Each metric that has a finite value, from the first log that has one."""
    curves: dict[str, Curve] = {}
    for log in dict.fromkeys(_logs(folder, run)):
        in_log: dict[str, Curve] = {}
        for row in _rows(log):
            for name in row.keys() - {"step"}:
                is_finite = isinstance(row[name], int | float) and math.isfinite(row[name])
                in_log.setdefault(name, {})[row["step"]] = row[name] if is_finite else math.nan
        curves = {name: curve for name, curve in in_log.items() if _finite(curve)} | curves
    return curves


def _logs(folder: Location, run: Run) -> Iterator[Path]:
    """The logs that the run's checkpoints name, and those in its folder or one level below."""
    places = [folder]
    if isinstance(folder, Path):
        places += [sub for sub in sorted(folder.glob("*/")) if not (sub / RECORD_NAME).exists()]
    for place in places:
        header = folders.newest_header(place) or {}
        if place != folder and header and header["run_id"] != run["run_id"]:
            continue
        for key, note in header.get("notes", {}).items():
            if key.startswith(notes.JSONL_PREFIX):
                yield from _noted_logs(note, folder)
        if isinstance(place, Path):
            yield from (log for log in sorted(place.glob("*.jsonl")) if not _is_set_aside(log))


def _noted_logs(note: Mapping[str, Any], folder: Location) -> Iterator[Path]:
    """The folder may have moved, or another run may have taken the path. The last row tells."""
    path = Path(note["path"])
    set_aside = folders.numbered_path(path, note.get("earlier_logs", 0) + 1)
    for log in (folder / path.name, set_aside, path):
        if isinstance(log, Path) and any(_is_row(row, note["last"]) for row in _rows(log)):
            yield log
            return


def _is_row(row: Row, noted: Row) -> bool:
    """A value that is not finite is null in the log. Before the first row, `noted` is empty."""
    return all(row.get(name) in (value, None) for name, value in noted.items())


def _is_set_aside(log: Path) -> bool:
    original = log.with_name(re.sub(r"\.\d+\.jsonl$", ".jsonl", log.name))
    return original != log and original.exists()


def _rows(log: Path) -> Iterator[Row]:
    if log.is_file():
        yield from (line.row for line in read_lines(log) if line.row)


def _finite(curve: Curve) -> list[float]:
    return [value for value in curve.values() if not math.isnan(value)]


def labels(runs: Sequence[Run]) -> list[str]:
    """The config keys that differ, as far as they fit, and the folder if they leave any doubt."""
    differences = configs.differences([run["config"] or {} for run in runs])
    # A sweep's own keys have few values, while a name or a path has one for each run.
    keys = sorted(differences, key=lambda key: len(set(map(str, differences[key]))))
    texts = []
    for index in range(len(runs)):
        cells = [f"{key}={clipped(str(differences[key][index]), _VALUE_WIDTH)}" for key in keys]
        texts.append(clipped("  ".join(cells), _LABEL_WIDTH))
    if not keys or len(set(texts)) < len(texts):
        texts = [f"{text}  {run['folder']}" for text, run in zip(texts, runs, strict=True)]
    return [printable(text.strip()) for text in texts]


def _draw(curves: list[Curve], names: list[str], metric: str, out: str) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("--plot needs the extra fnhooks[plot]: pip install matplotlib") from error

    # The legend lists the runs in the order in which their curves end, from the top.
    ordered = sorted(zip(curves, names, strict=True), key=lambda pair: -_finite(pair[0])[-1])
    figure = Figure(figsize=(7, max(4, len(curves) / 4)))
    axes = figure.subplots()
    styles = itertools.cycle(itertools.product(_LINE_STYLES, range(10)))
    for (curve, _), (dashes, color) in zip(ordered, styles, strict=False):
        has_gaps = len(_finite(curve)) < len(curve)  # A point between two gaps has no line.
        marker = "." if has_gaps or len(curve) <= _MOST_DOTS else ""
        axes.plot(list(curve), list(curve.values()), f"C{color}{dashes}", marker=marker, ms=4)
    values = [value for curve in curves for value in _finite(curve)]
    if 0 < min(values) * _LOG_SCALE_RATIO < max(values):
        axes.set_yscale("log")
    axes.set_xlabel("step")
    axes.set_ylabel(printable(metric), parse_math=False)
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    legend = axes.legend(
        axes.lines,
        [name for _, name in ordered],
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize="small",
        handlelength=4,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # Or a pair of "$" would begin a formula.
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out, bbox_inches="tight")
