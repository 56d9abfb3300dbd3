"""No row is lost or mixed with another run's, whatever fails and whoever else wants the path."""

import contextlib
import json
import resource
import signal
from pathlib import Path

import pytest
from support import crash_at, echo, finish, noting, pause_at, rows_in, run, start, torchrun

import fnhooks as fh
from fnhooks.testing import replay

LOG = Path("a/log.jsonl")
COUNTING = range(1, 2001)  # With `echo`, the loss equals the step.
SINKS = {"jsonl": lambda: fh.jsonl(LOG), "tensorboard": lambda: fh.tensorboard("board")}
each_sink = pytest.mark.parametrize("kind", SINKS)


def written(kind, name="loss"):
    if kind == "jsonl":
        return [(row["step"], row[name]) for row in rows_in(LOG) if name in row]
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator("board", size_guidance={"scalars": 0}).Reload()
    return [(event.step, event.value) for event in events.Scalars(name)]


@each_sink
@pytest.mark.parametrize("saved", [1, 2, 3, 4, 5, 6])
def test_each_evaluation_has_its_row_and_cuts_no_mean_across_a_resume(kind, saved):
    hook = fh.chain(
        fh.every(5)(fh.log(SINKS[kind]())),
        fh.every(2)(fh.evaluate(lambda model, step: -step)),
        fh.at(saved)(fh.checkpoint("a", final=False)),
    )
    for failing in (saved + 1, saved + 3):
        with pytest.raises(ZeroDivisionError):
            run(hook, 10, COUNTING, lambda _, n, bad=failing: n / (n != bad), resume="a")
    run(hook, 10, COUNTING, echo, resume="a")
    assert written(kind) == [(5, 3), (10, 8)]
    assert written(kind, "val/loss") == [(step, -step) for step in (2, 4, 6, 8, 10)]


def test_evaluations_get_their_rows_on_ranks_also_if_one_rank_evaluates():
    Path("job.py").write_text("""
import torch.distributed as dist, fnhooks as fh
dist.init_process_group("gloo")
hook = fh.chain(
    fh.every(2)(fh.evaluate(lambda model, step: step)),
    fh.at(3)(fh.main_process(fh.evaluate(lambda model: 7, prefix="one"))),
    fh.every(5)(fh.log(fh.jsonl("a/log.jsonl"))),
)
fh.fit(fh.State(), range(1, 6), lambda state, n: n + dist.get_rank(), hook)
dist.destroy_process_group()
""")
    finish(start(*torchrun(), "job.py"))
    assert [written("jsonl", name) for name in ("loss", "val/loss", "one/loss")] == [
        [(5, 3.5)],
        [(2, 2), (4, 4)],
        [(3, 7)],
    ]


def test_a_failing_sink_is_offered_its_rows_again_in_order():
    steps, outcomes = [], iter([1, 1, 0, 0, 0, 1, 1, 1, 1])

    def sink(step, row):
        steps.append(step // next(outcomes))

    with pytest.warns(UserWarning, match="failed at step 3.*ZeroDivisionError") as warned:
        run(fh.log(sink), 6)
    assert (len(warned), steps) == (1, [1, 2, 3, 4, 5, 6])


@pytest.mark.parametrize("length", [5, 1010])
def test_a_row_that_is_never_written_is_an_error_and_costs_no_other(length):
    steps = []
    hook = fh.log(lambda step, row: steps.append(step // (step != 3)), fh.jsonl(LOG))
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match=r"1 row.*\[3\]"):
        run(hook, length, COUNTING)
    assert len(steps) + 1 == len(rows_in(LOG)) == length


@contextlib.contextmanager
def disk_that_fills():
    """Gives a hook after which a file can grow by a few bytes only, and one that undoes that."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(state, step):
        files = [*Path().glob("a/log.jsonl"), *Path().glob("board/events*")]
        resource.setrlimit(resource.RLIMIT_FSIZE, (files[0].stat().st_size + 9, before[1]))

    def free(*_):
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

    try:
        with pytest.warns(UserWarning, match="failed at step 3"):
            yield fh.tap(fill), fh.tap(free)
    finally:
        free()


@each_sink
def test_a_disk_that_is_full_for_two_steps_costs_no_row(kind):
    with disk_that_fills() as (fill, free):
        run(fh.chain(fh.log(SINKS[kind]()), fh.at(3)(fill), fh.at(5)(free)), 6, COUNTING, echo)
    assert written(kind) == [(n, n) for n in range(1, 7)]


@each_sink
def test_a_resume_writes_the_rows_that_waited_at_its_checkpoint(kind):
    def make_room(state):
        limit = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit[1], limit[1]))

    @fh.managed
    def room_for_the_checkpoint(scope):
        scope.on_snapshot(make_room)
        yield fh.chain()

    log = fh.log(SINKS[kind]())
    with disk_that_fills() as (fill, _), pytest.raises(ZeroDivisionError):
        saving = fh.chain(room_for_the_checkpoint, fh.at(4)(fh.checkpoint("a")), crash_at(5))
        run(fh.chain(log, fh.at(3)(fill), saving), 6, COUNTING, echo)
    if kind == "jsonl":  # As if the job had been killed before the disk had room again.
        LOG.write_text("".join(LOG.read_text().splitlines(keepends=True)[:2]))
    run(log, 6, COUNTING, echo, resume="a")
    assert written(kind) == [(n, n) for n in range(1, 7)]


@each_sink
def test_a_second_live_run_is_refused(kind):
    def second_run(state, step):
        with pytest.raises(RuntimeError, match="another live run"):
            run(fh.log(SINKS[kind]()), 2)

    run(fh.chain(fh.log(SINKS[kind]()), fh.at(2)(fh.tap(second_run))), 4, COUNTING, echo)
    assert written(kind) == [(n, n) for n in range(1, 5)]


def marked(kind, folder, mark, steps, *hooks, period=2):
    hook = fh.chain(fh.every(period)(fh.log(SINKS[kind]())), fh.checkpoint(folder), *hooks)
    run(hook, steps, step=lambda state, batch: mark, resume=folder)


@each_sink
@pytest.mark.filterwarnings("ignore:fnhooks.*another run")
def test_two_runs_that_take_turns_each_show_their_own_rows(kind):
    for last in (4, 6):
        for mark in (1, 2):
            marked(kind, f"run{mark}", mark, 8, pause_at(last))
            assert written(kind) == [(step, mark) for step in range(2, last + 1, 2)]


@pytest.mark.filterwarnings("ignore:fnhooks.*another run")
@pytest.mark.parametrize("had_rows", [False, True])
def test_a_run_whose_log_is_empty_or_gone_takes_no_other_runs_rows(had_rows):
    if had_rows:
        marked("jsonl", "first", 1, 12, pause_at(4))
        LOG.unlink()
    else:
        with pytest.raises(ZeroDivisionError):
            hook = fh.chain(fh.at_end(fh.log(fh.jsonl(LOG))), fh.at(4)(fh.checkpoint("first")))
            run(fh.chain(hook, crash_at(5)), 12)
    marked("jsonl", "second", 2, 2 if had_rows else 10, period=10)
    theirs = LOG.read_text()
    marked("jsonl", "first", 1, 12)
    assert {value for _, value in written("jsonl")} == {1}
    assert theirs in [path.read_text() for path in Path("a").glob("log.*.jsonl")]


@pytest.mark.filterwarnings("ignore:fnhooks.*no rows")
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    "line",
    [
        b"\xff\xfe\x00\x80",
        b'{"step": 1, "a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
        b"[" * 100_000,
        b'{"step": 1' + b"0" * 400 + b"}",
        b'{"step": [1]}',
        b'["step"]',
    ],
    ids=range(6),
)
def test_an_unreadable_line_blocks_no_resume(line, place):
    marked("jsonl", "a", 1, 8, pause_at(4))
    lines = LOG.read_bytes().splitlines()
    lines.insert(place, line)
    LOG.write_bytes(b"\n".join(lines) + b"\n")
    marked("jsonl", "a", 1, 8)
    kept = [json.loads(text) for text in LOG.read_bytes().splitlines() if text != line]
    assert [row["step"] for row in kept] == [2, 4, 6, 8]


def test_a_name_or_a_text_cannot_steer_the_terminal(capsys):
    name = "a\x1b[2J\x9b\r"

    def hook(state, step):
        return state, False

    hook.__name__ = name
    shown = fh.chain(fh.log(fh.console()), fh.progress_bar(name), fh.time_report(), hook)
    run(shown, 1, step=lambda state, batch: {name: name})
    for text in capsys.readouterr():
        assert r"a\x1b[2J" in text and text.replace("\n", "").isprintable()


def test_wandb_has_all_rows_when_a_signal_ends_the_process(tmp_path, monkeypatch):
    from test_logs import wandb_records

    for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    code = """
import signal, wandb, fnhooks as fh
board = wandb.init(mode="offline", settings=wandb.Settings(silent=True, console="off"))
kill = fh.at(50)(fh.tap(lambda state, step: signal.raise_signal(signal.SIGTERM)))
hook = fh.chain(fh.log(fh.wandb(board)), fh.at(1)(fh.checkpoint("a")), kill, fh.pause_on_signal())
fh.fit(fh.State(), range(99), lambda state, loss: loss, hook)
"""
    finish(start("-c", code), code=-signal.SIGTERM)
    (path,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert sum(record.HasField("history") for record in wandb_records(path)) == 50


def test_replay_jumps_over_long_gaps_and_keeps_its_triggers():
    far = 10**12
    Path("log").write_text("".join(f'{{"step": {n * far}, "val": {n}}}\n' for n in range(1, 5)))
    seen = []
    named = fh.every_epoch() | fh.at(7) | fh.at(0.3, of="run")
    hook = fh.chain(
        fh.early_stop("val", mode="min", patience=2),
        named(noting(seen, lambda state: (state.step, state.epoch))),
        fh.every(3)(fh.throughput()),
    )
    state, _ = replay(hook, "log", steps_per_epoch=far + 5)
    assert seen == [(7, 0), (far + 5, 1), (12 * far // 10, 1), (2 * far + 10, 2)]
    assert state.step == state.timing.elapsed == 3 * far
