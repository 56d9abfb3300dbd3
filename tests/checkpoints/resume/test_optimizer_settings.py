"""A script that is edited between a pause and its resume."""

import shutil

import pytest
import released_runs
import torch
from support import ROOT, assert_same, mse, new_state, noting, pause_at, run, scripted, shuffled
from torch.optim import lr_scheduler as torch_lr

import fnhooks as fh


def train(steps, make=None, *hooks, folder="a", retune=False, **settings):
    """The rate of each step that this call takes, and the state."""
    model, used = new_state().model, []
    state = fh.State(model, torch.optim.Adam(model.parameters(), **{"lr": 0.1} | settings))
    step = fh.backprop(mse, before_update=lambda s: used.append(s.optimizer.param_groups[0]["lr"]))
    hook = fh.chain(make(state.optimizer) if make else fh.chain(), *hooks, fh.checkpoint(folder))
    return used, fh.fit(
        state, shuffled(), step, hook, max_steps=steps, resume=folder, retune=retune
    )


def cosine(length):
    return lambda optimizer: fh.lr_schedule(torch_lr.CosineAnnealingLR(optimizer, length))


def test_the_checkpoint_wins_with_one_warning_each_time():
    train(2, cosine(9))
    for steps in (3, 4):
        with pytest.warns(UserWarning) as warned:
            used, _ = train(steps, cosine(20), lr=0.025, betas=(0.8, 0.999))
        (message,) = (str(warning.message) for warning in warned)
        for words in (
            "lr: saved 0.1, given 0.025",
            "T_max: saved 9, given 20",
            "betas",
            "retune=True",
        ):
            assert words in message
    assert used == train(4, cosine(9), folder="whole")[0][3:]


def halve(state, step):
    state.optimizer.param_groups[0]["lr"] /= 2
    return state, False


SCHEDULES = {
    "none": None,
    "cosine": cosine(9),
    "one cycle": lambda o: fh.lr_schedule(torch_lr.OneCycleLR(o, o.defaults["lr"], total_steps=9)),
    "sequence": lambda o: fh.lr_schedule(
        torch_lr.SequentialLR(o, [torch_lr.LinearLR(o), torch_lr.StepLR(o, 2)], [2])
    ),
    "function": lambda o: fh.every(3)(fh.lr_schedule(lambda state, step: 0.9**step)),
    "both": lambda o: fh.chain(cosine(9)(o), fh.lr_schedule(lambda state, step: 0.9**step)),
    "plateau": lambda o: fh.chain(
        scripted("m", [1] * 9),
        fh.lr_schedule(torch_lr.ReduceLROnPlateau(o, patience=1), metric="m"),
    ),
}


@pytest.mark.parametrize("retune", [False, True])
@pytest.mark.parametrize("name", SCHEDULES)
def test_an_unchanged_script_neither_warns_nor_changes_a_bit(name, retune):
    for steps in (2, 4, 8):
        _, resumed = train(steps, SCHEDULES[name], fh.at(3)(halve), retune=retune)
    assert_same(resumed.model, train(8, SCHEDULES[name], fh.at(3)(halve), folder="whole")[1].model)


@pytest.mark.parametrize("name", SCHEDULES)
def test_retune_gives_the_scripts_rates_keeps_the_moments_and_then_is_silent(name):
    before = train(4, SCHEDULES[name])[1]
    new = {"lr": 0.025, "weight_decay": 0.5}
    seen = fh.at_start(
        noting(moments := [], lambda s: s.optimizer.state[s.model[0].bias]["exp_avg"].clone())
    )
    used, _ = train(6, SCHEDULES[name], seen, retune=True, **new)
    later, state = train(8, SCHEDULES[name], **new)
    assert used + later == pytest.approx(train(8, SCHEDULES[name], folder="whole", **new)[0][4:])
    assert_same(moments[0], before.optimizer.state[before.model[0].bias]["exp_avg"])
    assert state.optimizer.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize("new", [cosine(20), SCHEDULES["sequence"], None])
def test_another_scheduler_is_reported_or_brought_to_the_saved_position(new):
    train(4, cosine(9))
    shutil.copytree("a", "b")
    with pytest.warns(UserWarning, match="CosineAnnealingLR") as warned:
        train(5, new, folder="b")
    assert len(warned) == 1
    assert train(8, new, retune=True)[0] == pytest.approx(train(8, new, folder="whole")[0][4:])


def test_a_file_of_version_1_resumes_silently_and_can_be_retuned():
    for retune, expected in ((False, 0.05), (True, 0.5)):
        state, data, _ = released_runs.mid_epoch(None)
        state.optimizer.param_groups[0]["lr"] = 0.5
        folder = ROOT / "tests/fixtures/version-1/mid_epoch"
        run(fh.chain(), 8, data, state=state, resume=folder, retune=retune)
        assert state.optimizer.param_groups[0]["lr"] == expected


def test_the_rate_of_a_group_that_is_added_later_is_a_setting_too():
    def staged(rate, *hooks):
        group = {"params": [torch.zeros(1)], "lr": rate}
        add = fh.once_reached(2)(fh.tap(lambda state, step: state.optimizer.add_param_group(group)))
        train(6, None, add, fh.lr_schedule(lambda state, step: 0.5**step), *hooks)

    staged(0.3, pause_at(3))
    staged(0.3, pause_at(4))
    with pytest.warns(UserWarning, match=r"param_groups\[1\] lr: saved 0.3, given 0.2"):
        staged(0.2)


@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        ("AdamW", {"amsgrad": True}),
        ("Adam", {"fused": True}),
        ("RMSprop", {"momentum": 0.9}),
        ("RMSprop", {"centered": True}),
        ("Adadelta", {"rho": 0.5}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_a_retuned_setting_gets_its_moment_and_outlasts_a_roll_back(kind, setting):
    def attempt(steps, **settings):
        model = new_state().model
        state = fh.State(model, getattr(torch.optim, kind)(model.parameters(), 0.01, **settings))
        hook = fh.chain(fh.every(2)(fh.checkpoint("a")), fh.at(5)(fh.roll_back("a", margin=3)))
        step = fh.backprop(mse)
        return fh.fit(state, shuffled(), step, hook, max_steps=steps, resume="a", retune=True)

    attempt(2)
    state = attempt(7, **setting)
    assert state.optimizer.param_groups[0].items() >= setting.items()
    assert state.metrics["roll_backs"] == 1 and state.metrics["loss"].isfinite()
    assert all(own.get("step", 4) == 4 for own in state.optimizer.state.values())
