"""`run.json`, and the table that `python -m fnhooks` makes of it."""

import argparse
import dataclasses
import enum
import json
import math
import re
import signal
import subprocess
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from support import Reads, crash_at, echo, finish, load, pause_at, run, start, wait_for

import fnhooks as fh
from fnhooks.__main__ import main


def record(folder="a"):
    return json.loads(Path(folder, "run.json").read_text(), parse_constant=pytest.fail)


def attempts(*keys, folder="a"):
    return [tuple(map(attempt.get, keys)) for attempt in record(folder)["attempts"]]


def train(*hooks, config=None, folder="a", steps=20, step=echo, **options):
    hook = fh.chain(
        fh.every(5)(fh.checkpoint(folder), fh.save_best(folder, "loss", mode="max")),
        fh.at(1000)(fh.run_record(folder, config)),
        *hooks,
    )
    return run(hook, steps, step=step, **{"resume": folder} | options)


def test_every_way_out_is_an_attempt():
    with pytest.raises(ZeroDivisionError):
        train(crash_at(3))  # Before the first checkpoint.
    train(pause_at(7))
    assert (record()["status"], record()["stop_reason"]) == ("paused", "cut")
    with pytest.raises(ZeroDivisionError):
        train(crash_at(14))
    assert re.match(r"ZeroDivisionError: crash\n.*step 14", record()["attempts"][-1]["error"])
    with pytest.raises(ValueError, match="does not fit"):
        train(state=fh.State(torch.nn.Linear(1, 1)))
    assert (record()["status"], record()["step"]) == ("failed", 14)
    train(fh.at_end(fh.evaluate(lambda model: math.nan)))
    assert attempts("first_step", "last_step", "status", "verdict") == [
        (0, 3, "failed", None),
        (0, 7, "paused", None),
        (7, 14, "failed", "not verified"),
        (None, None, "failed", None),
        (10, 20, "ended", "verified"),
    ]
    found = record()
    assert (found["status"], found["step"], found["max_steps"]) == ("ended", 20, 20)
    assert found["best"] == {"loss": {"value": 17, "step": 20}}
    assert found["metrics"] == {"loss": 19, "val/loss": "nan"}
    assert found["attempts"][0]["versions"]["torch"] == torch.__version__


def test_it_is_written_at_each_save_and_costs_nothing_between():
    seen, saves = [], fh.chain(fh.at(3)(fh.checkpoint("a")), fh.at(5)(fh.evaluate(lambda _: 1)))
    look = fh.tap(lambda state, step: seen.append((record()["status"], record()["step"])))
    run(
        fh.chain(
            look, fh.run_record("a"), saves, fh.at(5)(fh.save_best("a", "val/loss", mode="min"))
        ),
        6,
    )
    assert seen == [("running", step) for step in (0, 0, 0, 3, 3, 5)]
    with Reads() as reads:
        run(fh.run_record("b"), 100, step=lambda state, batch: torch.ones(()))
    assert reads.count == 1


def test_a_failure_in_closing_a_later_hook_is_recorded():
    saves = fh.checkpoint("a", background=True, on_saved=lambda path: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run(fh.chain(saves, fh.run_record("a")), 1)
    assert attempts("status") == [("failed",)]


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Model:
    width: int = 8
    layer: object = torch.nn.ReLU


@attrs.frozen
class Settings:
    model: Model = attrs.Factory(Model)
    betas: tuple = (0.9, math.inf)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (argparse.Namespace(lr=np.float32(0.5), to=Path("x")), {"lr": 0.5, "to": "x"}),
        (
            Settings(),
            {
                "model": {"width": 8, "layer": "torch.nn.modules.activation.ReLU"},
                "betas": [0.9, "inf"],
            },
        ),
        (
            OmegaConf.create({"a": [1, {"b": "${c}"}], "c": 2, "d": "???"}),
            {"a": [1, {"b": 2}], "c": 2, "d": "<MissingMandatoryValue>"},
        ),
        (
            {1: {"b", "a"}, "o": object(), "c": Colour.RED},
            {"1": ["a", "b"], "o": "<object object>", "c": "1"},
        ),
        ({"data": "s3://me:secret@bucket/x?token=t"}, {"data": "s3://***@bucket/x?***"}),
    ],
)
def test_a_config_is_in_the_record_and_in_every_file_and_resumes_quietly(config, expected):
    train(config=config, steps=5)
    train(config=config, steps=10)
    files = load("a/checkpoint-000000010.pt"), load("a/best-loss.pt")
    assert [one["config"] for one in (record(), *files)] == [expected] * 3


@pytest.mark.parametrize("config", ["lr=1", [1], Model])
def test_what_is_no_config_is_refused(config):
    with pytest.raises(TypeError, match="config must be a mapping"):
        fh.run_record("a", config)


@pytest.mark.parametrize("lose_the_record", [False, True])
def test_a_changed_config_is_told_wins_and_is_named_if_the_steps_differ(lose_the_record, caplog):
    with pytest.raises(ZeroDivisionError):
        train(crash_at(9), config={"opt": {"lr": 1, "same": 1}, "gone": 2})
    if lose_the_record:
        Path("a/run.json").unlink()
    new = {"config": {"opt": {"lr": 2, "same": 1}}, "step": lambda state, batch: 2 * batch}
    with pytest.warns(fh.InexactResume), pytest.raises(ZeroDivisionError):
        train(crash_at(7), **new)
    assert "opt.lr" in caplog.text and "gone" in caplog.text
    assert attempts("verdict")[-1] == ("inexact",)
    with pytest.warns(fh.InexactResume, match="possible cause is that the config has changed"):
        train(**new)
    train(steps=25)  # A script that gives none keeps it.
    assert record()["config"] == load("a/checkpoint-000000025.pt")["config"] == new["config"]


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "another run"), ("{", "no record"), ('{"a": 1}', "another run")]
)
def test_another_runs_file_is_never_destroyed(content, cause):
    run(fh.run_record("a"), 1)
    if content:
        Path("a/run.json").write_text(content)
    before = Path("a/run.json").read_text()
    with pytest.warns(UserWarning, match=cause):
        train()
    with pytest.raises(FileExistsError):
        train(resume=None)
    assert Path("a/run.1.json").read_text() == before and attempts("status") == [("ended",)]


def test_a_record_that_is_not_utf_8_is_named_so_and_kept(capsys):
    run(fh.run_record("a"), 1)
    edited = json.dumps(record()).encode("utf-16")
    Path("a/run.json").write_bytes(edited)
    assert "UTF-8" in table(capsys, "a", code=1)[1]
    with pytest.warns(UserWarning, match="UTF-8"):
        train()
    assert Path("a/run.1.json").read_bytes() == edited


def test_a_record_that_was_edited_on_windows_goes_on():
    train(pause_at(7))
    edited = json.dumps(record() | {"note": "é"}, indent=2, ensure_ascii=False)
    Path("a/run.json").write_text(edited, "utf-8-sig", newline="\r\n")
    train()
    assert record()["note"] == "é" and len(attempts()) == 2


def test_a_failure_to_write_never_ends_a_run():
    Path("file").touch()
    with pytest.warns(UserWarning, match="cannot write the record") as said:
        assert run(fh.chain(fh.run_record("file/a"), fh.checkpoint("a")), 3).step == 3
    assert len(said) == 1


SCRIPT = """
import sys, time, fnhooks as fh
def step(state, batch):
    while state.step == 7 and not waited:
        open("waiting", "w").close()
        waited.append(time.sleep(float(sys.argv[1])))
waited = []
hook = fh.chain(fh.run_record("a"), fh.every(5)(fh.checkpoint("a")), fh.pause_on_signal())
fh.fit(fh.State(), range(99), step, hook, resume="a")
"""


def table(capsys, *words, code=0):
    capsys.readouterr()
    assert main(words) == code
    out, errors = capsys.readouterr()
    return [re.split(r" {2,}", line) for line in out.splitlines()], errors


def test_a_real_job_is_seen_running_killed_and_paused_with_its_commit(capsys, monkeypatch):
    monkeypatch.setenv("A_TOKEN", "hunter2")
    Path("code").mkdir()
    Path("code/train.py").write_text(SCRIPT)
    git = ["git", "-C", "code", "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "-m", "Add the script"]):
        subprocess.run([*git, *words], check=True, capture_output=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    for seconds, number, status in [(99, signal.SIGKILL, "killed"), (2, signal.SIGTERM, "paused")]:
        job = start("code/train.py", seconds, "--password=hunter2")
        wait_for(Path("waiting").exists, job)
        assert table(capsys, "a")[0][1][:3] == ["a", "running", "5/99"]
        job.send_signal(number)
        finish(job, -number)
        Path("waiting").unlink()
        assert table(capsys, "a")[0][1][1] == status
        Path("code/train.py").write_text(SCRIPT + "# Edited.")
    assert attempts("status", "git") == [
        ("killed", {"commit": commit, "dirty": False}),
        ("paused", {"commit": commit, "dirty": True}),
    ]
    assert "hunter2" not in Path("a/run.json").read_text()
    out, _ = finish(start("-m", "fnhooks", "a"))
    assert re.search(rf"2 .* 5-8 +paused .* {commit[:8]}\+dirty +received SIGTERM", out)
    assert "checkpoint-000000008.pt" in out


def test_the_table_shows_what_differs_changes_nothing_and_steers_no_terminal(capsys):
    train(config={"opt": {"lr": 0.1}, "seed": 0, "tag": "\x1b[2J\n"})
    with pytest.raises(ZeroDivisionError):
        train(crash_at(12), config={"opt": {"lr": 0.2}, "seed": 0}, folder="memory://runs/b")
    stamps = {path: path.stat().st_mtime_ns for path in Path().rglob("*")}
    rows, errors = table(capsys, "a", "nowhere", "memory://runs/b", code=1)
    assert [row[:4] + row[5:] for row in rows] == [
        ["run", "status", "step", "best loss", "opt.lr", "tag", "why"],
        ["a", "ended", "20/20", "17", "0.1", r"\x1b[2J\n", "reached max_steps=20"],
        ["memory://runs/b", "failed", "12/20", "7", "0.2", "(absent)", "ZeroDivisionError: crash"],
    ]
    assert re.fullmatch(r"fnhooks: there is no run in \S*nowhere: .*\n", errors)
    assert stamps == {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


def test_checkpoints_alone_will_do_and_no_weight_is_loaded(capsys, monkeypatch):
    train(pause_at(7), config={"lr": 1})
    Path("a/run.json").write_text("{")
    with pytest.raises(ZeroDivisionError):
        run(fh.chain(fh.every(2)(fh.checkpoint("b")), crash_at(5)), 9)
    monkeypatch.delattr(torch, "load")
    assert main(["--json", "a", "b"]) == 0
    a, b = json.loads(capsys.readouterr().out)
    assert (a["status"], a["step"], a["config"]) == ("paused", 7, {"lr": 1})
    assert (b["status"], b["step"], a["best"]["loss"]["step"]) == ("killed", 4, 5)
    assert len(table(capsys, "a", "b")[0]) == 3


def test_what_another_config_evaluates_at_the_end_does_not_replace_a_finished_runs_results():
    def fold(number):
        train(fh.at_end(fh.evaluate(lambda model: number)), config={"fold": number})

    fold(0)
    with pytest.raises(ValueError, match="fold"):
        fold(1)
    assert (record()["config"], record()["metrics"]["val/loss"]) == ({"fold": 0}, 0)


def test_the_closing_evaluation_that_a_kill_has_prevented_is_recorded_at_the_restart():
    with pytest.raises(ZeroDivisionError):
        train(fh.at_end(fh.tap(lambda *_: 1 / 0)), config={"began": "monday"})
    train(fh.at_end(fh.evaluate(lambda model: 7)), config={"began": "monday"})
    assert record()["metrics"]["val/loss"] == 7
