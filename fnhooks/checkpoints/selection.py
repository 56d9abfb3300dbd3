"""Which weights of a file `load_weights` puts into which model, given its `skip` and `prefix`."""

from __future__ import annotations

import fnmatch
import glob
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import attrs
from torch import nn

from fnhooks.checkpoints.storage import weights
from fnhooks.engine import arguments
from fnhooks.engine.kinds import by_name
from fnhooks.wrappers import naming

_MAX_KEYS_SHOWN = 8

_Key = tuple[str, str]  # A model's name, which is "" for a single model, and one of its keys.


class Match(NamedTuple):
    """One model, with what is to be loaded into it."""

    name: str
    model: Any
    stored: Any  # The file's `state_dict`, without the skipped keys.
    skipped: frozenset[str] = frozenset()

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
        stored = saved["model"] if saved["model_names"] else {"": saved["model"]}
        stored = {name: value for name, value in stored.items() if value is not None}
        if self.prefix:
            stored = self._under_prefix(stored, models, path)
        skipped = self._skipped_keys(stored, models, path) if self.patterns else set()

        try:
            matches = _paired(stored, models, skipped)
        except ValueError as error:
            raise weights.misfit_error(path, error) from None
        try:
            for match in matches:
                weights.check_fit(match.model, match.stored, strict, match.skipped)
        except ValueError as error:
            raise weights.misfit_error(path, f"{error}{self._remedy(matches)}") from None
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
            return ". To leave out layers of another shape, give skip= a glob for their keys"
        return f". To leave out what has another shape, pass skip={[*self.patterns, *patterns]}"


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
