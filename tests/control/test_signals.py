import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import Plain as Samples
from support import (
    assert_same,
    crash_at,
    finish,
    load,
    new_state,
    noisy_mse,
    run,
    saved_steps,
    start,
    wait_for,
)
from torch.utils.data import DataLoader

import fnhooks as fh


class Slow(Samples):
    """In the child, one sample makes its worker wait until the test has sent the signal."""

    def __init__(self, stall):
        super().__init__()
        self.stall = stall

    def __getitem__(self, index):
        if self.stall and index == 13 and not Path("ready").exists():
            Path("ready").touch()
            wait_for(Path("sent").exists)
        return super().__getitem__(index)


def train(where=None, *hooks, **options):
    def wait(state, step):
        if where == "step":
            Path("ready").touch()
            wait_for(Path("sent").exists)
            time.sleep(0.5)  # So that the workers die while the chain is running.

    validation = DataLoader(Slow(where == "evaluation"), 4, num_workers=2, persistent_workers=True)
    hook = fh.chain(
        fh.pause_on_signal(),
        fh.at(1)(fh.tap(wait)),
        fh.at(3)(fh.evaluate(fh.average(noisy_mse, validation))),
        *hooks,
    )
    loader = DataLoader(Slow(where == "fetch"), 4, num_workers=2)
    step = fh.backprop(noisy_mse)
    return fh.fit(new_state(), loader, step, hook, max_steps=9, accumulate=2, **options)


def signalled(where, *numbers):
    child = start(__file__, where)
    wait_for(Path("ready").exists, child)
    for number in numbers:
        os.killpg(child.pid, number)
    Path("sent").touch()
    return child


def group_is_gone(child):
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, group = stat.read_text().rpartition(")")[2].split()[:3]
        except OSError:
            continue
        if int(group) == child.pid and state != "Z":
            return False
    return True


@pytest.mark.parametrize(
    ("where", "number"),
    [
        ("step", signal.SIGTERM),
        ("fetch", signal.SIGTERM),
        ("evaluation", signal.SIGTERM),
        ("step", signal.SIGINT),
    ],
)
def test_a_signal_to_the_group_saves_and_the_process_dies_of_it(where, number):
    child = signalled(where, number)
    out, err = finish(child, -number)
    assert out == "closed\n" and ("KeyboardInterrupt" in err) == (number == signal.SIGINT)
    wait_for(lambda: group_is_gone(child), seconds=20)
    (step,) = saved_steps("a")
    assert step <= 4 and load(f"a/checkpoint-{step:09d}.pt")["paused"]
    resumed, whole = train(None, fh.checkpoint("a"), resume="a"), train()
    assert_same([resumed.model, resumed.metrics], [whole.model, whole.metrics])


def signal_at(k, *numbers):
    def send(state, batch):
        for number in numbers if state.step + 1 == k else ():
            signal.raise_signal(number)

    return send


def test_a_second_ctrl_c_interrupts_at_once():
    hook = fh.chain(fh.pause_on_signal(), fh.checkpoint("a"))
    with pytest.raises(KeyboardInterrupt):
        run(hook, 9, step=signal_at(3, signal.SIGINT, signal.SIGINT))
    assert saved_steps("a") == [1, 2]


def test_the_earlier_handler_is_called_after_all_is_saved_and_closed():
    seen = []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append(sorted(os.listdir("a"))))
    try:
        saver = fh.every(99)(fh.checkpoint("a", background=True))
        hook = fh.chain(saver, fh.pause_on_signal(signal.SIGUSR1), fh.at_end(fh.tap(print)))
        state = run(hook, 9, step=signal_at(2, signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert seen == [["checkpoint-000000002.pt"]] and state.paused


def test_a_signal_at_the_last_step_is_not_swallowed():
    with pytest.raises(KeyboardInterrupt):
        run(fh.pause_on_signal(), 2, step=signal_at(2, signal.SIGINT))


def test_handlers_are_put_back_on_every_way_out():
    numbers = signal.SIGTERM, signal.SIGINT, signal.SIGCHLD
    before = list(map(signal.getsignal, numbers))
    hook = fh.chain(fh.pause_on_signal(signal.SIGINT), fh.pause_on_signal(reraise=False))
    assert run(hook, 9, step=signal_at(2, signal.SIGTERM)).stop_reason == "received SIGTERM"
    with pytest.raises(ZeroDivisionError):
        run(fh.chain(hook, crash_at(1)), 2)
    run(hook, 2)
    assert list(map(signal.getsignal, numbers)) == before


def test_off_the_main_thread_it_is_refused():
    with pytest.raises(RuntimeError, match="main thread"), ThreadPoolExecutor(1) as pool:
        pool.submit(run, fh.pause_on_signal(), 3).result()


@pytest.mark.parametrize("number", [signal.SIGKILL, "SIGTERM", 0])
def test_a_signal_that_cannot_be_caught_is_refused(number):
    with pytest.raises((TypeError, ValueError), match="each of signals"):
        fh.pause_on_signal(number)


if __name__ == "__main__":

    @fh.managed
    def closing(scope):
        yield fh.chain()
        print("closed")

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.
    train(sys.argv[1], closing, fh.every(99)(fh.checkpoint("a")))
    print("finished")
