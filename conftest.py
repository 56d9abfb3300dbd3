"""Shared by the tests and the doctests."""

import gc
import importlib.util
import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, Phase, find, settings

import fnhooks as fh

# Importing the first changes the process, and the second is only for type checkers.
collect_ignore = ["tests/second_device.py", "tests/typing/uses.py"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.explicit, Phase.generate, Phase.shrink],
    suppress_health_check=list(HealthCheck),
    max_examples=int(os.environ.get("EXAMPLES", 100)),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ |= {"OMP_NUM_THREADS": "1", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background shell ignores it.


# timm's schedulers need nothing else of timm's, whose other parts import torchvision.
if not importlib.util.find_spec("torchvision"):
    sys.modules["timm"] = importlib.util.module_from_spec(importlib.util.find_spec("timm"))


def fired(trigger, steps, batches=100):
    """The steps at which a hook under `trigger` runs."""
    seen = []
    hook = trigger(fh.tap(lambda state, step: seen.append(step)))
    fh.fit(fh.State(), range(batches), lambda state, batch: None, hook, max_steps=steps)
    return seen


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch, doctest_namespace):
    monkeypatch.chdir(tmp_path)
    doctest_namespace.update(fh=fh, torch=torch, os=os, fired=fired, find=find)


@pytest.fixture(autouse=True, scope="module")
def with_quick_collections():
    """A full collection over all the libraries that the tests import takes seconds."""
    gc.collect()
    gc.freeze()
