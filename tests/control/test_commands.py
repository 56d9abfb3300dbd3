import json
import re
import sys
import time
from pathlib import Path

import pytest
from support import echo, run, scripted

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
