"""The two laws of a resume, under each real way in which a process is cut."""

import copy
import functools
import logging
import multiprocessing
import os
import random
import signal
import tempfile
import warnings
from types import SimpleNamespace

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import assert_same_run, mse, new_state, noting, pause_at, run, shuffled

import fnhooks as fh

PERIOD, STEPS = 6, 20


def send(number, at):
    return fh.at(at)(fh.tap(lambda state, step: os.kill(os.getpid(), number)))


# Each takes the step of a checkpoint. The trace is on the disk from four steps after that.
CUTS = {
    "early SIGKILL": lambda step: send(signal.SIGKILL, step + 2),
    "late SIGKILL": lambda step: send(signal.SIGKILL, step + 5),
    "SIGTERM": lambda step: send(signal.SIGTERM, step + 2),
    "pause": lambda step: pause_at(step + 2),
}


# Each kind of state gives its attributes, and what the step does with the namespace that has them.


def counter():
    def use(kept):
        kept.calls += 1
        return kept.calls

    return {"calls": 0}, use


def generator():
    return {"noise": random.Random(0)}, lambda kept: kept.noise.random()


def rebound_tensor():
    first = torch.ones(())

    def use(kept):
        kept.hidden = first if kept.hidden > 4 else kept.hidden + first
        return kept.hidden

    return {"hidden": first}, use


def tensor_in_a_dict():
    total = torch.zeros(())
    return {"stats": {"total": total}}, lambda kept: total.add_(1).clone()


def late_generator():
    def use(kept):
        if not hasattr(kept, "late"):
            kept.late = random.Random(1)
        return kept.late.random()

    return {}, use


def train(folder, kind, depth, declared, affects, *hooks):
    attributes, use = kind()
    innermost = SimpleNamespace(**attributes)
    kept = functools.reduce(lambda inner, _: SimpleNamespace(inner=inner), range(depth), innermost)
    state = new_state().evolve(extras={"kept": kept} if declared else {})
    if affects == "loss":
        step = fh.backprop(lambda model, batch: mse(model, batch) * (1 + use(innermost)))
    else:
        bias = state.model[-1].bias
        step = fh.backprop(mse, before_update=lambda state: bias.data.add_(use(innermost)) is None)
    hook = fh.chain(fh.every(PERIOD)(fh.checkpoint(folder)), *hooks, fh.pause_on_signal())
    return run(hook, STEPS, shuffled(), step, state, resume=folder)


@settings(max_examples=settings().max_examples // 2)
@given(
    cut=st.sampled_from(list(CUTS)),
    checkpoint=st.sampled_from([PERIOD, 2 * PERIOD]),
    kind=st.sampled_from([counter, generator, rebound_tensor, tensor_in_a_dict, late_generator]),
    depth=st.integers(0, 2),
    declared=st.booleans(),
    affects=st.sampled_from(["loss", "update"]),
)
def test_declared_state_comes_back_silently_and_a_step_that_differs_is_never_verified(
    caplog, cut, checkpoint, kind, depth, declared, affects
):
    def weights_by_step(into):
        return noting(into, lambda state: (state.step, copy.deepcopy(state.model[-1].bias.data)))

    assume(declared or kind is not generator)  # The run refuses that one at its first step.
    script = kind, depth, declared, affects
    caplog.set_level(logging.INFO, "fnhooks")
    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        unbroken = train(a, *script, weights_by_step(expected := []))
        arguments = b, *script, CUTS[cut](checkpoint)
        child = multiprocessing.get_context("fork").Process(target=train, args=arguments)
        child.start()
        child.join()
        assert child.exitcode == {"pause": 0, "SIGTERM": -15}.get(cut, -9)
        caplog.clear()
        with warnings.catch_warnings(record=True, action="always") as said:
            resumed = train(b, *script, weights_by_step(found := []))
    is_verified = "is verified" in caplog.text
    next_step, weights = found[0]
    assert not is_verified or weights.equal(dict(expected)[next_step])
    if declared:
        assert_same_run(resumed.evolve(extras={}), unbroken.evolve(extras={}))
        assert not said and {record.levelname for record in caplog.records} == {"INFO"}
        assert is_verified == (cut == "late SIGKILL")
