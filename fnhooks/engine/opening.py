"""Opening the hooks of a run, and building the tree that executes them.

A managed hook, such as `checkpoint`, is opened once for each run and yields the hook to call. That
may be a group of hooks, with further managed ones in it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fnhooks.combinators import HookGroup, OnCount, tree_of, wrapped_hook
from fnhooks.engine import ranks
from fnhooks.engine.scope import Scope
from fnhooks.engine.spec import identity, no_op, spec_of
from fnhooks.engine.tree import Event, Gate, Leaf, Node, Place, PollingLeaf
from fnhooks.state import Hook, count_key, missing_count

if TYPE_CHECKING:
    from fnhooks.loop import Run


def open_hooks(run: Run, hook: Hook) -> Gate:
    """Open the managed hooks within `hook`, and return the tree to execute."""
    tree = _Opener(run).tree_of(hook, Place())
    _claim_trigger_keys(run, tree)
    _check_counts(run, tree)
    leaves = tree.callers()
    slow = [leaf for leaf in leaves if leaf.together and leaf.spec.role in ("evaluates", "saves")]
    for leaf in leaves:
        if isinstance(leaf, PollingLeaf):
            leaf.slow_leaves = slow
        if leaf.place.is_skipped_on_this_rank():
            # A wrapper passes the call on, for a `log` that also stands outside `main_process`.
            leaf.call = wrapped_hook(leaf.hook) or no_op
        elif leaf.place.main_only:
            leaf.call = _on_rank_0(leaf.call)
        for wrap in run.callbacks.hook_wrappers:
            leaf.call = wrap(leaf.name, leaf.call)
    return tree


def _on_rank_0(hook: Hook) -> Hook:
    alone = ranks.alone()(hook)
    return ranks.slow_work()(alone) if ranks.world().link else alone


class _Opener:
    """Opens each managed hook once, in however many places of the tree it stands."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.yielded: dict[object, Hook] = {}  # By a managed hook's `identity`.

    def tree_of(self, hook: Hook, place: Place) -> Gate:
        # First note where each hook stands, so that a clash is refused before anything opens.
        for leaf in tree_of(hook, place).callers():
            self._register(leaf)
        return tree_of(hook, place, self._open)

    def _register(self, leaf: Leaf) -> None:
        places = self.run.places.setdefault(identity(leaf.hook), [])
        places.append(leaf.place)
        spec = leaf.spec
        if spec.key is None:
            return
        # A wrapper may skip its hook, or give it a memory of its own, so a shared key may be sound.
        # That does not hold for a managed hook, which also works outside its calls.
        if leaf.place.is_wrapped and not spec.open:
            return
        self.run.claims.claim(spec.key, spec.key_content or spec, spec)
        counts_its_calls = not spec.open and not spec.key_content
        if counts_its_calls and _have_different_triggers(places):
            raise ValueError(
                f"{leaf.name} stands under different triggers, and both uses would count in the "
                f"memory {spec.key!r}. Give one a name= of its own, or join the triggers with |"
            )

    def _open(self, hook: Hook, place: Place) -> Node:
        """The node for a single hook. For a managed one, it calls what that has yielded."""
        spec = spec_of(hook)
        if not spec.open:
            return _leaf(hook, place)
        main_only = all(other.main_only for other in self.run.places[identity(hook)])
        if spec.together:  # One `log` inside and outside `main_process` needs all ranks in both.
            place = place._replace(main_only=main_only)
        leaf = _leaf(hook, place)
        if main_only and not ranks.is_main():
            return leaf

        if identity(hook) not in self.yielded:
            self.yielded[identity(hook)] = Scope(self.run, hook, main_only)._open()
        inner = self.yielded[identity(hook)]
        if _is_plain_function(inner):
            leaf.call = inner
            return leaf
        children: list[Node] = [self.tree_of(inner, place)]
        if leaf.needs_agreement or leaf.together:
            leaf.call = no_op  # It stays, so that its together= and stops= make the ranks agree.
            children.insert(0, leaf)
        return Gate(None, children, place)


def _leaf(hook: Hook, place: Place) -> Leaf:
    if spec_of(hook).role == "polls" and ranks.world().size > 1 and not place.is_wrapped:
        leaf = PollingLeaf(hook, place)
        leaf.needs_agreement = True  # That says when to look again.
        return leaf
    return Leaf(hook, place)


def _is_plain_function(hook: Hook) -> bool:
    if isinstance(hook, HookGroup) or wrapped_hook(hook):
        return False
    spec = spec_of(hook)
    return not (spec.open or spec.key or spec.together)


def _have_different_triggers(places: list[Place]) -> bool:
    """Among the places that run after steps, and not only at the start or the end."""
    step_triggers = []
    for place in places:
        runs_after_steps = all(Event.STEP in trigger.possible_events for trigger in place.triggers)
        if runs_after_steps and not place.is_wrapped:
            step_triggers.append(place.triggers)
    return any(triggers != step_triggers[0] for triggers in step_triggers)


def _claim_trigger_keys(run: Run, tree: Gate) -> None:
    for gate in tree.gates():
        for atom in gate.keys:
            specs = [leaf.spec for leaf in gate.leaves()]
            key = atom.memory_key(specs[0].name if specs else "")
            gate.keys[atom] = run.claims.claim_numbered(key, description=repr([atom, *specs]))


def _check_counts(run: Run, tree: Gate) -> None:
    """Raise if a budget or an `of=` names something that no `count` counts."""
    names = list(run.limits.counts)
    for gate in tree.gates():
        names += [atom.of for atom in gate.atoms if isinstance(atom, OnCount)]
    names += [leaf.spec.needs_count for leaf in tree.leaves() if leaf.spec.needs_count]
    for name in names:
        if count_key(name) not in run.places:
            raise missing_count(name)
