import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import new_state, run, shuffled

import fnhooks as fh


def test_a_layer_can_emit_and_accumulation_averages_it():
    def loss_fn(model, batch):
        fh.emit("size", torch.tensor(float(len(batch[0])), requires_grad=True) * 1)
        return model(batch[0]).mean()

    state = fh.fit(new_state(), shuffled(6), fh.backprop(loss_fn), accumulate=2)
    assert state.metrics["size"].item() == pytest.approx((4 * 4 + 2 * 2) / 6)
    assert not state.metrics["size"].requires_grad


def test_it_does_nothing_outside_a_step_or_an_evaluation():
    def data():
        for n in range(2):
            fh.emit("data", 1)
            yield n

    evaluation = fh.evaluate(lambda model: fh.emit("evaluation", 1))
    fh.emit("before", 1)
    hook = fh.chain(evaluation, fh.tap(lambda state, step: fh.emit("hook", 1)))
    state = run(hook, 2, data(), lambda state, batch: evaluation(state, 0) and fh.emit("step", 1))
    assert state.metrics == {"step": 1, "val/evaluation": 1}


def test_a_costly_value_is_computed_on_its_steps_only():
    computed = []
    state = run(
        fh.chain(), 7, step=lambda s, n: fh.emit("v", lambda: computed.append(n + 1), fh.Every(3))
    )
    assert computed == [3, 6] and state.recorded_at == {"v": 6}
    with pytest.raises(TypeError, match="Every"):
        fh.emit("v", 1, fh.every(3))


def test_runs_on_two_threads_are_separate():
    together = threading.Barrier(2, timeout=60)

    def train(name):
        def step(state, batch):
            together.wait()
            fh.emit(name, batch)
            together.wait()

        return run(fh.chain(), 3, step=step).metrics

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(train, "ab")) == [{"a": 2}, {"b": 2}]


@pytest.mark.parametrize("fullgraph", [True, False])
def test_emit_records_from_a_compiled_layer(fullgraph):
    torch.compiler.reset()
    later = fh.Between(3) if torch.__version__ >= "2.13" else fh.Every(3)

    def layer(x):
        fh.emit("mean", x.mean())
        fh.emit("size", len(x))
        fh.emit("even", lambda: x.sum(), fh.Every(2))
        fh.emit("late", x.max(), later)
        return x * 2

    compiled = torch.compile(lambda x: layer(layer(x)), fullgraph=fullgraph, backend="aot_eager")
    rows, data = [], [torch.full((2,), n, requires_grad=True) for n in (1.0, 2.0, 3.0)]
    log = fh.log(lambda step, row: rows.append(dict(list(row.items())[3:])))
    fh.fit(fh.State(), data, lambda state, x: compiled(x).sum().backward(), log)
    assert rows == [
        {"mean": 1.5, "size": 2},
        {"mean": 3, "size": 2, "even": 6},
        {"mean": 4.5, "size": 2, "late": 4.5},
    ]
