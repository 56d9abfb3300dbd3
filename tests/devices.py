"""The devices that a test runs on, and what it can measure there.

`pytest -p second_device` runs on that one alone. Without it, the tests run on the CPU and on a GPU.
"""

import contextlib
import gc
import sys
import types
import warnings

import pytest
import torch
from support import network, seed

import fnhooks as fh

second = sys.modules.get("second_device")
_gpu = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
_accelerator = (
    pytest.param("dev", marks=pytest.mark.cuda) if second else pytest.param("cuda", marks=_gpu)
)
on_an_accelerator = pytest.mark.parametrize("device", [_accelerator])
on_each_device = pytest.mark.parametrize("device", ["cpu", _accelerator])


def state_on(device, value=0, **options):
    seed(value)
    model = network().to(device)
    return fh.State(model, torch.optim.Adam(model.parameters(), lr=0.05, **options))


@contextlib.contextmanager
def waits(device):
    """A list, which after the block holds each time that the host waited in it."""
    found = []
    if device == "dev":
        second.waits.clear()
        yield found
        found += second.waits
        return
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with warnings.catch_warnings(record=True, action="always") as said:
            yield found
    finally:
        torch.cuda.set_sync_debug_mode("default")
    found += [one for one in said if "synchronizing" in str(one.message)]


@contextlib.contextmanager
def memory(device):
    """After the block, the bytes that it `added` to the peak, beyond its start and its end."""

    def now():
        return second.memory.now if device == "dev" else torch.cuda.memory_allocated()

    gc.collect()
    measured, before = types.SimpleNamespace(), now()
    if device == "dev":
        second.memory.peak = before
    else:
        torch.cuda.reset_peak_memory_stats()
    yield measured
    peak = second.memory.peak if device == "dev" else torch.cuda.max_memory_allocated()
    gc.collect()
    measured.added, measured.kept = peak - max(before, now()), now() - before
