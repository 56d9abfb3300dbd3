"""`load_weights`: the weights of one file, or the mean of several, into any model."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.optim.swa_utils import AveragedModel

from fnhooks.base import arguments
from fnhooks.base.messages import warn
from fnhooks.storage import files, folders, frozen_parameters, per_rank, shards, stores
from fnhooks.storage.weights import checked_pairs, load_saved, names_of, pairs, state_dict_of
from fnhooks.wrappers import tensors


class LeftOut(NamedTuple):
    missing_keys: list[str]  # In the model, and not in the file.
    unexpected_keys: list[str]


def _left_out(saved: dict[str, Any], model: Any, path: object) -> LeftOut:
    left = LeftOut([], [])
    for name, (one, weights) in zip(
        names_of(model) or [""], pairs(model, saved, "model"), strict=False
    ):
        own = state_dict_of(one)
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
    path: arguments.PathLike | Iterable[arguments.PathLike],
    model: Any,
    *,
    name: str | None = None,
    strict: bool = True,
) -> LeftOut | None:
    """Load the weights in a checkpoint or best file into a model.

    Args:
        path: The file, or a folder to take the newest sound checkpoint from, as a path or a URL.
            For a list, it loads their mean; integer buffers then come from the first.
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
    listed = (
        list(path)
        if isinstance(path, Iterable) and not isinstance(path, str | os.PathLike)
        else [path]
    )
    paths = [stores.location("path", one) for one in listed]
    if not paths:
        raise ValueError(f"path must be a file or a list of at least one, got {listed}")
    paths = [one if one.is_file() else _newest_in(one) for one in paths]
    saved = _named_part(paths[0], model, name)
    if len(paths) > 1:
        saved = mean([(paths[0], saved), *((one, None) for one in paths[1:])], model, name, strict)
    load_saved(saved, model, paths[0], strict)
    return None if strict else _left_out(saved, model, paths[0])


def _newest_in(folder: stores.Location) -> stores.Location:
    if paths := list(folders.checkpoints(folder).items()):
        return folders.newest_sound(
            paths, lambda saved: not saved.get("non_finite"), folders.RunFolders()
        )[0]
    held = [name for name in stores.names(folder) if name.endswith(".pt")]
    raise FileNotFoundError(
        "path must be a checkpoint or best file, or a folder with checkpoints, got "
        f"{str(folder)!r}" + f", which holds {held}" * bool(held)
    )


def _named_part(path: stores.Location, model: Any, name: str | None) -> dict[str, Any]:
    saved = per_rank.with_rank_weights(files.read_on_all_ranks(path), path)
    if name is None or name == saved.get("source"):
        return saved
    held = {**saved.get("extras", {}), **(saved["model"] if saved["model_names"] else {})}
    if name not in held:
        raise ValueError(f"name must be one of {list(held)} in {path}, got {name!r}")
    weights = held[name]
    if "n_averaged" in weights and not isinstance(model, AveragedModel):
        weights = {k.removeprefix("module."): v for k, v in weights.items() if "." in k}
    return {"model": weights, "model_names": None}


def mean(
    sources: Sequence[tuple[stores.Location, Any]],
    model: Any,
    name: str | None = None,
    strict: bool = True,
) -> dict[str, Any]:
    """The mean of the files' weights. Those whose content is None are read, one at a time."""
    names = names_of(model)
    terms: list[dict[str, list[Any]]] = [{} for _ in names or [""]]  # [total, count, left out]
    for path, saved in sources:
        matched = checked_pairs(saved or _named_part(path, model, name), model, path, strict)
        for sums, (_, weights) in zip(terms, matched, strict=True):
            for key, value in shards.placed(dict(weights), {}).items():
                _add(sums.setdefault(key, [None, 0, []]), value)
    means = [
        {key: _divided(term, own.get(key)) for key, term in sums.items()}
        for sums, own in zip(
            terms, map(state_dict_of, model.values() if names else [model]), strict=True
        )
    ]
    return {
        "model": dict(zip(names, means, strict=True)) if names else means[0],
        "model_names": names,
    }


def _add(term: list[Any], value: Any) -> None:
    if isinstance(value, frozen_parameters.Unchanged):
        term[2].append(value)
    elif torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()):
        wide = value.to(torch.complex128 if value.is_complex() else torch.float64)
        term[:2] = wide if term[0] is None else term[0] + wide, term[1] + 1
    elif term[0] is None:
        term[0] = value


def _divided(term: list[Any], own: Any) -> Any:
    total, count, left_out = term
    if not count:
        return left_out[0] if left_out else total
    if left_out and own is not None:  # It was still frozen in some of the files.
        whole = tensors.whole(own)
        total, count = total + whole.to(total) * len(left_out), count + len(left_out)
    return (total / count).to(getattr(own, "dtype", total.dtype))
