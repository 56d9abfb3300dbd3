"""`ema`: an exponential moving average of a model's weights.

The average is kept in `state.extras`, so checkpoints save it. It has one of two forms:

- Usually it is torch's `AveragedModel`, which holds a copy of the model. If weights are in half
  precision, a `Float32Average` beside it holds their exact averages, and the copy gets them
  rounded.
- A model that cannot be copied, such as a sharded one, gets a `SwappedAverage`. That holds only the
  averaged weights, and swaps them into the model for an evaluation.

A new average is made before the checkpoint is loaded, so that the checkpoint can be loaded into it.
Its `n_averaged` is -1. If that is still so when the run starts, no average was loaded, and it
starts from the weights that the model has by then.
"""

from __future__ import annotations

import contextlib
import copy
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import attrs
import torch
from toolz import dissoc, valfilter, valmap
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from fnhooks.engine import arguments
from fnhooks.engine.kinds import are_equal, by_name
from fnhooks.engine.messages import describe
from fnhooks.engine.scope import Scope, managed
from fnhooks.engine.spec import factory
from fnhooks.extras.stateful import LoadsInPlace, OptionalExtra, can_copy_into
from fnhooks.state import Hook, State
from fnhooks.training import metrics
from fnhooks.wrappers import naming, parallel, tensors

_NOT_STARTED = -1  # As `n_averaged`. A checkpoint that holds the average overwrites it.
# Weights that must be cast are cast in pieces of about 1/64 of the model, to save memory.
_CAST_PIECES = 64

_Lists: TypeAlias = tuple[list[Any], list[Any]]  # Tensors to write, and their sources.


@factory
def ema(decay: float, *, model: str | None = None, name: str = "ema", debias: bool = False) -> Hook:
    """Keep an exponential moving average of the weights, updated whenever the hook runs.

    Pass `model="ema"` to `evaluate` and `save_best` to use it. Buffers are copied, not
    averaged. Weights in half precision are averaged in float32.

    Args:
        decay: The fraction of the old average that each update keeps, such as 0.999.
        model: Which model to follow, if the state has several.
        name: The average is `state.extras[name]`, an `AveragedModel`. For a sharded model it holds
            the weights alone, which are swapped into the model while they are evaluated.
        debias: Weigh the first weights like any others of their age, as Adam does with its moments.
            Without it, they outweigh all later ones for about `0.7 / (1 - decay)` updates.

    Examples:
        >>> hook = fh.chain(ema(0.99), fh.evaluate(lambda model: model.bias.sum(), model="ema"))
        >>> list(fh.fit(fh.State(torch.nn.Linear(1, 1)), "ab", lambda s, b: None, hook).extras)
        ['ema']
    """
    decay = arguments.number("decay", decay, minimum=0, maximum=1)
    arguments.text("name", name)
    if model is not None:
        arguments.text("model", model)

    def open(scope: Scope) -> Iterator[Hook]:
        followed = _followed_model(scope.state, model)
        if not isinstance(followed, nn.Module):
            raise ValueError(f"ema needs one model, named with model=, got {describe(followed)}")
        average = _keep_average(scope, name, followed)
        float32 = Float32Average()
        if isinstance(average, AveragedModel) and any(map(metrics.is_half, followed.parameters())):
            float32_name = f"{name}:float32"
            float32 = scope.state.extras.get(float32_name, float32)
            scope.keep(float32_name, float32)
        updater = _Updater(average, float32, model, decay, debias)
        scope.on_start(updater.start)
        yield updater.hook

    return managed(open, key=f"ema:{name}", together=True)


def _followed_model(state: State, model_name: str | None) -> Any:
    return parallel.unwrapped(pick_model(state, model_name))


def _keep_average(scope: Scope, name: str, model: nn.Module) -> AveragedModel | SwappedAverage:
    """Have the run save the average: the one that the state holds already, or else a new one."""
    average = scope.state.extras.get(name)
    is_other_extra = not isinstance(average, AveragedModel | SwappedAverage | None)
    if name in by_name(scope.state.model) or is_other_extra:
        raise ValueError(f"name must not be that of another model or extra, got {name!r}")
    if average is None:
        average = _new_average(model)
    scope.keep(name, average)
    return average


def _new_average(model: nn.Module) -> AveragedModel | SwappedAverage:
    if any(map(tensors.is_sharded, model.parameters())):
        return SwappedAverage(model)
    # Copying fails for a model that holds a lock, or an open file.
    with contextlib.suppress(TypeError, RuntimeError):
        average = AveragedModel(nn.Identity())  # Its own `deepcopy` fails on more models than ours.
        average.module = _frozen_copy(model, reused={})
        average.n_averaged.fill_(_NOT_STARTED)
        return average
    return SwappedAverage(model)


class _Pairs(NamedTuple):
    """Which tensors an update reads and writes. It holds for as long as the layout is the same."""

    layout: list[Any]
    weights: list[_Lists]
    buffers: _Lists
    rounded: _Lists  # The averages in half precision, and the exact ones.


@attrs.define
class _Updater:
    """Updates one average during one run."""

    average: AveragedModel | SwappedAverage
    float32: Float32Average  # A `SwappedAverage` is in float32 itself, and does not use this.
    model_name: str | None
    decay: float
    debias: bool
    _pairs: _Pairs | None = None  # Those of the last update.

    def start(self, state: State) -> None:
        if self.average.n_averaged < 0:  # It was made before the model's weights were loaded.
            self._set_to(_followed_model(state, self.model_name))
            self.average.n_averaged.zero_()
        elif isinstance(self.average, AveragedModel):
            # A checkpoint does not hold the non-persistent buffers, so those come from the model.
            model = _followed_model(state, self.model_name)
            _copy_buffers(model, self.average.module, skip=self.average.module.state_dict())

    def hook(self, state: State, step: int) -> tuple[State, bool]:
        count = int(self.average.n_averaged)
        model = _followed_model(state, self.model_name)
        if count <= 0:
            self._set_to(model)
        else:
            self._update(model, _debiased_decay(self.decay, count) if self.debias else self.decay)
        self.average.n_averaged += 1
        return state, False

    @torch.no_grad()
    def _set_to(self, model: nn.Module) -> None:
        """Make the average equal to the model's weights."""
        if isinstance(self.average, SwappedAverage):
            for averages, values in _grouped(self.average.averages, _parameters(model)):
                _copy_all(averages, values)
            return
        self._pairs = None
        self.float32.averages = {}
        if _differ_only_in_values(model, self.average.module):
            self.average.module.requires_grad_(False)
            _copy_all(list(self.average.module.parameters()), list(model.parameters()))
        else:
            self._copy_model(self.average, model, reused={})
        _copy_buffers(model, self.average.module)

    @torch.no_grad()
    def _update(self, model: nn.Module, decay: float) -> None:
        if isinstance(self.average, SwappedAverage):
            _blend(_grouped(self.average.averages, _parameters(model)), decay)
            return
        if self._pairs is None or self._pairs.layout != self._layout(self.average, model):
            self._pairs = None  # It would keep an outgrown copy in memory.
            self._pairs = self._pair_up(self.average, model)
        _blend(self._pairs.weights, decay)
        _copy_all(*self._pairs.buffers)
        _copy_all(*self._pairs.rounded)

    def _layout(self, average: AveragedModel, model: nn.Module) -> list[Any]:
        """It differs once a tensor is replaced, resized or moved. `_Pairs` keeps the ids taken."""
        names, live = naming.registered(model)
        _, copies = naming.registered(average.module)
        return [
            names,
            list(map(id, (*live, *copies, *self.float32.averages.values()))),
            [tensor.size() for tensor in live],
            [tensor.dtype for tensor in (*live, *copies)],
            [tensor.device for tensor in (*live, *copies[:1])],  # The copy moves as a whole.
        ]

    def _pair_up(self, average: AveragedModel, model: nn.Module) -> _Pairs:
        current = dict(naming.named_parameters(model))
        averages = dict(naming.named_parameters(average.module))
        if _shapes(current) != _shapes(averages):  # A layer was added, or has grown.
            unchanged = _shapes(current) & _shapes(averages)
            reused = {id(current[name]): averages[name] for name, _ in unchanged}
            self._copy_model(average, model, reused)
            averages = dict(naming.named_parameters(average.module))
        buffers = _copy_buffers(model, average.module)
        rounded = valfilter(metrics.is_half, averages)
        self.float32.cover(rounded, model)
        exact = self.float32.averages
        return _Pairs(
            layout=self._layout(average, model),
            weights=_grouped(averages | exact, current),
            buffers=buffers,
            rounded=(list(rounded.values()), [exact[name] for name in rounded]),
        )

    def _copy_model(
        self, average: AveragedModel, model: nn.Module, reused: Mapping[int, Any]
    ) -> None:
        # Let go of the old copy first, or there would be two at once.
        average.module = nn.Identity()
        self.float32.averages = {}
        average.module = _frozen_copy(model, reused)


def _debiased_decay(decay: float, count: int) -> float:
    """The fraction that `count` earlier weights have in a mean whose terms weigh `decay ** age`."""
    if decay == 1:
        return count / (count + 1)
    return decay * (1 - decay**count) / (1 - decay ** (count + 1))


class Float32Average(LoadsInPlace, OptionalExtra):
    """The exact averages of half-precision weights, in which a small update would be rounded away.

    They can start afresh from the rounded averages, if a checkpoint has only those.
    """

    def __init__(self) -> None:
        self.averages: dict[str, Any] = {}

    def cover(self, rounded_averages: Mapping[str, Any], model: nn.Module) -> None:
        """Make sure that each rounded average has an exact one, on the same device."""
        if rounded_averages.keys() != self.averages.keys():
            # A checkpoint may have the averages under the parameters' paths.
            names = naming.plain_names_by_path(model)
            self.averages = {names.get(path, path): value for path, value in self.averages.items()}
        for name, rounded in rounded_averages.items():
            average = self.averages.get(name, rounded)
            self.averages[name] = average.to(rounded.device, torch.float32)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.averages)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        loaded = dict(state)
        for name, saved in state.items():
            if can_copy_into(self.averages.get(name), saved):
                loaded[name] = self.averages[name].copy_(saved)
        self.averages = loaded


class SwappedAverage(LoadsInPlace):
    """The average of a model that cannot be copied. It is swapped into the model to be used."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.n_averaged = torch.tensor(_NOT_STARTED, device="cpu")
        self.averages = {
            name: metrics.widened(parameter.detach().clone())
            for name, parameter in _parameters(model).items()
        }

    def state_dict(self) -> dict[str, Any]:
        """The same keys as an `AveragedModel` has. The buffers are the model's."""
        module_state = naming.plain_state_dict(self.model) | self.averages
        state = {"n_averaged": self.n_averaged}
        for name, value in module_state.items():
            state[f"module.{name}"] = value
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.n_averaged = state["n_averaged"].clone()
        for name, average in self.averages.items():
            saved = state[f"module.{name}"]
            if isinstance(saved, torch.Tensor):  # A checkpoint may omit a frozen parameter.
                average.copy_(saved)

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[nn.Module]:
        """In the block, the model has the averaged weights. After it, it has its own again."""
        training_weights = valmap(tensors.cpu_copy, _parameters(self.model))
        self._load_into_model(valmap(tensors.local_shard, self.averages))
        try:
            yield self.model
        finally:
            self._load_into_model(training_weights)

    def _load_into_model(self, values: Mapping[str, Any]) -> None:
        for name, parameter in _parameters(self.model).items():
            tensors.local_shard(parameter.detach()).copy_(values[name])


def _parameters(model: nn.Module) -> dict[str, Any]:
    """The model's parameters by name. FSDP may have left them gathered, so it reshards first."""
    for module in model.modules():
        if parallel.is_fsdp2(module):
            module.reshard()  # type: ignore[operator]
    return dict(naming.named_parameters(model))


def _shapes(parameters: Mapping[str, Any]) -> set[tuple[str, Any]]:
    """Each parameter's name and shape. A lazy parameter has None for a shape."""
    return {
        (name, None if nn.parameter.is_lazy(parameter) else parameter.shape)
        for name, parameter in parameters.items()
    }


def _differ_only_in_values(model: nn.Module, copied: nn.Module) -> bool:
    """Whether copying the tensors' values does all that a new copy of the model would."""

    def outline(root: nn.Module) -> list[Any]:
        named = (*root.named_parameters(), *root.named_buffers())
        return [
            [(name, tensor.size(), _kind(tensor)) for name, tensor in named],
            [(type(module), naming.plain_attributes(module)) for module in root.modules()],
        ]

    return are_equal(outline(model), outline(copied))


def _grouped(averages: Mapping[str, Any], current: Mapping[str, Any]) -> list[_Lists]:
    """Lists of averages and of their weights. For torch's fused update, each has one `_kind`."""
    groups: dict[Any, _Lists] = defaultdict(lambda: ([], []))
    for name, whole_average in averages.items():
        average = tensors.local_shard(whole_average)
        value = tensors.local_shard(current[name])
        average_list, value_list = groups[_kind(average), _kind(value)]
        average_list.append(average)
        value_list.append(value)
    return list(groups.values())


def _blend(groups: list[_Lists], decay: float) -> None:
    """In place, set each average to `decay * average + (1 - decay) * current`."""
    update = get_ema_multi_avg_fn(decay)  # type: ignore[no-untyped-call]
    for averages, values in groups:
        if not (averages[0].is_floating_point() or averages[0].is_complex()):
            _copy_all(averages, values)  # Integers cannot be averaged.
        elif _kind(averages[0]) == _kind(values[0]):
            update(averages, values, None)
        else:  # The weights are cast a piece at a time, so that there is no second copy of them.
            piece_size = sum(average.numel() for average in averages) // _CAST_PIECES + 1
            for average, value in zip(averages, values, strict=True):
                for average_piece, value_piece in _pieces(average, value, piece_size):
                    update([average_piece], [value_piece.to(average_piece)], None)


def _copy_all(targets: list[Any], values: list[Any]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value)


def _kind(tensor: torch.Tensor) -> tuple[torch.device, torch.dtype]:
    return tensor.device, tensor.dtype


def _pieces(average: Any, value: Any, piece_size: int) -> Iterator[tuple[Any, Any]]:
    """Matching views of two tensors of one shape, cut along the longest dimension."""
    average, value = torch.atleast_1d(average, value)  # type: ignore[no-untyped-call]
    count = average.numel() // piece_size + 1
    longest_dim = average.shape.index(max(average.shape))
    return zip(average.chunk(count, longest_dim), value.chunk(count, longest_dim), strict=True)


def _frozen_copy(model: nn.Module, reused: Mapping[int, Any]) -> nn.Module:
    """A deep copy of the model that needs no gradients.

    `reused` maps the id of a parameter to the tensor that the copy gets in its place.
    """
    attributes: list[Any] = list(model.buffers())
    for module in model.modules():
        attributes.extend(vars(module).values())
    with torch.no_grad():  # Otherwise a scripted module's copy has a graph.
        # `deepcopy` refuses a tensor with a graph, such as a buffer that `forward` has computed.
        # It takes whatever its memo has under an object's id as that object's copy.
        memo = {}
        for value in attributes:
            if isinstance(value, torch.Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
        memo.update(reused)
        copied = copy.deepcopy(model, memo)
    for parameter in copied.parameters():
        parameter.requires_grad = False
    return copied


def _copy_buffers(model: nn.Module, copied: nn.Module, skip: Container[str] = ()) -> _Lists:
    """Give the copy the model's buffers, and return its own with those.

    It goes by name, since a model may replace or add some.
    """
    targets = []
    sources = []
    old_buffers = dict(copied.named_buffers())
    for path, buffer in model.named_buffers():
        if path in skip or nn.parameter.is_lazy(buffer):
            continue
        target: Any = old_buffers.get(path)
        has_same_shape = target is not None and target.shape == buffer.shape
        if has_same_shape and target.dtype == buffer.dtype and target.is_contiguous():
            target.copy_(buffer.detach())
        else:
            target = buffer.detach().clone()
            module_path, _, name = path.rpartition(".")
            is_persistent = path in model.state_dict()
            module = copied.get_submodule(module_path)
            module.register_buffer(name, target, persistent=is_persistent)
        targets.append(target)
        sources.append(buffer)
    return targets, sources


def pick_model(state: State, name: str | None) -> Any:
    """The state's model, or the one that a hook's `model=` names among its models and extras.

    For an `SwappedAverage` this is the trained model, which has the averaged weights only
    inside `swapped_in`.
    """
    if name is None:
        return state.model
    models = valfilter(lambda extra: isinstance(extra, nn.Module | SwappedAverage), state.extras)
    models |= dissoc(dict(by_name(state.model)), "")  # A single model has no name.
    if name not in models:
        raise ValueError(f"model must name one of the state's models {list(models)}, got {name!r}")
    picked = models[name]
    if isinstance(picked, SwappedAverage):
        return picked.model
    return picked.module if isinstance(picked, AveragedModel) else picked
