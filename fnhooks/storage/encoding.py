"""Turning values into what `torch.load(weights_only=True)` reads, and back."""

from __future__ import annotations

import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableSequence
from pathlib import Path, PurePath
from typing import Any

import torch

from fnhooks.base.messages import describe
from fnhooks.wrappers import naming, tensors

TAG = "__fnhooks__"

_PLAIN = {type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
_NEW_IN_VERSION_2 = {"dict", "int"}
_MOST_BITS, _DEEPEST = 2000, 100  # Of an int that torch reads, and of nested containers.
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}


def _array(items: Any, dtype: str, shape: list[int], is_scalar: bool) -> Any:
    import numpy

    array = numpy.array(items.numpy() if torch.is_tensor(items) else items, dtype).reshape(shape)
    return array[()] if is_scalar else array


# A value of one of these kinds is stored as {TAG: kind, "args": what builds it again}.
_BUILDERS: dict[str, Callable[..., Any]] = {
    "bytes": bytes.fromhex,
    "defaultdict": lambda factory, items: defaultdict(_FACTORIES[factory], items),
    "deque": deque,
    "dict": lambda kind, items: _MAPPINGS[kind](dict(items)),
    "frozenset": frozenset,
    "int": lambda digits: int(digits, 16),
    "numpy": _array,
    "path": Path,
    "range": range,
}


def _recipe(value: Any) -> tuple[Any, ...] | None:
    if type(value) is int:
        return "int", hex(value)
    if isinstance(value, Mapping) and TAG in value and not isinstance(value, defaultdict):
        kind = type(value).__name__
        return "dict", kind if kind in _MAPPINGS else "dict", list(value.items())
    if isinstance(value, bytes | bytearray):
        return "bytes", value.hex()
    if isinstance(value, defaultdict) and value.default_factory in _FACTORIES.values():
        return "defaultdict", getattr(value.default_factory, "__name__", ""), dict(value)
    if isinstance(value, deque):
        return "deque", list(value), value.maxlen
    if isinstance(value, frozenset):
        return "frozenset", list(value)
    if isinstance(value, PurePath):
        return "path", str(value)
    if isinstance(value, range):
        return "range", value.start, value.stop, value.step
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic) and value.dtype.kind in "biufcU":
        array = numpy.array(value)
        if array.dtype.char in "gG":  # No other type holds a long double.
            return None
        native = array.astype(array.dtype.newbyteorder("="))
        native = native.view(native.dtype.str)  # torch knows one name for each type.
        items = array.tolist() if array.dtype.kind == "U" else torch.from_numpy(native)
        return "numpy", items, array.dtype.str, list(array.shape), isinstance(value, numpy.generic)
    return None


class Encoder:
    """Copies a value's containers into loadable ones, and sets sharded tensors aside.

    With `buffers`, tensors are copied to the CPU too, into those of an earlier call where they
    fit, since new memory is slower to fill.
    """

    def __init__(self, buffers: dict[str, torch.Tensor] | None = None) -> None:
        self.buffers = buffers
        self.version = 1  # The oldest format that holds all that was encoded.
        self.sharded: dict[str, Any] = {}
        self._copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}  # (original, copy)
        self._dense: dict[Any, tuple[str, torch.Tensor]] = {}

    def encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if kind in _PLAIN or (kind is int and value.bit_length() < _MOST_BITS):
            return value
        if where.count("[") > _DEEPEST:
            raise TypeError(
                f"cannot save {where[:60]}...: it holds itself, or is nested too deeply"
            )
        if isinstance(value, torch.Tensor):
            return self._tensor(value, where)
        if kind.__module__ == "numpy" and kind.__name__ in ("float64", "int64", "bool", "str_"):
            return value.item()
        if recipe := _recipe(value):
            self.version = 2 if recipe[0] in _NEW_IN_VERSION_2 else self.version
            return {TAG: recipe[0], "args": self.encode(list(recipe[1:]), where)}
        if isinstance(value, Mapping) and not isinstance(value, defaultdict):
            return self._mapping(value, where)
        if isinstance(value, MutableSequence) or kind is tuple:  # OmegaConf's too.
            items = list(value)
            if not _are_small_ints(items):  # As a generator's state is, by the thousand.
                items = [self.encode(item, f"{where}[{i}]") for i, item in enumerate(items)]
            return tuple(items) if kind is tuple else items
        if isinstance(value, set):
            return {self._key(item, where) for item in value}
        if isinstance(value, str) and not isinstance(value, enum.Enum):
            return "".join(value)
        raise _refusal(value, where)

    def new_buffers(self) -> dict[str, torch.Tensor]:
        """For copies of what has been encoded. Their memory has not been touched."""
        plain = (item for item in self._dense.values() if not item[1].is_quantized)
        return {where: torch.empty_like(tensor, device="cpu") for where, tensor in plain}

    def _mapping(self, value: Mapping[Any, Any], where: str) -> Any:
        items = {self._key(k, where): self.encode(v, f"{where}[{k!r}]") for k, v in value.items()}
        if isinstance(value, OrderedDict):
            return naming.with_versions(items, self.encode(naming.versions(value), where))
        return Counter(items) if isinstance(value, Counter) else items

    def _key(self, key: Any, where: str) -> Any:
        encoded = self.encode(key, f"a key of {where}")
        try:
            hash(encoded)
        except TypeError:
            raise _refusal(key, f"a key of {where}") from None
        return encoded

    def _tensor(self, value: torch.Tensor, where: str) -> Any:
        tensor = value.detach()
        if tensors.is_sharded(tensor):
            if first := min(tensors.holders(tensor)):  # Rank 0 may have another of this name.
                where += f" from rank {first} on"
            self.sharded[where] = value
            return {TAG: "shard", "args": [where, list(tensor.shape), tensor.dtype]}
        if type(tensor) is not torch.Tensor or tensor.is_mkldnn or tensor.is_nested:
            raise _refusal(value, where)
        # Tied weights are copied once, and so stay tied in the file.
        same: Any = where
        if tensor.layout == torch.strided:
            same = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            self._dense.setdefault(same, (where, tensor))
        if self.buffers is None:
            return tensor
        if same not in self._copies:
            buffer = self.buffers.get(where)
            if buffer is not None and _fits(buffer, tensor):
                buffer.copy_(tensor)
            else:
                buffer = self.buffers[where] = tensor.to("cpu", copy=True)
            self._copies[same] = tensor, buffer
        return self._copies[same][1]


def spelled(path: tuple[Any, ...]) -> str:
    """The `where` of the value that these keys lead to."""
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _are_small_ints(items: list[Any]) -> bool:
    return set(map(type, items)) == {int} and max(map(int.bit_length, items)) < _MOST_BITS


def _fits(buffer: torch.Tensor, tensor: torch.Tensor) -> bool:
    dense = buffer.layout == tensor.layout == torch.strided and not tensor.is_quantized
    return dense and (buffer.shape, buffer.dtype) == (tensor.shape, tensor.dtype)


def _refusal(value: Any, where: str) -> TypeError:
    return TypeError(
        f"cannot save {where}: a {type(value).__name__} could not be loaded back safely, got "
        f"{describe(value)}. Use tensors, numbers, text, None, and lists, tuples, sets and "
        "dicts of them"
    )


def decode(value: Any, shard: Callable[..., Any] | None = None) -> Any:
    """Undo `Encoder.encode`. `shard` builds the stand-in for a sharded tensor."""
    if isinstance(value, dict):
        if TAG in value:
            build = shard if value[TAG] == "shard" and shard else _BUILDERS[value[TAG]]
            return build(*decode(value["args"], shard))
        for key, item in value.items():
            value[key] = decode(item, shard)
    elif type(value) in (list, tuple):
        return type(value)(item if type(item) is int else decode(item, shard) for item in value)
    return value
