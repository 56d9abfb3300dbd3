import io
import json
import math
import re
import struct
from pathlib import Path

import pytest
import torch
from support import (
    Clock,
    NoLength,
    Reads,
    count_up,
    counter_state,
    crash_at,
    echo,
    end_at,
    pause_at,
    rows_in,
    run,
    scripted,
)

import fnhooks as fh
from fnhooks.online import frame_rate

LOG = Path("a/log.jsonl")
COUNTING = range(1, 1001)  # With `echo`, the loss equals the step.


def collecting(rows, **options):
    return fh.log(lambda step, row: rows.append(row), **options)


def column(rows, name):
    return {row["step"]: row[name] for row in rows if name in row}


def logged(*hooks, steps=8, period=1, sinks=None, **options):
    log = fh.every(period)(fh.log(*sinks or [fh.jsonl(LOG)]))
    return run(fh.chain(log, *hooks), steps, COUNTING, echo, **options)


def test_a_row_holds_the_mean_of_its_steps_and_each_evaluation_once():
    logged(fh.every(40)(fh.evaluate(lambda model: 7)), steps=85, period=10)
    rows = rows_in(LOG)
    assert column(rows, "loss") == {step: step - 4.5 for step in range(10, 81, 10)} | {85: 83}
    assert column(rows, "val/loss") == {40: 7, 80: 7}
    assert rows[0] == {"step": 10, "epoch": 0, "epoch_fraction": 0.01, "loss": 5.5}


def test_reduce_chooses_otherwise_also_for_a_hooks_values():
    clock, rows = Clock(), []

    def step(state, n):
        clock.now += 2
        return dict.fromkeys(["tokens", "seen", "loss"], torch.tensor(n)) | {"text": f"n{n}"}

    reduce = {"tokens": "rate", "seen": "sum", "loss": "last", "mine": "sum"}
    hooks = fh.every(2)(collecting(rows, reduce=reduce)), scripted("mine", [1] * 4)
    run(fh.chain(*hooks, fh.at_end(fh.tap(clock.takes(99)))), 4, COUNTING, step, clock=clock)
    assert [[row[name] for name in [*reduce, "text"]] for row in rows] == [
        [0.75, 3, 2, 2, "n2"],
        [1.75, 7, 4, 2, "n4"],
    ]


def test_tensors_are_read_once_a_row_and_summed_in_double_precision():
    half, rows = torch.tensor([60000], dtype=torch.float16), []
    values = {"a": half, "b": torch.tensor(True), "logits": torch.ones(3)}
    with Reads() as reads:
        run(fh.every(50)(collecting(rows)), 100, NoLength(COUNTING), lambda state, batch: values)
    assert reads.count == 2 and rows[1] == {"step": 100, "epoch": 0, "a": 60000, "b": 1}


@pytest.mark.parametrize("steps", [4, 5])
def test_a_closing_evaluation_shares_the_last_row(steps):
    closing = fh.at_end(fh.evaluate(lambda model: 1))
    run(fh.chain(fh.every(2)(collecting(rows := [])), closing), steps, COUNTING, echo)
    assert [row["step"] for row in rows] == sorted({2, 4, steps})
    assert rows[-1].keys() >= {"loss", "val/loss"}


def test_a_closing_evaluation_joins_a_row_that_was_written_before_the_end_was_known():
    hook = fh.chain(fh.log(fh.jsonl(LOG)), fh.at_end(fh.evaluate(lambda model: 9)))
    fh.fit(fh.State(), iter([1, 2]), echo, hook)
    assert [(row["step"], row["loss"], row.get("val/loss")) for row in rows_in(LOG)] == [
        (1, 1, None),
        (2, 2, 9),
    ]


def test_logs_work_side_by_side_and_a_continued_state_repeats_nothing():
    a, b = [], []
    hook = fh.chain(fh.every(2)(collecting(a)), fh.every(3)(collecting(b)))
    run(hook, 6, COUNTING, echo, state=run(hook, 3, COUNTING, echo))
    assert (column(a, "loss"), column(b, "loss")) == ({2: 1.5, 3: 3, 4: 4, 6: 5.5}, {3: 2, 6: 5})
    with pytest.raises(ValueError, match="would both use"):
        run(fh.chain(fh.log(fh.jsonl(LOG)), fh.log(fh.jsonl(LOG))), 1)


def test_json_is_strict_and_the_columns_cannot_be_overwritten():
    run(fh.log(fh.jsonl(LOG)), 1, iter([{"a": math.nan, "b": -math.inf, "step": 9}]), echo)
    assert rows_in(LOG) == [{"step": 1, "epoch": 0, "a": None, "b": None, "metric/step": 9}]


@pytest.mark.parametrize("period", [1, 3])
def test_after_a_crash_the_log_is_that_of_the_unbroken_run(period):
    logged(period=period, sinks=[fh.jsonl("whole.jsonl")])
    with pytest.raises(ZeroDivisionError):
        logged(fh.at(4)(fh.checkpoint("a")), crash_at(7), period=period)
    assert rows_in(LOG)[-1]["step"] == 7
    logged(resume="a", period=period)
    assert LOG.read_text() == Path("whole.jsonl").read_text()


@pytest.mark.parametrize("stop", [pause_at, end_at])
def test_a_stop_between_rows_loses_and_repeats_nothing(stop):
    hooks = fh.checkpoint("a"), fh.at(5)(fh.evaluate(lambda model: 1))
    sinks = [fh.jsonl(LOG), lambda step, row: rows.append(row)]
    rows = []
    logged(*hooks, stop(6), period=4, sinks=sinks)
    logged(*hooks, period=4, sinks=sinks, resume="a", reopen=True)
    assert rows == rows_in(LOG)
    assert (column(rows, "loss"), column(rows, "val/loss")) == ({4: 2.5, 6: 5.5, 8: 7.5}, {5: 1})


def test_resuming_a_finished_run_adds_no_row_but_mends_a_missing_one():
    hooks, steps = (fh.checkpoint("a"), fh.at_end(fh.evaluate(lambda model: 1))), []
    sinks = [fh.jsonl(LOG), lambda step, row: steps.append(step)]
    logged(*hooks, period=4, sinks=sinks)
    whole = LOG.read_text()
    for text in (whole, whole.splitlines(keepends=True)[0]):
        LOG.write_text(text)
        logged(*hooks, period=4, sinks=sinks, resume="a")
        assert LOG.read_text() == whole and steps == [4, 8]


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.encode() + b'{"step": 5, "lo',
        lambda text: text.encode() + b"\0\0\0",
        lambda text: text.rstrip().encode(),
        lambda text: ("\n" + text.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: re.sub(r'("step": \d)', r"\1.0", text).encode(),
    ],
)
def test_a_torn_or_resaved_file_resumes(edit):
    logged(fh.checkpoint("a"), pause_at(4))
    LOG.write_bytes(edit(LOG.read_text()))
    logged(resume="a")
    assert [row["step"] for row in rows_in(LOG)] == list(range(1, 9))


def test_a_log_in_utf_16_is_refused_by_a_resume_and_set_aside_by_a_fresh_run():
    logged(fh.checkpoint("a"), pause_at(4))
    resaved = LOG.read_text().encode("utf-16")
    LOG.write_bytes(resaved)
    with pytest.raises(ValueError, match="UTF-8"):
        logged(resume="a")
    with pytest.warns(UserWarning, match="another run"):
        logged()
    assert LOG.with_suffix(".1.jsonl").read_bytes() == resaved


def test_a_resume_keeps_lines_that_are_the_users():
    logged(fh.checkpoint("a"), pause_at(4))
    notes = '# my notes\n{"config": 1}\n'
    LOG.write_text(notes + LOG.read_text())
    logged(resume="a")
    assert LOG.read_text().startswith(notes + '{"step": 1,')


def test_a_fresh_run_never_destroys_an_older_log():
    logged(fh.checkpoint("a"), steps=3)
    with pytest.raises(FileExistsError):
        logged(fh.checkpoint("a"))
    for steps in (2, 1):
        with pytest.warns(UserWarning, match="another run"):
            logged(steps=steps)
    names = ["log.1.jsonl", "log.2.jsonl", "log.jsonl"]
    assert [len(rows_in(LOG.with_name(name))) for name in names] == [3, 2, 1]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: fh.log(), "at least one sink"),
        (lambda: fh.log(fh.console), r"console\(\.\.\.\)"),
        (lambda: fh.log("a.jsonl"), r"jsonl\(path\)"),
        (lambda: fh.log(print, reduce={"a": "avg"}), r"reduce\['a'\] must be one of"),
        (lambda: fh.log(print, media={"a": "video"}), r"media\['a'\] must be one of"),
        (lambda: fh.wandb("project"), r"wandb\.init"),
    ],
)
def test_mistakes_are_refused_when_built(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_tensorboard_shows_each_step_once_after_resumes():
    sinks = [fh.tensorboard("board")]
    closing = fh.at_end(fh.evaluate(lambda model: {"loss": 1, "sample": "text"}))
    with pytest.raises(ZeroDivisionError):
        logged(fh.at(4)(fh.checkpoint("a")), crash_at(6), sinks=sinks)
    for _ in range(2):
        logged(fh.checkpoint("a"), closing, sinks=sinks, resume="a")
    events = board()
    assert sorted((e.step, e.value) for e in events.Scalars("loss")) == [
        (n, n) for n in range(1, 9)
    ]
    assert [e.step for e in events.Scalars("val/loss")] == [8]
    assert [e.step for e in events.Tensors("val/sample/text_summary")] == [8]


def board(folder="board"):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(folder, size_guidance={"scalars": 0, "images": 0}).Reload()


def test_tensorboard_never_hides_what_the_users_own_writer_wrote():
    from torch.utils.tensorboard import SummaryWriter

    sinks = [fh.tensorboard("board")]
    with SummaryWriter("board") as own:
        own.add_scalar("mine", 1, 0), own.add_scalar("mine", 2, 7), own.flush()
        with pytest.raises(ZeroDivisionError):
            logged(fh.at(4)(fh.checkpoint("a")), crash_at(6), sinks=sinks)
    logged(sinks=sinks, resume="a")
    assert sorted(e.step for e in board().Scalars("loss")) == list(range(1, 9))
    logged(sinks=sinks, steps=2)  # Another run takes the place of ours, and destroys nothing.
    assert [[e.step for e in board().Scalars(tag)] for tag in ("mine", "loss")] == [[0, 7], [1, 2]]
    assert all(path.stat().st_size for path in Path("board").glob("taken-back.*"))


def test_two_logs_in_one_folder_take_back_their_own_events():
    slow = fh.every(100)(fh.log(fh.tensorboard("board"), reduce={"loss": "last"}))
    with pytest.raises(ZeroDivisionError):
        logged(slow, fh.at(4)(fh.checkpoint("a")), crash_at(6), sinks=[fh.tensorboard("board")])
    logged(slow, sinks=[fh.tensorboard("board")], resume="a")
    assert sorted(e.step for e in board().Scalars("loss")) == [*range(1, 9), 8]


def test_tensorboard_takes_back_the_events_of_an_earlier_release():
    with pytest.raises(ZeroDivisionError):
        logged(fh.at(4)(fh.checkpoint("a")), crash_at(6), sinks=[fh.tensorboard("board")])
    (path,) = Path("board").iterdir()
    path.rename("board/events.out.tfevents.1000000000.host.1.0")
    logged(sinks=[fh.tensorboard("board")], resume="a")
    assert [e.step for e in board().Scalars("loss")] == list(range(1, 9))


def test_media_are_drawn_handed_to_functions_and_left_out_of_text():
    from PIL import Image

    values = {
        "grey": torch.full((2, 5), 0.5, dtype=torch.bfloat16),
        "batch": torch.full((9, 3, 2, 4), 7, dtype=torch.uint8),
        "ready": Image.new("L", (6, 1)),
        "weights": torch.tensor([1, 3, math.inf]),
    }
    media = {f"val/{name}": "histogram" if name == "weights" else "image" for name in values}
    rows = []
    sinks = fh.tensorboard("board"), fh.jsonl(LOG), lambda step, row: rows.append(row)
    run(fh.chain(fh.at(2)(fh.evaluate(lambda model: values)), fh.log(*sinks, media=media)), 3)
    assert [len(row) for row in rows_in(LOG)] == [3, 3, 3] and list(map(len, rows)) == [3, 7, 3]
    assert rows[1]["val/weights"].equal(values["weights"])
    images = {tag: board().Images(tag) for tag in board().Tags()["images"]}
    assert {tag: (one.step, one.height, one.width) for tag, (one,) in images.items()} == {
        "val/grey": (2, 2, 5),
        "val/batch": (2, 4, 32),
        "val/ready": (2, 1, 6),
    }
    grey = Image.open(io.BytesIO(images["val/grey"][0].encoded_image_string))
    assert grey.getpixel((0, 0)) == (128, 128, 128)
    assert board().Histograms("val/weights")[0].histogram_value.sum == 4


def test_an_image_of_another_shape_is_not_guessed_at_and_costs_no_number():
    log = fh.log(fh.tensorboard("board"), media={"a": "image"})
    with pytest.warns(UserWarning, match=r"must be of shape.*got \(8, 8, 3\)"):
        run(log, 1, step=lambda state, batch: {"a": torch.ones(8, 8, 3), "b": 1})
    assert board().Scalars("b")


def wandb_records(path):
    """An offline run's file: a header, then blocks of 32 KiB that hold pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = Path(path).read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_keeps_every_row_the_final_figures_and_the_best_model(tmp_path, monkeypatch):
    import wandb

    for name in ("DIR", "CACHE_DIR", "DATA_DIR", "CONFIG_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    board = wandb.init(mode="offline", settings=wandb.Settings(silent=True, console="off"))
    pixels = torch.ones(3, 4, 5)
    pictures = {"a": pixels, "b": wandb.Image(pixels[0].numpy()), "c": pixels}
    hook = fh.chain(
        fh.every(5)(fh.log(fh.wandb(board), media={"a": "image", "b": "image", "c": "histogram"})),
        fh.at(20)(lambda state, step: (state.record(pictures), False)),
        fh.every(10)(
            fh.evaluate(lambda model: model.weight),
            fh.save_best("a", "val/loss", mode="min", on_saved=fh.wandb_upload(board)),
        ),
        fh.at(5)(fh.checkpoint("a", final=False)),
        frame_rate(),
    )

    def step(state, batch):
        count_up(state, batch)
        return batch

    try:
        for steps in (15, 20):
            run(hook, steps, COUNTING, step, counter_state(), resume="a")
        path = board.settings.sync_file
    finally:
        board.finish()
        wandb.teardown()
    records = list(wandb_records(path))

    def values(items):
        return {i.key or i.nested_key[0]: json.loads(i.value_json) for i in items}

    rows = [values(r.history.item) for r in records if r.HasField("history")]
    assert [(r["step"], r["loss"], r.get("val/loss")) for r in rows] == [
        (5, 3, None), (10, 8, 10), (15, 13, None), (10, 8, 10), (15, 13, None), (20, 18, 20),
    ]  # fmt: skip
    assert rows[-1].keys() >= pictures.keys() and len(list(tmp_path.rglob("media/**/*.png"))) == 2
    summary = values(item for record in records for item in record.summary.update)
    assert (summary["val/loss"], summary["best/val/loss"]) == (20, 10) and summary["fps"] > 0
    (artifact,) = (r.artifact for r in records if r.HasField("artifact"))
    assert [entry.path for entry in artifact.manifest.contents] == ["best-val_loss.pt"]


def test_a_row_can_carry_the_step_within_the_epoch():
    run(fh.every(2)(collecting(rows := [], epoch_step=True)), 4, range(3), echo)
    assert [(row["epoch"], row["epoch_step"]) for row in rows] == [(0, 2), (1, 1)]
