"""The extras that the data uses. A replay of an epoch begins with them as they were then."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from toolz import valfilter
from torch import nn
from torch.utils.data import DataLoader

from fnhooks.engine import kinds
from fnhooks.engine.kinds import is_generator
from fnhooks.extras import namespaces, stateful
from fnhooks.extras.namespace_loading import NamespaceLoader

# Of an extra whose state is copied at the start of each pass in case the data uses it. One that the
# data is seen to use is copied whatever its size.
_MAX_EXTRA_BYTES = 2**21
_NOTES_KEY = "fnhooks:namespaces"  # Among the copied extras.


class UsedExtras:
    """The extras that the data uses. A replay of an epoch begins with them as they were then.

    The two sets of ids are those that `DataParts` has under these names.
    """

    def __init__(
        self, extras: Mapping[str, Any], used_ids: set[int], ids_in_use: set[int], is_saved: bool
    ) -> None:
        self._ids_in_use = ids_in_use

        def may_use(extra: Any) -> bool:
            if id(extra) in used_ids and not isinstance(extra, nn.Module | DataLoader):
                return True
            if namespaces.is_namespace(extra) and not is_saved:
                return self._is_seen_to_use(extra)
            # The search may miss a use, so an extra that is a generator or a namespace counts too.
            return stateful.is_generator_or_namespace(extra)

        self._extras: dict[str, Any] = valfilter(may_use, extras)
        self.generators = [extra for extra in self._extras.values() if is_generator(extra)]
        self.origins = namespaces.Origins()  # A run that saves puts its own here.
        if not is_saved:
            self.origins.add(self._extras)

    def _is_seen_to_use(self, extra: Any) -> bool:
        held = [value for _, value in namespaces.walk_extras({"": extra})]
        return not self._ids_in_use.isdisjoint(map(id, [extra, *held]))

    def copy(self, include_large: bool = True) -> dict[str, Any]:
        """A copy of the state of each extra that the data uses, or that is small and it may use."""
        states = stateful.states_of(self._extras, stateful.state_of)
        copies = {}
        for name, state in states.items():
            if any(map(nn.parameter.is_lazy, kinds.parts(state))):
                continue  # A lazy module has nothing to copy before its first forward pass.
            is_small = kinds.estimate_bytes(state, _MAX_EXTRA_BYTES) <= _MAX_EXTRA_BYTES
            if is_small or (include_large and self._is_seen_to_use(self._extras[name])):
                copies[name] = stateful.deep_copy(state)
            else:
                del self._extras[name]
        notes = self.origins.notes_on(self._extras)
        if notes.kinds:
            copies[_NOTES_KEY] = notes._asdict()
        return copies

    def load(self, states: dict[str, Any]) -> None:
        stored = states.get(_NOTES_KEY)
        notes = namespaces.Notes(**stored) if stored else namespaces.Notes({}, {}, {}, {})
        loader = NamespaceLoader(self.origins, notes, fills_new_objects=True)
        for name, extra in self._extras.items():
            if name not in states:
                continue
            state = stateful.deep_copy(states[name])
            if namespaces.is_namespace(extra) and (name,) in notes.kinds:
                loader.load(name, extra, state)
            else:
                stateful.load(extra, state)
