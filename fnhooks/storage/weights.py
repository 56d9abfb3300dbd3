"""A model's weights under the names that they have without compile, DDP or DataParallel."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from toolz import keymap
from torch import nn
from torch.optim.swa_utils import AveragedModel

from fnhooks.base import arguments, wrappers
from fnhooks.base.messages import warn
from fnhooks.base.wrappers import plain_name
from fnhooks.state import State, named
from fnhooks.storage import files, shards


def pick(state: State, name: str | None) -> Any:
    """The state's model, or the one that `model=` names among its models and extras."""
    if name is None:
        return state.model
    models = {key: extra for key, extra in state.extras.items() if isinstance(extra, nn.Module)}
    models |= {key: model for key, model in named(state.model).items() if key}
    models |= {
        key: extra.model for key, extra in state.extras.items() if hasattr(extra, "standing_in")
    }
    if name not in models:
        raise ValueError(f"model must name one of the state's models {list(models)}, got {name!r}")
    model = models[name]
    return model.module if isinstance(model, AveragedModel) else model


def of(model: Any) -> Any:
    """The weights of a model, or of each in a mapping; any other object's `state_dict`."""
    if isinstance(model, Mapping):
        return {name: of(one) for name, one in model.items()}
    if not isinstance(model, nn.Module):
        return None if model is None else wrappers.state_of(model)
    own, plain = model.state_dict(), functools.partial(plain_name, model)
    return wrappers.with_versions(keymap(plain, own), keymap(plain, wrappers.versions(own)))


def names_of(one_or_many: Any) -> list[str] | None:
    return list(one_or_many) if isinstance(one_or_many, Mapping) else None


def pairs(live: Any, saved: dict[str, Any], field: str) -> list[tuple[Any, Any]]:
    """Each live model or optimizer with what the file holds for it."""
    live = dict(live) if isinstance(live, Mapping) else live
    stored = saved[field] if saved[f"{field}_names"] is not None else {"": saved[field]}
    stored = {name: value for name, value in stored.items() if value is not None}
    if set(stored) != set(named(live)):
        wanted, held = ([name or f"one {field}" for name in side] for side in (named(live), stored))
        raise ValueError(f"it holds {held} for the {field}, but was given {wanted}")
    return [(one, stored[name]) for name, one in named(live).items()]


def check_fit(model: Any, weights: Any, strict: bool = True) -> None:
    """Raise before anything is loaded, since torch would load the part that fits."""
    if not isinstance(model, nn.Module):
        return
    own = of(model)
    faults = [f"{key} is missing from the file" for key in own if strict and key not in weights]
    faults += [f"{key} is not in the model" for key in weights if strict and key not in own]
    tensors: dict[str, Any] = dict(model.named_parameters(remove_duplicate=False))
    for path, module in model.named_modules(remove_duplicate=False):
        if not wrappers.resizes_on_load(module):
            tensors |= module.named_buffers(path, recurse=False)
    for key, tensor in tensors.items():
        value = weights.get(name := plain_name(model, key))
        if value is not None and not nn.parameter.is_lazy(tensor):
            saved, live = list(value.shape), list(tensor.shape)
            faults += [f"{name} has shape {saved}, not {live}"] * (saved != live)
    if faults:
        raise ValueError("; ".join(faults[:5]) + "; ..." * (len(faults) > 5))


def load(model: Any, weights: Any, strict: bool = True) -> None:
    if not isinstance(model, nn.Module):
        sharded = getattr(model, "sharded", False) is True
        model.load_state_dict(shards.placed(weights, model.state_dict() if sharded else {}))
        return
    own: Any = model.state_dict()
    names = {key: name for key in own if (name := plain_name(model, key)) in weights}
    saved = wrappers.versions(weights)
    versions = {
        k: saved.get(plain_name(model, k), now) for k, now in wrappers.versions(own).items()
    }
    renamed = wrappers.with_versions({key: weights[name] for key, name in names.items()}, versions)
    model.load_state_dict(shards.placed(renamed, own), strict=strict)


class LeftOut(NamedTuple):
    missing_keys: list[str]  # In the model, and not in the file.
    unexpected_keys: list[str]


def fitting(saved: dict[str, Any], model: Any, path: object, strict: bool = True) -> list[Any]:
    """`pairs` for the models, once all are known to fit."""
    try:
        matched = pairs(model, saved, "model")
        for one, weights in matched:
            check_fit(one, weights, strict)
    except ValueError as error:
        raise ValueError(f"{path} is sound but does not fit the model: {error}") from None
    return matched


def load_saved(saved: dict[str, Any], model: Any, path: object, strict: bool = True) -> None:
    for one, weights in fitting(saved, model, path, strict):
        load(one, weights, strict)


def _left_out(saved: dict[str, Any], model: Any, path: object) -> LeftOut:
    left = LeftOut([], [])
    for name, (one, weights) in zip(
        names_of(model) or [""], pairs(model, saved, "model"), strict=False
    ):
        own = of(one)
        left.missing_keys.extend(f"{name}.{k}".lstrip(".") for k in own if k not in weights)
        left.unexpected_keys.extend(f"{name}.{k}".lstrip(".") for k in weights if k not in own)
        if own and not own.keys() & weights.keys():
            warn(
                f"no key of {path} matches the model, so nothing was loaded: it has "
                f"{list(weights)[:2]}, and the model {list(own)[:2]}. Load into the module that "
                "was saved"
            )
    return left


def load_weights(
    path: arguments.PathLike, model: Any, *, name: str | None = None, strict: bool = True
) -> LeftOut | None:
    """Load the weights in a checkpoint or best file into a model.

    Args:
        path: The file.
        model: A module, or a mapping of names to modules. It may be wrapped, compiled or sharded
            otherwise than the one that was saved.
        name: Picks one of several saved models, or an `ema`.
        strict: `False` allows for missing and extra layers.

    Returns:
        With `strict=False`, what was left out, as `missing_keys` and `unexpected_keys`.

    Examples:
        >>> trained, fresh = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        >>> _ = fh.fit(fh.State(trained), [0], lambda state, batch: None, fh.checkpoint("run"))
        >>> load_weights("run/checkpoint-000000001.pt", fresh)
        >>> fresh.weight.equal(trained.weight)
        True
    """
    strict = arguments.flag("strict", strict)
    path = arguments.path("path", path)
    if not path.is_file():
        raise FileNotFoundError(f"path must be a checkpoint or best file, got {str(path)!r}")
    saved = files.read_together(path)
    if name is not None and name != saved.get("source"):
        held = {**saved.get("extras", {}), **(saved["model"] if saved["model_names"] else {})}
        if name not in held:
            raise ValueError(f"name must be one of {list(held)} in {path}, got {name!r}")
        weights = held[name]
        if "n_averaged" in weights and not isinstance(model, AveragedModel):
            weights = {k.removeprefix("module."): v for k, v in weights.items() if "." in k}
        saved = {"model": weights, "model_names": None}
    load_saved(saved, model, path, strict)
    return None if strict else _left_out(saved, model, path)
