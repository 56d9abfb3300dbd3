"""The frozen parameters that a file leaves out, and the fingerprints that stand for them."""

from __future__ import annotations

import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from fnhooks.base import fingerprints
from fnhooks.base.kinds import named
from fnhooks.state import State
from fnhooks.wrappers import naming, tensors


class Unchanged(NamedTuple):
    """Stands for a parameter that the script's own model has."""

    checksum: int
    shape: list[int]


# By parameter: a quick checksum that shows whether it has changed, and the one that files store.
_known = WeakIdKeyDictionary()


def checksum(parameter: Any) -> int:
    """It is computed once, while the parameter stays as it is. All ranks must call it."""
    quick = tensors.checksum(tensors.local(parameter.detach()))  # `.data` leaves no other trace.
    known_quick, stored = _known.get(parameter, (None, 0))  # type: ignore[no-untyped-call]
    if tensors.on_any_holder(known_quick != quick, parameter):
        stored = zlib.crc32(fingerprints.bytes_of(tensors.whole(parameter)))
        _known[parameter] = (quick, stored)
    return int(stored)


def _frozen(model: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(model, nn.Module):
        return
    for key, parameter in naming.named_parameters(model, remove_duplicate=False):
        if not (parameter.requires_grad or parameter.is_meta or nn.parameter.is_lazy(parameter)):
            yield key, parameter


Checksums = dict[str, set[int]]  # By a frozen parameter's name, its checksums as the run began.


def checksums_of(state: State) -> Checksums:
    base: Checksums = {}
    for model in named(state.model).values():
        for key, parameter in _frozen(model):
            base.setdefault(key, set()).add(checksum(parameter))
    return base


def omit_unchanged(
    content: dict[str, Any], live: Mapping[str, Mapping[str, Any]], base: Checksums
) -> None:
    """Move the unchanged parameters from a file's content to its listing `base`.

    `live` has the modules of the fields `model` and `extras`, by name. An EMA's copies count too.
    """
    listing = []
    for field, modules in live.items():
        for name, module in modules.items():
            for key, parameter in _frozen(module):
                known = base.get(key if field == "model" else key.removeprefix("module."), ())
                candidate = known and key in _weights(content, field, name)
                if candidate and (found := checksum(parameter)) in known:
                    listing.append((field, name, key, found, list(parameter.shape)))
    for field, name, key, *_ in listing:
        del _weights(content, field, name)[key]
    if listing:
        content["base"] = listing


def changed_since(saved: dict[str, Any], models: Mapping[str, nn.Module]) -> str | None:
    """A parameter that the file left out and that has changed since. All ranks must call it."""
    live = {
        ("model", name, key): parameter
        for name, model in models.items()
        for key, parameter in naming.named_parameters(model, remove_duplicate=False)
    }
    left_out = ((tuple(entry[:3]), entry[3]) for entry in saved.get("base", ()))
    return next((at[2] for at, then in left_out if at in live and checksum(live[at]) != then), None)


def add_placeholders(saved: dict[str, Any]) -> None:
    for field, name, key, *fingerprint in saved.get("base", ()):
        _weights(saved, field, name)[key] = Unchanged(*fingerprint)


def _weights(content: dict[str, Any], field: str, name: str) -> Any:
    single = field == "model" and content["model_names"] is None
    return content[field] if single else content[field][name]
