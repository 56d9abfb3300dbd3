"""What a GPU changes. Each body runs on the CPU too, so it is known to be sound without one."""

import contextlib
import logging
import os
import socket
import threading
import types

import pytest
import torch
import torch.distributed as dist
from devices import on_an_accelerator, on_each_device, state_on
from support import (
    ROOT,
    assert_same,
    crash_at,
    finish,
    load,
    mse,
    pause_at,
    run,
    shuffled,
    start,
)

import fnhooks as fh
from fnhooks import online


@on_each_device
@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "fused"])
def test_a_resume_with_dropout_is_exact(device, kind):
    if device == "dev" and "16" in kind:
        pytest.skip("it has no kernels for autocast")

    def train(value, *hooks, **options):
        scaler = torch.amp.GradScaler(device, growth_interval=3) if kind == "float16" else None
        autocast = getattr(torch, kind) if "16" in kind else None
        step = fh.backprop(mse, device=device, clip_norm=1, autocast=autocast, scaler=scaler)
        state = state_on(device, value, **{"fused": True} if kind == "fused" else {})
        hook = fh.chain(
            fh.ema(0.9), fh.evaluate(fh.average(mse, shuffled(), device=device)), *hooks
        )
        state = fh.fit(state, shuffled(), step, hook, max_steps=12, **options)
        return [state.model, state.optimizer, state.extras]

    train(0, fh.checkpoint("a"), pause_at(7))
    assert_same(train(1, resume="a"), train(0))


@on_each_device
def test_a_background_save_holds_its_step_while_the_next_ones_run(device):
    model, trained_on = torch.nn.Linear(2000, 2000, device=device), threading.Event()

    def step(state, batch):
        model.weight.data.fill_(state.step + 1)
        if state.step == 5:
            trained_on.set()

    saver = fh.checkpoint("a", background=True, final=False, on_saved=lambda _: trained_on.wait(60))
    run(fh.at(2)(saver), 6, step=step, state=fh.State(model))
    assert load("a/checkpoint-000000002.pt")["model"]["weight"].unique().tolist() == [2]


@on_each_device
def test_its_file_resumes_in_a_process_that_has_no_gpu(device, monkeypatch):
    fh.fit(state_on(device), shuffled(), fh.backprop(mse, device=device), fh.checkpoint("a"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = """
import support as s, fnhooks as fh
print(fh.fit(s.new_state(), s.shuffled(), fh.backprop(s.mse), max_steps=7, resume="a").step)
"""
    assert finish(start("-c", code))[0] == "7\n"


@on_each_device
def test_one_rank_with_its_backend_resumes_exactly(device, monkeypatch):
    if device == "dev":
        pytest.skip("it has no collectives")

    def train(value, *hooks, **options):
        state = state_on(device, value)
        state = state.evolve(model=torch.nn.parallel.DistributedDataParallel(state.model))
        step = fh.backprop(mse, device=device, batch_size=len, skip_nonfinite=True)
        return fh.fit(
            state, shuffled(), step, fh.chain(*hooks), accumulate=2, max_steps=6, **options
        )

    for library in ("GLOO", "NCCL"):
        monkeypatch.setenv(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        train(0, fh.checkpoint("a"), pause_at(2))
        assert_same(train(1, resume="a").model, train(0).model)
    finally:
        dist.destroy_process_group()


def own_step(state, batch):
    loss = mse(state.model, fh.to_device(batch, state.model[0].weight.device))
    with torch.autograd.set_multithreading_enabled(False):  # As the docstring of `emit` says.
        loss.backward()


@on_each_device
@pytest.mark.parametrize("kind", ["backprop", "accumulated", "own step", "evaluate"])
def test_emit_records_from_a_backward_hook(device, kind):
    def saliency(model):
        with torch.enable_grad():
            model(torch.ones(2, 3, device=device)).sum().backward()

    state = state_on(device)
    state.model[0].weight.register_hook(lambda grad: fh.emit("grad", grad.norm()))
    step = own_step if kind == "own step" else fh.backprop(mse, device=device)
    hook = fh.evaluate(saliency) if kind == "evaluate" else fh.chain()
    state = run(hook, 1, shuffled(), step, state, accumulate=2 if kind == "accumulated" else 1)
    assert state.metrics["val/grad" if kind == "evaluate" else "grad"] > 0
    assert torch.autograd.is_multithreading_enabled()


@on_each_device
def test_emit_in_a_full_graph_is_kept_out_of_cuda_graphs_and_records_each_step(device):
    from torch._dynamo.backends.common import aot_autograd
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    if device == "dev":
        pytest.skip("it has no compiler")
    if torch.__version__ < "2.13":
        pytest.skip("this torch hides the tag")

    def layer(x):
        fh.emit("sum", x.sum())
        return x * 2

    def compiler(graph, inputs):
        unsafe.append(get_first_incompatible_cudagraph_node(graph))
        return graph

    torch.compiler.reset()
    unsafe, rows = [], []
    data = [torch.full((2,), float(n), device=device) for n in range(5)]
    torch.compile(layer, fullgraph=True, backend=aot_autograd(fw_compiler=compiler))(data[0])
    assert unsafe[0].target is torch.ops.fnhooks.emit.default
    if device == "cuda":
        compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
        log = fh.log(lambda step, row: rows.append(row["sum"]))
        run(log, 5, data, lambda state, x: compiled(x).sum())
        assert rows == [0, 2, 4, 6, 8]


@on_an_accelerator
@pytest.mark.parametrize("draws", [False, True])
def test_an_evaluation_sets_the_devices_generator_only_if_it_has_drawn(device, draws, monkeypatch):
    backend, calls = getattr(torch, device), []
    name = "set_rng_state_all" if device == "cuda" else "set_rng_state"
    monkeypatch.setattr(backend, name, calls.append)
    monkeypatch.setattr(backend, "set_rng_state", lambda *args: calls.append(args))
    judge = fh.evaluate(lambda model: torch.empty(1, device=device).uniform_() if draws else 0)
    run(judge, 1, state=state_on(device))
    assert len(calls) == draws


@on_each_device
@pytest.mark.parametrize("kind", ["float32", "backprop", "own autocast", "weights"])
@pytest.mark.parametrize("error", [0.01, 0.1])
def test_the_trace_allows_for_half_precision_on_an_accelerator(device, kind, error, caplog):
    if device == "cpu" and torch.cuda.is_initialized():
        pytest.skip("a GPU is in use")

    class Scale(torch.nn.Module):
        """It stays on the CPU, since the second device has no kernels for autocast."""

        def __init__(self, dtype):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1, dtype=dtype))

        def forward(self, factor):
            return self.weight.float() * factor

    def attempt(factor, *hooks):
        def own(state, batch):
            with torch.autocast(device, torch.bfloat16, enabled=kind == "own autocast"):
                return state.model(factor)

        model = Scale(torch.bfloat16 if kind == "weights" else torch.float32)
        state = fh.State(model, torch.optim.SGD(model.parameters(), lr=0))
        built = fh.backprop(
            lambda model, batch: model.weight * factor, autocast=torch.bfloat16, device=device
        )
        hook = fh.chain(fh.at(1)(fh.checkpoint("a")), *hooks)
        run(hook, 6, step=built if kind == "backprop" else own, state=state, resume="a")
        assert not model._forward_pre_hooks

    torch.ones(1, device=device)  # From here on, the device is in use.
    caplog.set_level(logging.INFO, "fnhooks")
    with pytest.raises(ZeroDivisionError):
        attempt(1, crash_at(6))
    is_rounding = device != "cpu" and kind != "float32" and error == 0.01
    with contextlib.nullcontext() if is_rounding else pytest.warns(fh.InexactResume):
        attempt(1 + error)
    assert ("but for rounding" in caplog.text) == is_rounding


@pytest.mark.skipif(
    not hasattr(torch.utils.backend_registration, "_setup_privateuseone_for_python_backend"),
    reason="this torch has no devices in Python",
)
def test_the_tests_for_a_gpu_pass_on_a_second_device():
    files = [ROOT / "tests" / name for name in ("test_devices.py", "test_device_laws.py")]
    arguments = "-q", "--tb=short", "--basetemp=tmp", "-p", "second_device", "-m", "cuda"
    assert " passed" in finish(start("-m", "pytest", *arguments, *files))[0]


@pytest.fixture
def two_gpus(monkeypatch):
    """A stand-in for the generators of `torch.cuda`, which a build for the CPU lacks."""
    gpus = types.SimpleNamespace(current=1, states=[torch.tensor([0]), torch.tensor([1])])
    for name, value in {
        "is_initialized": lambda: True,
        "device_count": lambda: len(gpus.states),
        "current_device": lambda: gpus.current,
        "get_rng_state_all": lambda: list(gpus.states),
        "set_rng_state_all": lambda states: setattr(gpus, "states", states),
    }.items():
        monkeypatch.setattr(torch.cuda, name, value)
    return gpus


@pytest.mark.parametrize("count", [1, 2])
def test_the_generator_follows_the_run_to_another_device(two_gpus, count):
    run(fh.checkpoint("a"), 2, shuffled())
    two_gpus.current, two_gpus.states = 0, [torch.tensor([9])] * count
    run(fh.chain(), 3, shuffled(), resume="a")
    assert two_gpus.states[0] == 1 and len(two_gpus.states) == count


def test_of_two_devices_only_the_one_that_has_drawn_is_set(two_gpus, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *args: calls.append(args))
    run(fh.evaluate(lambda model: two_gpus.states.__setitem__(1, torch.tensor([7]))), 1)
    assert calls == [(1, 1)]


def test_the_generator_of_another_accelerator_is_saved_only_while_it_is_in_use(monkeypatch):
    held = [torch.tensor([5])]
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("xpu"))
    run(fh.checkpoint("idle"), 1)
    assert "xpu" not in load("idle/checkpoint-000000001.pt")["ranks"][0]["rng"]
    for name, value in {
        "is_initialized": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_rng_state_all": lambda: list(held),
        "set_rng_state_all": lambda states: held.__setitem__(slice(None), states),
    }.items():
        monkeypatch.setattr(torch.xpu, name, value)
    run(fh.checkpoint("a"), 1)
    held[0] = torch.tensor([6])
    run(fh.chain(), 2, resume="a")
    assert held == [5]


def test_autocast_is_for_the_device_that_computes_though_a_parameter_is_offloaded(monkeypatch):
    def autocast(kind, dtype):
        kinds.append(kind)
        return contextlib.nullcontext()

    kinds, state = [], state_on("cpu")
    monkeypatch.setattr(torch, "autocast", autocast)
    step = fh.backprop(lambda model, _: model[0].bias.sum(), autocast=torch.half, device="cuda")
    fh.fit(state, [0], step)
    assert kinds == ["cuda"]


def test_a_device_without_double_precision_is_not_asked_for_it():
    class OnMps(torch.Tensor):
        is_mps = True

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            assert torch.float64 not in [
                a for a in (*args, *(kwargs or {}).values()) if isinstance(a, torch.dtype)
            ]
            return super().__torch_function__(function, types, args, kwargs)

    hook = fh.chain(online.detect_shift("loss", window=2, threshold=1), fh.log(print))
    state = run(hook, 2, step=lambda state, n: torch.tensor(n + 1.0).as_subclass(OnMps))
    assert state.metrics["shift/level"] == 1.5


@pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="it looks at Linux's /proc")
def test_no_log_is_held_open_since_windows_could_not_then_rename_it():
    def held(state, step):
        links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
        assert os.path.abspath("log") not in map(os.path.realpath, links)

    run(fh.chain(fh.log(fh.jsonl("log")), (fh.at_start | fh.every(1))(fh.tap(held))), 3)
    assert os.path.getsize("log")
