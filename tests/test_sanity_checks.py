"""A slip that would waste a run gets one warning, and bad arguments an early error."""

import copy
import functools
import operator
import pickle
import signal
import sys
from pathlib import Path

import pytest
import torch
from support import (
    assert_same,
    count_up,
    counter_state,
    fired,
    mse,
    network,
    new_state,
    noting,
    pause_at,
    rows_in,
    run,
    scripted,
    shuffled,
)
from torch import nn

import fnhooks as fh
from fnhooks.testing import check_hook


def one_warning(words, action):
    with pytest.warns(UserWarning, match=words) as warned:
        result = action()
    assert len(warned) == 1
    return result


def test_an_optimizer_of_another_model():
    state = fh.State(network(), new_state().optimizer)
    with pytest.raises(ValueError, match="none of the model's"):
        fh.fit(state, shuffled(), fh.backprop(mse))
    image = torch.ones(4, 3, requires_grad=True)  # Optimizing the input is no slip.
    state = fh.State(network(), torch.optim.SGD([image]))
    fh.fit(state, range(2), fh.backprop(lambda model, _: model(image).sum()))


def test_a_loose_load_says_what_it_left_out():
    run(fh.checkpoint("a"), 1, state=fh.State(nn.Sequential(nn.Linear(1, 1))))
    load = functools.partial(fh.load_weights, "a/checkpoint-000000001.pt", strict=False)
    assert load(nn.Sequential(nn.Linear(1, 1), nn.PReLU())).missing_keys == ["1.weight"]


def test_a_score_for_each_class_reaches_the_log():
    scores = {"iou": torch.tensor([0.5, 1]), "table": torch.eye(2)[:1]}
    run(fh.chain(fh.evaluate(lambda model: scores), fh.log(fh.jsonl("log"))), 1, iter([0]))
    expected = {"val/iou/0": 0.5, "val/iou/1": 1, "val/table/0/0": 1, "val/table/0/1": 0}
    assert rows_in("log") == [{"step": 1, "epoch": 0} | expected]


@pytest.mark.parametrize("value", [torch.ones(2000), torch.ones(3, 32, 32), object()])
def test_what_a_row_cannot_hold_is_pointed_to_media_but_not_the_steps_own_output(value):
    for hook in (fh.evaluate(lambda model: {"x": value}), scripted("val/x", [value] * 2)):
        one_warning("media={'val/x'", functools.partial(run, fh.chain(hook, fh.log(print)), 2))
    run(fh.every(2)(fh.log(print)), 4, step=lambda state, n: {"logits": value} if n == 0 else {})


@pytest.mark.parametrize("pause", [fh.pause_on_signal(), fh.pause_after(99)], ids=repr)
def test_a_pause_that_would_save_nothing(pause):
    run(fh.checkpoint("a"), 1)
    with pytest.raises(ValueError, match=r"saves nothing.*checkpoint"):
        run(pause, 2, resume="a")
    run(pause, 1), run(fh.chain(pause, fh.checkpoint("a")), 1, resume="a")


def test_an_average_outside_evaluate_is_as_inside_it():
    state, test = new_state(), fh.average(mse, shuffled())
    before, inside = copy.deepcopy(state.model), fh.evaluate(test)(state, 1)[0].metrics["val/loss"]
    assert test(state.model) == inside and state.model.training
    assert_same(state.model, before)
    with_dropout = fh.evaluate(lambda model: test(model.train()))(state, 1)[0].metrics["val/loss"]
    assert with_dropout != inside


def test_the_weights_of_a_folder_are_those_of_its_newest_sound_checkpoint():
    run(fh.checkpoint("a"), 3, step=count_up, state=counter_state())
    Path("a/checkpoint-000000003.pt").write_bytes(b"")
    model = counter_state().model
    one_warning("is damaged", lambda: fh.load_weights("a", model))
    assert model.weight == 2
    run(fh.save_best("b", "loss", mode="min"), 1, step=lambda state, batch: 1)
    with pytest.raises(FileNotFoundError, match="best file in full"):
        fh.load_weights("b", model)


def test_a_model_that_is_frozen_whole():
    (state := new_state()).model.requires_grad_(False)
    step = fh.backprop(lambda model, x: model(x.requires_grad_()).sum())
    with pytest.raises(ValueError, match="no parameter requires"):
        fh.fit(state, torch.ones(2, 4, 3).unbind(), step)


@pytest.mark.parametrize("decay", [0, 0.5, 0.9995, 1])
def test_a_debiased_average_weighs_each_step_by_its_age_alone_also_across_a_resume(decay):
    hook = fh.chain(fh.ema(decay, debias=True), fh.at(1000)(fh.checkpoint("a")))
    for steps in (20, 50):
        state = run(hook, steps, step=count_up, state=counter_state(), resume="a")
    weights = decay ** torch.arange(49.0, -1, -1).double()
    expected = (weights * torch.arange(1, 51)).sum() / weights.sum()
    assert state.extras["ema"].module.weight.item() == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: fh.backprop(mse, before_update=fh.fail_on_nan()), "got the hook fail_on_nan"),
        (lambda: fh.backprop(mse, before_update=pause_at(1)), r"function of \(state\)"),
        (lambda: fh.tap(lambda state: None), r"function of \(state, step\)"),
        (lambda: fh.lr_schedule(lambda step: 1), r"function of \(state, step\)"),
        (lambda: fh.log(lambda row: None), r"function of \(step, row\)"),
        (lambda: run(fh.chain(), float("inf")), "pass a large one.*leave it out"),
    ],
)
def test_a_wrong_function_or_limit_is_refused_at_once(build, words):
    with pytest.raises((TypeError, ValueError), match=words):
        build()


def test_a_models_whole_output_is_taken_everywhere():
    from transformers.modeling_outputs import CausalLMOutput

    def output(model, batch):
        logits = model(batch[0])
        return CausalLMOutput(loss=mse(model, batch), logits=logits, hidden_states=(logits,))

    hook = fh.chain(fh.evaluate(fh.average(output, shuffled())), noting([]))
    state = fh.fit(new_state(), shuffled(), fh.backprop(output), hook, accumulate=2)
    assert [name for name in state.metrics if "val" in name] == ["val/loss"]
    moved = fh.to_device(output(state.model, next(iter(shuffled()))), "meta")
    assert moved.logits.is_meta and moved["hidden_states"][0].is_meta


def test_a_signal_in_a_run_inside_an_evaluation_pauses_the_outer_run_only():
    def probe(model):
        def step(state, batch):
            if state.step == 1 and sent:
                signal.raise_signal(sent.pop())

        return run(fh.pause_on_signal(reraise=False), 5, step=step).step

    sent = [signal.SIGTERM]
    state = run(fh.chain(fh.at(2)(fh.evaluate(probe)), fh.pause_on_signal(reraise=False)), 9)
    assert (state.step, state.paused, state.metrics) == (2, True, {"val/loss": 5})


@pytest.mark.parametrize("what", ["rate", "weights"])
def test_check_hook_sees_the_model_and_the_optimizer(what):
    def make_hook():
        def change(state, step):
            calls.append(step)
            state.optimizer.param_groups[0]["lr"] = len(calls) if what == "rate" else 1
            state.model[0].bias.data.fill_(len(calls) if what == "weights" else 1)

        calls = []
        return fh.tap(change)

    with pytest.raises(AssertionError, match="its optimizer" if what == "rate" else "its weights"):
        check_hook(make_hook, make_state=new_state, steps=3)


def test_check_hook_does_not_pass_what_never_ran():
    with pytest.raises(AssertionError, match=r"eta\(\) never ran"):
        check_hook(lambda: fh.chain(fh.throughput(), fh.every(100)(fh.eta())), steps=3)


@pytest.mark.parametrize(
    "build",
    [
        lambda text: fh.checkpoint("a", background=text),
        lambda text: fh.early_stop("a", mode="min", patience=1, relative=text),
        lambda text: fh.stop_on_file("a", pause=text),
        lambda text: fh.pause_on_signal(reraise=text),
        lambda text: fh.declare(fh.eta(), stops=text),
        lambda text: run(fh.chain(), 1, reopen=text),
        lambda text: run(fh.chain(), 1, skip_by_index=text),
        lambda text: fh.State(paused=text),
    ],
)
def test_text_for_a_flag_is_refused(build):
    for text in ("False", "true"):
        with pytest.raises(TypeError, match="must be True or False"):
            build(text)


@pytest.mark.parametrize(
    "fields",
    [
        {"step": -1},
        {"epoch": "1"},
        {"max_steps": 1.5},
        {"timing": 5},
        {"best": {"a": 1}},
        {"stop_reason": 1},
        {"memory": [1]},
        {"model": "resnet"},
    ],
    ids=str,
)
def test_the_fields_of_a_state_are_checked(fields):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(fields))}.* must"):
        fh.State(**fields)


NESTINGS = {
    "hooks": lambda n: functools.reduce(lambda h, _: fh.every(1)(h), range(n), fh.eta()),
    "not": lambda n: functools.reduce(lambda t, _: ~t, range(n - 1), fh.every(2))(fh.eta()),
    "and, or": lambda n: functools.reduce(
        lambda t, i: (operator.or_, operator.and_)[i % 2](t, fh.every(2)), range(n - 1), fh.at_end
    )(fh.eta()),
    "schedules": lambda n: fh.on(functools.reduce(lambda s, _: ~s, range(n), fh.Every(2)))(
        fh.eta()
    ),
}


@pytest.mark.parametrize("name", NESTINGS)
def test_nesting_works_up_to_its_stated_limit(name):
    hook = NESTINGS[name](100)
    assert run(hook, 4).step == 4 and fh.preview(hook, 4).rows[0].count >= 2 and repr(hook)
    assert copy.deepcopy(hook) == pickle.loads(pickle.dumps(hook)) == hook
    with pytest.raises(ValueError, match="at most 100 levels"):
        NESTINGS[name](300)


def test_huge_bounds_cost_nothing():
    assert fh.preview(fh.every(2)(fh.eta()), sys.maxsize).rows[0].count == sys.maxsize // 2
    far = 10**18
    assert list((~fh.Between(4)).steps(far)) == [1, 2, 3]
    assert list((fh.Every(2) & ~fh.Every(2) | fh.At(far)).steps(far)) == [far]
    assert list((fh.Every(10**8 + 1) & fh.Every(10**8)).steps(10**16 + 10**9)) == [10**16 + 10**8]
    assert fired(fh.on(~fh.Between(3)), 5) == [1, 2]
    assert_same(list((~fh.Between(2, 5000)).steps(5002)), [1, 5001, 5002])
