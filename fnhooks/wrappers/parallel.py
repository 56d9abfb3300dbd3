"""What DDP and FSDP need around a step and an evaluation."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from toolz import groupby
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fnhooks.base import ranks
from fnhooks.wrappers import tensors


def is_fsdp(module: Any) -> bool:
    return hasattr(type(module), "reshard")


def is_flat_fsdp(model: Any) -> bool:
    """Whether it holds the older `FullyShardedDataParallel`, whose optimizers are a rank's own."""
    module = sys.modules.get("torch.distributed.fsdp")
    parts = model.modules() if module and isinstance(model, nn.Module) else ()
    return any(isinstance(part, module.FullyShardedDataParallel) for part in parts)  # type: ignore[union-attr]


def passes_to_rebuild_buckets(model: Any) -> int:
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


def clip_grad_norm(parameters: list[Any], most: float) -> Any:
    """`clip_grad_norm_`, also for parameters of which some are on other meshes, or on none."""
    with_grad = (parameter for parameter in parameters if parameter.grad is not None)
    meshes = groupby(lambda p: getattr(p, "device_mesh", None), with_grad).values()
    if len(meshes) <= 1:
        return tensors.whole(nn.utils.clip_grad_norm_(parameters, most))
    norms = [tensors.whole(nn.utils.get_total_norm([p.grad for p in one])) for one in meshes]
    norm = nn.utils.get_total_norm(norms)
    for one in meshes:
        nn.utils.clip_grads_with_norm_(one, most, norm)
    return norm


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
