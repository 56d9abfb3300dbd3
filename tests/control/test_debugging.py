import sys
from pathlib import Path

import pexpect
import pytest
from support import child_env, run

import fnhooks as fh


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
