"""An exponential moving average of the weights."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from toolz import groupby, keymap, valfilter, valmap
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from fnhooks import metrics
from fnhooks.base import arguments
from fnhooks.base.extras import LoadsInPlace, OptionalExtra, fits
from fnhooks.base.kinds import named
from fnhooks.base.messages import describe
from fnhooks.run.scope import Scope, managed
from fnhooks.state import Hook, State
from fnhooks.storage import weights
from fnhooks.tree.spec import factory
from fnhooks.wrappers import naming, parallel, tensors


@factory
def ema(decay: float, *, model: str | None = None, name: str = "ema", debias: bool = False) -> Hook:
    """Keep an exponential moving average of the weights, updated whenever the hook runs.

    Pass `model="ema"` to `evaluate` and `save_best` to judge it. Buffers are copied, not
    averaged. Weights in half precision are averaged in float32.

    Args:
        decay: The share of the old average that each update keeps, such as 0.999.
        model: Which model to follow, if the state has several.
        name: The average is `state.extras[name]`, an `AveragedModel`. For a sharded model it holds
            the weights alone, which stand in for the model's while they are judged.
        debias: Weigh the first weights like any others of their age, as Adam does with its moments.
            Without it, they outweigh all later ones for about `0.7 / (1 - decay)` updates.

    Examples:
        >>> hook = fh.chain(ema(0.99), fh.evaluate(lambda model: model.bias.sum(), model="ema"))
        >>> list(fh.fit(fh.State(torch.nn.Linear(1, 1)), "ab", lambda s, b: None, hook).extras)
        ['ema']
    """
    decay = arguments.number("decay", decay, 0, 1)
    arguments.text("name", name)
    if model is not None:
        arguments.text("model", model)

    def source(state: State) -> Any:
        return naming.unwrapped(weights.pick_model(state, model))

    def open(scope: Scope) -> Iterator[Hook]:
        original, extras = source(scope.state), scope.state.extras
        if not isinstance(original, nn.Module):
            raise ValueError(f"ema needs one model, named with model=, got {describe(original)}")
        averaged = extras.get(name)
        if name in named(scope.state.model) or not isinstance(
            averaged, AveragedModel | SwappedAverage | None
        ):
            raise ValueError(f"name must not be that of another model or extra, got {name!r}")
        scope.keep(name, averaged := _new(original) if averaged is None else averaged)
        precise = averaged if isinstance(averaged, SwappedAverage) else Float32Average()
        if precise is not averaged and any(map(metrics.is_half, original.parameters())):
            scope.keep(key := f"{name}:float32", precise := extras.get(key, precise))

        def start(state: State) -> None:
            if averaged.n_averaged < 0:  # It was made before the model's weights were loaded.
                _update(averaged, precise, source(state), None)
                averaged.n_averaged.zero_()
            elif isinstance(averaged, AveragedModel):
                _copy_buffers(source(state), averaged.module, spare=averaged.module.state_dict())

        def hook(state: State, step: int) -> tuple[State, bool]:
            count = max(0, int(averaged.n_averaged))
            kept = _debiased(decay, count) if debias else decay
            _update(averaged, precise, source(state), kept if count > 0 else None)
            averaged.n_averaged += 1
            return state, False

        scope.on_start(start)
        yield hook

    return managed(open, key=f"ema:{name}", together=True)


def _debiased(decay: float, count: int) -> float:
    """The share of `count` earlier weights in a mean whose terms weigh `decay ** age`."""
    if decay == 1:
        return count / (count + 1)
    return decay * (1 - decay**count) / (1 - decay ** (count + 1))


class Float32Average(LoadsInPlace, OptionalExtra):
    """Averages in float32. In half precision, a small update would be rounded away.

    It can start afresh from the rounded average, which is all that older files have.
    """

    def __init__(self) -> None:
        self.averages: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.averages)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.averages
        self.averages = {k: own[k].copy_(v) if fits(own.get(k), v) else v for k, v in state.items()}


class SwappedAverage(weights.AverageWithoutCopy, LoadsInPlace):
    """The average of a model that cannot be copied. It is judged in that model's place."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.n_averaged = model, torch.tensor(-1)
        self.averages = {
            k: metrics.widened(p.detach().clone()) for k, p in _parameters(model).items()
        }

    def state_dict(self) -> dict[str, Any]:
        own = weights.state_dict_of(self.model) | self.averages
        return {"n_averaged": self.n_averaged, **{f"module.{k}": v for k, v in own.items()}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.n_averaged = state["n_averaged"].clone()
        for key, average in self.averages.items():
            if isinstance(saved := state[f"module.{key}"], torch.Tensor):  # Else it is frozen.
                average.copy_(saved)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[nn.Module]:
        """In the block, the model has the averaged weights. After it, it has its own again."""
        own = {key: tensors.on_host(p) for key, p in _parameters(self.model).items()}
        self._set(valmap(tensors.local, self.averages))
        try:
            yield self.model
        finally:
            self._set(own)

    def _set(self, values: Mapping[str, Any]) -> None:
        for key, parameter in _parameters(self.model).items():
            tensors.local(parameter.detach()).copy_(values[key])


def _parameters(model: nn.Module) -> dict[str, Any]:
    for module in filter(parallel.is_fsdp, model.modules()):
        module.reshard()  # type: ignore[operator]
    return dict(naming.named_parameters(model))


def _new(model: nn.Module) -> Any:
    if not any(map(tensors.is_sharded, model.parameters())):
        with contextlib.suppress(TypeError, RuntimeError):  # It holds a lock, or an open file.
            averaged = AveragedModel(nn.Identity())
            averaged.module = _copy(model)
            averaged.n_averaged.fill_(-1)  # A checkpoint that holds the average overwrites this.
            return averaged
    return SwappedAverage(model)


def _copy(model: nn.Module, kept: Mapping[int, Any] = {}) -> nn.Module:
    """`kept` has, by the id of a parameter, what is to stand for it."""
    # `deepcopy` refuses a tensor with a graph, such as a buffer that `forward` has computed.
    held = [*model.buffers(), *(v for module in model.modules() for v in vars(module).values())]
    graphs = (value for value in held if isinstance(value, torch.Tensor) and not value.is_leaf)
    with torch.no_grad():  # Or a scripted module's copy has a graph.
        copied = copy.deepcopy(
            model, {id(value): value.detach().clone() for value in graphs} | dict(kept)
        )
    for parameter in copied.parameters():
        parameter.requires_grad = False
    return copied


@torch.no_grad()
def _update(
    averaged: Any, precise: Float32Average | SwappedAverage, model: nn.Module, decay: float | None
) -> None:
    """Without `decay`, the average becomes the model's weights."""
    if isinstance(averaged, SwappedAverage):
        live, targets = _parameters(model), averaged.averages
    else:
        live = dict(naming.named_parameters(model))
        targets = {} if decay is None else dict(naming.named_parameters(averaged.module))
        if decay is None or _layout(live) != _layout(targets):  # Or a layer was added or grown.
            kept = {id(live[key]): targets[key] for key, _ in _layout(live) & _layout(targets)}
            averaged.module, precise.averages = nn.Identity(), {}  # Or there would be two copies.
            averaged.module = _copy(model, kept)
            targets = dict(naming.named_parameters(averaged.module))
        _copy_buffers(model, averaged.module)
        if decay is None:
            return
    halves = {} if precise is averaged else valfilter(metrics.is_half, targets)
    if halves.keys() != precise.averages.keys() and precise is not averaged:
        names = naming.names(model)  # An earlier release went by the paths.
        precise.averages = keymap(lambda key: names.get(key, key), precise.averages)
    for key, rounded in halves.items():
        precise.averages[key] = precise.averages.get(key, rounded).to(rounded.device, torch.float32)
    for averages, values in _alike(targets | precise.averages, live):
        if decay is None or not (averages[0].is_floating_point() or averages[0].is_complex()):
            for average, value in zip(averages, values, strict=True):
                average.copy_(value)
        else:
            get_ema_multi_avg_fn(decay)(averages, values, None)  # type: ignore[no-untyped-call]
    for key, rounded in halves.items():
        rounded.copy_(precise.averages[key])


def _alike(averages: Mapping[str, Any], live: Mapping[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Lists of averages of one kind, with the weights in that kind, cast a piece at a time."""
    pairs = [(tensors.local(one), tensors.local(live[key])) for key, one in averages.items()]
    most = sum(average.numel() for average, _ in pairs) // 64 + 1
    groups = groupby(lambda pair: tuple((t.device, t.dtype) for t in pair), pairs)
    for group in groups.values():
        own, values = map(list, zip(*group, strict=True))
        if (own[0].device, own[0].dtype) == (values[0].device, values[0].dtype):
            yield own, values
            continue
        for average, value in map(torch.atleast_1d, group):
            count, longest = average.numel() // most + 1, average.shape.index(max(average.shape))
            for piece, part in zip(
                average.chunk(count, longest), value.chunk(count, longest), strict=True
            ):
                yield [piece], [part.to(piece)]


def _layout(parameters: Mapping[str, Any]) -> set[tuple[str, Any]]:
    return {(key, nn.parameter.is_lazy(p) or p.shape) for key, p in parameters.items()}


def _copy_buffers(model: nn.Module, copied: nn.Module, spare: Mapping[str, Any] = {}) -> None:
    """By name, since a model may replace, resize or add its buffers."""
    own = dict(copied.named_buffers())
    for key, buffer in model.named_buffers():
        if key in spare or nn.parameter.is_lazy(buffer):
            continue
        old = own.get(key)
        if (
            old is not None
            and (old.shape, old.dtype) == (buffer.shape, buffer.dtype)
            and old.is_contiguous()
        ):
            old.copy_(buffer.detach())
        else:
            path, _, name = key.rpartition(".")
            saved = key in model.state_dict()
            copied.get_submodule(path).register_buffer(name, buffer.detach().clone(), saved)
