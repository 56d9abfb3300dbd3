"""A second device type, "dev", in Python over host memory. Importing it changes the process.

Each operation runs the CPU's kernel on the same memory. As CUDA does, the device refuses tensors of
mixed devices and any use after a fork. It counts the host's `waits` and the `memory` in use. It has
no streams and no collectives.
"""

import os
import traceback
import types
import weakref

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

aten = torch.ops.aten
waits = []  # Each as its kind, and the line of fnhooks that led to it.
memory = types.SimpleNamespace(now=0, peak=0)

_OWNER, _HOST, _generator = os.getpid(), torch.device("cpu"), torch.Generator()
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_storage_at = torch._C._construct_storage_from_data_pointer
_clone_storage = torch.UntypedStorage.clone


def _check_process():
    if os.getpid() != _OWNER:
        raise RuntimeError("Cannot re-initialize dev in forked subprocess")


class _Module:
    """`torch.dev`, which stands where `torch.cuda` does."""

    is_available = staticmethod(lambda: True)
    is_initialized = staticmethod(lambda: os.getpid() == _OWNER)
    _is_in_bad_fork = staticmethod(lambda: os.getpid() != _OWNER)
    current_device = staticmethod(lambda: 0)
    device_count = staticmethod(lambda: 1)
    manual_seed_all = staticmethod(_generator.manual_seed)
    get_amp_supported_dtype = staticmethod(lambda: [torch.float16, torch.bfloat16])

    def get_rng_state(self, device=None):
        _check_process()
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _check_process()
        _generator.set_state(state)


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == "dev"


def _free(owner):
    memory.now -= owner.nbytes()


def _point(tensor, host):
    """Make a tensor of the device use a host tensor's memory."""
    owner = host.untyped_storage()
    storage = _storage_at(owner.data_ptr(), tensor.device, owner.nbytes())
    weakref.finalize(storage, _free, owner)
    memory.now += owner.nbytes()
    memory.peak = max(memory.peak, memory.now)
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU_KERNEL, tensor, storage, *layout)
    return tensor


def _on_device(host):
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(tensor):
    """A host tensor over the same memory."""
    _check_process()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    own = tensor.untyped_storage()
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    storage = _storage_at(own.data_ptr(), _HOST, own.nbytes())
    return torch.empty(0, dtype=tensor.dtype).set_(storage, *layout)


def _wait(kind):
    frames = [frame for frame in traceback.extract_stack() if "/fnhooks/" in frame.filename]
    waits.append((kind, *(f"{frame.filename}:{frame.lineno}" for frame in frames[-1:])))


def _check_devices(op, arguments):
    """Indices may be on the host, and so may a single number unless it is to be joined."""
    for leaf in () if "index" in op.__name__ else tree_leaves(arguments):
        joins = "cat" in op.__name__ or "stack" in op.__name__
        if isinstance(leaf, torch.Tensor) and leaf.is_cpu and (leaf.ndim or joins):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {op}")


def _run(op, *args, **kwargs):
    if op.is_view or op.overloadpacket in (aten.set_, aten._unsafe_view):
        return op.redispatch(_CPU_KERNEL, *args, **kwargs)
    if op is aten._local_scalar_dense.default:
        _wait("read")
    _check_devices(op, (args, kwargs))
    given = {}

    def down(value):
        if _is_ours(value):
            host = _on_host(value)
            given[id(host)] = value, host
            return host
        return _HOST if isinstance(value, torch.device) else value

    def up(value):
        if id(value) in given:
            return given[id(value)][0]
        return _on_device(value) if isinstance(value, torch.Tensor) else value

    args, kwargs = tree_map(down, (args, kwargs))
    if any(argument.name == "generator" for argument in op._schema.arguments):
        kwargs["generator"] = _generator
    result = op(*args, **kwargs)
    for tensor, host in given.values():
        if host.shape != tensor.shape:  # It was an `out`, and has been resized.
            _point(tensor, host)
    return tree_map(up, result)


def _copy(source, target, non_blocking=False):
    if _is_ours(source) != _is_ours(target) and not non_blocking:
        _wait("read" if _is_ours(source) else "blocking upload")
    torch.Tensor.copy_(*(_on_host(one) if _is_ours(one) else one for one in (target, source)))
    return target


def _clone(storage):
    """For `deepcopy`, since the device has no allocator in C++."""
    if storage.device.type != "dev":
        return _clone_storage(storage)
    host = _storage_at(storage.data_ptr(), _HOST, storage.nbytes()).clone()
    return _on_device(torch.empty(0, dtype=torch.uint8).set_(host)).untyped_storage()


_setup_privateuseone_for_python_backend("dev", _Module())
_everything, _aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
_everything.fallback(_run, "PrivateUse1")
_aten.impl("_copy_from", _copy, "PrivateUse1")
torch.UntypedStorage.clone = _clone
