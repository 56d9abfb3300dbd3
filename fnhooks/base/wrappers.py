"""All that is known of torch's wrappers and internals: compile, DDP, FSDP and loaders' workers.

No other module touches a private attribute of torch. A test names each one that this module uses.
"""

from __future__ import annotations

import contextlib
import copy
import ctypes
import gc
import inspect
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from fnhooks.base import arguments, extras, ranks

_PARALLEL = (DistributedDataParallel, nn.DataParallel)


def bare(model: Any) -> Any:
    """The module inside any wrappers around the whole of it."""
    while isinstance(model, _PARALLEL) or hasattr(model, "_orig_mod"):
        model = model.module if isinstance(model, _PARALLEL) else model._orig_mod
    return model


def bare_optimizer(optimizer: Any) -> Any:
    return getattr(optimizer, "optimizer", optimizer)  # Accelerate wraps it.


def bare_scheduler(scheduler: Any) -> Any:
    return getattr(scheduler, "scheduler", scheduler)


def takes_metric(scheduler: Any) -> bool:
    """Whether its `step` needs a value, as `ReduceLROnPlateau`'s does."""
    return not arguments.takes(bare_scheduler(scheduler).step, 0)


def moments(optimizer: Any) -> Any:
    """The state of each parameter that this rank updates."""
    optimizer = bare_optimizer(optimizer)
    return getattr(optimizer.optim if is_zero(optimizer) else optimizer, "state", {})


def is_zero(optimizer: Any) -> bool:
    return hasattr(optimizer, "consolidate_state_dict")


def state_of(value: Any) -> Any:
    """The `state_dict` of anything but a module. All ranks must call it."""
    if hasattr(value, "param_groups") and is_zero(optimizer := bare_optimizer(value)):
        optimizer.consolidate_state_dict()
        return value.state_dict() if optimizer.rank == 0 else {}
    state = extras.state_of(value)
    return _without_functions(state) if isinstance(bare_scheduler(value), LRScheduler) else state


def _without_functions(state: Any) -> Any:
    """Some schedulers of some versions list one of their methods, which the script gives anew."""
    if type(state) is dict:
        return {k: _without_functions(v) for k, v in state.items() if not inspect.isroutine(v)}
    return list(map(_without_functions, state)) if type(state) is list else state


def plain_name(model: Any, key: str) -> str:
    """A key of the model's `state_dict`, without what wrappers at any depth add to it."""
    kept = []
    for part in key.split("."):
        if part != "_orig_mod" and not (part == "module" and isinstance(model, _PARALLEL)):
            kept.append(part)
        children = getattr(model, "_modules", {})  # A scripted module's has no `get`.
        model = children[part] if part in children else None  # noqa: SIM401
    return ".".join(kept)


def named_parameters(model: nn.Module, **options: Any) -> Iterator[tuple[str, Any]]:
    """The model's parameters, each with its `plain_name`."""
    for key, parameter in model.named_parameters(**options):
        yield plain_name(model, key), parameter


def versions(state_dict: Any) -> dict[str, Any]:
    """The version of each module, which torch keeps beside a `state_dict`'s items."""
    return getattr(state_dict, "_metadata", {})


def with_versions(items: Mapping[str, Any], versions: dict[str, Any]) -> Any:
    state_dict: Any = OrderedDict(items)
    if versions:
        state_dict._metadata = versions
    return state_dict


def buffers(module: Any) -> Iterator[tuple[nn.Module, str, Any]]:
    """Each buffer with its module and name, in a fraction of the time of `named_buffers`."""
    for one in (modules := [module]):
        for name, buffer in one._buffers.items():
            yield one, name, buffer
        modules += [child for child in one._modules.values() if child is not None]


def resizes_on_load(module: nn.Module) -> bool:
    """Whether it has loading code of its own, which may take a buffer of another shape."""
    loader = type(module)._load_from_state_dict
    return bool(module._load_state_dict_pre_hooks) or not loader.__module__.startswith("torch.nn.")


def bytes_of(tensor: Any) -> Any:
    """A dense tensor's bytes on the CPU, as a buffer. It needs no NumPy."""
    flat = (tensor if tensor.is_cpu else tensor.cpu()).detach().resolve_conj().contiguous()
    view = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr())
    view.owner = flat  # It must outlive the view.
    return view


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Any:
    """The tensor, or of a sharded one, this rank's part."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    """The tensor, with the parts of a sharded one joined. All ranks must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def is_fsdp(module: Any) -> bool:
    return hasattr(type(module), "reshard")


def is_flat_fsdp(model: Any) -> bool:
    """Whether it holds the older `FullyShardedDataParallel`, whose optimizers are a rank's own."""
    module = sys.modules.get("torch.distributed.fsdp")
    parts = model.modules() if module and isinstance(model, nn.Module) else ()
    return any(isinstance(part, module.FullyShardedDataParallel) for part in parts)  # type: ignore[union-attr]


def passes_to_regroup(model: Any) -> int:
    """The backward passes after which a new DDP regroups its gradients; 0 if that is of no effect.

    From three ranks on, the grouping sets the order of the sum, and so its last bits.
    """
    ddp = getattr(model, "_orig_mod", model)
    if not isinstance(ddp, DistributedDataParallel) or ddp._has_rebuilt_buckets:
        return 0
    if ddp.process_group.size() <= 2:
        return 0
    return 2 if ddp.static_graph else int(not ddp.find_unused_parameters)


@contextlib.contextmanager
def without_sync(model: Any) -> Iterator[None]:
    """Keep the gradients of DDP and FSDP2 on their rank."""
    if is_fsdp(model):
        model.set_requires_gradient_sync(False)
        try:
            yield
        finally:
            model.set_requires_gradient_sync(True)
    elif getattr(model, "static_graph", False) is True:
        yield  # Its first pass must sync. All do, so that the first after a resume is no different.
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
        drop_iterator(data)


def drop_iterator(loader: Any) -> None:
    loader._iterator = None


def is_loaders_thread(thread: threading.Thread) -> bool:
    """Whether it is one that only carries batches from a loader's workers."""
    return thread.name.endswith(("QueueFeederThread", "pin_memory_loop)"))


def drops_its_buffer(part: Any) -> bool:
    """Whether it is the shuffle buffer of Hugging Face's datasets, which their state leaves out."""
    return type(part).__name__ == "BufferShuffledExamplesIterable"


def drop_dead_workers() -> None:
    """`drop_workers` for each loader of the process that has lost one, whoever holds it."""
    for value in gc.get_objects():
        if issubclass(type(value), DataLoader) and getattr(value, "_iterator", None) is not None:
            with contextlib.suppress(AttributeError, AssertionError):  # A loader of another kind.
                if not all(worker.is_alive() for worker in value._iterator._workers):
                    drop_workers(value)


def with_own_iterator(data: Any) -> Any:
    """The data, or for a loader that keeps its iterator, a copy that leaves that one alone."""
    if hasattr(data, "_iterator"):
        data = copy.copy(data)
        data._iterator = None
    return data
