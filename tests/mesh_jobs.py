"""What four ranks run under torchrun: each way to spread a model over a mesh."""

import contextlib
import math
import sys

import pytest
import torch
import torch.distributed as dist
from rank_jobs import RANK, agreeing, run_each
from support import assert_same, load, mse, noting, pause_at, rows_in, samples, saved_steps, seed
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.serialization import config

import fnhooks as fh
from fnhooks.engine import ranks

SCENARIOS = {}
MESH = None  # 2 x 2, from the start of the job on.


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def plain_model(value=0):
    seed(value)
    return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 4), nn.Linear(4, 1))


def with_adam(model):
    return fh.State(model, torch.optim.Adam(model.parameters(), lr=0.05))


def tensor_parallel(value=0):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return parallelize_module(plain_model(value), MESH["inner"], plan)


def both(value=0):
    return with_adam(fully_shard(tensor_parallel(value), mesh=MESH["outer"]))


def hybrid(value=0):
    return with_adam(fully_shard(plain_model(value), mesh=MESH))


def stage(value=0):
    """One of two, which have the same keys, and are each sharded over two ranks."""
    model = plain_model(value + MESH["outer"].get_local_rank())
    return with_adam(fully_shard(model, mesh=MESH["inner"]))


def loader(mesh):
    return DataLoader(
        samples(40), 4, sampler=DistributedSampler(range(40), mesh.size(), mesh.get_local_rank())
    )


def whole(model):
    return {
        k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in model.state_dict().items()
    }


def train(state, data, *hooks, **options):
    step = fh.backprop(mse, clip_norm=0.5)
    return fh.fit(state, data, step, fh.chain(fh.ema(0.5), *hooks), max_steps=7, **options)


def resumes_exactly(make, data):
    def hooks(folder):
        judge = fh.evaluate(fh.average(mse, [samples()[:]]))
        best = fh.save_best(folder, "val/loss", mode="min")
        return fh.every(3)(judge, best, fh.log(fh.jsonl(f"{folder}/log")))

    unbroken = train(make(), data, hooks("a"))
    train(make(), data, hooks("b"), fh.at(3)(fh.checkpoint("b")), pause_at(3))
    resumed = train(make(7), data, hooks("b"), resume="b")
    assert_same(whole(resumed.model), whole(unbroken.model))
    assert_same(*(whole(state.extras["ema"]) for state in (resumed, unbroken)))
    assert rows_in("a/log") == rows_in("b/log")
    torch.save(whole(unbroken.model), f"whole{RANK}.pt")


def clips_by_the_whole_norm(state):
    plain, batch = plain_model(), samples()[:]
    mse(plain, batch).backward()
    norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
    state = fh.fit(state, [batch], fh.backprop(mse, clip_norm=0.5))
    torch.testing.assert_close(state.metrics["grad_norm"], norm)
    for own, expected in zip(state.model.parameters(), plain.parameters(), strict=True):
        gradient = own.grad.full_tensor() if isinstance(own, DTensor) else own.grad
        torch.testing.assert_close(gradient, expected.grad)


@scenario
def hsdp_clips_and_resumes_exactly():
    clips_by_the_whole_norm(hybrid())
    resumes_exactly(hybrid, DataLoader(samples(80), 4, sampler=DistributedSampler(range(80))))


@scenario
def fsdp_with_tensor_parallelism_clips_logs_and_resumes_exactly():
    clips_by_the_whole_norm(both())
    resumes_exactly(both, loader(MESH["outer"]))
    assert not any("own_file" in part for part in load("b/checkpoint-000000003.pt")["ranks"])
    fh.load_weights("b", plain := plain_model(1))
    fh.load_weights("b", (sharded := both(2)).model)
    assert_same(whole(sharded.model), dict(plain.state_dict()))


@scenario
def tensor_parallelism_alone_clips_and_resumes_exactly():
    def make(value=0):
        return with_adam(tensor_parallel(value))

    clips_by_the_whole_norm(make())
    resumes_exactly(make, DataLoader(samples(40), 8, sampler=DistributedSampler(range(40), 1, 0)))


@scenario
def shards_resume_exactly_whatever_is_set_for_loading_and_saving():
    with config.patch({"load.mmap": True, "save.compute_crc32": False}):
        resumes_exactly(stage, loader(MESH["inner"]))
        assert config.load.mmap


@scenario
def a_number_on_a_mesh_is_logged_and_judged():
    def spread(*_):
        return DTensor.from_local(torch.tensor(1.0 + RANK % 2), MESH["inner"], [Partial()])

    judge = fh.evaluate(fh.average(spread, [torch.zeros(2)]))
    hook = fh.chain(judge, fh.log(fh.jsonl("log")), fh.fail_on_nan(), fh.checkpoint("a"))
    fh.fit(fh.State(), [0], spread, hook)
    assert [(row["loss"], row["val/loss"]) for row in rows_in("log")] == [(3, 3)]


@scenario
def a_count_warns_of_ranks_that_share_their_batches():
    def counted(fn):
        return train(both(), loader(MESH["outer"]), fh.count("n", fn)).metrics["n"]

    with contextlib.nullcontext() if RANK else pytest.warns(UserWarning, match="the same batch"):
        counted(lambda batch: 4)
    assert counted(lambda batch: 0 if MESH["inner"].get_local_rank() else 4) == 7 * 8


@scenario
def gradients_stay_sharded_if_each_batch_is_synced():
    def gradients(sync):
        def loss(model, batch):
            sharded.append(isinstance(weight.grad, DTensor))
            return mse(model, batch)

        state, sharded = hybrid(), []
        weight = state.model[0].weight
        step = fh.backprop(loss, sync_each_batch=sync)
        fh.fit(state, loader(MESH["outer"]), step, accumulate=3, max_steps=1)
        assert sharded == [False, sync, sync]
        return weight.grad.full_tensor()

    torch.testing.assert_close(gradients(True), gradients(False))


@scenario
def fsdp_under_any_wrapper_syncs_once_a_step():
    def loss(model, batch):
        sharded.append(isinstance(weight.grad, DTensor))
        return mse(model, batch)

    def compiled(model):
        return torch.compile(model, backend="eager")

    for wrap in (compiled, lambda model: nn.Sequential(compiled(model), nn.Identity())):
        state, sharded = hybrid(), []
        weight = state.model[0].weight
        state = state.evolve(model=wrap(state.model))
        with torch.compiler.set_stance("force_eager"):  # Only the wrapper matters, and it is quick.
            fh.fit(state, loader(MESH["outer"]), fh.backprop(loss), accumulate=3, max_steps=1)
        assert sharded == [False] * 3


@scenario
def one_rank_alone_is_refused_a_model_that_needs_the_others():
    judge = fh.evaluate(fh.average(mse, [samples()[:]]))
    for model in (tensor_parallel(), hybrid().model):
        for wrapped in (model, torch.compile(model, backend="eager")):
            alone = ranks.use_world(ranks.World(alone=True))  # As inside `main_process`.
            with alone, pytest.raises(RuntimeError, match="leave main_process out"):
                judge(fh.State(wrapped), 1)


@scenario
def a_sharded_weight_is_drawn_wherever_it_is_recorded():
    def loss(model, batch):
        value = mse(model, batch)
        fh.emit("emitted", model[0].weight.detach().flatten())
        return {"loss": value, "returned": model[0].weight}

    def judge(model):
        return {"loss": mse(model, samples()[:]), "weight": model[0].weight}

    def record(state, step):
        return state.record({"part": state.model[0].weight}), False

    rows, state = [], hybrid()
    before = whole(state.model)["0.weight"].clone()
    media = dict.fromkeys(["emitted", "returned", "val/weight", "part"], "histogram")
    log = fh.log(lambda step, row: rows.append(row), fh.tensorboard("board"), media=media)
    fh.fit(state, [samples()[:]], fh.backprop(loss), fh.chain(record, fh.evaluate(judge), log))
    after = whole(state.model)["0.weight"]
    for row in rows:
        assert type(row["part"]) is torch.Tensor
        expected = [before.flatten(), before, after, after[:4]]
        assert_same([row[name] for name in media], expected)
    assert len(rows) == (RANK == 0)


@scenario
def a_list_of_gathered_weights_is_drawn():
    def loss(model, batch):
        return {"loss": mse(model, batch), "weights": [model[0].weight, model[0].weight]}

    rows, state = [], hybrid()
    before = whole(state.model)["0.weight"].clone()
    log = fh.log(lambda step, row: rows.append(row), media={"weights": "histogram"})
    fh.fit(state, [samples()[:]], fh.backprop(loss), log)
    assert_same([list(row["weights"]) for row in rows], [] if RANK else [[before, before]])


@scenario
def a_list_of_sharded_weights_is_drawn_by_rank_0s_parts():
    rows, state = [], hybrid()
    weight = state.model[0].weight
    log = fh.log(lambda step, row: rows.append(row), media={"weights": "histogram"})
    fh.fit(state, [1], lambda state, batch: {"weights": [weight, weight]}, log)
    part = weight.to_local()
    assert_same([list(row["weights"]) for row in rows], [] if RANK else [[part, part]])


@scenario
def a_picture_that_is_one_term_of_a_sum_over_ranks_is_told():
    def step(state, batch):
        return {"output": DTensor.from_local(torch.ones(2, 2), MESH["inner"], [Partial()])}

    log = fh.log(lambda step, row: None, media={"output": "image"})
    fh.fit(fh.State(), [1], lambda *args: {"output": step(*args)["output"].full_tensor()}, log)
    with pytest.warns(UserWarning, match="full_tensor") if RANK == 0 else contextlib.nullcontext():
        fh.fit(fh.State(), [1], step, log)


@scenario
def a_weight_that_fsdp_has_freed_is_refused_with_a_remedy():
    def train(kept):
        def step(state, batch):
            loss = mse(state.model, batch)
            weight = kept(state.model[0].weight)
            loss.backward()
            return {"weight": weight}

        log = fh.log(fh.tensorboard("board"), media={"weight": "histogram"})
        fh.fit(hybrid(), [samples()[:]], step, log)

    with contextlib.nullcontext() if RANK else pytest.warns(UserWarning, match=r"freed.*clone"):
        train(lambda weight: weight)
    train(lambda weight: weight.detach().clone())


@scenario
def one_rank_alone_cannot_record_a_number_that_is_spread_over_ranks():
    total = hybrid().model[0].weight.sum()
    alone = ranks.use_world(ranks.World(alone=True))  # As inside `main_process`.
    with alone, pytest.raises(RuntimeError, match="leave main_process out"):
        fh.State().record({"total": total})


@scenario
def sharded_stages_with_the_same_keys_each_get_their_own_back():
    data = loader(MESH["inner"])
    resumes_exactly(stage, data)
    best = fh.at(2)(fh.evaluate(lambda model: 1), fh.save_best("c", "val/loss", mode="min"))
    then = fh.at(2)(
        noting(seen := [], lambda state: whole(state.model)), fh.checkpoint("c", final=False)
    )
    for back in (fh.restore_best("c", "val/loss"), fh.roll_back("c", margin=1)):
        state = train(stage(), data, best, then, fh.at(7)(back), resume="c")
        assert_same(whole(state.model), seen[0])
    fh.load_weights("c/best-val_loss.pt", (state := stage(5)).model)
    assert_same(whole(state.model), seen[0])


@scenario
def stages_with_other_frozen_layers_save_what_they_train():
    def make():
        (state := stage()).model[: 1 + RANK // 2 * 2].requires_grad_(False)
        return state

    data = loader(MESH["inner"])
    train(make(), data, fh.checkpoint("a", trainable_only=True), pause_at(2))
    assert_same(whole(train(make(), data, resume="a").model), whole(train(make(), data).model))


@scenario
def a_pipeline_resumes_exactly_and_keeps_the_last_checkpoint_in_which_all_stages_are_finite():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    def attempt(value, *hooks, **options):
        seed(value + RANK)
        state = with_adam(nn.Sequential(*(nn.Linear(3, 3) for _ in range(1 + RANK % 2))))
        own = PipelineStage(state.model, RANK, 4, torch.device("cpu"))
        schedule = ScheduleGPipe(own, 2, nn.functional.mse_loss)

        def step(state, batch):
            state.optimizer.zero_grad()
            losses = []
            schedule.step(*batch[:1] * (RANK == 0), target=batch[0], losses=losses)
            state.optimizer.step()
            return sum(losses) / 2 if losses else None

        data = DataLoader(samples(), 4)
        return fh.fit(state, data, step, fh.chain(*hooks), max_steps=7, **options)

    def wreck(state, step):
        state.model[-1].bias.data.mul_(math.nan if RANK == 3 else 1)

    unbroken = attempt(0, fh.at(7)(fh.log(fh.jsonl("log"))))
    assert rows_in("log")[0]["loss"] > 0
    with pytest.raises(FloatingPointError, match="bias"):
        attempt(0, fh.at(4)(fh.tap(wreck)), fh.every(2)(fh.checkpoint("a", keep=1)), pause_at(4))
    assert saved_steps("a") == [2]
    assert_same(attempt(9, resume="a").model, unbroken.model)


scenario(agreeing)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    MESH = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    run_each(SCENARIOS, sys.argv[1:])
    dist.destroy_process_group()
