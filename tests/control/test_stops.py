import threading
from pathlib import Path

import pytest
from support import Clock, run, saved_steps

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
