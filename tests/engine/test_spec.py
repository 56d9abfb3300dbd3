import copy
import pickle

import pytest
from support import run, scripted

import fnhooks as fh


def test_hooks_compare_by_what_their_arguments_mean():
    spellings = fh.checkpoint("a"), fh.checkpoint(folder="a"), fh.checkpoint("a", keep=3)
    assert len(set(spellings)) == 1 and fh.checkpoint("a", keep=2) not in spellings
    assert repr(spellings[1]) == "checkpoint(folder='a')"


@pytest.mark.parametrize("again", [copy.deepcopy, lambda hook: pickle.loads(pickle.dumps(hook))])
def test_a_copy_keeps_what_was_declared(again):
    hook = fh.declare(fh.fail_on_nan(), key="k", together=True)
    assert again(hook) == hook != fh.fail_on_nan()


@pytest.mark.parametrize("attribute", ["next_check", "wakes", "node"])
def test_a_hook_may_have_any_attribute(attribute):
    mine = type("Mine", (), {attribute: 1, "__call__": lambda self, state, step: (state, True)})()
    assert run(mine, 5).step == run(fh.declare(mine, key="k"), 5).step == 1


def test_one_memory_under_two_periods_is_refused():
    def run_with(hook, other):
        run(fh.chain(scripted("m", [1] * 6), fh.every(2)(hook), other(hook)), 6)

    for counting in (fh.early_stop("m", mode="min", patience=9), fh.throughput()):
        with pytest.raises(ValueError, match=r"different triggers.*name="):
            run_with(counting, fh.every(3))
        run_with(counting, fh.at_end)
    run_with(fh.track_best("m", mode="min"), fh.every(3))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.evolve(max_steps=2), r"changed state\.max_steps.*return"),
        (lambda state: state.evolve(epoch_step=7), r"changed state\.epoch_step"),
        (lambda state: state.pause("why"), "with False"),
    ],
)
def test_a_change_that_does_not_steer_the_run_is_refused(change, words):
    with pytest.raises(ValueError, match=words):
        run(fh.at(1)(lambda state, step: (change(state), False)), 4)
