"""A script that is edited between a pause and its resume."""

import functools
from pathlib import Path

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


def test_each_change_gets_one_line_once_with_both_values(caplog):
    train(2, cosine(9))
    for steps in (3, 4):
        train(steps, cosine(20), lr=0.025, betas=(0.8, 0.999))
    assert len(caplog.messages) == 3
    for words in ("lr was 0.1, and is now 0.025", "T_max was 9, and is now 20", "betas was [0.9"):
        assert words in caplog.text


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
def test_an_edit_gives_the_scripts_rates_keeps_the_moments_and_then_is_silent(name):
    before = train(4, SCHEDULES[name])[1]
    new = {"lr": 0.025, "weight_decay": 0.5}
    seen = fh.at_start(
        noting(moments := [], lambda s: s.optimizer.state[s.model[0].bias]["exp_avg"].clone())
    )
    used, _ = train(6, SCHEDULES[name], seen, **new)
    later, state = train(8, SCHEDULES[name], **new)
    assert used + later == pytest.approx(train(8, SCHEDULES[name], folder="whole", **new)[0][4:])
    assert_same(moments[0], before.optimizer.state[before.model[0].bias]["exp_avg"])
    assert state.optimizer.param_groups[0]["weight_decay"] == 0.5


@pytest.mark.parametrize("new", [cosine(20), SCHEDULES["sequence"], None])
def test_another_scheduler_is_brought_to_the_saved_position_by_retune(new):
    train(4, cosine(9))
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
        return train(6, None, add, fh.lr_schedule(lambda state, step: 0.5**step), *hooks)[1]

    staged(0.3, pause_at(3))
    staged(0.3, pause_at(4))
    assert staged(0.2).optimizer.param_groups[1]["initial_lr"] == 0.2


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
def test_a_changed_setting_gets_its_moment_and_outlasts_a_roll_back(kind, setting):
    def attempt(steps, **settings):
        model = new_state().model
        state = fh.State(model, getattr(torch.optim, kind)(model.parameters(), 0.01, **settings))
        hook = fh.chain(fh.every(2)(fh.checkpoint("a")), fh.at(5)(fh.roll_back("a", margin=3)))
        step = fh.backprop(mse)
        return fh.fit(state, shuffled(), step, hook, max_steps=steps, resume="a")

    attempt(2)
    state = attempt(7, **setting)
    assert state.optimizer.param_groups[0].items() >= setting.items()
    assert state.metrics["roll_backs"] == 1 and state.metrics["loss"].isfinite()
    assert all(own.get("step", 4) == 4 for own in state.optimizer.state.values())


def test_a_lambda_that_reads_the_limit_is_asked_again_when_that_changes():
    def linear(optimizer):
        return fh.lr_schedule(torch_lr.LambdaLR(optimizer, lambda n: 1 - n / limit()))

    limit = functools.partial(int, 10)
    train(10, linear)
    limit = functools.partial(int, 20)
    assert train(20, linear)[0] == pytest.approx([0.1 * (1 - n / 20) for n in range(10, 20)])


def test_a_longer_schedule_of_hugging_faces_applies_from_the_first_step():
    from transformers import get_linear_schedule_with_warmup

    def linear(length):
        return lambda o: fh.lr_schedule(get_linear_schedule_with_warmup(o, 2, length))

    train(20, linear(20), pause_at(5))
    assert train(20, linear(40))[0] == pytest.approx(train(20, linear(40), folder="b")[0][5:])


def test_a_scheduler_that_is_moved_under_another_trigger_follows_that():
    def under(trigger):
        return lambda optimizer: trigger(fh.lr_schedule(torch_lr.ExponentialLR(optimizer, 0.5)))

    train(6, under(fh.every(1)))
    expected = train(12, under(fh.every_epoch()), folder="b")[0][6:]
    assert train(12, under(fh.every_epoch()))[0] == pytest.approx(expected)


def test_a_cycle_that_is_added_to_a_paused_run_begins_now():
    train(20, None, pause_at(4))
    expected = train(9, SCHEDULES["one cycle"], folder="b")[0]
    assert train(13, SCHEDULES["one cycle"])[0] == pytest.approx(expected)


def test_a_rate_that_the_users_own_plateau_has_cut_is_scaled():
    def by_hand(optimizer):
        plateau = torch_lr.ReduceLROnPlateau(optimizer, patience=1, factor=0.5)

        def open(scope):
            scope.keep("plateau", plateau)
            yield fh.tap(lambda state, step: plateau.step(1.0))

        return fh.managed(open)

    train(6, by_hand)
    assert train(8, by_hand, lr=0.4)[0] == pytest.approx(
        train(8, by_hand, folder="b", lr=0.4)[0][6:]
    )


def fail_at_start():
    return fh.at_start(lambda state, step: pytest.fail("It has started."))


@pytest.mark.parametrize("edit", ["lr", "config", "length", "values"])
def test_a_finished_run_does_not_answer_for_an_edited_script(edit):
    def finish(*hooks, lr=0.1, config=1, length=4, values=0.0):
        model = new_state().model
        state = fh.State(model, torch.optim.SGD(model.parameters(), lr))
        hook = fh.chain(fh.run_record("a", {"width": config}), fh.checkpoint("a"), *hooks)
        return fh.fit(state, [values] * length, lambda state, batch: None, hook, resume="a")

    assert finish().step == finish().step == 4
    record = Path("a/run.json").read_text()
    with pytest.raises(ValueError, match="run that has ended"):
        finish(fail_at_start(), **{edit: 2})
    assert Path("a/run.json").read_text() == record


@pytest.mark.parametrize("resume", [["own", "bsae"], "bsae"])
def test_a_fresh_start_is_refused_if_an_entry_does_not_exist_and_is_not_saved_to(resume):
    with pytest.raises(FileNotFoundError, match="bsae"):
        run(fh.chain(fh.checkpoint("own"), fail_at_start()), 1, resume=resume)


def two_groups(order, *hooks, scheduled=False, steps=6):
    model = new_state().model
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[3].parameters()}]
    state = fh.State(model, torch.optim.Adam(groups[::order], 0.01))
    if scheduled:
        hooks += (fh.lr_schedule(torch_lr.CosineAnnealingLR(state.optimizer, 9)),)
    hook = fh.chain(*hooks, fh.checkpoint("a"))
    return run(hook, steps, shuffled(), fh.backprop(mse), state, resume="a")


def test_groups_in_another_order_keep_their_own_rates():
    two_groups(1, pause_at(3))
    assert [group["lr"] for group in two_groups(-1).optimizer.param_groups] == [0.01, 0.1]


def test_groups_in_another_order_are_refused_under_a_scheduler():
    two_groups(1, pause_at(3), scheduled=True)
    with pytest.raises(ValueError, match="another order"):
        two_groups(-1, fail_at_start(), scheduled=True)


@pytest.mark.parametrize("trigger", [fh.at, fh.once_reached])
def test_a_group_that_a_hook_has_taken_parameters_out_of_saves_and_resumes(trigger):
    def freeze(state, step):
        state.model[0].requires_grad_(False)
        state.model[0].zero_grad()
        del state.optimizer.param_groups[0]["params"][:2]

    hook = trigger(2)(fh.tap(freeze))
    for steps in (3, 5, 8):
        _, resumed = train(steps, None, hook)
    assert_same(resumed.model, train(8, None, hook, folder="whole")[1].model)


def test_a_rate_function_sets_the_rate_of_a_schedule_free_optimizer():
    from schedulefree import AdamWScheduleFree

    model = new_state().model
    optimizer = AdamWScheduleFree(model.parameters(), lr=0.1)
    optimizer.train()
    hook = fh.lr_schedule(lambda state, step: 1 / (1 + step))
    run(hook, 4, shuffled(), fh.backprop(mse), fh.State(model, optimizer))
    assert optimizer.param_groups[0]["lr"] == optimizer.param_groups[0]["scheduled_lr"] == 0.025


def of_timm(kind, length=4):
    from timm.scheduler import CosineLRScheduler, PlateauLRScheduler

    def build(optimizer):
        optimizer.param_groups[0]["lr_scale"] = 0.5
        if kind == "plateau":
            return PlateauLRScheduler(optimizer, 0.5, patience_t=1, mode="min")
        by_epoch = kind == "epoch"
        steps = length if by_epoch else 5 * length
        return CosineLRScheduler(
            optimizer, steps, warmup_t=1, warmup_lr_init=0.01, t_in_epochs=by_epoch
        )

    return build


@pytest.mark.filterwarnings("ignore:PlateauLRScheduler")
@pytest.mark.parametrize("kind", ["epoch", "update", "plateau"])
def test_a_scheduler_of_timms_is_driven_as_timm_drives_it_across_resumes(kind):
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
    scheduler, expected = of_timm(kind)(optimizer), []
    for epoch in range(4):
        for _ in range(5):
            expected.append(optimizer.param_groups[0]["lr"])
            scheduler.step_update(len(expected))
        scheduler.step(epoch + 1, 1.0)

    def schedule(optimizer):
        return fh.chain(
            scripted("m", [1] * 20), fh.lr_schedule(of_timm(kind)(optimizer), metric="m")
        )

    assert [rate for steps in (3, 10, 12, 20) for rate in train(steps, schedule)[0]] == expected


@pytest.mark.parametrize("kind", ["epoch", "update"])
def test_a_scheduler_of_timms_follows_an_edit_and_a_new_one_begins_now(kind):
    def schedule(length):
        return lambda optimizer: fh.lr_schedule(of_timm(kind, length)(optimizer))

    expected = train(20, schedule(8), folder="b", lr=0.2)[0]
    train(12, schedule(4))
    assert train(20, schedule(8), lr=0.2)[0] == pytest.approx(expected[12:])
    train(10, None, folder="c", lr=0.2)
    assert train(30, schedule(8), folder="c", lr=0.2)[0] == pytest.approx(expected)
