import json
import os
import re
import subprocess
import sys
import time
import traceback
from pathlib import Path

import pytest
from support import ROOT, child_env, echo, run, saved_steps, scripted

import fnhooks as fh

WRITE = "import json, sys; json.dump(sys.argv[1:], open('argv', 'w'))"


@pytest.mark.parametrize(
    "command",
    [
        [Path(sys.executable), "-c", WRITE, "{step}", "loss {val/loss:.3f}", "{text}", "{{}}"],
        f"""{sys.executable} -c "{WRITE}" {{step}} 'loss {{val/loss:.3f}}' {{text}} {{{{}}}}""",
    ],
)
def test_a_value_in_a_command_is_only_ever_text(command):
    text = "a b; touch x $(touch y) '{step}"
    run(fh.run_command(command), 1, [{"val/loss": 0.5, "text": text}], echo)
    assert json.loads(Path("argv").read_text()) == ["1", "loss 0.500", text, "{}"]
    assert [path.name for path in Path().iterdir()] == ["argv"]


@pytest.mark.parametrize(
    ("command", "logged"),
    [
        ("false", "exit status 1"),
        ("no-such-program", "No such file"),
        ("echo {los}", "['epoch', 'loss', 'step']"),
        ("sh -c '(sleep 0.6; touch late) & wait'", "timed out"),
    ],
)
def test_a_failed_command_warns_and_training_goes_on(command, logged):
    hook = fh.at(1)(scripted("loss", [1]), fh.run_command(command, timeout_seconds=0.3))
    with pytest.warns(UserWarning, match=re.escape(logged)):
        assert run(hook, 2).step == 2
    time.sleep(0.6 * (logged == "timed out"))
    assert not Path("late").exists()


def test_a_command_that_keeps_failing_warns_once():
    with pytest.warns(UserWarning, match="exit status 1") as warned:
        run(fh.run_command("false"), 3)
    assert len(warned) == 1


def test_dots_and_brackets_in_a_field_are_part_of_a_metrics_name():
    run(fh.run_command("touch {step.real}-{a[0]}"), 1, [{"step.real": 7, "a[0]": 8}], echo)
    assert Path("7-8").exists()


@pytest.mark.parametrize("command", ["", [], "echo 'open", "echo {step", "{text} a", 5, ["a", 5]])
def test_a_bad_command_is_refused_when_built(command):
    with pytest.raises((TypeError, ValueError), match="command must"):
        fh.run_command(command)


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_a_command_runs_after_the_saves_of_its_step(order, background):
    hooks = fh.checkpoint("r", background=background), fh.run_command("cp -r r/. backup-{step}")
    run(fh.every(2)(*hooks[::order]), 4)
    assert (saved_steps("backup-2"), saved_steps("backup-4")) == ([2], [2, 4])


@pytest.mark.parametrize("trigger", [fh.at_end, fh.every(2) | fh.at_end])
def test_a_failure_at_the_end_is_an_error_after_the_final_checkpoint(trigger):
    with pytest.raises(RuntimeError, match="failed at step 2"):
        run(fh.chain(trigger(fh.run_command("false")), fh.every(9)(fh.checkpoint("a"))), 2)
    assert saved_steps("a") == [2]


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("sh -c 'echo {text}'", "hi; touch x"),
        ("env bash -lc 'echo \"{text}\"'", "$(touch x)"),
        ("sh -c -- {text}", "touch x"),
        ("sort {text} /dev/null", "-ox"),
    ],
)
def test_text_never_becomes_code_or_an_option(command, text):
    with pytest.warns(UserWarning, match="the text of 'text' would be"):
        run(fh.run_command(command), 1, [{"text": text}], echo)
    assert not Path("x").exists()


def test_a_shell_takes_numbers_and_plain_words_in_its_code_and_any_text_as_an_argument():
    command = ["sh", "-c", 'echo {loss} {name} "$1" > out', "sh", "{text}"]
    run(fh.run_command(command), 1, [{"loss": -1, "name": "a/b", "text": "hi; touch x"}], echo)
    assert Path("out").read_text() == "-1 a/b hi; touch x\n"


def test_a_command_can_be_called_by_hand():
    fh.run_command("touch at-{step}")(fh.State(step=3), 3)
    assert Path("at-3").exists()


def test_the_manuals_job_is_queued_again_after_a_pause_and_not_after_its_end():
    page = (ROOT / "docs/clusters.md").read_text()
    script = re.search(r"```python\n(.*?)```", page, re.S)[1]
    Path("job.sh").write_text(re.search(r"```sh\n(#!/bin/bash.*?)```", page, re.S)[1])
    Path("srun").write_text(f"#!/bin/sh\nexec {sys.executable} train.py")
    Path("scontrol").write_text('#!/bin/sh\necho "$1" >> calls')
    for program in ("srun", "scontrol"):
        Path(program).chmod(0o700)
    env = child_env() | {"PATH": f"{Path.cwd()}:{os.environ['PATH']}"}
    for text in (script.replace("23.5 * 3600", "1e-9"), script):
        Path("train.py").write_text(text)
        subprocess.run(["bash", "job.sh"], env=env, check=True, timeout=120)
    assert Path("calls").read_text().split() == ["show", "requeue", "show"]


@pytest.mark.parametrize(
    "command", ["false --token hunter2222", ["false", "--token", "hunter2222"]]
)
def test_a_failed_commands_token_is_in_no_error_and_no_record(command):
    with pytest.raises(RuntimeError) as raised:
        run(fh.chain(fh.at_end(fh.run_command(command)), fh.run_record("a")), 1)
    assert "hunter2222" not in "".join(traceback.format_exception(raised.value))
    assert "hunter2222" not in Path("a/run.json").read_text()
