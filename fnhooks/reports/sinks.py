"""Where rows go: the console, JSON Lines, TensorBoard, W&B, or any function."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from fnhooks.base import arguments
from fnhooks.base.messages import describe, warn
from fnhooks.metrics import show
from fnhooks.reports import jsonlines
from fnhooks.run.scope import Scope
from fnhooks.state import State
from fnhooks.storage import files
from fnhooks.tree.declared import Declared, factory, is_our_factory

Row: TypeAlias = dict[str, Any]
# The flag says that a resume offers an ended run's last row again; it may have been written.
Write: TypeAlias = Callable[[Row, bool], None]
Sink: TypeAlias = Declared


def _sink(open: Callable[[Scope], Iterator[Write]], label: str, origin: Any = None) -> Sink:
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

    def open(scope: Scope) -> Iterator[Write]:
        yield lambda row, repeated: None if repeated else sink(row["step"], row)

    return _sink(open, getattr(sink, "__name__", type(sink).__name__), sink)


@factory
def console() -> Sink:
    """Readable lines on stdout that do not break the progress bar.

    >>> step = lambda state, batch: {"loss": 0.123456, "eta_seconds": 200}
    >>> _ = fh.fit(fh.State(), "ab", step, fh.at(2)(fh.log(console())))
    step 2  epoch 1.00  loss=0.1235  eta=3m 20s
    """

    def open(scope: Scope) -> Iterator[Write]:
        from tqdm.auto import tqdm

        def write(row: Row, repeated: bool) -> None:
            step, epoch, fraction = (
                row.pop("step"),
                row.pop("epoch"),
                row.pop("epoch_fraction", None),
            )
            head = [f"step {step}", f"epoch {epoch if fraction is None else f'{fraction:.2f}'}"]
            with tqdm.external_write_mode():
                print(*head, *(show(*item) for item in row.items()), sep="  ", flush=True)

        yield write

    return _sink(open, "console")


@factory
def jsonl(path: arguments.PathLike) -> Sink:
    """One strict JSON object a row. After a resume, each step is in the file once.

    >>> _ = fh.fit(fh.State(), iter([float("nan")]), lambda s, loss: loss, fh.log(jsonl("a.jsonl")))
    >>> print(open("a.jsonl").read())
    {"step": 1, "epoch": 0, "loss": null}
    """
    file = arguments.path("path", path)

    def open(scope: Scope) -> Iterator[Write]:
        scope.claim(f"the file {file.resolve()}", owner=object())
        with contextlib.closing(jsonlines.Writer(file)) as writer:
            scope.on_start(lambda state: writer.start(state.step, bool(scope.resumed_from)))
            yield writer.write

    return _sink(open, file.name)


@factory
def tensorboard(folder: arguments.PathLike) -> Sink:
    """Scalars and text for TensorBoard. A resume hides the events after its step.

    >>> fh.log(tensorboard("runs/a"))
    log(tensorboard('runs/a'))
    """
    path = arguments.path("folder", folder)
    arguments.extra("tensorboard", "tensorboard")

    def open(scope: Scope) -> Iterator[Write]:
        from torch.utils.tensorboard import SummaryWriter

        path.mkdir(parents=True, exist_ok=True)
        writer: Any = None

        def start(state: State) -> None:
            nonlocal writer
            kept = scope.resumed_from or state.step > 0
            writer = SummaryWriter(str(path), purge_step=state.step + 1 if kept else 0)

        def write(row: Row, repeated: bool) -> None:
            step = row.pop("step")
            written = _tags_at(path, step) if repeated else ()
            for name, value in row.items():
                if name not in written and f"{name}/text_summary" not in written:
                    (writer.add_text if isinstance(value, str) else writer.add_scalar)(
                        name, value, step
                    )
            writer.flush()

        scope.on_start(start)
        try:
            yield write
        finally:
            if writer is not None:
                writer.close()

    return _sink(open, "tensorboard")


def _tags_at(folder: Path, step: int) -> set[str]:
    reader = arguments.extra(
        "tensorboard.backend.event_processing.event_accumulator", "tensorboard"
    )
    events = reader.EventAccumulator(str(folder)).Reload()  # It always keeps a tag's latest.
    kinds = (("scalars", events.Scalars), ("tensors", events.Tensors))
    return {
        tag
        for kind, of in kinds
        for tag in events.Tags()[kind]
        if step in [e.step for e in of(tag)]
    }


@factory
def wandb(run: Any) -> Sink:
    """Rows for a run from `wandb.init`, which stays yours to finish. Other ranks may pass None.

    >>> fh.log(wandb(None))
    log(wandb(None))
    """
    if run is not None:
        _check_wandb_run(run)

    def open(scope: Scope) -> Iterator[Write]:
        _check_wandb_run(run)
        # With `step=` instead, W&B would drop the rows that a resume takes back in time.
        run.define_metric("step")
        run.define_metric("*", step_metric="step")
        final: Row = {}

        def write(row: Row, repeated: bool) -> None:
            final.update(row)
            if not repeated:
                run.log(row)

        yield write
        run.summary.update(
            final | {f"best/{k}": best.value for k, best in scope.state.best.items()}
        )

    return _sink(open, "wandb")


@factory
def wandb_upload(run: Any) -> Callable[[Path], None]:
    """An `on_saved=` that adds a copy of the file to the W&B run, as a model artifact.

    >>> fh.save_best("runs/a", "val/loss", mode="min", on_saved=wandb_upload(None))
    save_best('runs/a', 'val/loss', mode='min', on_saved=wandb_upload(None))
    """
    if run is not None:
        _check_wandb_run(run)

    def upload(path: Path) -> None:
        _check_wandb_run(run)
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
