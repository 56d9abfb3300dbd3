"""Turning values into what `torch.load(weights_only=True)` reads, and back."""

from __future__ import annotations

import enum
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, MutableSequence
from pathlib import Path, PurePath
from typing import Any

import torch

from fnhooks.base import wrappers

TAG = "__fnhooks__"

_PLAIN = {type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size}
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
    "frozenset": frozenset,
    "numpy": _array,
    "path": Path,
    "range": range,
}


def _recipe(value: Any) -> tuple[Any, ...] | None:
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
        items = array.tolist() if array.dtype.kind == "U" else torch.from_numpy(array)
        return "numpy", items, array.dtype.str, list(array.shape), isinstance(value, numpy.generic)
    return None


class Encoder:
    """Copies a value's containers into loadable ones, and sets sharded tensors aside.

    With `buffers`, tensors are copied to the CPU too, into those of an earlier call where they
    fit, since new memory is slower to fill.
    """

    def __init__(self, buffers: dict[str, torch.Tensor] | None = None) -> None:
        self.buffers = buffers
        self.sharded: dict[str, Any] = {}
        self._copies: dict[Any, tuple[torch.Tensor, torch.Tensor]] = {}  # (original, copy)

    def encode(self, value: Any, where: str) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, where)
        if kind.__module__ == "numpy" and kind.__name__ in ("float64", "int64", "bool", "str_"):
            return value.item()
        if recipe := _recipe(value):
            return {TAG: recipe[0], "args": self.encode(list(recipe[1:]), where)}
        if isinstance(value, Mapping) and not isinstance(value, defaultdict):
            return self._mapping(value, where)
        if isinstance(value, MutableSequence) or kind is tuple:  # Also a list of OmegaConf's.
            items = [
                item if type(item) in _PLAIN else self.encode(item, f"{where}[{index}]")
                for index, item in enumerate(value)
            ]
            return tuple(items) if kind is tuple else items
        if isinstance(value, set):
            return {self._key(item, where) for item in value}
        if isinstance(value, str) and not isinstance(value, enum.Enum):
            return str(value)
        raise _refusal(value, where)

    def _mapping(self, value: Mapping[Any, Any], where: str) -> Any:
        items = {self._key(k, where): self.encode(v, f"{where}[{k!r}]") for k, v in value.items()}
        if isinstance(value, OrderedDict):
            return wrappers.with_versions(items, self.encode(wrappers.versions(value), where))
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
        if wrappers.is_sharded(tensor):
            self.sharded[where] = tensor
            return {TAG: "shard", "args": [where, list(tensor.shape), tensor.dtype]}
        if type(tensor) is not torch.Tensor:
            raise _refusal(value, where)
        if self.buffers is None:
            return tensor
        # Tied weights are copied once, and so stay tied in the file.
        same: Any = where
        if tensor.layout == torch.strided:
            same = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
        if same not in self._copies:
            buffer = self.buffers.get(where)
            if buffer is not None and _fits(buffer, tensor):
                buffer.copy_(tensor)
            else:
                buffer = self.buffers[where] = tensor.to("cpu", copy=True)
            self._copies[same] = tensor, buffer
        return self._copies[same][1]


def _fits(buffer: torch.Tensor, tensor: torch.Tensor) -> bool:
    dense = buffer.layout == tensor.layout == torch.strided and not tensor.is_quantized
    return dense and (buffer.shape, buffer.dtype) == (tensor.shape, tensor.dtype)


def _refusal(value: Any, where: str) -> TypeError:
    return TypeError(
        f"cannot save {where}: a {type(value).__name__} could not be loaded back safely, got "
        f"{value!r}. Use tensors, numbers, text, None, and lists, tuples, sets and dicts of them"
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
        return type(value)(item if type(item) in _PLAIN else decode(item, shard) for item in value)
    return value
