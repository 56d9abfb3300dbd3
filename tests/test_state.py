import collections
import copy
import pickle

import attrs
import pytest
import torch
from hypothesis import given

import fnhooks as fh
from fnhooks.testing import states


@given(states())
def test_a_change_leaves_the_old_state_alone(state):
    before = repr(state)
    new = state.record({"loss": 7}).remember("k", 1).pause("why").evolve(epoch=99)
    assert repr(state) == before
    assert (new.metrics["loss"], new.recorded_at["loss"], new.memory) == (7, state.step, {"k": 1})
    assert (new.paused, new.stop_reason, new.epoch) == (True, "why", 99)


@pytest.mark.parametrize("field", ["metrics", "recorded_at", "best", "memory", "extras", "model"])
def test_mappings_refuse_writes(field):
    for state in (fh.State({}), fh.State().evolve(**{field: {}})):
        with pytest.raises(TypeError, match="immutable"):
            getattr(state, field)["a"] = 1
        with pytest.raises(TypeError, match="immutable"):
            getattr(state, field).update(a=1)


def test_fields_refuse_writes():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        fh.State().record({}).step = 3


def test_what_is_remembered_cannot_be_changed_from_outside():
    value = {"list": [1, [2]], "tensor": torch.zeros(3), "set": {1}}
    state = fh.State().remember("k", value)
    value["list"][1].append(3), value["tensor"].add_(1), value["set"].add(2)
    kept = state.memory["k"]
    assert (kept["list"], kept["tensor"].sum(), kept["set"]) == ([1, [2]], 0, {1})
    with pytest.raises(TypeError):
        kept["list"][1].append(3)


def test_a_metric_keeps_no_graph_and_does_not_follow_a_parameter():
    weight = torch.ones((), requires_grad=True)
    state = fh.State().record({"w": weight, "nested": {"logits": [weight * torch.ones(3)]}})
    weight.data += 1
    assert state.metrics["w"] == 1 and not state.metrics["w"].requires_grad
    assert state.metrics["nested"]["logits"][0].grad_fn is None


def test_a_state_can_be_copied_and_pickled():
    state = fh.fit(fh.State(), [1, 2], lambda state, batch: batch).remember("k", [{"a": 1}])
    assert pickle.loads(pickle.dumps(state)) == copy.deepcopy(state) == attrs.evolve(state) == state


def test_mistakes_are_named():
    with pytest.raises(TypeError, match="mapping of names"):
        fh.State(optimizer=[1, 2])
    with pytest.raises(TypeError, match="no field 'stepp'"):
        fh.State().evolve(stepp=1)
    with pytest.raises(TypeError, match=r"extras\['n'\] must have state_dict"):
        fh.State(extras={"n": 3})
    with pytest.raises(TypeError, match="name must be a string, got 1"):
        fh.State().record({1: 2})


def test_a_remembered_deque_cannot_be_changed_but_its_copy_can():
    window = collections.deque([[1]], maxlen=2)
    state = fh.State().remember("k", window)
    window[0].append(2)
    with pytest.raises(TypeError, match="immutable"):
        state.memory["k"].append(3)
    (changed := state.memory["k"].copy()).extend([3, 4])
    assert (list(pickle.loads(pickle.dumps(state)).memory["k"]), list(changed)) == ([[1]], [3, 4])


def test_a_states_mappings_move_to_a_device():
    state = (
        fh.State().record({"a": [torch.ones(2)]}).remember("k", collections.deque([torch.ones(1)]))
    )
    assert fh.to_device(state.metrics, "meta")["a"][0].is_meta
    assert fh.to_device(state.memory, "meta")["k"][0].is_meta


@pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_remembered_deque_can_be_changed(copied):
    state = fh.State().remember("recent", collections.deque([1, 2], maxlen=2))
    (recent := copied(state.memory["recent"])).append(3)
    assert (list(recent), list(state.memory["recent"])) == ([2, 3], [1, 2])
