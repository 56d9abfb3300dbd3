"""What the ranks run under torchrun. One job serves many scenarios, since a launch is slow."""

import contextlib
import copy
import datetime
import functools
import json
import logging
import math
import os
import shutil
import signal
import sys
import time
import traceback
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import released_runs
import torch
import torch.distributed as dist
from support import (
    ROOT,
    Augmented,
    Clock,
    NoLength,
    Plain,
    assert_same,
    assert_same_run,
    echo,
    end_at,
    fired,
    load,
    mse,
    network,
    noisy_mse,
    noting,
    passing_on,
    pause_at,
    rows_in,
    run,
    samples,
    saved_steps,
    seed,
    wait_for,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler

import fnhooks as fh
from fnhooks import online
from fnhooks.checkpoints.resume import resuming
from fnhooks.engine import ranks
from fnhooks.testing import check_resume
from fnhooks.wrappers import distributed

RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def warns_on_rank_0(category, match):
    """A warning on another rank is an error here."""
    return contextlib.nullcontext() if RANK else pytest.warns(category, match=match)


def on_rank(rank, hook):
    return hook if rank == RANK else noting([])


def loader(dataset=None, **options):
    dataset = dataset or samples(20 * SIZE)
    return DataLoader(dataset, 4, sampler=DistributedSampler(dataset), **options)


def ddp_state(value=0):
    seed(value + RANK)
    model = DDP(network())
    return fh.State(model, torch.optim.Adam(model.parameters(), lr=0.05))


def mlp():
    return nn.Sequential(nn.Linear(3, 7), nn.Dropout(0.3), nn.Linear(7, 1))


def fsdp_state(value=0):
    from torch.distributed.fsdp import fully_shard

    seed(value)
    model = mlp()
    fully_shard(model[0])
    fully_shard(model)
    seed(value + RANK)
    return fh.State(model, torch.optim.Adam(model.parameters(), lr=0.05))


def whole(model):
    return {name: value.full_tensor() for name, value in model.state_dict().items()}


def train(state, *hooks, data=None, **options):
    options = {"max_steps": 8, "accumulate": 2} | options
    step = fh.backprop(noisy_mse, clip_norm=0.5)
    return fh.fit(state, data or loader(), step, fh.chain(*hooks), **options)


def judge(folder):
    unequal = [samples()[n : n + 4] for n in range(1 + 2 * RANK)]
    hooks = fh.evaluate(fh.average(mse, unequal)), fh.save_best(folder, "val/loss", mode="min")
    return fh.every(2)(*hooks)


@contextlib.contextmanager
def counting(module, name):
    original, calls = getattr(module, name), []
    setattr(module, name, lambda *args, **kwargs: calls.append(1) or original(*args, **kwargs))
    try:
        yield calls
    finally:
        setattr(module, name, original)


@scenario
def a_stop_on_one_rank_stops_all_with_its_reason():
    token = fh.CancelToken()
    cancel = fh.at(3)(on_rank(1, fh.tap(lambda state, step: token.cancel())))
    touch = fh.at(3)(on_rank(0, fh.tap(lambda state, step: Path("STOP0").touch())))
    for hook, paused, reason in (
        (lambda state, step: end_at(3 + 9 * (1 - RANK))(state, step), False, "asked"),
        (fh.when(lambda state, step: RANK == 1)(pause_at(3)), True, "cut"),
        (fh.main_process(fh.every(3)(end_at(3))), False, "asked"),
        (end_at(3) if RANK else pause_at(3), False, "asked"),
        (fh.chain(touch, fh.stop_on_file(f"STOP{RANK}")), False, "STOP0"),
        (fh.chain(cancel, fh.stop_on_cancel(token, pause=True)), True, "cancelled"),
    ):
        state = train(ddp_state(), hook)
        assert (state.step, state.paused) == (3, paused) and reason in state.stop_reason


@scenario
def clock_triggers_follow_rank_0():
    clock = Clock()
    options = {"step": clock.takes(19.9 if RANK else 20.1), "clock": clock}
    assert fired(fh.every_seconds(60), 7, **options) == [3, 6]
    assert run(fh.pause_after(40), 9, **options).step == 2


@scenario
def a_when_that_differs_cannot_split_hooks_that_need_all_ranks():
    trigger = fh.when(lambda state, step: step == 2 + RANK)
    train(ddp_state(), trigger(fh.checkpoint("a", final=False)))
    assert saved_steps("a") == [2, 3] and fired(trigger, 5) == [2 + RANK]
    assert run((trigger | fh.at_end)(end_at(0)), 2).step == 2


@scenario
def ranks_agree_only_where_they_could_differ():
    quiet = fh.chain(noting([]), fh.eta(), fh.every(50)(end_at(0)))
    with counting(distributed, "_send_and_receive") as calls:
        run(quiet, 100)
    assert len(calls) == 4  # The data's length, two steps, and the close.


@scenario
def ranks_that_are_out_of_step_get_an_error():
    lopsided = fh.evaluate(lambda model: None if RANK else fh.average(mse, [samples()[:]])(mlp()))
    with pytest.raises(RuntimeError, match="main_process"):
        run(lopsided, 1)


@scenario
def rank_0_is_the_one_writer():
    events, rows, saved = [], [], []

    @fh.managed
    def mine(scope):
        events.append("open")
        yield noting(events)
        events.append("close")

    hook = fh.chain(
        fh.main_process(fh.every(2)(mine)),
        fh.every(2)(fh.log(fh.jsonl("a/log"), lambda step, row: rows.append(row))),
        fh.at(2)(fh.checkpoint("a", final=False, on_saved=saved.append)),
        fh.at(1)(fh.run_command(f"touch a/command-{RANK}")),
        fh.progress_bar(),
    )
    with open(f"err{RANK}", "w") as err, contextlib.redirect_stderr(err):
        run(hook, 4)
    assert (events, len(rows), len(saved)) == (
        ([], 0, 0) if RANK else (["open", 2, 4, "close"], 2, 1)
    )
    assert sorted(os.listdir("a")) == ["checkpoint-000000002.pt", "command-0", "log"]
    assert bool(Path(f"err{RANK}").read_text()) == (RANK == 0)


@scenario
def one_log_inside_and_outside_main_process_writes_each_row_once():
    log = fh.log(fh.jsonl("log"))
    inside = fh.main_process(fh.when(lambda state, step: step % 2 == 0)(log))
    run(fh.chain(fh.every(4)(log), inside), 4, range(RANK, 9), echo)
    assert [(row["step"], row["loss"]) for row in rows_in("log")] == [(2, 1), (4, 3)]


@scenario
def logged_values_are_averaged_and_sums_are_totals():
    hook = fh.every(2)(fh.log(fh.jsonl("log"), reduce={"seen": "sum"}))
    run(hook, 2, [{"loss": torch.tensor(n + 10.0 * RANK), "seen": 3} for n in (1, 2)], echo)
    assert [(row["loss"], row["seen"]) for row in rows_in("log")] == [(6.5, 12)]


@scenario
def average_weights_by_each_ranks_samples():
    values = torch.tensor([1.0, 0, 0, 0, 0])
    for mine in (values[RANK::2], values[: 5 * RANK]):
        hook = fh.evaluate(fh.average(lambda model, batch: batch.mean(), DataLoader(mine, 2)))
        assert run(hook, 1).metrics == {"val/loss": 0.2}


@scenario
def decisions_see_one_value_also_when_only_rank_0_computed_it():
    losses, state = iter([3, 1, 5, 5, 0]), ddp_state()
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(state.optimizer, patience=0)
    state = train(
        state,
        fh.main_process(fh.evaluate(lambda model: model(samples()[:][0]).sum() * 0 + next(losses))),
        fh.save_best("a", "val/loss", mode="min"),
        fh.lr_schedule(plateau, metric="val/loss"),
        online.detect_shift("val/loss", window=2, threshold=1),
        fh.early_stop("val/loss", mode="min", patience=2),
    )
    assert (state.step, state.best, state.metrics["shift/jump"]) == (4, {"val/loss": (1, 2)}, 3)
    assert state.optimizer.param_groups[0]["lr"] == pytest.approx(0.0005)
    assert run(fh.track_best("loss", mode="min"), 1, [RANK], echo).best == {"loss": (0.5, 1)}
    by_mean = fh.every(2)(fh.track_best("loss", mode="min"))
    assert run(by_mean, 2, [6, 2 * RANK], echo).best == {"loss": (3.5, 2)}


@scenario
def ddp_equals_the_hand_written_loop_and_syncs_once_a_step():
    plain, data = ddp_state(), loader()
    for epoch in range(2):
        data.sampler.set_epoch(epoch)
        batches = list(data)
        for group in (batches[:2], batches[2:4], batches[4:]):
            plain.optimizer.zero_grad()
            for batch in group:
                with contextlib.nullcontext() if batch is group[-1] else plain.model.no_sync():
                    (noisy_mse(plain.model, batch) / len(group)).backward()
            nn.utils.clip_grad_norm_(plain.model.parameters(), 0.5)
            plain.optimizer.step()
    state, syncs = ddp_state(), []

    def all_reduce(_, bucket):
        syncs.append(1)
        work = dist.all_reduce(bucket.buffer().div_(2), async_op=True)
        return work.get_future().then(lambda future: future.value()[0])

    train(state, fh.between(1, 5)(judge("a")), max_steps=6)
    assert_same([state.model, state.optimizer], [plain.model, plain.optimizer])
    (state := ddp_state()).model.register_comm_hook(None, all_reduce)
    assert train(state).step == len(syncs)


@scenario
def unequal_training_data_ends_cleanly():
    batches = list(DataLoader(samples(), 4))[: 3 + 2 * RANK]
    for data in (batches, NoLength(batches)):
        for hook in (fh.chain(), fh.every_epoch()(judge(f"a{id(data)}"))):
            with (
                pytest.warns(UserWarning, match="more batches")
                if RANK
                else contextlib.nullcontext()
            ):
                state = train(ddp_state(), hook, data=data, max_steps=None, max_epochs=2)
            assert (state.step, state.epoch) == (4, 2)


@scenario
def ddp_resumes_exactly_and_all_ranks_fall_back_together():
    def hooks(folder):
        return judge(folder), (fh.every(3) | fh.every(2))(fh.log(fh.jsonl(f"{folder}/log")))

    unbroken = train(ddp_state(), *hooks("a"))
    train(ddp_state(), *hooks("b"), fh.checkpoint("b", background=True), pause_at(5))
    if RANK == 0:
        os.truncate("b/checkpoint-000000005.pt", 100)
    dist.barrier()
    with warns_on_rank_0(UserWarning, match="damaged"):
        resumed = train(ddp_state(7), *hooks("b"), resume="b")
    assert_same_run(resumed, unbroken)
    assert rows_in("a/log") == rows_in("b/log")


@scenario
def the_witness_holds_every_rank_and_all_hear_of_one_ranks_difference():
    def attempt(scale, *hooks):
        step = fh.backprop(lambda model, batch: noisy_mse(model, batch) * scale)
        fh.fit(ddp_state(), loader(), step, fh.chain(*hooks), max_steps=8, resume="a")

    attempt(1, fh.at(2)(fh.checkpoint("a", final=False, background=True)), pause_at(7))
    with counting(logging.getLogger("fnhooks"), "info") as said:
        attempt(1)
    assert len(said) == (RANK == 0)
    with warns_on_rank_0(fh.InexactResume, match="step 3 has loss="):
        attempt(1 + RANK)


@scenario
def sharded_clipping_uses_the_whole_norm():
    seed(0)
    plain, batch = mlp().eval(), samples()[:]
    mse(plain, batch).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    state = fsdp_state()
    state.model[1].eval()
    state = fh.fit(state, [batch], fh.backprop(mse, clip_norm=0.5))
    summed = SIZE if torch.__version__ < "2.8" else 1  # Over gloo, that FSDP does not average.
    torch.testing.assert_close(state.metrics["grad_norm"], norm * summed)
    for sharded, expected in zip(state.model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(sharded.grad.full_tensor(), expected.grad)


@scenario
def fsdp_is_saved_sharded_pruned_checked_and_resumed_exactly():
    unbroken = train(fsdp_state())
    train(fsdp_state(), judge("a"), fh.checkpoint("a", keep=2, background=True), pause_at(5))
    assert saved_steps("a") == [4, 5] and len(list(Path("a").glob("*.shards"))) == 3
    dist.barrier()
    if RANK == 0:
        (piece,) = Path("a").glob("checkpoint-000000005*/__1_0.distcp")
        content = bytearray(piece.read_bytes())
        content[len(content) // 2] ^= 1
        piece.write_bytes(content)
    dist.barrier()
    with warns_on_rank_0(UserWarning, match="__1_0.distcp"):
        resumed = train(fsdp_state(7), judge("a"), fh.checkpoint("a", keep=2), resume="a")
    assert_same(weights := whole(resumed.model), whole(unbroken.model))
    assert len(list(Path("a").glob("*.shards"))) == 3
    torch.save(weights, f"whole{RANK}.pt")
    run(fh.restore_best("a", "val/loss"), 1, state=(restored := fsdp_state(8)))
    fh.load_weights("a/best-val_loss.pt", plain := mlp())
    assert_same(whole(restored.model), dict(plain.state_dict()))
    fresh = whole((tuned := fsdp_state(9)).model)
    fh.load_weights("a/best-val_loss.pt", tuned.model, skip="0.*")
    kept = {key: value for key, value in fresh.items() if key.startswith("0.")}
    assert_same(whole(tuned.model), dict(plain.state_dict()) | kept)
    fh.load_weights("a/best-val_loss.pt", tuned.model[0], prefix="0.")
    assert_same(whole(tuned.model), dict(plain.state_dict()))


@scenario
def a_checkpoint_of_one_process_resumes_on_two_sharded_ranks():
    with warns_on_rank_0(UserWarning, match="1 rank.*data order differs"):
        state = train(fsdp_state(3), resume="../single", max_steps=3)
    saved = load("../single/checkpoint-000000003.pt")
    assert_same(whole(state.model), dict(saved["model"]))
    moments = state.optimizer.state[state.model[0].weight]["exp_avg"].full_tensor()
    assert_same(moments, saved["optimizer"]["state"][0]["exp_avg"])
    assert train(state).step == 8


@scenario
def accelerate_works_in_an_own_loop_and_resumes_exactly():
    sys.path.append(str(ROOT / "examples"))
    from accelerate import Accelerator
    from own_loop_accelerate import train

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    unbroken = train(accelerator, "a", 20)
    for steps in (8, 11, 20):
        resumed = train(accelerator, "b", steps)
    assert_same([resumed.model, resumed.optimizer], [unbroken.model, unbroken.optimizer])
    assert "0.weight" in load("b/checkpoint-000000020.pt")["model"]


def resumes_exactly(make_state, *hooks, same=assert_same_run):
    unbroken = train(make_state(0), *hooks)
    train(make_state(0), *hooks, fh.checkpoint("a", keep=1), pause_at(4))
    same(train(make_state(7), *hooks, resume="a"), unbroken)
    return unbroken


def same_model(a, b):
    assert_same(a.model, b.model)


@scenario
def a_zero_redundancy_optimizer_resumes_exactly():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def make_state(value):
        model = ddp_state(value).model
        return fh.State(
            model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.05)
        )

    resumes_exactly(make_state, fh.lr_schedule(lambda state, step: 0.9**step), same=same_model)


class Queue:
    """What one rank has seen, as in a bank of negatives."""

    def __init__(self):
        self.items, self.counts, self.seen = torch.zeros(5, 3), {}, set()

    def add(self, state, step):
        self.items = torch.cat([self.items[1:], state.batch[0][0][:1]])
        self.counts[f"{RANK}-{step % 2}"] = step
        self.seen.add(step * (1 + RANK))

    def state_dict(self):
        return {"items": self.items, "counts": dict(self.counts), "seen": set(self.seen)}

    def load_state_dict(self, saved):
        vars(self).update(saved)


def differing_state(value):
    seed(value + RANK)
    shared = DDP(nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 1)), broadcast_buffers=False)
    models = {"shared": shared, "own": nn.Linear(3, 1)}
    models["own"].loose = [loose := nn.Parameter(torch.rand(()))]
    parameters = [*shared.parameters(), *models["own"].parameters(), loose]
    extras = {"queue": Queue()} | ({"only_here": Queue()} if RANK else {})
    return fh.State(models, torch.optim.Adam(parameters, lr=0.05), extras=extras)


def train_differing(value, *hooks, **options):
    def loss(models, batch):
        return mse(models["shared"], batch) + mse(models["own"], batch) * models["own"].loose[0]

    note = fh.tap(lambda state, step: [one.add(state, step) for one in state.extras.values()])
    options = {"max_steps": 8, "accumulate": 2} | options
    step, hook = fh.backprop(loss), fh.chain(note, *hooks)
    return fh.fit(differing_state(value), loader(), step, hook, **options)


def all_of(state):
    objects = state.model | {"optimizer": state.optimizer} | dict(state.extras)
    held = {name: copy.deepcopy(dict(one.state_dict())) for name, one in objects.items()}
    return held | {"loose": state.model["own"].loose[0].item()}


@scenario
def each_rank_gets_back_what_differs_from_rank_0():
    unbroken = all_of(train_differing(0))
    train_differing(0, fh.checkpoint("a", background=True), pause_at(4))
    assert_same(all_of(train_differing(7, resume="a")), unbroken)
    first, second = load("a/checkpoint-000000004.pt")["ranks"]
    paths = [path for path, _ in second["own"]]
    assert "own" not in first and ("model", "shared", "0.running_mean") in paths
    assert ("model", "shared", "1.weight") not in paths

    saver, back = fh.at(4)(fh.checkpoint("b")), fh.at(8)(fh.roll_back("b", margin=1))
    assert_same(all_of(train_differing(0, saver, back)), all_of(train_differing(0, max_steps=4)))


@scenario
def weights_that_are_not_finite_on_rank_1_alone_raise_on_all():
    def wreck(state, step):
        state.model["own"].bias.data.mul_(math.nan if RANK else 1)

    with pytest.raises(FloatingPointError, match="own bias"):
        train_differing(0, fh.at(4)(fh.tap(wreck)), fh.every(2)(fh.checkpoint("a")), pause_at(4))
    assert_same(all_of(train_differing(7, resume="a")), all_of(train_differing(0)))


@scenario
def large_models_that_differ_are_all_saved():
    def state(value):
        model = nn.Embedding(2**10, 2**15 + 1, _weight=torch.full((2**10, 2**15 + 1), value + 0.0))
        return fh.State(model)

    run(fh.checkpoint("a"), 1, state=state(RANK))
    assert len(list(Path("a").glob("*.shards/own-1.pt"))) == 1
    assert (run(fh.chain(), 2, state=state(9), resume="a").model.weight == RANK).all()


@scenario
def ranks_whose_models_have_other_names_resume_exactly():
    def make_state(value):
        seed(value + RANK)
        (model := mlp())[0].requires_grad_(False).weight.data.fill_(RANK)
        model[0].bias.data.zero_()
        name, optimizer = f"stage {RANK}", [torch.optim.Adam, torch.optim.RMSprop][RANK]
        return fh.State({name: model}, {name: optimizer(model.parameters())})

    def attempt(value, *hooks, **options):
        step = fh.backprop(lambda models, batch: mse(*models.values(), batch))
        return run(fh.chain(*hooks), 6, loader(), step, make_state(value), **options)

    attempt(0, fh.checkpoint("a", trainable_only=True), pause_at(3))
    assert_same_run(attempt(7, resume="a"), attempt(0))


@scenario
def a_few_rows_that_differ_in_a_large_buffer_or_list_are_each_ranks_own():
    def state(value):
        (model := nn.Module()).register_buffer("bank", torch.zeros(100_000, 4))
        model.bank[50_001:50_011, 1] = value
        kept = types.SimpleNamespace(seen=[0] * 5000 + [value], array=np.zeros(99_999))
        kept.array[7] = value
        return fh.State(model, extras={"kept": kept})

    run(fh.checkpoint("a"), 1, state=state(RANK))
    resumed = run(fh.chain(), 2, state=state(9), resume="a")
    kept = resumed.extras["kept"]
    assert [resumed.model.bank.sum() / 10, kept.seen[-1], kept.array[7]] == [RANK] * 3


def static_state(value):
    seed(value + RANK)
    model = DDP(network(), static_graph=True)
    return fh.State(model, torch.optim.Adam(model.parameters(), lr=0.05))


@scenario
def a_static_graph_accumulates_and_resumes_exactly():
    resumes_exactly(static_state)


@scenario
def the_older_fsdp_is_refused_at_the_start():
    from torch.distributed.fsdp import FullyShardedDataParallel

    def state():
        model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"))
        return fh.State(model, torch.optim.Adam(model.parameters()))

    with pytest.raises(ValueError, match="fully_shard"):
        run(fh.checkpoint("a"), 1, state=state())


@scenario
def a_sharded_model_has_an_average_that_is_judged_saved_and_resumed():
    batch = samples()[:]
    judge = fh.evaluate(lambda model: mse(model, batch), model="ema")

    def same(a, b):
        assert_same([whole(a.model), a.metrics], [whole(b.model), b.metrics])

    state = resumes_exactly(fsdp_state, fh.ema(0.5), judge, same=same)
    assert_same(whole(state.model), whole(train(fsdp_state()).model))
    best = fh.at(8)(judge, fh.save_best("b", "val/loss", mode="min", model="ema"))
    train(fsdp_state(), fh.ema(0.5), best, fh.at_end(fh.restore_best("b", "val/loss")))
    fh.load_weights("b/best-val_loss.pt", plain := mlp().eval())
    assert mse(plain, batch).item() == pytest.approx(state.metrics["val/loss"])
    assert not plain[0].weight.equal(whole(state.model)["0.weight"])


@scenario
def a_weighed_step_is_one_large_batch_over_all_ranks():
    seed(0)
    plain, (x, y) = nn.Linear(3, 1), samples(10)[:]
    state = fh.State(model := DDP(copy.deepcopy(plain)), torch.optim.SGD(model.parameters()))
    (loss := mse(plain, (x, y))).backward()
    batches = list(zip(x.split([1, 2, 3, 4]), y.split([1, 2, 3, 4]), strict=True))[RANK::2]
    step = fh.backprop(mse, batch_size=lambda batch: len(batch[0]))
    state = fh.fit(state, batches, step, fh.log(fh.jsonl("log")), accumulate=2)
    torch.testing.assert_close(model.module.weight.grad, plain.weight.grad)
    assert [state.metrics["loss"], rows_in("log")[0]["loss"]] == pytest.approx([loss.item()] * 2)


@scenario
def another_batch_size_goes_on_from_the_same_sample():
    def seen_with(size, *hooks):
        data = DataLoader(range(40), size, sampler=DistributedSampler(range(40)))
        hook = fh.chain(noting(seen := [], lambda state: state.batch), fh.checkpoint("a"), *hooks)
        fh.fit(fh.State(), data, lambda state, batch: None, hook, resume="a")
        return torch.cat(seen).tolist()

    assert seen_with(3, pause_at(2)) + seen_with(4) == list(DistributedSampler(range(40)))


@scenario
def the_sums_of_an_unfinished_row_are_saved_for_fewer_ranks():
    data = DataLoader(range(96), 4, sampler=DistributedSampler(range(96)))
    hook = fh.chain(fh.at(5)(fh.checkpoint("a", final=False)), fh.at(12)(summing_log()))
    fh.fit(fh.State(), data, lambda state, batch: {"total": batch.sum()}, hook)
    assert rows_in("log")[0]["total"] == sum(range(96))


def summing_log():
    return fh.log(fh.jsonl("log"), reduce={"total": "sum"})


@scenario
def slow_work_on_rank_0_does_not_time_the_training_group_out():
    def slow(*_):
        time.sleep(1.5)

    seed(RANK)
    model = DDP(network(), process_group=dist.new_group(timeout=datetime.timedelta(seconds=1)))
    hooks = (
        fh.at(1)(fh.checkpoint("a", final=False, on_saved=slow)),
        fh.at(2)(fh.run_command("sleep 1.5")),
        fh.at(3)(fh.main_process(fh.tap(slow))),
    )
    assert train(fh.State(model, torch.optim.SGD(model.parameters())), *hooks).step == 8


def with_timeout(seconds):
    """A state whose DDP has this time-out. One that runs out breaks our group, so each is new."""
    dist.barrier()
    group = dist.new_group(timeout=datetime.timedelta(seconds=seconds))
    model = DDP(network(), process_group=group)
    return fh.State(model, torch.optim.SGD(model.parameters()))


def slow_on_rank_0(*_):
    time.sleep(0 if RANK else 2)


@scenario
def slow_hooks_and_replays_outlast_the_time_out_where_a_batch_is_waited_for():
    @fh.managed
    def late(scope):
        scope.defer(slow_on_rank_0)
        yield fh.chain()

    class SlowToReplay:
        def __iter__(self):
            slow_on_rank_0()
            yield from range(9)

    hooks = fh.at(1)(fh.tap(slow_on_rank_0)), fh.main_process(late), fh.checkpoint("a")
    state = with_timeout(1.5)
    assert run(fh.chain(*hooks[:2]), 2, NoLength(range(9)), state=state).step == 2
    run(hooks[2], 1, (n for n in range(9)), state=state)
    with warnings.catch_warnings(action="ignore"):
        assert run(fh.chain(), 2, SlowToReplay(), state=state, resume="a").step == 2


@scenario
def slow_work_in_ones_own_loop_outlasts_the_time_out_after_the_loop_or_off_the_clock():
    with fh.running(with_timeout(1.5)) as own:
        with fh.Scope.current().off_the_clock():
            slow_on_rank_0()
        assert fh.gather(RANK) == [0, 1]
        own.step()
        slow_on_rank_0()


@scenario
def ones_own_loop_begins_when_a_slow_hook_has_opened_on_rank_0():
    @fh.managed
    def slow_to_open(scope):
        slow_on_rank_0()
        yield fh.chain()

    with fh.running(with_timeout(1.5), fh.main_process(slow_to_open)) as own:
        mse(own.state.model, samples()[:]).backward()
        own.step()
    assert own.state.step == 1


@scenario
def an_evaluation_waits_for_a_slow_hook_before_it_uses_the_training_group():
    state = with_timeout(1.5)
    judge = fh.evaluate(fh.average(mse, [samples()[:]]))
    hook = fh.at(1)(fh.main_process(fh.tap(slow_on_rank_0)), judge)
    assert run(hook, 2, loader(), fh.backprop(mse), state).step == 2


@scenario
def the_time_out_of_a_sharded_models_mesh_counts():
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    timeout = datetime.timedelta(seconds=77)
    group = dist.new_group(timeout=timeout)
    # Without a name, the caches of DTensor would hand out the equal mesh of an earlier scenario.
    mesh = DeviceMesh.from_group(group, "cpu", mesh_dim_names=("timed",))
    with fh.running(fh.State(fully_shard(mlp(), mesh=mesh))):
        assert ranks.world().link.timeout == timeout


@scenario
def a_value_is_emitted_from_within_a_function_transform():
    def inner(x):
        fh.emit("doubled", x * 2)
        return x.square().sum()

    def loss(model, batch):
        return mse(model, (torch.func.grad(inner)(batch[0]), batch[1]))

    for state in (fsdp_state(), ddp_state()):
        assert "doubled" in run(fh.chain(), 1, loader(), fh.backprop(loss), state).metrics


@scenario
def ddp_resumes_although_torch_is_set_to_swap_parameters():
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        unbroken = train(ddp_state(), fh.at(4)(fh.checkpoint("a", final=False)))
        assert_same_run(train(ddp_state(7), resume="a"), unbroken)
        assert torch.__future__.get_swap_module_params_on_conversion()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


class Distilled(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = DDP(nn.Sequential(nn.Linear(3, 64), nn.Linear(64, 64), nn.Linear(64, 1)))
        self.teacher = nn.Linear(3, 1).requires_grad_(False)

    def forward(self, x):
        return self.student(x) - self.teacher(x)


def distilled_state():
    seed(0)
    model = Distilled()
    return fh.State(model, torch.optim.Adam(model.student.parameters(), lr=0.05))


@scenario
def a_ddp_beside_a_frozen_teacher_syncs_once_a_step():
    def loss(model, batch):
        syncs.append(model.student.require_backward_grad_sync)
        return mse(model, batch)

    syncs = []
    run(fh.chain(), 1, loader(), fh.backprop(loss), distilled_state(), accumulate=3)
    assert syncs == [False, False, True]


def stall_on_rank_1(name):
    """Stall until every other rank has given up."""
    if RANK == 1:
        wait_for(lambda: len(list(Path().glob(f"{name}-*"))) == SIZE - 1, seconds=20)


def check_times_out(name, seconds, hook, **options):
    with pytest.raises(RuntimeError, match=f"over {seconds} s, which is the timeout="):
        run(hook, 6, state=with_timeout(seconds), **options)
    Path(f"{name}-{RANK}").touch()


class StallingAtThirdBatch(Plain):
    def __getitem__(self, index):
        if self.reads == 8:
            stall_on_rank_1("worker")
        return super().__getitem__(index)


@scenario
def a_stalled_worker_gets_the_time_out_of_the_training_group():
    data = loader(StallingAtThirdBatch(40), num_workers=1)
    hook = fh.chain(noting([]), fh.pause_on_signal())
    check_times_out("worker", 1.625, hook, data=data, step=fh.backprop(mse))


@scenario
def a_stalled_step_gets_the_time_out_of_the_training_group():
    def step(state, batch):
        if state.step == 3:
            stall_on_rank_1("step")

    check_times_out("step", 1.375, fh.chain(noting([]), fh.pause_on_signal()), step=step)
    with fh.running(fh.State()):
        assert ranks.world().link.timeout == dist.constants.default_pg_timeout


@scenario
def a_stalled_step_gets_that_time_out_before_an_evaluation_too():
    def step(state, batch):
        if state.step == 3:
            stall_on_rank_1("evaluated")

    judge = fh.evaluate(fh.average(mse, [samples()[:]]))
    check_times_out("evaluated", 1.875, fh.at(4)(judge), step=step)


@scenario
def a_failure_to_connect_names_the_variable_that_mends_it():
    """Rank 1 has no such interface, so to rank 0 it is a rank that never joins."""
    state = with_timeout(1.75)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "nowhere0" if RANK else "lo")
        with pytest.raises(RuntimeError, match=r"GLOO_SOCKET_IFNAME.* 1\.75 s"):
            run(fh.chain(), 1, state=state)
        dist.barrier()
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        assert run(fh.chain(), 1, state=state).step == 1


@scenario
def a_broadcast_is_received_once_and_is_not_taken_for_a_gather():
    received = []

    def counted(receive):
        return lambda tensor, **options: received.append(len(tensor)) or receive(tensor, **options)

    with fh.running(fh.State()), pytest.MonkeyPatch.context() as patch:
        for name in ("irecv", "broadcast"):
            patch.setattr(dist, name, counted(getattr(dist, name)))
        assert ranks.broadcast(bytes([RANK]) * 100_000, "news") == bytes(100_000)
        assert 0 < sum(received) - (100_000 if RANK else 0) < 3000
        assert ranks.broadcast(RANK, "a number") == 0
        for odd in range(SIZE):
            exchange = ranks.broadcast if odd == RANK else ranks.gather
            with pytest.raises(RuntimeError, match="out of step"):
                exchange("news" * 99, "one topic")


@scenario
def a_bad_batch_or_a_spike_on_one_rank_is_one_on_all():
    data = [(x * (math.nan if (n, RANK) == (2, 1) else 1), y) for n, (x, y) in enumerate(loader())]
    hook = noting(seen := [], lambda state: state.metrics["skipped"])
    for state in (ddp_state(), fsdp_state()):
        with warns_on_rank_0(UserWarning, match="step 3 was skipped"):
            fh.fit(state, data, fh.backprop(mse, skip_nonfinite=True), hook)
    assert seen == [0, 0, 1, 0, 0] * 2
    run(fh.on_spike(window=3)(noting(seen := [])), 6, [1, 1, 1, 1, 1 + 9 * RANK, 1], echo)
    assert seen == [5]


@scenario
def roll_backs_resume_exactly_on_ddp_and_fsdp():
    def wreck(state, step):
        if RANK == 1:
            parameter = next(state.model.parameters()).detach()
            getattr(parameter, "to_local", lambda: parameter)().mul_(math.nan)

    for make, weights in ((ddp_state, lambda model: model), (fsdp_state, whole)):

        def heal(value, name, *hooks, make=make):
            folder = f"{make.__name__}-{name}"
            saver = fh.every(2)(fh.checkpoint(folder, keep=1, background=True))
            back = fh.on_spike()(fh.roll_back(folder, margin=1))
            return train(make(value), saver, back, fh.at(5)(fh.tap(wreck)), *hooks, resume=folder)

        unbroken = heal(0, "a")
        heal(0, "b", pause_at(3))
        heal(1, "b", pause_at(7))
        assert unbroken.memory["roll_back"] == [(4, 6)]
        assert_same(weights(heal(2, "b").model), weights(unbroken.model))


@scenario
def counts_and_what_evaluations_emit_are_over_all_ranks():
    counting, trigger = fh.count("n", lambda batch: 1 + 2 * RANK), fh.every(20, of="n")
    assert fired(trigger, 5, counting, accumulate=2) == [3, 5]
    emitting = fh.evaluate(lambda model: [fh.emit("e", RANK) for _ in range(1 + 2 * RANK)] and None)
    assert run(emitting, 1).metrics == {"val/e": 0.75}


@scenario
def rank_0_keeps_the_record_and_draws_and_a_changed_config_hides_no_difference():
    def attempt(scale, *hooks):
        step = fh.backprop(lambda model, batch: mse(model, batch) * scale)
        hook = fh.chain(fh.run_record("a", {"scale": scale, "rank": RANK}), *hooks)
        fh.fit(ddp_state(), loader(), step, hook, max_steps=8, resume="a")

    picture = fh.evaluate(lambda model: {"x": torch.full((2, 2), RANK)})
    log = fh.log(lambda step, row: rows.append(row), media={"val/x": "image"})
    rows = []
    attempt(1, fh.at(2)(fh.checkpoint("a", final=False), picture, log), pause_at(7))
    assert RANK or rows[0]["val/x"].sum() == 0
    with warns_on_rank_0(fh.InexactResume, match="config has changed"):
        attempt(2)
    assert json.loads(Path("a/run.json").read_text())["config"] == {"scale": 2, "rank": 0}


@scenario
def wrappers_change_nothing_and_a_mean_covers_all_ranks():
    def hooks(folder, wrap):
        log = fh.log(fh.jsonl(f"{folder}/log"))
        on_rank_1 = fh.when(lambda state, step: RANK == 1 and step % 2 == 0)
        return (
            wrap(judge(folder)),
            on_rank_1(wrap(fh.mean("loss")), wrap(log)),
            fh.main_process(wrap(fh.at(8)(log))),
            wrap(fh.checkpoint(folder)),
            wrap(end_at(7 + RANK)),
        )

    unbroken = train(ddp_state(), *hooks("a", fh.chain))
    train(ddp_state(), *hooks("b", passing_on), pause_at(4))
    assert_same_run(train(ddp_state(7), *hooks("b", passing_on), resume="b"), unbroken)
    rows = rows_in("b/log")
    assert rows == rows_in("a/log") and [row["step"] for row in rows] == [2, 4, 6, 7]
    assert all(row["train/loss"] == row["loss"] for row in rows[:3])


@scenario
def a_wrapper_keeps_the_ranks_in_step_at_an_epochs_late_end():
    def skipping_on_rank_0(hook):
        return functools.wraps(hook)(
            lambda state, step: hook(state, step) if RANK else (state, False)
        )

    def steps_seen(wrap):
        seen = []
        hook = wrap((fh.every(2) | fh.every_epoch())(noting(seen)))
        with fh.running(fh.State(), hook, max_epochs=2) as own:
            for batch in own.batches(range(3)):
                if batch != 2:
                    own.step()
        return seen

    assert steps_seen(lambda hook: fh.main_process(passing_on(hook))) == ([] if RANK else [2, 4])
    assert steps_seen(lambda hook: fh.main_process(skipping_on_rank_0(hook))) == []
    assert steps_seen(skipping_on_rank_0) == ([2, 4] if RANK else [])


@scenario
def many_short_runs_in_a_row_all_close():
    assert [run(end_at(2), 3).step for _ in range(50)] == [2] * 50


@scenario
def a_script_on_ranks_can_be_checked():
    check_resume(lambda hook, folder: train(ddp_state(), hook, resume=folder), cuts=[4])


@scenario
def paused_runs_of_each_release_go_on_as_they_did_then():
    for name, builds in released_runs.ON_RANKS.items():
        version = ROOT / "tests" / "fixtures" / name
        for build in builds:
            if RANK == 0:
                shutil.copytree(version / build.__name__, build.__name__)
            dist.barrier()
            released_runs.check(build, version, build.__name__)


@scenario
def each_ranks_data_resumes_exactly_whatever_it_carries():
    def endless():
        batches = loader(Augmented(12 * SIZE))
        while True:
            yield from batches

    persistent = {"num_workers": 1, "persistent_workers": True}
    for number, data in enumerate([endless, lambda: loader(Augmented(20 * SIZE), **persistent)]):
        folder = f"a{number}"
        for cut in (3, 5, 0):
            resumed = train(
                ddp_state(), fh.checkpoint(folder), pause_at(cut), data=data(), resume=folder
            )
        assert_same_run(resumed, train(ddp_state(), data=data()))


def scenarios(*names):
    run_each(SCENARIOS, names)


def run_each(scenarios, names):
    home = Path.cwd()
    warnings.filterwarnings("error", "fnhooks")
    for name in names or scenarios:
        (home / name).mkdir(exist_ok=True)
        os.chdir(home / name)
        try:
            scenarios[name]()
        except BaseException:
            Path(f"result{RANK}").write_text(traceback.format_exc())
            raise
        Path(f"result{RANK}").write_text("passed")
        dist.barrier()


def agreeing():
    """News from any one rank reaches all, and with none, a rank sends log2(n) messages."""
    with fh.running(fh.State()):
        with counting(distributed, "_send_and_receive") as calls:
            assert fh.gather(None) == [None] * SIZE
        assert len(calls) == math.ceil(math.log2(SIZE))
        for odd in range(SIZE):
            expected = ["news" * 99 if rank == odd else None for rank in range(SIZE)]
            assert fh.gather(expected[RANK]) == expected
            with pytest.raises(RuntimeError, match="out of step"):
                fh.gather(None, "another" if odd == RANK else "one")
        assert fh.gather(RANK) == list(range(SIZE))


def train_with_carried_state(value, hook, **options):
    carried = types.SimpleNamespace(hidden=None)
    noise = torch.Generator().manual_seed(RANK)
    norm = nn.BatchNorm1d(3)

    def loss_fn(model, batch):
        before = 0 if carried.hidden is None else carried.hidden
        loss = mse(model, batch) * (1 + before + torch.rand((), generator=noise))
        carried.hidden = loss.detach().tanh()
        norm(batch[0])
        return loss

    state = ddp_state(value).evolve(extras={"carried": carried, "noise": noise, "norm": norm})
    fh.fit(state, loader(), fh.backprop(loss_fn), hook, max_steps=8, **options)
    return [state.model, carried.hidden, norm]


def three_ranks():
    """With more than two ranks, the order of DDP's sums changes the last bits."""
    warnings.filterwarnings("error", "fnhooks")
    agreeing()
    a_broadcast_is_received_once_and_is_not_taken_for_a_gather()
    slow_hook = fh.at(1)(fh.tap(slow_on_rank_0))
    run(fh.chain(slow_hook, fh.pause_on_signal()), 2, state=with_timeout(1.5))
    a_stalled_step_gets_the_time_out_of_the_training_group()
    unbroken = train(ddp_state(), fh.at(4)(fh.checkpoint("a", final=False)))
    assert_same_run(train(ddp_state(7), resume="a"), unbroken)
    unbroken = train(static_state(0), fh.at(4)(fh.checkpoint("b", final=False)))
    assert_same_run(train(static_state(7), resume="b"), unbroken)
    unbroken = train(distilled_state(), fh.at(4)(fh.checkpoint("d", final=False)))
    assert_same_run(train(distilled_state(), resume="d"), unbroken)
    unbroken = train_with_carried_state(0, fh.at(4)(fh.checkpoint("c", final=False)))
    assert_same(train_with_carried_state(7, fh.chain(), resume="c"), unbroken)
    with warns_on_rank_0(UserWarning, match="last bits"):
        fh.fit(
            ddp_state(), loader(), lambda s, b: mse(s.model, b).backward(), max_steps=5, resume="a"
        )


def shrinking():
    """It waits for a signal in its third step, and is then started on fewer ranks."""

    def step(state, batch):
        with open("seen", "a") as file:
            file.write("".join(f"{state.epoch} {index}\n" for index in batch.tolist()))
        if SIZE == 3 and state.step == 2:
            Path(f"ready{RANK}").touch()
            wait_for(lambda: fh.Scope.current().pending_stop())
        return fh.backprop(mse)(state, samples(103)[batch])

    data = DataLoader(range(103), 12 // SIZE - SIZE % 2, sampler=DistributedSampler(range(103)))
    hook = fh.chain(
        fh.count("samples", len),
        fh.every(99)(fh.checkpoint("a")),
        fh.pause_on_signal(signal.SIGUSR1),
    )
    state = fh.State(model := DDP(mlp()), torch.optim.SGD(model.parameters()))
    state = fh.fit(state, data, step, hook, max_epochs=2, resume="a")
    sys.stdout.write(f"epoch {state.epoch}, {state.metrics['samples']} samples\n")


def in_a_bucket(url):
    def state(value):
        (frozen := fsdp_state(0)).model[0].requires_grad_(False)
        seed(value + RANK)
        return frozen

    warnings.filterwarnings("error", "fnhooks")
    best = fh.every(2)(fh.evaluate(lambda model: 1), fh.save_best(url, "val/loss", mode="min"))
    train(state(0), fh.every(2)(fh.checkpoint(url, keep=1, trainable_only=True)), best, pause_at(5))
    resumed = train(state(7), fh.every(2)(fh.checkpoint(url, keep=1)), best, resume=url)
    assert_same(weights := whole(resumed.model), whole(train(state(0)).model))
    if RANK == 0:
        torch.save(weights, "whole.pt")


@scenario
def an_evaluation_that_fails_on_any_rank_keeps_the_checkpoint():
    def hook(folder, failing, place):
        def loss(model, batch):
            assert RANK not in failing, "a bug in the evaluation"
            return mse(model, batch)

        evaluation = place(fh.evaluate(fh.average(loss, [samples()[:4]])))
        return fh.every(4)(evaluation, fh.ema(0.5), fh.checkpoint(folder))

    cases = [({0, 1}, fh.chain), ({1}, fh.chain), ({0}, fh.chain), ({0}, fh.main_process)]
    for folder, (failing, place) in zip("abcd", cases, strict=True):
        with pytest.raises(AssertionError if RANK in failing else RuntimeError, match="evaluation"):
            train(ddp_state(), hook(folder, failing, place))
        assert saved_steps(folder) == [4]
        resumed = train(ddp_state(), hook(folder, (), place), resume=folder)
        assert_same_run(resumed, train(ddp_state(), hook(f"{folder}2", (), place)))


def rounds_a_step(step, *hooks, steps=200, **options):
    """The blocking exchanges of a step, with a clock by which 64 steps fit between two polls."""
    clock = Clock()
    tick = fh.tap(clock.takes(1 / 256))
    data = loader(samples(8 * SIZE * steps), **options.pop("loading", {}))
    counts = []
    with counting(distributed, "_all_gather_bytes") as calls:
        note = fh.at([steps // 2, steps])(noting(counts, lambda state: len(calls)))
        hook = fh.chain(*hooks, tick, note)
        fh.fit(ddp_state(), data, step, hook, max_steps=steps, clock=clock, **options)
    return (counts[1] - counts[0]) / (steps // 2)


@scenario
def a_step_makes_few_exchanges():
    requests = fh.stop_on_file("STOP"), fh.stop_on_cancel(fh.CancelToken()), fh.pause_after(999)
    outside = fh.chain(*requests, fh.pause_on_signal())
    assert rounds_a_step(fh.backprop(mse), outside) < 0.1
    assert rounds_a_step(fh.backprop(mse), fh.every_seconds(600)(fh.checkpoint("a"))) < 0.2
    protection = fh.on_spike()(fh.roll_back("b")), fh.every(999)(fh.checkpoint("b"))
    assert 1 <= rounds_a_step(fh.backprop(mse, skip_nonfinite=True), *protection, outside) < 1.1
    counts = fh.count("a", len), fh.count("b", lambda batch: len(batch[0]))
    assert 1 <= rounds_a_step(fh.backprop(mse), *counts, outside, loading={"num_workers": 1}) < 1.1
    sized = fh.backprop(mse, batch_size=lambda batch: len(batch[0]))
    assert rounds_a_step(sized, *counts, accumulate=2) == 2  # The fetch, and the CPU's loss.


@scenario
def counts_that_travel_with_the_fetch_are_exact_on_uneven_ranks():
    data = [samples()[: 2 + RANK + n] for n in range(5 + RANK)]
    step = fh.backprop(mse, batch_size=lambda batch: len(batch[0]))
    with warnings.catch_warnings(action="ignore"):
        direct, wrapped = [
            fh.fit(
                ddp_state(),
                data,
                one,
                fh.count("n", lambda batch: len(batch[0])),
                max_epochs=2,
                accumulate=2,
            )
            for one in (step, lambda state, batch: step(state, batch))
        ]
    assert direct.metrics["n"] == wrapped.metrics["n"] == 2 * (20 + 25)
    assert_same(direct.model, wrapped.model)


@scenario
def a_request_between_two_polls_pauses_all_ranks_soon_and_exactly():
    token, clock = fh.CancelToken(), Clock()
    ask = fh.at(101)(fh.tap(lambda state, step: RANK and token.cancel()))
    saves = fh.chain(fh.every(999)(fh.checkpoint("a")), fh.tap(clock.takes(1 / 32)))
    options = {"max_steps": 130, "accumulate": 1, "clock": clock}
    paused = train(ddp_state(), ask, saves, fh.stop_on_cancel(token, pause=True), **options)
    assert paused.paused and 101 <= paused.step <= 109 and saved_steps("a") == [paused.step]
    assert_same_run(train(ddp_state(), saves, resume="a", **options), train(ddp_state(), **options))


@scenario
def a_timer_that_is_polled_waits_for_the_trigger_beside_it():
    clock = Clock()
    trigger = fh.every_seconds(0.5) & fh.every(97)
    assert fired(trigger, 400, step=clock.takes(1 / 128), clock=clock) == [97, 194, 291, 388]


@scenario
def a_loss_that_a_hook_replaces_on_one_rank_is_judged_alike_on_all():
    def replace_loss(state, step):
        return (state.record({"loss": 1e9}) if RANK and step == 30 else state), False

    for hook in (replace_loss, fh.declare(replace_loss, stops=False)):
        spikes = []
        hooks = fh.chain(hook, fh.on_spike()(noting(spikes)))
        fh.fit(ddp_state(), loader(), fh.backprop(mse, skip_nonfinite=True), hooks, max_steps=31)
        assert spikes == [30]


@scenario
def other_data_on_one_rank_is_told_once_by_rank_0():
    run(fh.checkpoint("a"), 2, [torch.zeros(1)] * 9, resume="a")
    with warns_on_rank_0(fh.InexactResume, match="on rank 1"):
        run(fh.checkpoint("a"), 4, [torch.zeros(1) + RANK] * 9, resume="a")


def debug_detail():
    """A slow rank sends notices, so that the ranks have made different numbers of calls."""
    dist.barrier()
    slow = fh.main_process(fh.at(2)(fh.tap(lambda state, step: time.sleep(0.1))))
    step = fh.backprop(mse, batch_size=lambda batch: len(batch[0]))
    for steps in (4, 8):
        hook = fh.chain(slow, judge("a"), fh.checkpoint("a"), fh.run_record("a"))
        model = mlp()  # torch 2.13's DDP crashes by itself under these checks.
        state = fh.State(model, torch.optim.Adam(model.parameters()))
        state = fh.fit(state, loader(), step, hook, max_steps=steps, resume="a")
    assert state.step == 8


def failure_ahead_of_a_collective():
    def validate(model):
        if RANK == 1:
            raise ZeroDivisionError("only on rank 1")
        dist.all_reduce(torch.ones(1))

    resuming._PATIENCE_SECONDS = 1
    train(ddp_state(), fh.checkpoint("a"), fh.evaluate(validate))


def error():
    def boom(state, step):
        if RANK == 1 and step == 3:
            raise ZeroDivisionError("only on rank 1")
        return state, False

    train(ddp_state(), fh.checkpoint("a"), fh.log(fh.jsonl("log")), boom, fh.pause_on_signal())


class Stalling(Plain):
    def __getitem__(self, index):
        if RANK == 1 and self.reads >= 8 and not Path("ready").exists():
            wait_for(Path("stepped").exists)
            time.sleep(1)  # By now rank 1 waits for this batch, and rank 0 has its own.
            Path("ready").touch()
            time.sleep(100)
        return super().__getitem__(index)


def preempted():
    stepped = fh.at(1)(fh.tap(lambda state, step: Path("stepped").touch()))
    hooks = stepped, fh.every(99)(fh.checkpoint("a")), fh.pause_on_signal()
    resumed = train(ddp_state(), *hooks, data=loader(Stalling(40), num_workers=1), resume="a")
    assert_same_run(resumed, train(ddp_state(), data=loader(Plain(40), num_workers=1)))
    print("finished")


def shell():
    state = run(fh.chain(fh.every(2)(fh.debug_shell("SHELL", shell="pdb")), fh.watchdog(3)), 9)
    sys.stdout.write(f"rank {RANK}: {state.step} {state.stop_reason}\n")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
