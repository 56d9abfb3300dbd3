import json
import re
import sys
import threading
import time
from pathlib import Path

import pexpect
import pytest
from support import Clock, child_env, echo, run, saved_steps, scripted

import fnhooks as fh


@pytest.mark.parametrize("pause", [False, True])
def test_a_stop_file_stops_one_run(pause):
    hook = fh.stop_on_file("STOP", pause=pause)
    state = run(fh.chain(fh.at(3)(fh.tap(lambda s, step: Path("STOP").touch())), hook), 9)
    assert (state.step, state.paused) == (3, pause) and "STOP" in state.stop_reason
    assert run(hook, 9).step == 9


def test_a_token_stops_from_another_thread_and_stays_cancelled():
    token = fh.CancelToken()
    hook = fh.stop_on_cancel(token, pause=True)
    assert run(hook, 3).step == 3 and not token.cancelled
    threading.Timer(0.01, token.cancel).start()
    assert run(hook, 10**12).paused
    token.cancel()
    assert token.cancelled and run(hook, 3).step == 1


def test_a_time_budget_is_for_this_call():
    clock, hook = Clock(), fh.chain(fh.pause_after(25), fh.every(99)(fh.checkpoint("a")))
    for _ in range(2):
        assert run(hook, 99, step=clock.takes(10), clock=clock, resume="a").paused
    assert saved_steps("a") == [3, 6]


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


def test_without_a_terminal_the_shell_warns_and_goes_on():
    Path("SHELL").touch()
    with pytest.warns(UserWarning, match="no terminal"):
        assert run(fh.debug_shell("SHELL"), 3).step == 3
    assert not Path("SHELL").exists()


@pytest.mark.parametrize(
    ("shell", "prompt", "leave"), [("pdb", r"\(Pdb\)", "c"), ("ipython", r"In \[\d\]", "exit")]
)
def test_a_shell_can_rebind_the_state_and_its_time_is_left_out(shell, prompt, leave, tmp_path):
    code = f"""
import time, fnhooks as fh
skew = [0]
state = fh.fit(fh.State(), range(4), lambda s, b: None, fh.every(2)(fh.debug_shell("SHELL", shell="{shell}")),
               clock=lambda: time.perf_counter() + skew[0])
print("result", state.step, dict(state.memory), state.timing.elapsed < 500)
"""  # noqa: E501
    Path("SHELL").touch()
    env = child_env() | {"IPYTHONDIR": str(tmp_path), "IPY_TEST_SIMPLE_PROMPT": "1", "TERM": "dumb"}
    child = pexpect.spawn(sys.executable, ["-c", code], env=env, encoding="utf-8", timeout=100)
    for line in (
        "state = state.remember('seen', step)",
        "import __main__; __main__.skew[0] = 1000",
        leave,
    ):
        child.expect(prompt)
        child.sendline(line)
    assert "result 4 {'seen': 2} True" in child.read()
