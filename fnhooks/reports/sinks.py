"""Where rows go: the console, JSON Lines, TensorBoard, W&B, or any function."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from fnhooks.base import arguments
from fnhooks.base.bars import bar_class
from fnhooks.base.messages import describe, warn
from fnhooks.reports import jsonl_writer
from fnhooks.reports.showing import show
from fnhooks.run.scope import Scope
from fnhooks.storage import files
from fnhooks.tree.declared import Declared, factory, is_our_factory

Row: TypeAlias = dict[str, Any]


class Writer(NamedTuple):
    """An open sink."""

    # The flag says that a resume offers an ended run's last row again; it may have been written.
    write: Callable[[Row, bool], None]
    # Takes back the rows after a step. Its flag says whether the run has written here before.
    rewind: Callable[[int, bool], None] | None = None
    counts: bool = True  # Whether people add its rows up, so that none may come twice.


Sink: TypeAlias = Declared


def _sink(open: Callable[[Scope], Iterator[Writer]], label: str, origin: Any = None) -> Sink:
    """`label` is its part of the log's memory key, so it holds no folder: that may move."""
    return Declared(origin, open=contextlib.contextmanager(open), kind="sink", key=label)


def as_sink(sink: Any) -> Sink:
    if isinstance(sink, Declared) and sink.kind == "sink":
        return sink
    if is_our_factory(sink):
        raise TypeError(
            f"a sink must be built, got the function itself; write {sink.__name__}(...)"
        )
    if not callable(sink):
        raise TypeError(
            "a sink must be console(), jsonl(path), tensorboard(folder), wandb(run) "
            f"or a function of (step, row), got {sink!r}"
        )

    def open(scope: Scope) -> Iterator[Writer]:
        yield Writer(lambda row, repeated: None if repeated else sink(row["step"], row))

    return _sink(open, getattr(sink, "__name__", type(sink).__name__), sink)


@factory
def console() -> Sink:
    """A sink for `log` that prints readable lines on stdout, without breaking the progress bar.

    Examples:
        >>> step = lambda state, batch: {"loss": 0.123456, "eta_seconds": 200}
        >>> _ = fh.fit(fh.State(), "ab", step, fh.at(2)(fh.log(console())))
        step 2  epoch 1.00  loss=0.1235  eta=3m 20s
    """

    def open(scope: Scope) -> Iterator[Writer]:
        def write(row: Row, repeated: bool) -> None:
            step, epoch, fraction = (
                row.pop("step"),
                row.pop("epoch"),
                row.pop("epoch_fraction", None),
            )
            head = [f"step {step}", f"epoch {epoch if fraction is None else f'{fraction:.2f}'}"]
            with bar_class().external_write_mode():
                print(*head, *(show(*item) for item in row.items()), sep="  ", flush=True)

        yield Writer(write, counts=False)

    return _sink(open, "console")


@factory
def jsonl(path: arguments.PathLike) -> Sink:
    """A sink for `log` that writes one JSON object a line. NaN and infinity become `null`.

    A resume takes back the rows after its checkpoint, so each step is in the file once.

    Args:
        path: A local file. Another run's log there is renamed, never overwritten.

    Examples:
        >>> hook = fh.log(jsonl("a.jsonl"))
        >>> _ = fh.fit(fh.State(), iter([float("nan")]), lambda state, loss: loss, hook)
        >>> print(open("a.jsonl").read())
        {"step": 1, "epoch": 0, "loss": null}
    """
    file = arguments.path("path", path)

    def open(scope: Scope) -> Iterator[Writer]:
        scope.claim(f"the file {file.resolve()}", owner=object())
        writer = jsonl_writer.Writer(file)
        key = scope.claim_numbered(f"jsonl:{file.name}")

        def rewind(kept: int, logged: bool) -> None:
            state, note = scope.state, scope.notes.get(key)
            claim = _claim(scope, file, note) if logged or note else "nothing"
            if state.step and not scope.resumed_from and not note:
                claim = "forks"  # A state that was made by hand, or has not logged yet.
            writer.start(state.step, kept, claim, note)
            scope.notes[key] = writer.note()

        def write(row: Row, repeated: bool) -> None:
            writer.write(row, repeated)
            scope.notes[key] = writer.note()

        yield Writer(write, rewind)

    return _sink(open, file.name)


def _claim(scope: Scope, file: Path, note: dict[str, Any] | None) -> str:
    """Whether a run that has logged to a file of this name may take back this one's later rows."""
    source = scope.resumed_from
    if not source or scope.notes.get("branched_at") == scope.state.step:
        return "forks"
    if note is None or note["path"] == str(file) or file.is_relative_to(Path(source).parent):
        return "wrote"
    return "forks" if os.path.exists(note["path"]) else "wrote"  # Else it has moved here.


@factory
def tensorboard(folder: arguments.PathLike) -> Sink:
    """A sink for `log` that writes scalars and text for TensorBoard. It needs that extra.

    Args:
        folder: A local folder. Give each run its own.

    Examples:
        >>> fh.log(tensorboard("runs/a"))
        log(tensorboard('runs/a'))
    """
    path = arguments.path("folder", folder)
    arguments.extra("tensorboard", "tensorboard")

    def open(scope: Scope) -> Iterator[Writer]:
        from torch.utils.tensorboard import SummaryWriter

        path.mkdir(parents=True, exist_ok=True)
        writer: Any = None
        own: set[Path] = set()
        first = -1

        def rewind(kept: int | None, logged: bool = True) -> None:
            nonlocal writer, own, first
            first = first if kept is None else kept
            before = set(path.glob("events.*"))
            writer = SummaryWriter(str(path), purge_step=None if kept is None else kept + 1)
            own = set(path.glob("events.*")) - before

        def write(row: Row, repeated: bool) -> None:
            if not all(map(Path.exists, own)):  # Someone has cleared the folder.
                writer.close()
                rewind(None)
            step = row.pop("step")
            written = _values_at(path, step) if scope.resumed_from and step == first else {}
            for name, value in row.items():
                old = written.get(name, written.get(f"{name}/text_summary", _ABSENT))
                if old is _ABSENT or not (repeated or _is_same(old, value)):
                    add = writer.add_text if isinstance(value, str) else writer.add_scalar
                    add(name, value, step)
            writer.flush()

        try:
            yield Writer(write, rewind)
        finally:
            if writer is not None:
                writer.close()

    return _sink(open, "tensorboard")


_ABSENT = object()


def _is_same(logged: Any, value: Any) -> bool:
    return logged is None or math.isclose(logged, value, rel_tol=1e-6) or value != value


def _values_at(folder: Path, step: int) -> dict[str, float | None]:
    """Each tag that has an event at this step, with its value if it is a number."""
    reader = arguments.extra(
        "tensorboard.backend.event_processing.event_accumulator", "tensorboard"
    )
    events = reader.EventAccumulator(str(folder)).Reload()  # It always keeps a tag's latest.
    kinds = (("scalars", events.Scalars), ("tensors", events.Tensors))
    found = ((tag, e) for kind, of in kinds for tag in events.Tags()[kind] for e in of(tag))
    return {tag: getattr(event, "value", None) for tag, event in found if event.step == step}


@factory
def wandb(run: Any) -> Sink:
    """A sink for `log` that sends rows to Weights & Biases, with `step` as the x axis.

    At the close it puts the latest values and `best/<metric>` into the run's summary.

    Args:
        run: What `wandb.init` returned; you call `finish`. Ranks other than 0 may pass `None`.

    Examples:
        >>> fh.log(wandb(None))
        log(wandb(None))
    """
    if run is not None:
        _check_wandb_run(run)

    def open(scope: Scope) -> Iterator[Writer]:
        _check_wandb_run(run)
        # With `step=` instead, W&B would drop the rows that a resume takes back in time.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        final: Row = {}

        def write(row: Row, repeated: bool) -> None:
            final.update(row)
            if not repeated:
                run.log(row)

        yield Writer(write)
        run.summary.update(
            final | {f"best/{k}": best.value for k, best in scope.state.best.items()}
        )

    return _sink(open, "wandb")


@factory
def wandb_upload(run: Any) -> Callable[[Path], None]:
    """Make an `on_saved` that adds a copy of a local file to a W&B run, as a model artifact.

    Args:
        run: As for `wandb`.

    Examples:
        >>> fh.save_best("runs/a", "val/loss", mode="min", on_saved=wandb_upload(None))
        save_best('runs/a', 'val/loss', mode='min', on_saved=wandb_upload(None))
    """
    if run is not None:
        _check_wandb_run(run)

    def upload(path: Path) -> None:
        _check_wandb_run(run)
        if not isinstance(path, Path):
            return warn(f"wandb_upload takes local files only, got {describe(path)}")
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", f"{run.id}-{re.sub(r'-[0-9]+$', '', path.stem)}")
        try:
            artifact = arguments.extra("wandb", "wandb").Artifact(name, type="model")
            artifact.add_file(str(path))
            for folder in files.shard_folders(path).values():
                artifact.add_dir(str(folder), folder.name)
            run.log_artifact(artifact)
        except Exception as error:
            warn(f"uploading {path} failed, with {error!r}; training goes on")

    return upload


def _check_wandb_run(run: Any) -> None:
    if not hasattr(run, "define_metric"):
        arguments.extra("wandb", "wandb")
        raise TypeError(f"run must be what wandb.init() returned, got {describe(run)}")
