"""Finding a model inside DDP, FSDP and the like, and what those need around a step."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from toolz import groupby, take
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from fnhooks.engine import ranks
from fnhooks.engine.kinds import modules_by_name
from fnhooks.wrappers import tensors


def rank_and_size() -> tuple[int, int]:
    """The rank of this process and the number of ranks, also outside a run."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def world_for_new_run(model: Any = None) -> ranks.World:
    """The ranks that take part in a run that begins now, with this model or dict of models."""
    _, size = rank_and_size()
    if ranks.world().alone or size == 1:
        return ranks.world()
    from fnhooks.wrappers import distributed  # A single process never needs it.

    return distributed.connected_world(model)


def is_fsdp2(module: Any) -> bool:
    """Whether `fully_shard` (FSDP2) has been applied to this very module."""
    return hasattr(type(module), "reshard")


def uses_fsdp1(model: Any) -> bool:
    """Whether any part of the model is in the older `FullyShardedDataParallel` (FSDP1).

    The state of such a model's optimizer is different on each rank.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")  # If it is not imported, it is not in use.
    if fsdp is None or not isinstance(model, nn.Module):
        return False
    return any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules())


def passes_to_rebuild_buckets(model: Any) -> int:
    """After how many backward passes a new DDP regroups its gradients into buckets.

    With three or more ranks, the buckets decide the order in which gradients are summed, and so
    the last bits of the result. Returns 0 if no regrouping is to come, or if it changes nothing.
    """
    return max(map(_passes_of_ddp, ddps_in(model)), default=0)


def _passes_of_ddp(ddp: DistributedDataParallel) -> int:
    if ddp._has_rebuilt_buckets or ddp.process_group.size() <= 2:
        return 0
    if ddp.static_graph:
        return 2
    if ddp.find_unused_parameters:
        return 0
    return 1


def stop_sync(model: Any, undo: contextlib.ExitStack) -> None:
    """Keep DDP and FSDP2 from reducing gradients until `undo` closes, as accumulation wants."""
    if is_fsdp2(model):
        model.set_requires_gradient_sync(False)
        undo.callback(model.set_requires_gradient_sync, True)
    elif hasattr(model, "no_sync"):  # `torch.compile` passes on the attributes of what it wraps.
        # A static graph must sync in its first pass. We let all its passes sync, so that the first
        # one after a resume is no different from the same pass of an unbroken run.
        if getattr(model, "static_graph", False) is not True:
            undo.enter_context(model.no_sync())
    elif isinstance(model, nn.Module):
        # Any module counts as a wrapper if just one of its children is trained. That covers
        # activation checkpointing, and a user's module that adds a loss or a frozen teacher.
        trained = list(take(2, filter(_is_trained, model.children())))
        if len(trained) == 1:
            stop_sync(trained[0], undo)


@contextlib.contextmanager
def loading_in_place(model: Any) -> Iterator[None]:
    """Users can have `load_state_dict` swap parameters. That fails while a DDP holds them."""
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    torch.__future__.set_swap_module_params_on_conversion(swaps and not ddps_in(model))
    try:
        yield
    finally:
        torch.__future__.set_swap_module_params_on_conversion(swaps)


def clip_grad_norm(parameters: list[Any], max_norm: float) -> Any:
    """Like `clip_grad_norm_`, but the parameters may be on different device meshes, or on none."""
    with_grad = [parameter for parameter in parameters if parameter.grad is not None]
    by_mesh = groupby(lambda parameter: getattr(parameter, "device_mesh", None), with_grad)
    norms = []
    for group in by_mesh.values():
        norm = nn.utils.get_total_norm([parameter.grad for parameter in group])
        norms.append(tensors.gather_full(norm))
    total_norm = norms[0] if len(norms) == 1 else nn.utils.get_total_norm(norms)
    if max_norm < float("inf"):  # An infinite limit over an infinite norm would multiply by NaN.
        for group in by_mesh.values():
            nn.utils.clip_grads_with_norm_(group, max_norm, total_norm)
    return total_norm


def prepare_for_evaluation(module: Any, undo: contextlib.ExitStack) -> None:
    """Prepare one module of a model for an evaluation. Closing `undo` readies it for training."""
    if ranks.world().alone and _needs_other_ranks(module):
        raise RuntimeError("a sharded model needs all ranks; leave main_process out")
    if isinstance(module, DistributedDataParallel):
        # DDP broadcasts its buffers in `forward`. That would hang if the ranks ran different
        # numbers of forward passes, so we do it once here instead.
        ddp: Any = module
        if ddp.will_sync_module_buffers() and ranks.world().size > 1:
            ddp._sync_buffers()
        undo.callback(setattr, ddp, "require_forward_param_sync", ddp.require_forward_param_sync)
        ddp.require_forward_param_sync = False
    elif is_fsdp2(module):
        undo.callback(module.reshard)


def _needs_other_ranks(module: nn.Module) -> bool:
    """Whether FSDP2 or tensor parallelism makes this module's forward pass wait for other ranks."""
    return is_fsdp2(module) or any(map(tensors.is_split, module.parameters(recurse=False)))


def with_gathered_weights_copied(value: Any, model: Any) -> Any:
    """A metric, or a container of them, that can still be read after FSDP2 has resharded `model`.

    Around a forward pass, a module's weights are whole tensors whose memory FSDP2 then frees.
    Reading one after that can crash the process, so a metric that shares their memory is copied.
    """
    if "torch.distributed.fsdp" not in sys.modules or not torch.distributed.is_initialized():
        return value
    if isinstance(value, Mapping):
        return {name: with_gathered_weights_copied(item, model) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(with_gathered_weights_copied(item, model) for item in value)
    address = _address_of_array(value)
    if address is not None and address in _gathered_addresses(model):
        return value.detach().clone()
    return value


def _address_of_array(value: Any) -> int | None:
    """Where the memory of a plain tensor with several elements begins. None for anything else."""
    is_plain = type(value) in (torch.Tensor, nn.Parameter)
    if not (is_plain and value.layout == torch.strided and value.numel() > 1):
        return None
    try:
        return int(value.untyped_storage().data_ptr())
    except NotImplementedError:  # Within `torch.func.grad` or `vmap`, a tensor has no storage.
        return None


def _gathered_addresses(model: Any) -> set[int | None]:
    """Where the weights are that FSDP2 has gathered at this moment."""
    addresses: set[int | None] = set()
    for root in modules_by_name(model).values():
        if any(map(is_fsdp2, root.modules())):
            addresses.update(map(_address_of_array, root.parameters()))
    return addresses


DATA_PARALLEL = (DistributedDataParallel, nn.DataParallel)


def unwrapped(model: Any) -> Any:
    """The module inside any DDP, `DataParallel` or `torch.compile` around the whole model."""
    if isinstance(model, DATA_PARALLEL):
        return unwrapped(model.module)
    if hasattr(model, "_orig_mod"):
        return unwrapped(model._orig_mod)
    return model


def ddps_in(model: Any) -> list[DistributedDataParallel]:
    """Every DDP that is the model or any part of it."""
    if not isinstance(model, nn.Module):
        return []
    return [module for module in model.modules() if isinstance(module, DistributedDataParallel)]


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def all_reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of `tensor` over the ranks, on its device. The host does not wait for the device."""
    if tensor.is_cpu:  # The training's group may be for GPUs only.
        return tensor.new_tensor(ranks.gather(tensor.tolist(), "a sum")).sum(0)
    total = tensor.clone()
    dist.all_reduce(total)
    return total
