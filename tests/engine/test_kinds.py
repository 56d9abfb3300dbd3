from collections import deque
from types import SimpleNamespace

import pytest
import torch

import fnhooks as fh
from fnhooks.engine.arguments import MAX_DEPTH


def nested(levels, wrap=lambda inner: {"in": inner}):
    value = 1.0
    for _ in range(levels):
        value = wrap(value)
    return value


def holding_itself():
    value = {}
    value["again"] = value
    return value


def deep_through_a_shared_part():
    part = nested(MAX_DEPTH - 10)
    value = part
    for _ in range(20):
        value = [value]
    return [part, value]


REFUSED = {
    "loop": (holding_itself, "holds itself"),
    "dicts": (lambda: nested(2000), "100 levels"),
    "lists": (lambda: nested(MAX_DEPTH + 1, lambda inner: [inner]), "100 levels"),
    "shared and deep": (deep_through_a_shared_part, "100 levels"),
    "doubling": (lambda: nested(41, lambda inner: {"a": inner, "b": inner}), "repeat"),
}


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def run(step=lambda state, batch: None, hook=None, **extras):
    fh.fit(fh.State(torch.nn.Linear(1, 1), extras=extras), [1, 2], step, hook or fh.chain())


def set_in_a_step(value, folder):
    space = SimpleNamespace()
    run(lambda *_: setattr(space, "value", value), fh.checkpoint(folder), bad=space)


def with_emit(value, folder):
    run(lambda *_: fh.emit("fine", 1) or {"bad": value})


ENTRIES = {
    "remember": lambda value, _: fh.State().remember("bad", value),
    "memory": lambda value, _: fh.State(memory={"bad": value}),
    "record": lambda value, _: fh.State().record({"bad": value}),
    "result": lambda value, _: run(lambda *_: {"bad": value}),
    "result beside emit": with_emit,
    "emit": lambda value, _: run(lambda *_: fh.emit("bad", value)),
    "evaluate": lambda value, _: run(hook=fh.evaluate(lambda model: {"bad": value})),
    "namespace": lambda value, _: run(bad=SimpleNamespace(value=value)),
    "namespace in a step": set_in_a_step,
    "state_dict": lambda value, folder: run(hook=fh.checkpoint(folder), bad=Holder(value)),
}


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_value_past_the_limit_on_nesting_is_refused_by_name(entry, tmp_path):
    for make, word in REFUSED.values():
        with pytest.raises(TypeError, match=rf"\['bad'\].*{word}"):
            ENTRIES[entry](make(), tmp_path)


@pytest.mark.parametrize("wrap", [lambda x: {"[": x}, lambda x: deque([x])], ids=["dict", "deque"])
def test_a_value_at_the_limit_on_nesting_is_saved_and_resumed(wrap, tmp_path):
    def train(state, steps):
        hook = fh.checkpoint(tmp_path)
        return fh.fit(state, "abc", lambda *_: None, hook, max_steps=steps, resume=tmp_path)

    space = SimpleNamespace(value=nested(MAX_DEPTH - 1, wrap))
    train(fh.State(extras={"space": space}, memory={"deep": nested(MAX_DEPTH, wrap)}), 1)
    resumed = train(fh.State(extras={"space": SimpleNamespace()}), 2)
    assert resumed.extras["space"] == space
    assert resumed.memory["deep"] == nested(MAX_DEPTH, wrap)


def test_a_long_list_of_one_placeholder_is_within_the_limit():
    slots = [(0, 0)] * 150_000
    assert fh.State().remember("slots", slots).memory["slots"] == slots
