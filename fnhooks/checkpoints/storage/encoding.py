"""Turning values into what `torch.load(weights_only=True)` reads, and back.

Loading with `weights_only=True` can run no code, but it accepts few types. A value of another
common type is therefore stored as a tagged dict that says how to build it again:

    deque([1, 2], maxlen=5)    ->    {"__fnhooks__": "deque", "args": [[1, 2], 5]}

Any other value is refused when it is saved, rather than when the file is needed. Outside a
namespace, NumPy's `float64`, `int64`, `bool` and `str_` come back as Python's types, and other
list-like and dict-like objects as lists and dicts.

Throughout, `where` names the value at hand, as in `optimizer['state'][0]`. It appears in errors,
and it is the key of a tensor's buffer and of a sharded tensor.
"""

from __future__ import annotations

import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableSequence
from pathlib import Path, PurePath
from typing import Any, TypeAlias

import torch

from fnhooks.engine import arguments
from fnhooks.engine.messages import describe
from fnhooks.wrappers import naming, tensors

TAG = "__fnhooks__"

_MAX_INT_BITS = 2000  # torch cannot read a longer int.
# A value at the limit on nesting lies in some dicts of the file's, and a tagged one takes 2 levels.
_MAX_DEPTH = 2 * arguments.MAX_DEPTH + 10

_PLAIN_TYPES = {type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size}
_NUMPY_TYPES_SAVED_AS_PLAIN = ("float64", "int64", "bool", "str_")
_NUMPY_DTYPES = "?bhilqBHILQefdFDU"  # Booleans, text and numbers, but for long doubles.
_MAPPING_TYPES = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_DEFAULT_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


_Path: TypeAlias = tuple[Any, ...]  # It is made into a `where` only for a tensor or an error.


class Encoder:
    """Copies a value's containers into loadable ones, and sets sharded tensors aside.

    With `buffers`, tensors are copied to the CPU too. The buffers of an earlier save are reused
    where they fit, since new memory is slower to fill.
    """

    def __init__(self, buffers: dict[str, torch.Tensor] | None = None) -> None:
        self.buffers = buffers
        self.sharded: dict[str, Any] = {}  # The sharded tensors that were set aside.
        # These two are keyed by `_memory_key`, so that tied weights have one entry. The first
        # keeps the tensors alive, so that no other is given the same address.
        self._dense_tensors: dict[Hashable, tuple[str, torch.Tensor]] = {}  # Each with its `where`.
        self._cpu_copies: dict[Hashable, torch.Tensor] = {}

    def encode(self, value: Any, where: str) -> Any:
        """Return a loadable form of the value, or raise `TypeError`."""
        return self._encode(value, (where,))

    def _encode(self, value: Any, path: _Path) -> Any:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            return value
        if kind is int and value.bit_length() < _MAX_INT_BITS:
            return value
        if kind in (dict, list, tuple) and _is_flat(value):
            return kind(value)
        if len(path) > _MAX_DEPTH:
            raise TypeError(
                f"cannot save {format_path(path[:5])}...: it holds itself, or is nested too deeply"
            )
        if isinstance(value, torch.Tensor):
            return self._encode_tensor(value, format_path(path))
        if kind.__module__ == "numpy" and kind.__name__ in _NUMPY_TYPES_SAVED_AS_PLAIN:
            return value.item()
        if recipe := _recipe_for(value):
            tag, *args = recipe
            tagged = {TAG: tag, "args": self._encode(args, path)}
            if isinstance(value, bytearray):
                tagged["mutable"] = True
            return tagged
        if _is_ordinary_mapping(value):
            return self._encode_mapping(value, path)
        if kind is tuple:
            return tuple(self._encode_items(value, path))
        if isinstance(value, MutableSequence):  # This includes OmegaConf's lists.
            return self._encode_items(value, path)
        if isinstance(value, set):
            return {self._encode_key(item, path) for item in value}
        if isinstance(value, str) and not isinstance(value, enum.Enum):
            return "".join(value)  # This makes a plain `str` of a subclass.
        raise _cannot_save(value, format_path(path))

    def new_buffers(self) -> dict[str, torch.Tensor]:
        """Allocate a CPU buffer for each dense tensor encoded so far. Its memory is untouched."""
        return {
            where: torch.empty_like(tensor, device="cpu")
            for where, tensor in self._dense_tensors.values()
            if not tensor.is_quantized
        }

    def _encode_items(self, items: Iterable[Any], path: _Path) -> list[Any]:
        return [self._encode(item, (*path, index)) for index, item in enumerate(items)]

    def _encode_mapping(self, mapping: Mapping[Any, Any], path: _Path) -> Any:
        items = {
            self._encode_key(key, path): self._encode(value, (*path, key))
            for key, value in mapping.items()
        }
        if isinstance(mapping, OrderedDict):  # A `state_dict` carries its modules' versions.
            versions = self._encode(naming.module_versions(mapping), path)
            return naming.with_module_versions(items, versions)
        if isinstance(mapping, Counter):
            return Counter(items)
        return items

    def _encode_key(self, key: Any, path: _Path) -> Any:
        if type(key) is str:
            return key
        encoded = self._encode(key, path)
        try:
            hash(encoded)
        except TypeError:
            raise _cannot_save(key, f"a key of {format_path(path)}") from None
        return encoded

    def _encode_tensor(self, value: torch.Tensor, where: str) -> Any:
        tensor = value.detach()
        if tensors.is_sharded(tensor):
            first_rank = min(tensors.mesh_ranks(tensor))
            if first_rank != 0:  # Rank 0 may have another tensor of the same name.
                where += f" from rank {first_rank} on"
            self.sharded[where] = value
            return {TAG: "shard", "args": [where, list(tensor.shape), tensor.dtype]}
        if type(tensor) is not torch.Tensor or tensor.is_mkldnn or tensor.is_nested:
            raise _cannot_save(value, where)

        # Tied weights are copied once, and so stay tied in the file.
        key = _memory_key(tensor, where)
        if tensor.layout == torch.strided:
            self._dense_tensors.setdefault(key, (where, tensor))
        if self.buffers is None:
            return tensor
        if key not in self._cpu_copies:
            self._cpu_copies[key] = _copy_to_cpu(tensor, where, self.buffers)
        return self._cpu_copies[key]


def decode(value: Any, make_shard: Callable[..., Any] | None = None) -> Any:
    """Undo `Encoder.encode`. Dicts are changed in place.

    `make_shard(key, shape, dtype)` builds the placeholder for a sharded tensor.
    """
    if isinstance(value, dict) and TAG in value:
        args = decode(value["args"], make_shard)
        if value[TAG] == "shard" and make_shard:
            return make_shard(*args)
        built = _BUILDERS[value[TAG]](*args)
        return bytearray(built) if value.get("mutable") else built
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = decode(item, make_shard)
        return value
    if type(value) in (list, tuple):
        if _is_flat(value):  # There may be millions, as in a sampler's order.
            return value
        return type(value)(decode(item, make_shard) for item in value)
    return value


def format_path(path: tuple[Any, ...]) -> str:
    """The `where` of the value that these keys lead to: `("a", "b", 0)` gives `a['b'][0]`."""
    field, *keys = path
    return str(field) + "".join(f"[{key!r}]" for key in keys)


def _cannot_save(value: Any, where: str) -> TypeError:
    return TypeError(
        f"cannot save {where}: a {type(value).__name__} could not be loaded back safely, got "
        f"{describe(value)}. Use tensors, numbers, text, None, and lists, tuples, sets and "
        "dicts of them"
    )


def _is_ordinary_mapping(value: Any) -> bool:
    return isinstance(value, Mapping) and not isinstance(value, defaultdict)


def _is_flat(container: Any) -> bool:
    """Whether all that a dict, a list or a tuple holds is stored as it is."""
    items = container
    if type(container) is dict:
        if TAG in container:
            return False
        items = (*container, *container.values())
    for item in items:
        kind = type(item)
        if kind not in _PLAIN_TYPES and (kind is not int or item.bit_length() >= _MAX_INT_BITS):
            return False
    return True


def _memory_key(tensor: torch.Tensor, where: str) -> Hashable:
    """A key that two tensors share if they are the same view of the same memory."""
    if tensor.layout != torch.strided:
        return where
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _copy_to_cpu(
    tensor: torch.Tensor, where: str, buffers: dict[str, torch.Tensor]
) -> torch.Tensor:
    buffer = buffers.get(where)
    if buffer is not None and _can_hold(buffer, tensor):
        buffer.copy_(tensor)
    else:
        buffers[where] = tensor.to("cpu", copy=True)
    return buffers[where]


def _can_hold(buffer: torch.Tensor, tensor: torch.Tensor) -> bool:
    are_dense = buffer.layout == tensor.layout == torch.strided and not tensor.is_quantized
    return are_dense and buffer.shape == tensor.shape and buffer.dtype == tensor.dtype


# The values that are stored as tagged dicts. To add a type, extend `_recipe_for` and `_BUILDERS`.


_Recipe: TypeAlias = tuple[Any, ...]  # For `(tag, *args)`, `_BUILDERS[tag](*args)` builds it again.


def _recipe_for(value: Any) -> _Recipe | None:
    if type(value) is int:  # Only one that is too long for torch gets here.
        return "int", hex(value)
    if _is_ordinary_mapping(value) and TAG in value:  # It would be mistaken for a tagged dict.
        type_name = type(value).__name__
        return "dict", type_name, list(value.items())
    if isinstance(value, bytes | bytearray):
        return "bytes", value.hex()
    if isinstance(value, defaultdict) and value.default_factory in _DEFAULT_FACTORIES.values():
        return "defaultdict", getattr(value.default_factory, "__name__", ""), dict(value)
    if isinstance(value, deque):
        return "deque", list(value), value.maxlen
    if isinstance(value, frozenset):
        return "frozenset", list(value)
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, range):
        return "range", value.start, value.stop, value.step
    return _numpy_recipe_for(value)


def _numpy_recipe_for(value: Any) -> _Recipe | None:
    numpy = sys.modules.get("numpy")  # NumPy is optional.
    if not numpy or not isinstance(value, numpy.ndarray | numpy.generic):
        return None
    if value.dtype.char not in _NUMPY_DTYPES:
        return None
    array = numpy.array(value)
    if array.dtype.kind == "U":
        items = array.tolist()
    else:
        native = array.astype(array.dtype.newbyteorder("="))
        native = native.view(native.dtype.str)  # torch knows only one of a type's names.
        items = torch.from_numpy(native)
    is_scalar = isinstance(value, numpy.generic)
    return "numpy", items, array.dtype.str, list(array.shape), is_scalar


def _build_array(items: Any, dtype: str, shape: list[int], is_scalar: bool) -> Any:
    import numpy

    if torch.is_tensor(items):
        items = items.numpy()
    array = numpy.array(items, dtype).reshape(shape)
    return array[()] if is_scalar else array


_BUILDERS: dict[str, Callable[..., Any]] = {
    "bytes": bytes.fromhex,
    "defaultdict": lambda factory, items: defaultdict(_DEFAULT_FACTORIES[factory], items),
    "deque": deque,
    "dict": lambda type_name, items: _MAPPING_TYPES.get(type_name, dict)(dict(items)),
    "frozenset": frozenset,
    "int": lambda digits: int(digits, 16),
    "numpy": _build_array,
    "path": Path,
    "range": range,
}
