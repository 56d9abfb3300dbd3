"""`load_weights`: loading the weights of one file, or the mean of several, into any model."""

from __future__ import annotations

import fnmatch
import glob
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
from fnhooks.wrappers import naming, tensors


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
    selection = Selection.from_arguments(skip, prefix)
    paths = _locations(path)
    matches_by_file = (
        selection.matches(_pick_weights(saved, file, model, name), model, file, strict)
        for file, saved in map(_read, paths)
    )
    matches = next(matches_by_file) if len(paths) == 1 else _mean_over_files(matches_by_file)
    for match in matches:
        match.load(strict)
    if strict:
        return None
    return _keys_left_out(matches)


def _locations(path: Any) -> list[Location]:
    is_list = isinstance(path, Iterable) and not isinstance(path, str | os.PathLike)
    given = list(path) if is_list else [path]
    if not given:
        raise ValueError(f"path must be a file or a list of at least one, got {given}")
    return [stores.location("path", entry) for entry in given]


def _read(place: Location) -> tuple[Location, dict[str, Any]]:
    """The file that a file's or a folder's name stands for, and its content."""
    if place.is_file():
        return place, files.read_on_all_ranks(place)
    return _read_newest_checkpoint(place)


def _read_newest_checkpoint(folder: Location) -> tuple[Location, dict[str, Any]]:
    def is_finite(saved: dict[str, Any]) -> bool:
        return not saved.get("non_finite")

    newest_first = list(reversed(folders.checkpoints(folder).values()))
    if newest_first:
        return history.read_first_usable(newest_first, is_finite)

    message = (
        f"path must be a checkpoint or best file, or a folder with checkpoints, got {str(folder)!r}"
    )
    other_files = [name for name in stores.list_names(folder) if name.endswith(".pt")]
    if other_files:
        message += f", which holds {other_files}"
    raise FileNotFoundError(message)


def _pick_weights(
    saved: dict[str, Any], path: Location, model: Any, name: str | None
) -> dict[str, Any]:
    """The file's content, with the weights that `name` picks under "model"."""
    saved = per_rank.with_rank_weights(saved, path)
    if name is None or name == saved.get("source"):  # A best file names the model that it holds.
        return saved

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
    non_finite = [("", key) for owner, key in saved.get("non_finite", ()) if owner == name]
    return {"model": state_dict, "model_names": None, "non_finite": non_finite}


def _keys_left_out(matches: list[Match]) -> LeftOut:
    left_out = LeftOut(missing_keys=[], unexpected_keys=[])
    for name, module, stored, skipped in matches:
        live = dissoc(weights.state_dict_of(module), *skipped)
        for key in live:
            if key not in stored:
                left_out.missing_keys.append(weights.qualified_name(name, key))
        for key in stored:
            if key not in live:
                left_out.unexpected_keys.append(weights.qualified_name(name, key))
    return left_out


def mean_weights(paths: Sequence[Location], saved: dict[str, Any], model: Any) -> list[Match]:
    """Each model with its mean weights in these files. `saved` is the first file's content.

    The others are read one at a time, to save memory.
    """
    others = (per_rank.with_rank_weights(files.read_on_all_ranks(path), path) for path in paths[1:])
    contents = itertools.chain([saved], others)
    matches_by_file = (
        Selection().matches(content, model, path, strict=True)
        for path, content in zip(paths, contents, strict=True)
    )
    return next(matches_by_file) if len(paths) == 1 else _mean_over_files(matches_by_file)


def _mean_over_files(matches_by_file: Iterable[list[Match]]) -> list[Match]:
    """The same models, each with the mean of what the files hold for it."""
    means: dict[str, dict[str, _RunningMean]] = defaultdict(lambda: defaultdict(_RunningMean))
    matches: list[Match] = []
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


_MAX_KEYS_SHOWN = 8

_Key = tuple[str, str]  # A model's name, which is "" for a single model, and one of its keys.


class Match(NamedTuple):
    """One model, with what is to be loaded into it."""

    name: str
    model: Any
    stored: Any  # The file's `state_dict`, without the skipped keys.
    skipped: frozenset[str] = frozenset()

    def not_finite(self, listed: set[_Key]) -> list[str]:
        """The keys of parameters with NaN or `+inf`, and those that the checkpoint has `listed`.

        A buffer may hold any value on purpose, and a parameter may be a mask of `-inf`.
        """
        keys = [key for name, key in listed if name == self.name and key in self.stored]
        if isinstance(self.model, nn.Module):
            for key, _ in naming.named_parameters(self.model):
                value = self.stored.get(key)
                is_suspect = torch.is_tensor(value) and not tensors.all_finite([value])
                if is_suspect and not (value.real < torch.inf).all():
                    keys.append(key)
        return keys

    def load(self, strict: bool) -> None:
        if isinstance(self.model, nn.Module) or not self.skipped:
            weights.load(self.model, self.stored, strict and not self.skipped)
            return
        # Another object may need all its keys, so it gets its own values back.
        live = weights.state_dict_of(self.model)
        kept = {key: value for key, value in live.items() if key in self.skipped}
        weights.load(self.model, kept | self.stored)


@attrs.frozen
class Selection:
    patterns: tuple[str, ...] = ()
    prefix: str = ""  # It ends in a dot, unless it is empty.

    @classmethod
    def from_arguments(cls, skip: Any, prefix: Any) -> Selection:
        if skip is None:
            skip = []
        is_several = isinstance(skip, Iterable) and not isinstance(skip, str | bytes)
        given = skip if is_several else [skip]
        patterns = tuple(arguments.text("skip", pattern) for pattern in given)
        if prefix is None or prefix == "":
            return cls(patterns)
        return cls(patterns, arguments.text("prefix", prefix).removesuffix(".") + ".")

    def matches(self, saved: dict[str, Any], model: Any, path: object, strict: bool) -> list[Match]:
        """Pair each model with its part of the file, after checking that all the weights fit."""
        models = by_name(dict(model) if isinstance(model, Mapping) else model)
        stored = weights.stored_by_name(saved, "model")
        if self.prefix:
            stored = self._under_prefix(stored, models, path)
        skipped = self._skipped_keys(stored, models, path) if self.patterns else set()

        matches = []
        try:
            matches = _paired(stored, models, skipped)
            for match in matches:
                weights.check_fit(match.model, match.stored, strict, match.skipped)
        except ValueError as error:
            reason = f"{error}{self._remedy(matches)}"
            raise ValueError(f"{path} is sound but does not fit the model: {reason}") from None
        _check_loads_something(matches, path)
        listed = {
            (name, key.removeprefix(self.prefix)) for name, key in saved.get("non_finite", ())
        }
        if wrecked := [(match.name, key) for match in matches for key in match.not_finite(listed)]:
            raise ValueError(
                f"the weights in {path} are not finite, in {_summary(wrecked)}. Load an earlier "
                "file, or read this one with torch.load to inspect it"
            )
        return matches

    def _under_prefix(
        self, stored: dict[str, Any], models: Mapping[str, Any], path: object
    ) -> dict[str, Any]:
        if "" in models and "" not in stored:  # The prefix begins with the name of a saved model.
            name, _, rest = self.prefix.partition(".")
            parts = {"": _submodule(stored.get(name, {}), rest)}
        else:
            parts = {name: _submodule(value, self.prefix) for name, value in stored.items()}
        if not any(parts.values()):
            raise ValueError(
                f"prefix must begin a key of {path}, got {self.prefix!r}; "
                f"its keys are {_summary(_keys(stored))}"
            )
        return parts

    def _skipped_keys(
        self, stored: dict[str, Any], models: Mapping[str, Any], path: object
    ) -> set[_Key]:
        keys = _keys(weights.state_dict_of(models)) + _keys(stored)
        skipped = set()
        for pattern in self.patterns:
            matching = self._matching(pattern, keys)
            if not matching:
                raise ValueError(
                    f"skip must match a key of the model or of {path}, got {pattern!r}; "
                    f"the keys are {_summary(keys)}"
                )
            skipped.update(matching)
        return skipped

    def _matching(self, pattern: str, keys: list[_Key]) -> list[_Key]:
        """The keys that match, in the first way of spelling them in which any does."""
        spellings = ["{key}", "{prefix}{key}"]
        if any(name for name, _ in keys):
            spellings = ["{name}.{key}", "{name}.{prefix}{key}", *spellings]
        for spelling in spellings:
            matching = []
            for name, key in keys:
                text = spelling.format(name=name, prefix=self.prefix, key=key)
                if fnmatch.fnmatchcase(text, pattern):
                    matching.append((name, key))
            if matching:
                return matching
        return []

    def _remedy(self, matches: list[Match]) -> str:
        """How to leave out the tensors of another shape, if there are any."""
        patterns = [
            glob.escape(weights.qualified_name(match.name, key))
            for match in matches
            for key in weights.keys_of_another_shape(match.model, match.stored)
        ]
        if not patterns:
            return ""
        if len(patterns) > _MAX_KEYS_SHOWN:
            return ". To leave out layers of another shape, give load_weights a glob as skip="
        return f". To leave those out, give load_weights skip={[*self.patterns, *patterns]}"


def _check_loads_something(matches: list[Match], path: object) -> None:
    live = _keys({match.name: weights.state_dict_of(match.model) for match in matches})
    stored = _keys({match.name: match.stored for match in matches})
    if live and set(live).isdisjoint(stored):
        raise ValueError(
            f"nothing would be loaded from {path}: it offers [{_summary(stored)}], and the model "
            f"has [{_summary(live)}]. Load into the module that was saved, or use prefix="
        )


def _paired(stored: dict[str, Any], models: Mapping[str, Any], skipped: set[_Key]) -> list[Match]:
    """A match for each model. One that is skipped as a whole may be missing on either side."""
    stored = dict(stored)
    for name in {name for name, _ in skipped if name}:
        if name not in models:
            if _is_all_skipped(name, stored[name], skipped):
                del stored[name]
        elif _is_all_skipped(name, weights.state_dict_of(models[name]), skipped):
            stored.setdefault(name, {})
    weights.check_same_names(stored, models, "model")

    matches = []
    for name, model in models.items():
        own_skipped = frozenset(key for owner, key in skipped if owner == name)
        matches.append(Match(name, model, _without(stored[name], own_skipped), own_skipped))
    return matches


def _is_all_skipped(name: str, state_dict: Any, skipped: set[_Key]) -> bool:
    return all((name, key) in skipped for key in state_dict)


def _without(state_dict: Any, keys: frozenset[str]) -> Any:
    if not keys:
        return state_dict
    kept = {key: value for key, value in state_dict.items() if key not in keys}
    return naming.with_module_versions(kept, naming.module_versions(state_dict))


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


def _keys(state_dicts: Mapping[str, Any]) -> list[_Key]:
    return [(name, key) for name, state_dict in state_dicts.items() for key in state_dict]


def _summary(keys: list[_Key]) -> str:
    """The keys by their first parts, such as `body.*, head.*`."""
    globs = []
    for name, key in keys:
        first_part, dot, _ = key.partition(".")
        globs.append(weights.qualified_name(name, f"{first_part}.*" if dot else key))
    distinct = list(dict.fromkeys(globs))
    if len(distinct) > _MAX_KEYS_SHOWN:
        distinct = [*distinct[:_MAX_KEYS_SHOWN], "..."]
    return ", ".join(distinct)
