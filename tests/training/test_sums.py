"""`Sums`, on which `log`, `mean` and `average` stand."""

import random

import pytest
import torch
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
