"""`mean`, and a step's nested values."""

import pytest
import torch
from support import echo, mse, new_state, noting, pause_at, run, samples

import fnhooks as fh
from fnhooks.testing import check_hook

FALLING = [9, 1, 7, 1, 5, 1, 3, 1]


def rate_after_plateau(*before, metric):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
    hook = fh.every_epoch()(*before, fh.lr_schedule(plateau, metric=metric))
    step = lambda state, batch: FALLING[state.step]  # noqa: E731
    fh.fit(fh.State(None, optimizer), "ab", step, hook, max_epochs=4)
    return optimizer.param_groups[0]["lr"]


def test_a_plateau_on_the_mean_of_a_falling_loss_cuts_nothing():
    assert rate_after_plateau(fh.mean("loss"), metric="train/loss") == 1


def test_it_equals_the_row_of_a_log_for_batches_of_any_size():
    data = [samples()[start : start + size] for start, size in enumerate([2, 6, 3, 2, 9, 4, 5])]
    rows, means = [], []
    hook = fh.every(2)(
        fh.mean(),
        noting(means, lambda state: state.metrics["train/loss"]),
        fh.log(lambda step, row: rows.append(row["loss"])),
    )
    step = fh.backprop(mse, batch_size=lambda batch: len(batch[0]))
    fh.fit(new_state(), data, step, hook, accumulate=2)
    assert means == rows and len(means) == 2


@pytest.mark.parametrize("cut", range(1, 8))
def test_a_resume_or_a_returned_state_gives_the_same_means(cut):
    def hook(*others):
        show = noting(seen, lambda state: state.metrics["epoch/loss"])
        return fh.chain((fh.every(3) | fh.at_end)(fh.mean("loss", prefix="epoch"), show), *others)

    seen = []
    paused = run(hook(fh.checkpoint("a"), pause_at(cut)), 8, FALLING, echo)
    before = list(seen)
    run(hook(), 8, FALLING, echo, resume="a")
    assert seen == [17 / 3, 7 / 3, 2]
    seen = before
    run(hook(), 8, FALLING, echo, state=paused)
    assert seen == [17 / 3, 7 / 3, 2]


def three_metrics(state, batch):
    return dict.fromkeys("abc", batch)


@pytest.mark.parametrize("resumes", [True, False])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ([fh.mean("a")], [fh.mean("a", "b")]),
        ([fh.mean("a")], [fh.mean()]),
        ([fh.mean("a", "b")], [fh.mean("a"), fh.mean("b")]),
        ([fh.mean("c", prefix="old")], [fh.mean("a", "b")]),
        ([fh.mean("a", "b")], [fh.mean("a", "b")]),
    ],
)
def test_its_names_may_change_in_the_middle_of_a_window(before, after, resumes):
    other = fh.every(2)(fh.mean("a", prefix="other"))
    hook = fh.chain(other, fh.every(4)(*before), fh.checkpoint("a"))
    state = run(hook, 3, [9, 9, 9, 1], three_metrics)
    start = {"resume": "a"} if resumes else {"state": state}
    state = run(fh.chain(other, fh.every(4)(*after)), 4, [9, 9, 9, 1], three_metrics, **start)
    assert [state.metrics[name] for name in ("train/a", "train/b", "other/a")] == [7, 7, 5]


def test_of_two_changed_means_each_goes_on_with_its_own_window():
    def hook(first, second):
        return fh.chain(fh.every(4)(fh.mean(*first)), fh.every(2)(fh.mean(*second)))

    state = run(hook("a", "b"), 3, [9, 9, 9, 1], three_metrics)
    state = run(hook("ad", "bc"), 4, [9, 9, 9, 1], three_metrics, state)
    assert [state.metrics[f"train/{name}"] for name in "abc"] == [7, 5, 5]


@pytest.mark.parametrize("place", ["the loop", "an earlier callback"])
def test_it_goes_on_from_the_state_of_a_run_that_was_interrupted(place):
    def interrupt(state, metrics):
        if state.step == 3 and place == "an earlier callback":
            raise KeyboardInterrupt

    @fh.managed
    def earlier(scope):
        scope.on_step(interrupt)
        yield fh.chain()

    hook = fh.chain(earlier, fh.every(4)(fh.mean("loss")))
    with pytest.raises(KeyboardInterrupt), fh.running(fh.State(), hook) as own:
        for loss in (9, 9, 9):
            own.step(loss)
        raise KeyboardInterrupt
    assert run(hook, 4, [1], echo, own.state).metrics["train/loss"] == 7


def test_after_a_stage_without_it_it_begins_afresh():
    hook = fh.every(4)(fh.mean("loss"))
    state = run(hook, 3, [100], echo)
    state = run(fh.chain(), 8, [50], echo, state).remember("mean:of my own", 1)
    assert run(hook, 12, [1], echo, state).metrics["train/loss"] == 1


def test_it_keeps_the_laws_of_a_hook():
    check_hook(lambda: fh.every(3)(fh.mean("loss")), metrics=["loss"])


def test_a_metric_that_comes_after_a_warm_up_is_averaged_from_then_on():
    def step(state, batch):
        return {"d": batch, "g": batch} if batch > 3 else {"d": batch}

    assert run(fh.every(2)(fh.mean("g")), 8, step=step).metrics["train/g"] == 6.5


def test_two_means_of_one_metric_are_refused():
    with pytest.raises(ValueError, match="prefix="):
        run(fh.chain(fh.every(2)(fh.mean("loss")), fh.every(3)(fh.mean())), 1, step=echo)
    with pytest.raises(TypeError, match="each of names must be a string"):
        fh.mean(["loss"])


def test_a_steps_nested_values_are_columns_also_across_a_resume():
    def step(state, batch):
        return {"d": {"loss": batch}, "g": {"logits": torch.ones(3)}}

    rows = []
    log = fh.every(4)(fh.log(lambda step, row: rows.append(row)), fh.mean("d/loss"))
    run(fh.chain(log, fh.at(2)(fh.checkpoint("a", final=False))), 4, step=step)
    state = run(log, 4, step=step, resume="a")
    assert [(row["d/loss"], row["train/d/loss"]) for row in rows] == [(1.5, 1.5)] * 2
    assert state.metrics["d"] == {"loss": 3} and "g/logits" not in rows[0]


def test_nested_values_are_averaged_over_a_steps_batches():
    def loss_fn(model, batch):
        return {"loss": model.bias.sum(), "parts": {"n": batch}}

    model, rows = torch.nn.Linear(1, 1), []
    state = fh.State(model, torch.optim.SGD(model.parameters(), lr=0))
    hook = fh.at_end(fh.log(lambda step, row: rows.append(row), reduce={"parts/n": "sum"}))
    state = fh.fit(state, [1, 2, 3, 6], fh.backprop(loss_fn), hook, accumulate=2)
    assert (state.metrics["parts"], rows[0]["parts/n"]) == ({"n": 4.5}, 12)


def logging_to(rows, **options):
    return fh.log(lambda step, row: rows.append(row), **options)


def test_a_hooks_nested_value_is_summed_also_across_a_resume():
    def record(state, step):
        return state.record({"d": {"x": step, "latest": step}}), False

    rows = []
    hook = fh.chain(record, fh.every(3)(logging_to(rows, reduce={"d/x": "sum"})))
    run(fh.chain(hook, fh.at(2)(fh.checkpoint("a", final=False))), 3)
    run(hook, 3, resume="a")
    assert [(row["d/x"], row["d/latest"]) for row in rows] == [(6, 3)] * 2


def test_a_nested_value_whose_last_is_gone_does_not_get_its_mean_instead():
    results = [{"d": {"x": 1}}, {"d": {"x": 3}}, {"d": {"y": 0}}]
    run(fh.every(3)(logging_to(rows := [], reduce={"d/x": "last"})), 3, results, echo)
    assert "d/x" not in rows[0]


def test_of_several_emitted_mappings_the_last_stays_whole_and_flat_names_are_averaged():
    def step(state, batch):
        for index in (0, 3):
            fh.emit("hardest", {"index": index})
            fh.emit("d/loss", index)

    metrics = run(fh.chain(), 1, step=step).metrics
    assert (metrics["hardest"], metrics["d/loss"]) == ({"index": 3}, 1.5)


def test_a_nested_picture_is_drawn():
    image = torch.rand(4, 4)
    run(logging_to(rows := [], media={"d/img": "image"}), 1, [{"d": {"img": image}}], echo)
    assert rows[0]["d/img"].equal(image)


def row_of_two_steps(step, accumulate=1, **options):
    model, rows = torch.nn.Linear(1, 1), []
    state = fh.State(model, torch.optim.SGD(model.parameters(), lr=0))
    data = [torch.ones(9, 1)] * accumulate + [torch.full((1, 1), 11.0)] * accumulate
    fh.fit(state, data, step, fh.every(2)(logging_to(rows, **options)), accumulate=accumulate)
    return rows[0]


def mean_of_batch(model, batch):
    return {"loss": model(batch).sum() * 0 + batch.mean(), "size": len(batch)}


@pytest.mark.parametrize("accumulate", [1, 2])
def test_backprops_metrics_keep_their_weights_when_nested_or_renamed(accumulate):
    by_size = fh.backprop(mean_of_batch, batch_size=len)
    alike = fh.backprop(mean_of_batch, batch_size=lambda batch: 3)

    def step(state, batch):
        renamed = by_size(state, batch)["loss"]
        return {"renamed": renamed, "d": by_size(state, batch), "g": alike(state, batch)}

    row = row_of_two_steps(step, accumulate, reduce={"g/size": "sum"})
    assert [row[name] for name in ("renamed", "d/loss", "d/size", "g/loss")] == [2, 2, 8.2, 6]
    assert row["g/size"] == 10 * accumulate


def test_a_scalers_overflow_stays_out_of_a_nested_grad_norm():
    def loss_fn(model, batch):
        return model.bias.sum() * (1e38 if len(batch) == 9 else 1)

    inner = fh.backprop(loss_fn, scaler=torch.amp.GradScaler("cpu"), clip_norm=9)
    assert row_of_two_steps(lambda state, batch: {"d": inner(state, batch)})["d/grad_norm"] == 1
