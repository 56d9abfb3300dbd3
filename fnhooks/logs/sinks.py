"""Where the rows of `log` go: the console, JSON Lines, TensorBoard, W&B, or any function.

A row is a dict such as `{"step": 100, "epoch": 0, "loss": 0.25}`. A user's sink is just a function
of `(step, row)`. A built-in sink can also be opened and closed, and take rows back for a resume.

To add a built-in sink, write a factory like this one, and export it from `fnhooks/__init__.py`:

    >>> @factory
    ... def losses(prefix: str) -> Sink:
    ...     def open(scope: Scope) -> Iterator[Writer]:  # Once for each run, on rank 0 only.
    ...         def write(row: Row, repeated: bool) -> None:
    ...             if not repeated:
    ...                 print(prefix, row["step"], row["loss"])
    ...
    ...         yield Writer(write)
    ...         print("closed")
    ...
    ...     return make_sink(open, label="losses")
    >>> _ = fh.fit(fh.State(), [0.5], lambda state, loss: loss, fh.log(losses("loss at")))
    loss at 1 0.5
    closed

Check the arguments in the factory, so that a mistake shows before the run. `Writer` lists what else
a sink can offer. If `write` raises, it is offered that row again, so it must leave no half of a
row behind. Any other error ends the run.

For a sink whose rows a resume takes back, follow `jsonl`. It keeps what it must know about its file
in `scope.notes`, which checkpoints store.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from toolz import dissoc

from fnhooks.checkpoints.resume.history import History
from fnhooks.checkpoints.storage import folders, stores
from fnhooks.engine import arguments, notes
from fnhooks.engine.formatting import format_metric, tqdm_class
from fnhooks.engine.messages import describe, printable, scrubbed, warn
from fnhooks.engine.scope import BeforeKill, Scope
from fnhooks.engine.spec import HookSpec, factory, is_our_factory
from fnhooks.logs.event_files import EventFileWriter, our_files
from fnhooks.logs.jsonlines import JsonLinesWriter, Row, WrittenBy
from fnhooks.logs.media import Media, bin_edges, drawing, finite_values, to_pil_image

Sink: TypeAlias = HookSpec
_MAX_WAITING_ROWS = 1000


class Writer(NamedTuple):
    """An open sink.

    Attributes:
        write: `write(row, repeated)`, which may change `row`. `repeated` is true when the resume of
            an ended run offers that run's last row again, so the sink may have it already. Even
            without it, two rows in succession can have the same step; `jsonl` merges them.
        rewind: `rewind(last_kept_step, has_logged)` takes back the rows after that step. It is
            called once, before any row. `has_logged` says whether the run had this sink before.
        allows_duplicates: Whether it is harmless that two rows cover the same steps, because nobody
            adds the rows up. If not, a sink without `rewind` is not given the row that is written
            on an error just after a checkpoint, since the resume will log those steps again.
        takes_media: Whether its rows should also hold images and histograms, as `Media`.
    """

    write: Callable[[Row, bool], None]
    rewind: Callable[[int, bool], None] | None = None
    allows_duplicates: bool = False
    takes_media: bool = False


class OpenSink:
    """A sink during one run. The rows that it has failed to write wait here, in order."""

    def __init__(self, sink: Sink, writer: Writer) -> None:
        self.label = sink.key
        self.writer = writer
        self._name = describe(sink)
        self._waiting: deque[tuple[Row, bool]] = deque()  # The arguments of `writer.write`.
        self._lost_steps: list[int] = []
        self._last_error = ""

    def rewind(self, last_kept_step: int, has_logged: bool, unwritten: list[Row]) -> None:
        """`unwritten` is what `rows_to_save` gave. The sink may have written some of them since."""
        if self.writer.rewind is None:
            return
        if unwritten:
            last_kept_step = unwritten[0]["step"] - 1
        self.writer.rewind(last_kept_step, has_logged)
        for row in unwritten:
            self.write(row, repeated=False)

    def rows_to_save(self) -> list[Row]:
        """The waiting rows, for a checkpoint. A sink without `rewind` might get them twice."""
        if self.writer.rewind is None:
            return []
        return [_without_media(row) for row, _ in self._waiting]

    def may_repeat(self, row_is_kept: bool) -> bool:
        """Whether it can take a row whose steps a resume will log again."""
        is_taken_back = self.writer.rewind is not None and not row_is_kept
        return is_taken_back or self.writer.allows_duplicates

    def write(self, row: Row, repeated: bool) -> None:
        was_failing = bool(self._waiting)
        self._waiting.append((row, repeated))
        while self._waiting and self._write_oldest():
            pass
        if len(self._waiting) > _MAX_WAITING_ROWS:
            self._give_up_oldest()
        if self._waiting and not was_failing:
            warn(
                f"the sink {self._name} failed at step {row['step']}, with {self._last_error}; "
                "training goes on, and the sink will be offered its rows again"
            )

    def finish(self) -> str | None:
        """Offer each waiting row a last time. Returns an error's message if any row is lost."""
        while self._waiting:
            if not self._write_oldest():
                self._give_up_oldest()
        if not self._lost_steps:
            return None
        return (
            f"the sink {self._name} has not written {len(self._lost_steps)} row(s), of the steps "
            f"{describe(self._lost_steps)}. It failed with {self._last_error}"
        )

    def _write_oldest(self) -> bool:
        row, repeated = self._waiting.popleft()  # First, so that Ctrl-C cannot repeat the row.
        try:
            self.writer.write(dict(row), repeated)
        except Exception as error:
            self._waiting.appendleft((row, repeated))
            self._last_error = printable(scrubbed(repr(error)))
            return False
        return True

    def _give_up_oldest(self) -> None:
        row, _ = self._waiting.popleft()
        self._lost_steps.append(row["step"])


def _without_media(row: Row) -> Row:
    return {name: value for name, value in row.items() if not isinstance(value, Media)}


def make_sink(open: Callable[[Scope], Iterator[Writer]], label: str, origin: Any = None) -> Sink:
    """Make a sink of a generator function that yields a `Writer`.

    Checkpoints store `label`, in the log's memory key. So it must not hold a folder, which may
    move. The sink prints as `origin`, which `@factory` fills in.
    """
    return HookSpec(origin, open=contextlib.contextmanager(open), kind="sink", key=label)


def as_sink(sink: Any) -> Sink:
    """Check an argument of `log`, and make a sink of it if it is a plain function."""
    if isinstance(sink, HookSpec) and sink.kind == "sink":
        return sink
    if is_our_factory(sink):
        raise TypeError(
            f"a sink must be built, got the function itself; write {sink.__name__}(...)"
        )
    if not callable(sink) or not arguments.accepts_arguments(sink, 2):
        raise TypeError(
            "a sink must be console(), jsonl(path), tensorboard(folder), wandb(run) "
            f"or a function of (step, row), got {sink!r}"
        )
    return _function_sink(sink)


def _function_sink(function: Callable[[int, Row], object]) -> Sink:
    def write(row: Row, repeated: bool) -> None:
        if repeated:
            return
        unwrapped = {
            name: value.value if isinstance(value, Media) else value for name, value in row.items()
        }
        function(row["step"], unwrapped)

    def open(scope: Scope) -> Iterator[Writer]:
        yield Writer(write, takes_media=True)

    label = getattr(function, "__name__", type(function).__name__)
    return make_sink(open, label, origin=function)


@factory
def console() -> Sink:
    """A sink for `log` that prints readable lines on stdout, without breaking the progress bar.

    Examples:
        >>> step = lambda state, batch: {"loss": 0.123456, "eta_seconds": 200}
        >>> _ = fh.fit(fh.State(), "ab", step, fh.at(2)(fh.log(console())))
        step 2  epoch 1.00  loss=0.1235  eta=3m 20s
    """

    def open(scope: Scope) -> Iterator[Writer]:
        yield Writer(_print_row, allows_duplicates=True)

    return make_sink(open, label="console")


def _print_row(row: Row, repeated: bool) -> None:
    step = row.pop("step")
    epoch = row.pop("epoch")
    epoch_fraction = row.pop("epoch_fraction", None)
    if epoch_fraction is not None:
        epoch = f"{epoch_fraction:.2f}"
    values = [printable(format_metric(name, value)) for name, value in row.items()]
    with tqdm_class().external_write_mode():
        print(f"step {step}", f"epoch {epoch}", *values, sep="  ", flush=True)


@factory
def jsonl(path: arguments.PathLike) -> Sink:
    """A sink for `log` that writes one JSON object a line. NaN and infinity become `null`.

    A resume takes back the rows after its checkpoint, so each step is in the file once. You may
    edit or delete the file while the run is live; lines that you add stay. Keep it in UTF-8.

    Args:
        path: A local file. Another run's log there is renamed, never overwritten. If that run is
            still live, this one is refused.

    Examples:
        >>> hook = fh.log(jsonl("a.jsonl"))
        >>> _ = fh.fit(fh.State(), iter([float("nan")]), lambda state, loss: loss, hook)
        >>> print(open("a.jsonl").read())
        {"step": 1, "epoch": 0, "loss": null}
    """
    file = arguments.path("path", path)

    def open(scope: Scope) -> Iterator[Writer]:
        # The owner equals no other, so that even an equal sink cannot open the file again.
        scope.claim(f"the file {file.resolve()}", owner=object())
        writer = JsonLinesWriter(file)
        note_key = scope.claim_numbered(notes.JSONL_PREFIX + file.name, str(file))

        def rewind(last_kept_step: int, has_logged: bool) -> None:
            note = scope.notes.get(note_key)
            written_by = _who_wrote(file, scope, note, has_logged)
            writer.start(scope.state.step, last_kept_step, written_by, note)
            scope.notes[note_key] = writer.note()

        def write(row: Row, repeated: bool) -> None:
            writer.write(row, repeated)
            scope.notes[note_key] = writer.note()

        scope.on_snapshot(lambda state: writer.reserve_if_empty())
        with stores.locked_file(file.resolve()):
            yield Writer(write, rewind)

    return make_sink(open, label=file.name)


def _who_wrote(
    file: Path, scope: Scope, note: dict[str, Any] | None, has_logged: bool
) -> WrittenBy:
    """Whose rows the run expects to find in `file`, going by how it was started.

    `note` is what the checkpoint or the passed state knows about a log of this name.
    """
    checkpoint = scope.resumed_from
    if scope.state.step and not checkpoint and not note:
        return WrittenBy.PARENT_RUN  # The state was made by hand, or has not logged yet.
    if not has_logged and not note:
        return WrittenBy.UNRELATED_RUN
    if not checkpoint:
        return WrittenBy.PARENT_RUN
    if scope.shared(History).is_branch:
        return WrittenBy.PARENT_THAT_MAY_GO_ON
    if note is None or note["path"] == str(file) or file.is_relative_to(Path(checkpoint).parent):
        return WrittenBy.THIS_RUN
    has_been_moved_here = not os.path.exists(note["path"])
    return WrittenBy.THIS_RUN if has_been_moved_here else WrittenBy.PARENT_RUN


@factory
def tensorboard(folder: arguments.PathLike) -> Sink:
    """A sink for `log` that writes numbers, text and media for TensorBoard.

    It needs the extra `tensorboard`.

    Args:
        folder: A local folder. It shows one run at a time; a writer of yours may share it.

    Examples:
        >>> fh.log(tensorboard("runs/a"))
        log(tensorboard('runs/a'))
    """
    path = arguments.path("folder", folder)
    arguments.import_optional("tensorboard", "tensorboard")

    def open(scope: Scope) -> Iterator[Writer]:
        key = f"tensorboard:{path.resolve()}"
        numbered_key = scope.claim_numbered(key)
        number = numbered_key.removeprefix(key).strip("#")  # "" for the first sink, then "2", ...
        writer = EventFileWriter(path, number)

        def rewind(last_kept_step: int, has_logged: bool) -> None:
            own_files = scope.notes.get(notes.EVENT_FILES, {})
            is_made_by_hand = scope.state.step > 0 and not scope.resumed_from
            if not own_files and (has_logged or is_made_by_hand):
                scope.shared(_EventFolders).are_adopted = True
            if scope.shared(_EventFolders).are_adopted:
                own_files = {file.name: None for file in our_files(path)} | own_files
            scope.notes[notes.EVENT_FILES] = writer.start(last_kept_step, own_files, has_logged)

        with contextlib.nullcontext() if number else stores.locked_file(path / "events"):
            yield Writer(writer.write, rewind, takes_media=True)

    return make_sink(open, label="tensorboard")


class _EventFolders:
    # Whether the run goes on from a state that names no event files, and so takes those it finds.
    are_adopted = False


@factory
def wandb(run: Any) -> Sink:
    """A sink for `log` that sends rows to Weights & Biases, with `step` as the x axis.

    When the run closes, the latest values and `best/<metric>` go into the W&B run's summary. If
    `pause_on_signal` then lets a signal end the process, it first finishes the W&B run.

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
        latest_values: Row = {}

        def write(row: Row, repeated: bool) -> None:
            values = _without_media(row)
            latest_values.update(values)
            if repeated:
                return
            for name, media in dissoc(row, *values).items():
                with drawing(name):
                    _add_wandb_media(values, name, media)
            run.log(values)

        def finish(exit_code: int) -> None:
            run.mark_preempting()
            run.finish(exit_code)  # Nothing else makes W&B write out the rows that it holds.

        scope.shared(BeforeKill)[id(run)] = finish
        yield Writer(write, takes_media=True)
        best_values = {f"best/{name}": best.value for name, best in scope.state.best.items()}
        run.summary.update(latest_values | best_values)

    return make_sink(open, label="wandb")


def _add_wandb_media(row: Row, name: str, media: Media) -> None:
    import numpy

    library = arguments.import_optional("wandb", "wandb")
    if isinstance(media.value, library.Image | library.Histogram):
        row[name] = media.value
    elif media.kind == "image":
        row[name] = library.Image(to_pil_image(media.value))
    else:
        values = finite_values(media.value)
        if len(values) > 0:
            row[name] = library.Histogram(np_histogram=numpy.histogram(values, bin_edges(values)))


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
        try:
            if not isinstance(path, Path):
                raise ValueError("wandb_upload takes local files only")
            name = _artifact_name(run.id, path)
            artifact = arguments.import_optional("wandb", "wandb").Artifact(name, type="model")
            artifact.add_file(str(path))
            for folder in folders.shard_folders(path).values():
                artifact.add_dir(str(folder), folder.name)
            run.log_artifact(artifact)
        except Exception as error:
            warn(f"uploading {describe(path)} failed, with {error!r}; training goes on")

    return upload


def _artifact_name(run_id: str, path: Path) -> str:
    """The name leaves out the step, so that a run's files become versions of one artifact."""
    stem = re.sub(r"-[0-9]+$", "", path.stem)
    return re.sub(r"[^A-Za-z0-9_.-]", "_", f"{run_id}-{stem}")


def _check_wandb_run(run: Any) -> None:
    if not hasattr(run, "define_metric"):
        # If W&B is not installed, that is the better error.
        arguments.import_optional("wandb", "wandb")
        raise TypeError(f"run must be what wandb.init() returned, got {describe(run)}")
