"""Each step is counted once, whatever stops a run and whatever people do to its files."""

import contextlib
import io
import json
import math
import os
import shutil
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import crash_at, echo, finish, pause_at, rows_in, run, scripted, start

import fnhooks as fh
from fnhooks.testing import replay

LOG = Path("a/log.jsonl")


def seen_once(state, batch):
    return {"seen": 1, "at": state.step + 1}


@contextlib.contextmanager
def fault_at(line, fault):
    """Call `fault` just before the so-manieth line that the library executes."""

    def trace(frame, event, argument):
        nonlocal line
        if "/fnhooks/" not in frame.f_code.co_filename:
            return None
        line -= event == "line"
        if line == 0 and event == "line":
            fault()
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(None)


def attempt(folder, logs, saves, sinks, reduce, *hooks):
    others = {"console": fh.console(), "function": lambda step, row: None}
    hook = fh.chain(
        fh.every(logs)(fh.log(fh.jsonl(folder / "log"), *map(others.get, sinks), reduce=reduce)),
        lambda state, step: (state.record({"by_hook": 1}), False),
        (fh.every(4) | fh.at_end)(lambda state, step: (state.record({"val": step}), False)),
        fh.every(saves)(fh.checkpoint(folder)),
        *hooks,
    )
    return run(hook, 10, range(3), seen_once, resume=folder)


def in_a_child(kind, line, *arguments):
    """A process of its own, since an interrupt at any line leaves anything undone."""

    def fault():
        if kind == "kill":
            os._exit(0)
        # An error inside a sink stops nothing: it is a warning, and the row waits.
        in_sink = any(
            frame.name == "attempt" and "fnhooks" in frame.filename
            for frame in traceback.extract_stack()
        )
        raise KeyboardInterrupt if kind == "ctrl-c" or in_sink else ZeroDivisionError

    if not (child := os.fork()):
        try:
            warnings.simplefilter("ignore")
            with fault_at(line, fault):
                attempt(*arguments, *[pause_at(line % 10)] * (kind == "pause"))
        finally:
            os._exit(0)
    os.waitpid(child, 0)


SUMS = {"seen": "sum", "by_hook": "sum", "at": "last"}
sink_lists = st.lists(st.sampled_from(["console", "function"]), unique=True)
faults = st.tuples(
    st.sampled_from(["kill", "ctrl-c", "error", "pause"]), st.sampled_from(range(1, 25_000))
)


@pytest.mark.filterwarnings("ignore:fnhooks.*another run", "ignore:This process")
@given(
    st.lists(st.tuples(faults, sink_lists), min_size=1, max_size=3),
    st.integers(1, 10),
    st.integers(1, 7),
    sink_lists,
)
def test_each_step_is_counted_once_after_a_fault_at_any_line(cuts, logs, saves, last_sinks):
    with tempfile.TemporaryDirectory() as name:
        for fault, sinks in cuts:
            in_a_child(*fault, Path(name), logs, saves, sinks, SUMS)
        state = attempt(Path(name), logs, saves, last_sinks, SUMS)
        rows = rows_in(Path(name, "log"))
    steps = [0, *(row["step"] for row in rows)]
    for before, row in zip(steps, rows, strict=False):
        assert row["seen"] == row["by_hook"] == row["step"] - before and row["at"] == row["step"]
    assert (rows[-1]["step"], rows[-1]["val"]) == (state.step, state.metrics["val"]) == (10, 10)


@pytest.mark.parametrize("before", [{}, {"seen": "last", "by_hook": "last"}, {"seen": "rate"}])
def test_reduce_may_change_before_a_resume(before):
    with pytest.raises(ZeroDivisionError):
        attempt(Path("a"), 10, 7, [], before, crash_at(9))
    attempt(Path("a"), 10, 7, ["console"], SUMS)
    assert [(row["seen"], row["by_hook"]) for row in rows_in("a/log")] == [(10, 10)]


def test_an_error_just_after_a_checkpoint_counts_no_step_twice_in_any_sink():
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rows = []
    sinks = fh.jsonl(LOG), fh.tensorboard("board"), lambda step, row: rows.append(row)
    hook = fh.chain(fh.every(10)(fh.log(*sinks, reduce=SUMS)), fh.every(7)(fh.checkpoint("a")))
    with pytest.raises(ZeroDivisionError):
        run(hook, 10, step=lambda state, n: seen_once(state, 1 / (n - 7)))
    assert rows_in(LOG)[-1]["step"] == 7
    run(hook, 10, step=seen_once, resume="a")
    events = EventAccumulator("board").Reload().Scalars("seen")
    assert [r["seen"] for r in rows + rows_in(LOG)] + [e.value for e in events] == [10] * 3


def test_a_closing_evaluation_that_failed_reaches_the_last_row_on_a_resume():
    def train(fail):
        judge = fh.evaluate(lambda model: 1 / (not fail or steps[-1] < 5) * steps[-1])
        note = fh.tap(lambda state, step: steps.append(step))
        logged = fh.every(10)(fh.log(fh.jsonl(LOG)), fh.checkpoint("a"))
        run(fh.chain((fh.every(4) | fh.at_end)(note, judge), logged), 5, step=echo, resume="a")

    steps = []
    with pytest.raises(ZeroDivisionError):
        train(fail=True)
    train(fail=False)
    rows = [(row["step"], row.get("loss"), row["val/loss"]) for row in rows_in(LOG)]
    assert rows == [(4, None, 4), (5, 2, 5)]


def logged(steps, *hooks, path=LOG, data=range(100), **options):
    return run(fh.chain(fh.log(fh.jsonl(path)), *hooks), steps, data, echo, **options)


def steps_in(path=LOG):
    return [row["step"] for row in rows_in(path)]


@pytest.mark.parametrize("own_log", [None, "b/log.jsonl", LOG])
@pytest.mark.parametrize("other", [range(100), range(50, 100)])
def test_a_resume_never_destroys_another_runs_log(own_log, other):
    run(
        fh.chain(fh.checkpoint("b"), *[fh.log(fh.jsonl(own_log or "x"))][: bool(own_log)]),
        2,
        range(100),
        echo,
    )
    with warnings.catch_warnings(action="ignore"):
        logged(10, data=other)
    theirs = LOG.read_text()
    with pytest.warns(UserWarning, match="another run"):
        logged(4, resume="b")
    assert theirs in [path.read_text() for path in Path("a").glob("log.*.jsonl")]
    assert all(row["loss"] == row["step"] - 1 for row in rows_in(LOG)) and steps_in()[-2:] == [3, 4]


@pytest.mark.filterwarnings("ignore:fnhooks.*another run")
@pytest.mark.parametrize("deleted", [False, True])
@pytest.mark.parametrize("cut", [4, 5])
def test_a_run_never_takes_the_rows_of_one_that_had_its_path_meanwhile(cut, deleted):
    def attempt(folder, mark, *hooks):
        hook = fh.chain(fh.every(2)(fh.log(fh.jsonl(LOG))), fh.checkpoint(folder), *hooks)
        run(hook, 8, step=lambda state, batch: {"mark": mark}, resume=folder)

    attempt("first", 1, pause_at(cut))
    if deleted:
        LOG.unlink()
    attempt("second", 2)
    theirs = LOG.read_text()
    attempt("first", 1)
    assert theirs in [path.read_text() for path in Path("a").glob("log.*.jsonl")]
    assert {row["mark"] for row in rows_in(LOG)} == {1}
    assert steps_in() == ([6, 8] if deleted else sorted({2, 4, cut, 6, 8}))


@pytest.mark.parametrize("saving", [False, True])
def test_a_branch_keeps_its_parents_rows_and_the_parent_the_branchs(saving):
    logged(10, fh.checkpoint("a", keep=None))
    with pytest.warns(UserWarning, match="another run"):
        logged(12, fh.checkpoint("b") if saving else fh.chain(), resume="a/checkpoint-000000002.pt")
    assert (steps_in(), steps_in("a/log.1.jsonl")) == (list(range(1, 13)), list(range(1, 11)))
    with pytest.warns(UserWarning, match="another run"):
        logged(11, resume="a")
    assert steps_in("a/log.2.jsonl") == list(range(1, 13))


def test_a_copy_of_a_live_folder_resumes_with_its_own_log_and_drops_no_lock():
    def copy(state, step):
        shutil.copytree("a", "copy")
        os.unlink("a/.fnhooks-lock")
        code = "import support, fnhooks as fh; support.run(fh.checkpoint('a'), 9, resume='a')"
        assert "another live run" in finish(start("-c", code), code=1)[1]

    logged(6, fh.every(2)(fh.checkpoint("a")), fh.at(4)(fh.tap(copy)))
    logged(6, fh.checkpoint("copy"), path="copy/log.jsonl", resume="copy")
    assert rows_in("copy/log.jsonl") == rows_in(LOG)


def saved_by_an_editor():
    Path("new").write_text(LOG.read_text(), "utf-8-sig", newline="\r\n")
    os.replace("new", LOG)


@pytest.mark.parametrize(
    ("touch", "first"),
    [
        (saved_by_an_editor, 1),
        (lambda: LOG.write_text(LOG.read_text().partition("\n")[2]), 2),
        (lambda: LOG.write_text(""), 3),
        (LOG.unlink, 3),
        (lambda: shutil.rmtree("a"), 3),
    ],
)
def test_later_rows_survive_whatever_is_done_to_a_live_log(touch, first):
    logged(10, fh.at(3)(fh.tap(lambda state, step: touch())), fh.checkpoint("a"))
    assert steps_in() == list(range(first, 11))


def test_a_log_that_was_saved_as_one_array_is_refused_and_left_alone():
    logged(4, fh.checkpoint("a"))
    rows = rows_in(LOG)
    for indent in (None, 2):
        LOG.write_text(text := json.dumps(rows, indent=indent))
        for use in (lambda: logged(6, resume="a"), lambda: replay(fh.chain(), LOG)):
            with pytest.raises(ValueError, match="JSON array"):
                use()
        assert LOG.read_text() == text


@pytest.mark.parametrize("null", [None, math.nan])
def test_a_log_from_a_dataframe_replays_as_the_run_did(null):
    losses = {10: 2, 20: 1, 30: 2, 40: 2, 50: 2, 60: 0}
    rows = ({"step": n, "loss": 1, "val": losses.get(n, null)} for n in range(2, 61, 2))
    Path("log").write_text("\n".join(map(json.dumps, rows)))
    assert replay(fh.early_stop("val", mode="min", patience=3), "log").state.step == 50


def test_a_full_stderr_does_not_end_the_run():
    hook = fh.chain(fh.progress_bar(), fh.checkpoint("a"), scripted("m", [1] * 9))
    with (
        open("/dev/full", "wb", 0) as full,
        contextlib.redirect_stderr(io.TextIOWrapper(full, write_through=True)),
    ):
        steps = [run(hook, n, iter(range(9)), resume="a").step for n in (3, 5)]
    assert steps == [3, 5]
