import sys

import pexpect
import torch
from support import Clock, Reads, child_env, echo, finish, run, start

import fnhooks as fh


def test_a_redirected_log_gets_a_few_whole_lines(capsys):
    clock = Clock()

    def step(state, batch):
        clock.now += 1
        return {"loss": torch.tensor(0.5), "other": 1, "logits": torch.ones(2)}

    with Reads() as reads:
        run(fh.progress_bar(["loss", "logits", "later"]), 100, step=step, clock=clock)
    lines = capsys.readouterr().err.split("\n")[:-1]
    assert len(lines) == reads.count == 5
    assert "100/100" in lines[-1] and lines[-1].endswith("loss=0.5]") and "\r" not in "".join(lines)


def test_the_bar_goes_on_from_the_states_step(capsys):
    run(fh.progress_bar(), 8, step=echo, state=run(fh.chain(), 6))
    assert "7/8" in capsys.readouterr().err


def test_a_terminal_gets_one_bar_that_the_console_does_not_break():
    code = """
import time, fnhooks as fh
hook = fh.chain(fh.progress_bar(refresh_seconds=0.001), fh.every(10)(fh.log(fh.console())))
fh.fit(fh.State(), range(20), lambda state, batch: time.sleep(0.002) or 0.5, hook)
"""
    child = pexpect.spawn(
        sys.executable, ["-c", code], env=child_env(), encoding="utf-8", timeout=100
    )
    screen = [line.split("\r")[-1] for line in child.read().split("\r\n")]
    assert screen[:2] == ["step 10  epoch 0.50  loss=0.5", "step 20  epoch 1.00  loss=0.5"]
    assert "20/20" in screen[2] and "loss=0.5" in screen[2] and screen[3:] == [""]


def test_a_forked_run_that_is_killed_while_it_prints_hangs_no_other():
    code = """
import io, multiprocessing, os, sys, fnhooks as fh

class Terminal(io.StringIO):
    def isatty(self):
        return True

class Fatal(Terminal):
    def write(self, text):
        os._exit(0)

def train(hook):
    fh.fit(fh.State(), "ab", lambda state, batch: 0.5, hook)

sys.stderr = Terminal()
for hook in fh.log(fh.console()), fh.progress_bar():
    train(hook)
    if not (child := os.fork()):
        sys.stdout = sys.stderr = Fatal()
        train(hook)
    os.waitpid(child, 0)
    train(hook)
multiprocessing.set_start_method("spawn")  # It raises once anything has made a process lock.
"""
    out, _ = finish(start("-c", code), timeout=60)
    assert out.count("step 2") == 2
