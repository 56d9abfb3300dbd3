"""`load_weights`: loading the weights of one file, or the mean of several, into any model."""

from __future__ import annotations

import itertools
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, Literal, NamedTuple, overload

import attrs
import torch
from toolz import dissoc
from torch import nn
from torch.optim.swa_utils import AveragedModel

from fnhooks.checkpoints.resume import history
from fnhooks.checkpoints.storage import files, folders, per_rank, shards, stores, weights
from fnhooks.checkpoints.storage.stores import Location
from fnhooks.engine import arguments
from fnhooks.engine.kinds import by_name
from fnhooks.engine.messages import describe
from fnhooks.wrappers import naming, tensors

_Key = tuple[str, str]  # A model's name, which is "" for a single model, and one of its keys.


class LeftOut(NamedTuple):
    """The keys that `load_weights(strict=False)` did not load."""

    missing_keys: list[str]  # These are in the model, and not in the file.
    unexpected_keys: list[str]  # These are in the file, and not in the model.


@overload
def load_weights(
    path: arguments.PathLike | Iterable[arguments.PathLike],
    model: Any,
    *,
    name: str | None = None,
    skip: str | Iterable[str] | None = None,
    prefix: str | None = None,
    strict: Literal[True] = True,
) -> None: ...


@overload
def load_weights(
    path: arguments.PathLike | Iterable[arguments.PathLike],
    model: Any,
    *,
    name: str | None = None,
    skip: str | Iterable[str] | None = None,
    prefix: str | None = None,
    strict: Literal[False],
) -> LeftOut: ...


@overload
def load_weights(
    path: arguments.PathLike | Iterable[arguments.PathLike],
    model: Any,
    *,
    name: str | None = None,
    skip: str | Iterable[str] | None = None,
    prefix: str | None = None,
    strict: bool,
) -> LeftOut | None: ...


def load_weights(
    path: arguments.PathLike | Iterable[arguments.PathLike],
    model: Any,
    *,
    name: str | None = None,
    skip: str | Iterable[str] | None = None,
    prefix: str | None = None,
    strict: bool = True,
) -> LeftOut | None:
    """Load the weights in a checkpoint or best file into a model.

    Args:
        path: A file, as a path or a URL. If it is a folder, its newest undamaged checkpoint is
            used. If it is a list, the mean of the files' weights is loaded, and integer buffers
            come from the first file.
        model: A module, or a mapping of names to modules. It need not be wrapped, compiled or
            sharded in the same way as the model that was saved.
        name: The model to load if the file has several, or the name of an `ema`.
        skip: A glob such as `"head.*"`, or several. Keys that match are left out of both the file
            and the model, which keeps its own values for them. In a mapping, `"critic.head.*"`
            means one model's head, and `"head.*"` that of each, unless a model is called `head`.
            A skipped weight that is tied to a loaded one is loaded too. Each rank checks its own
            model, so in a pipeline, pass `skip` only on the stages that have those layers.
        prefix: Load only this submodule of the saved model, such as `"body."`, with the prefix
            taken off its keys. For a mapping, it applies to each model.
        strict: Pass `False` to allow missing and extra layers.

    Returns:
        With `strict=False`, the keys that were not loaded, as `missing_keys` and
        `unexpected_keys`. Those that `skip` or `prefix` left out are not listed.

    Raises:
        ValueError: If the weights do not fit or are not finite, if nothing would be loaded, or if a
            glob or the prefix matches nothing. The model is then unchanged.

    Examples:
        >>> trained, fresh = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
        >>> _ = fh.fit(fh.State(trained), [0], lambda state, batch: None, fh.checkpoint("run"))
        >>> load_weights("run/checkpoint-000000001.pt", fresh)
        >>> fresh.weight.equal(trained.weight)
        True
    """
    strict = arguments.flag("strict", strict)
    selection = _Selection(name, _patterns(skip), _dotted(prefix), strict)
    matches = mean_weights(_locations(path), model, selection)
    for match in matches:
        match.load(strict)
    if strict:
        return None
    return _keys_left_out(matches)


def _patterns(skip: Any) -> list[str]:
    if skip is None:
        return []
    is_several = isinstance(skip, Iterable) and not isinstance(skip, str | bytes)
    given = skip if is_several else [skip]
    return [arguments.text("skip", pattern) for pattern in given]


def _dotted(prefix: Any) -> str:
    if prefix in (None, ""):
        return ""
    return arguments.text("prefix", prefix).removesuffix(".") + "."


def _locations(path: Any) -> list[Location]:
    is_list = isinstance(path, Iterable) and not isinstance(path, str | os.PathLike)
    given = list(path) if is_list else [path]
    if not given:
        raise ValueError(f"path must be a file or a list of at least one, got {given}")
    return [stores.location("path", entry) for entry in given]


def _keys_left_out(matches: list[Match]) -> LeftOut:
    missing = []
    unexpected = []
    for name, module, stored, skipped in matches:
        live = dissoc(weights.state_dict_of(module), *skipped)
        missing += [weights.qualified_name(name, key) for key in live if key not in stored]
        unexpected += [weights.qualified_name(name, key) for key in stored if key not in live]
    return LeftOut(missing, unexpected)


class _Selection(NamedTuple):
    """The arguments of `load_weights` that say what to take from each file."""

    name: str | None = None
    patterns: Sequence[str] = ()
    prefix: str = ""  # It ends in a dot, unless it is empty.
    strict: bool = True


_EVERYTHING = _Selection()


class Match(NamedTuple):
    """One model, with what is to be loaded into it."""

    name: str
    model: Any
    stored: Any  # The file's `state_dict`, without the skipped keys.
    skipped: Collection[str]

    def load(self, strict: bool) -> None:
        if isinstance(self.model, nn.Module) or not self.skipped:
            weights.load(self.model, self.stored, strict and not self.skipped)
        else:  # Another object may need all its keys, so it gets its own values back.
            weights.load(self.model, weights.state_dict_of(self.model) | self.stored)


# Reading files, and taking their mean


def mean_weights(
    paths: Sequence[Location],
    model: Any,
    selection: _Selection = _EVERYTHING,
    first_content: dict[str, Any] | None = None,
) -> list[Match]:
    """Each model with its mean weights in these files, which are read one at a time.

    A caller that has read the first file already passes its content.
    """
    contents: Iterable[tuple[Location, dict[str, Any]]] = map(_read, paths)
    if first_content:
        contents = itertools.chain([(paths[0], first_content)], map(_read, paths[1:]))
    matches_by_file = (_checked_matches(*content, model, selection) for content in contents)
    return next(matches_by_file) if len(paths) == 1 else _mean_over_files(matches_by_file)


def _read(place: Location) -> tuple[Location, dict[str, Any]]:
    """The file that a file's or a folder's name stands for, and its content."""
    if place.is_file():
        return place, files.read_on_all_ranks(place)
    newest_first = list(reversed(folders.checkpoints(place).values()))
    if not newest_first:
        raise FileNotFoundError(
            "path must be a checkpoint or best file, or a folder with checkpoints, got "
            f"{str(place)!r}. Name a best file in full, as in 'run/best-val_loss.pt'"
        )
    return history.read_first_usable(newest_first, lambda saved: not saved.get("non_finite"))


def _mean_over_files(matches_by_file: Iterable[list[Match]]) -> list[Match]:
    """The same models, each with the mean of what the files hold for it."""
    means: dict[str, dict[str, _RunningMean]] = defaultdict(lambda: defaultdict(_RunningMean))
    for matches in matches_by_file:
        for match in matches:
            for key, value in shards.read_and_place(dict(match.stored)).items():
                means[match.name][key].add(value)

    averaged = []
    for match in matches:
        live = weights.state_dict_of(match.model)
        stored = {key: mean.result(live.get(key)) for key, mean in means[match.name].items()}
        averaged.append(match._replace(stored=stored))
    return averaged


@attrs.define
class _RunningMean:
    """The mean over files of one entry of a `state_dict`, summed in double precision."""

    total: Any = None  # For a value that cannot be averaged, this is the first file's value.
    count: int = 0
    # One placeholder for each file that left the parameter out, because it was frozen.
    omitted: list[weights.Unchanged] = attrs.Factory(list)

    def add(self, value: Any) -> None:
        if isinstance(value, weights.Unchanged):
            self.omitted.append(value)
        elif torch.is_tensor(value) and (value.is_floating_point() or value.is_complex()):
            double = value.to(torch.complex128 if value.is_complex() else torch.float64)
            self.total = double if self.total is None else self.total + double
            self.count += 1
        elif self.total is None:
            self.total = value

    def result(self, live: Any) -> Any:
        """The mean, in the dtype of `live`, which is the model's tensor or None."""
        if self.count == 0:
            return self.omitted[0] if self.omitted else self.total
        total = self.total
        count = self.count
        if self.omitted and live is not None:
            # The parameter was still frozen in some of the files. There it had the live value.
            total = total + tensors.gather_full(live).to(total) * len(self.omitted)
            count += len(self.omitted)
        return (total / count).to(getattr(live, "dtype", total.dtype))


# Choosing a file's weights for each model


def _checked_matches(
    path: Location, saved: dict[str, Any], model: Any, selection: _Selection
) -> list[Match]:
    """Pair each model with its part of the file, after checking that all the weights fit."""
    models = by_name(dict(model) if isinstance(model, Mapping) else model)
    stored = _pick_weights(per_rank.with_rank_weights(saved, path), path, model, selection.name)
    if selection.prefix:
        stored = {name: _submodule(value, selection.prefix) for name, value in stored.items()}
        if not any(stored.values()):
            raise ValueError(
                f"prefix must begin a key of {path}, got {selection.prefix!r}. To choose among "
                "several models, use name="
            )

    live = _keys(weights.state_dict_of(models))
    offered = _keys(stored)
    keys = live | offered
    skipped = {key for pattern in selection.patterns for key in _matching(pattern, keys)}
    # A model that is skipped as a whole may be missing on either side.
    optional = {name for name, _ in skipped} - {name for name, _ in keys - skipped}
    matches = [
        _match(name, member, stored.get(name, {}), skipped) for name, member in models.items()
    ]
    try:
        weights.check_same_names(stored.keys() - optional, models.keys() - optional, "model")
        for match in matches:
            weights.check_fit(match.model, match.stored, selection.strict, match.skipped)
    except ValueError as error:
        raise ValueError(
            f"{path} is sound but does not fit the model: {error}. To leave layers out, give "
            "load_weights a glob such as skip='head.*'"
        ) from None

    if live and (live & offered) <= skipped:
        raise ValueError(
            f"nothing would be loaded from {path}: it offers {_some_of(offered)}, and the model "
            f"has {_some_of(live)}. Load into the module that was saved, or use prefix="
        )
    _check_finite(path, saved, matches, selection.name)
    return matches


def _pick_weights(
    saved: dict[str, Any], path: Location, model: Any, name: str | None
) -> dict[str, Any]:
    """The `state_dict` of each saved model by its name, or only that of `name`, under ""."""
    if name in (None, saved.get("source")):  # A best file names the model that it holds.
        return weights.stored_by_name(saved, "model")

    state_dicts = dict(saved.get("extras", {}))
    if saved["model_names"]:
        state_dicts.update(saved["model"])
    if name not in state_dicts:
        raise ValueError(f"name must be one of {list(state_dicts)} in {path}, got {name!r}")

    state_dict = state_dicts[name]
    if "n_averaged" in state_dict and not isinstance(model, AveragedModel):
        # An EMA goes into a plain model: "module.fc.bias" becomes "fc.bias", and the EMA's own
        # keys, such as "n_averaged", have no dot and are dropped.
        state_dict = {
            key.removeprefix("module."): value for key, value in state_dict.items() if "." in key
        }
    return {"": state_dict}


def _submodule(state_dict: Any, prefix: str) -> Any:
    """The `state_dict` that the submodule at `prefix` would have had."""
    items = {
        key.removeprefix(prefix): value
        for key, value in state_dict.items()
        if key.startswith(prefix)
    }
    versions = {
        path[len(prefix) :]: version
        for path, version in naming.module_versions(state_dict).items()
        if f"{path}.".startswith(prefix)
    }
    return naming.with_module_versions(items, versions)


def _keys(state_dicts: Mapping[str, Any]) -> set[_Key]:
    return {(name, key) for name, state_dict in state_dicts.items() for key in state_dict}


def _some_of(keys: set[_Key]) -> str:
    return describe([weights.qualified_name(*key) for key in sorted(keys)])


def _matching(pattern: str, keys: set[_Key]) -> list[_Key]:
    """The keys that match with their model's name, or else those that match without it."""
    matching = [key for key in keys if fnmatchcase(weights.qualified_name(*key), pattern)]
    if not matching:
        matching = [(name, key) for name, key in keys if fnmatchcase(key, pattern)]
    if not matching:
        raise ValueError(
            "skip must match a key of the model, or of the file with the prefix taken off, got "
            f"{pattern!r}; the keys are {_some_of(keys)}"
        )
    return matching


def _match(name: str, model: Any, stored: Any, skipped: set[_Key]) -> Match:
    own_skipped = {key for owner, key in skipped if owner == name}
    if own_skipped:
        kept = {key: value for key, value in stored.items() if key not in own_skipped}
        stored = naming.with_module_versions(kept, naming.module_versions(stored))
    return Match(name, model, stored, own_skipped)


def _check_finite(
    path: Location, saved: dict[str, Any], matches: list[Match], name: str | None
) -> None:
    """Refuse a model that the file lists as wrecked, and parameters with NaN or `+inf`.

    A buffer may hold any value on purpose, and a parameter may be a mask of `-inf`.
    """
    for match in matches:
        wrecked = [
            key for owner, key in saved.get("non_finite", ()) if owner == (name or match.name)
        ]
        if isinstance(match.model, nn.Module):
            for key, _ in naming.named_parameters(match.model):
                value = match.stored.get(key)
                is_suspect = torch.is_tensor(value) and not tensors.all_finite([value])
                if is_suspect and not (value.real < torch.inf).all():
                    wrecked.append(key)
        if wrecked:
            raise ValueError(
                f"the weights in {path} are not finite, in {describe(wrecked)}. Load an earlier "
                "file, or read this one with torch.load to inspect it"
            )
