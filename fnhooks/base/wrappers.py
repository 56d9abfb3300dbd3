"""All that is known of torch's wrappers and internals: compile, DDP, FSDP and loaders' workers.

No other module touches a private attribute of torch. A test names each one that this module uses.
"""

from __future__ import annotations

import contextlib
import copy
import sys
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from fnhooks.base import ranks

_PARALLEL = (DistributedDataParallel, nn.DataParallel)


def bare(model: Any) -> Any:
    """The module inside any wrappers around the whole of it."""
    while isinstance(model, _PARALLEL) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, _PARALLEL) else model._orig_mod
    return model


def bare_optimizer(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it.


def plain_name(model: Any, key: str) -> str:
    """A key of the model's `state_dict`, without what wrappers at any depth add to it."""
    kept = []
    for part in key.split("."):
        if part != "_orig_mod" and not (part == "module" and isinstance(model, _PARALLEL)):
            kept.append(part)
        model = getattr(model, "_modules", {}).get(part)
    return ".".join(kept)


def versions(state_dict: Any) -> dict[str, Any]:
    """The version of each module, which torch keeps beside a `state_dict`'s items."""
    return getattr(state_dict, "_metadata", {})


def with_versions(items: Mapping[str, Any], versions: dict[str, Any]) -> Any:
    state_dict: Any = OrderedDict(items)
    if versions:
        state_dict._metadata = versions
    return state_dict


def resizes_on_load(module: nn.Module) -> bool:
    """Whether it has loading code of its own, which may take a buffer of another shape."""
    loader = type(module)._load_from_state_dict
    return bool(module._load_state_dict_pre_hooks) or not loader.__module__.startswith("torch.nn.")


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def is_fsdp(module: Any) -> bool:
    return hasattr(type(module), "reshard")


def sums_in_first_order(model: Any) -> bool:
    """Whether it is a DDP that has yet to regroup its gradients, as it does after one step.

    From three ranks on, the grouping sets the order of the sum, and so its last bits.
    """
    ddp = getattr(model, "_orig_mod", model)
    if not isinstance(ddp, DistributedDataParallel) or ddp._has_rebuilt_buckets:
        return False
    return ddp.process_group.size() > 2 and not ddp.find_unused_parameters


@contextlib.contextmanager
def without_sync(model: Any) -> Iterator[None]:
    """Keep the gradients of DDP and FSDP2 on their rank."""
    if is_fsdp(model):
        model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)
    else:
        with getattr(model, "no_sync", contextlib.nullcontext)():
            yield


def ready_for_evaluation(module: Any, undo: contextlib.ExitStack) -> None:
    """Let each rank run its own number of forward passes through a wrapper."""
    if isinstance(module, DistributedDataParallel):
        ddp: Any = module
        if ddp.will_sync_module_buffers() and ranks.world().size > 1:
            ddp._sync_buffers()  # Here, and not in `forward`.
        undo.callback(setattr, ddp, "require_forward_param_sync", ddp.require_forward_param_sync)
        ddp.require_forward_param_sync = False
    elif is_fsdp(module):
        if ranks.world().alone:
            raise RuntimeError("a sharded model needs all ranks; leave main_process out")
        undo.callback(module.reshard)


def workers_started(data: Any) -> bool:
    """Whether it is a loader whose persistent workers are running."""
    return isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None


def drop_workers(data: Any) -> None:
    """Make a loader with persistent workers start new ones at its next pass."""
    if workers_started(data):
        data._iterator = None


def with_own_iterator(data: Any) -> Any:
    """The data, or for a loader that keeps its iterator, a copy that leaves that one alone."""
    if hasattr(data, "_iterator"):
        data = copy.copy(data)
        data._iterator = None
    return data
