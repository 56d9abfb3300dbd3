"""`Sums`, on which `log`, `mean` and `average` stand."""

import random

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import fnhooks as fh
from fnhooks.training.sums import Sums, on_host

FORMS = [float, torch.tensor, lambda x: torch.tensor([x]).double(), lambda x: torch.tensor(x) > 0]


@pytest.mark.parametrize("seed", range(5))
def test_sums_have_the_bits_of_a_plain_loop_wherever_they_are_cut(seed):
    draw = random.Random(seed)
    sums, expected = Sums(), {}
    for _ in range(1500):
        name = draw.choice("abc")
        value = draw.choice(FORMS if name == "a" else FORMS[1:])(draw.gauss(0, 1))
        weight = draw.choice([1] * 50 + [0, 3]) if name != "c" else 1
        sums.add(name, value, weight)
        weighted_sum, weights, total = expected.get(name, (0, 0, 0))
        number = float(value)
        expected[name] = (weighted_sum + number * weight, weights + weight, total + number)
        if draw.random() < 0.002:
            sums = Sums(sums.totals())
    assert on_host(sums.totals()) == expected


def test_the_work_on_the_device_does_not_grow_with_the_number_of_metrics():
    class Counting(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    def operations(metric_count):
        sums, value = Sums(), torch.tensor(1.0)
        with Counting() as counting:
            for name in [*map(str, range(metric_count))] * 10:
                sums.add(name, value)
            totals = on_host(sums.totals())
        assert totals["0"] == (10, 10, 10)
        return counting.count

    assert operations(200) == operations(2)


def test_an_average_is_right_if_each_batch_overwrites_one_tensor():
    output = torch.zeros(())
    assert fh.average(lambda model, batch: output.fill_(batch), [1, 2, 6])(None) == 3


class TorchCalls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def test_many_metrics_are_copied_as_one_vector_and_an_emitted_one_is_cloned_once():
    values = {f"m{n}": torch.tensor(float(n)) for n in range(200)}

    def step(state, batch):
        fh.emit("emitted", values["m1"])
        return values

    with TorchCalls() as calls:
        fh.fit(fh.State(), range(10), step, fh.at_end(fh.log(lambda step, row: None)))
    assert calls.names.count("clone") == 10 and calls.names.count("stack") < 20


def test_many_metrics_have_exact_means_whatever_form_each_step_gives_them():
    live = torch.zeros(12, requires_grad=True)

    def step(state, n):
        live.data.fill_(n)  # It overwrites what the last step has returned.
        values = {f"m{i}": live[i] for i in range(12 if n % 3 else 4)}
        return values | {"m0": n if n % 2 else live[0], "count": torch.tensor(n)}

    rows = []
    log = fh.at_end(fh.log(lambda step, row: rows.append(row), reduce={"count": "sum"}))
    state = fh.fit(fh.State(), range(1, 601), step, log)
    assert [rows[0][name] for name in ("m0", "m1", "m11", "count")] == [300.5, 300.5, 300, 180300]
    assert state.metrics["m11"] == 599 and not state.metrics["m11"].requires_grad
