"""Where rows go: the console, JSON Lines, TensorBoard, W&B, or any function."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from fnhooks.base import arguments, notes
from fnhooks.base.bars import bar_class
from fnhooks.base.formatting import show
from fnhooks.base.messages import describe, warn
from fnhooks.context import context_of
from fnhooks.reports import event_files, jsonlines, media
from fnhooks.run.scope import Scope
from fnhooks.storage import files
from fnhooks.tree.spec import HookSpec, factory, is_our_factory

Row: TypeAlias = dict[str, Any]


class Writer(NamedTuple):
    """An open sink."""

    # The flag says that a resume offers an ended run's last row again; it may have been written.
    write: Callable[[Row, bool], None]
    # Takes back the rows after a step. Its flag says whether the run has written here before.
    rewind: Callable[[int, bool], None] | None = None
    counts: bool = True  # Whether people add its rows up, so that none may come twice.
    draws: bool = False  # Whether its rows hold `Media` too.


Sink: TypeAlias = HookSpec


def _sink(open: Callable[[Scope], Iterator[Writer]], label: str, origin: Any = None) -> Sink:
    """`label` is its part of the log's memory key, so it holds no folder: that may move."""
    return HookSpec(origin, open=contextlib.contextmanager(open), kind="sink", key=label)


def as_sink(sink: Any) -> Sink:
    if isinstance(sink, HookSpec) and sink.kind == "sink":
        return sink
    if is_our_factory(sink):
        raise TypeError(
            f"a sink must be built, got the function itself; write {sink.__name__}(...)"
        )
    if not callable(sink) or not arguments.takes(sink, 2):
        raise TypeError(
            "a sink must be console(), jsonl(path), tensorboard(folder), wandb(run) "
            f"or a function of (step, row), got {sink!r}"
        )

    def write(row: Row, repeated: bool) -> None:
        if not repeated:
            bare = {k: v.value if isinstance(v, media.Media) else v for k, v in row.items()}
            sink(row["step"], bare)

    def open(scope: Scope) -> Iterator[Writer]:
        yield Writer(write, draws=True)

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
        writer = jsonlines.Writer(file)
        key = scope.claim_numbered(notes.JSONL_PREFIX + file.name)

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
    if not source or context_of(scope).history.is_branch:
        return "branches" if source else "forks"
    if note is None or note["path"] == str(file) or file.is_relative_to(Path(source).parent):
        return "wrote"
    return "forks" if os.path.exists(note["path"]) else "wrote"  # Else it has moved here.


@factory
def tensorboard(folder: arguments.PathLike) -> Sink:
    """A sink for `log` that writes numbers, text and media for TensorBoard. It needs that extra.

    Args:
        folder: A local folder. Give each run its own; a writer of yours may share it.

    Examples:
        >>> fh.log(tensorboard("runs/a"))
        log(tensorboard('runs/a'))
    """
    path = arguments.path("folder", folder)
    arguments.extra("tensorboard", "tensorboard")

    def open(scope: Scope) -> Iterator[Writer]:
        number = scope.claim_numbered(key := f"tensorboard:{path}").removeprefix(key).strip("#")
        with contextlib.closing(event_files.Writer(path, number)) as writer:
            yield Writer(writer.write, writer.rewind, draws=True)

    return _sink(open, "tensorboard")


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
            pictures = {k: row.pop(k) for k in list(row) if isinstance(row[k], media.Media)}
            final.update(row)
            if not repeated:
                try:
                    row |= {name: _for_wandb(name, *one) for name, one in pictures.items()}
                finally:
                    run.log(row)

        yield Writer(write, draws=True)
        run.summary.update(
            final | {f"best/{k}": best.value for k, best in scope.state.best.items()}
        )

    return _sink(open, "wandb")


def _for_wandb(name: str, kind: str, value: Any) -> Any:
    library = arguments.extra("wandb", "wandb")
    if isinstance(value, library.Image | library.Histogram):
        return value
    if kind == "image":
        return library.Image(media.image(name, value))
    return library.Histogram(media.finite_values(value))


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
