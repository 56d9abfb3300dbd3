"""Small models, data and runs that several test files use."""

import functools
import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import fnhooks as fh

ROOT = Path(__file__).parent.parent


def idle(state, batch):
    return None


def echo(state, batch):
    return batch


def run(hook, steps, data=range(1000), step=idle, state=None, **options):
    return fh.fit(state or fh.State(), data, step, hook, max_steps=steps, **options)


def noting(seen, what=lambda state: state.step):
    return fh.tap(lambda state, step: seen.append(what(state)))


def fired(trigger, steps, *others, **options):
    seen = []
    run(fh.chain(trigger(noting(seen)), *others), steps, **options)
    return seen


def passing_on(hook):
    """A user's wrapper that changes nothing."""

    @functools.wraps(hook)
    def wrapper(state, step):
        return hook(state, step)

    return wrapper


def end_at(k):
    return fh.stop_if(lambda state, step: step == k, "asked")


def pause_at(k):
    return lambda state, step: (state.pause("cut"), True) if step == k else (state, False)


def crash_at(k):
    def crash(state, step):
        if step == k:
            raise ZeroDivisionError("crash")
        return state, False

    return crash


def scripted(name, values):
    """A hook that records `values[step]`, from a mapping, or from a list that starts at step 1."""
    values = values if isinstance(values, dict) else dict(enumerate(values, 1))
    return lambda state, step: (state.record({name: values[step]}), False)


class Clock:
    def __init__(self):
        self.now = 0.0

    def __call__(self):
        return self.now

    def takes(self, seconds):
        """A training step, or an observer, that takes so long."""

        def spend(state, _):
            self.now += seconds(state) if callable(seconds) else seconds

        return spend


class NoLength:
    def __init__(self, items):
        self.items, self.fetched = items, []

    def __iter__(self):
        for item in self.items:
            self.fetched.append(item)
            yield item


class Wrapped:
    """A user's own class round a loader, such as one that moves batches to a device."""

    def __init__(self, loader):
        self.inner = loader

    def __len__(self):
        return len(self.inner)

    def __iter__(self):
        yield from self.inner


class Reads(torch.overrides.TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        names = ("item", "tolist", "numpy", "__float__", "__int__", "__bool__", "__format__")
        self.count += getattr(func, "__name__", "") in names
        return func(*args, **(kwargs or {}))


def seed(value=0):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def network():
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 1))


def new_state(value=0):
    seed(value)
    model = network()
    return fh.State(model, torch.optim.Adam(model.parameters(), lr=0.05))


def counter_state():
    """With `count_up`, the weight equals the step."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    return fh.State(model)


def count_up(state, batch):
    state.model.weight.data += 1


def samples(n=20):
    generator = torch.Generator().manual_seed(7)
    x = torch.randn(n, 3, generator=generator)
    return TensorDataset(x, x.sum(1, keepdim=True))


def shuffled(n=20, **options):
    return DataLoader(samples(n), batch_size=4, shuffle=True, **options)


def mse(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def noisy_mse(model, batch):
    return mse(model, batch) * (1 + random.random() + np.random.rand())


class Plain(Dataset):
    def __init__(self, n=20):
        self.data, self.reads = samples(n), 0

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.reads += 1
        return self.data[index]


class Augmented(Plain):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(3) + random.random() + np.random.rand(), y


class Stream(IterableDataset):
    def __iter__(self):
        data = samples()
        return (data[index] for index in torch.randperm(len(data)).tolist())


def assert_same(a, b):
    """Bit for bit, through any nesting of state dicts."""
    if isinstance(a, dict):
        assert a.keys() == b.keys()
        a, b = list(a.values()), [b[key] for key in a]
    if isinstance(a, list | tuple):
        for x, y in zip(a, b, strict=True):
            assert_same(x, y)
    elif hasattr(a, "state_dict"):
        assert_same(a.state_dict(), b.state_dict())
    elif isinstance(a, torch.Tensor):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    else:
        assert a == b or (a != a and b != b), (a, b)


def assert_same_run(a, b):
    for field in ("model", "optimizer", "extras", "metrics", "best", "memory", "step", "epoch"):
        assert_same(getattr(a, field), getattr(b, field))
    assert (a.epoch_step, a.stop_reason) == (b.epoch_step, b.stop_reason)


def load(path):
    return torch.load(path, weights_only=True)


def saved_steps(folder):
    return sorted(int(path.stem[-9:]) for path in Path(folder).glob("checkpoint-*.pt"))


def rows_in(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in Path(path).read_text().splitlines()]


def child_env():
    path = f"{ROOT / 'tests'}{os.pathsep}{ROOT}"
    return os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}


def torchrun(ranks=2):
    """The arguments that launch a script on several ranks, which meet on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meeting]


def start(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(command, env=child_env(), text=True, start_new_session=True, **options)


def finish(process, code=0, timeout=200):
    try:
        out, err = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()
        raise
    assert code is None or process.returncode == code, f"{process.returncode}\n{out}\n{err}"
    return out, err


def wait_for(condition, process=None, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            process and process.terminate()
            raise TimeoutError("waited in vain")
        assert process is None or process.poll() is None, process.communicate()
        time.sleep(0.005)
