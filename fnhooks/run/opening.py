"""Opening a run's hooks, and closing them on every way out."""

from __future__ import annotations

import time
from collections.abc import Sequence

from toolz import groupby

from fnhooks.base import ranks
from fnhooks.base.messages import describe, warn
from fnhooks.run.layers import Layer, LayerScope
from fnhooks.run.runtime import NO_BATCH, Callbacks, Runtime
from fnhooks.run.scope import Scope
from fnhooks.state import Hook
from fnhooks.tree.conditions import Counted, count_key, uncounted
from fnhooks.tree.plan import Branch, Event, Position, under_way
from fnhooks.tree.spec import no_op, spec_of
from fnhooks.tree.triggers import HookGroup, Placement, Placements, placements, plan_of


def open_all(run: Runtime, hook: Hook, layers: Sequence[Layer], world: ranks.World) -> None:
    """Become this thread's current run, meet the other ranks, open the hook and plan it."""
    token, among, exits = under_way.set(Scope(run)), ranks.among(world), run.callbacks.exits
    exits.append(lambda *_: under_way.reset(token))
    among.__enter__()
    # No rank may leave while another still saves: torchrun would end that one too.
    exits += [among.__exit__, lambda kind, *_: kind or ranks.gather(None, "closing")]
    for layer in layers:
        layer(LayerScope(run))
    opened = _Opened(run)
    opened.open(list(placements(hook)))
    run.tree = opened.plan(hook)
    for branch in run.tree.branches():
        for atom in branch.keys:
            beneath = next(iter(branch.positions()), "")
            branch.keys[atom] = run.claim_numbered(atom.memory_key(str(beneath).split("(")[0]))
    counts = [
        a.of for branch in run.tree.branches() for a in branch.atoms if isinstance(a, Counted)
    ]
    for name in [*counts, *(position.declared.of for position in run.tree.positions())]:
        if name and count_key(name) not in run.owners:
            raise uncounted(name)
    for position in run.tree.positions():
        if position.main_only:
            position.call = ranks.alone()(position.call) if ranks.is_main() else no_op
        for wrap, _ in run.callbacks.wrappers:
            position.call = wrap(str(position), position.call)


def _identity(hook: Hook) -> object:
    return spec_of(hook).key or id(hook)


class _Opened:
    """Each resource is opened once, however often it stands in the tree."""

    def __init__(self, run: Runtime) -> None:
        self.run = run
        self.yielded: dict[object, Hook] = {}
        self.on_all_ranks: set[object] = set()

    def open(self, found: list[Placement]) -> None:
        Scope(self.run).shared(Placements).extend(found)
        for place in found:  # Every key first, so that a clash is refused before anything opens.
            if (hook := spec_of(place.hook)).key:
                self.run.claim(hook.key, hook.meaning or hook, hook)
        for identity, places in groupby(lambda place: _identity(place.hook), found).items():
            hook, everywhere = spec_of(places[0].hook), not all(p.main_only for p in places)
            if everywhere and hook.together and hook.open:
                self.on_all_ranks.add(identity)
            if not hook.open:
                _check_periods(places)
            elif identity not in self.yielded and (everywhere or ranks.is_main()):
                self.yielded[identity] = inner = Scope(self.run, places)._open(hook.open)
                if _is_tree(inner):
                    self.open([deeper for p in places for deeper in placements(inner, *p[1:])])

    def plan(self, hook: Hook, main_only: bool = False) -> Branch:
        return plan_of(hook, self._node, main_only)

    def _node(self, hook: Hook, main_only: bool) -> Branch | Position:
        main_only = main_only and _identity(hook) not in self.on_all_ranks
        position, inner = Position(hook, main_only), self.yielded.get(_identity(hook))
        if inner is None or not _is_tree(inner):
            position.call = inner or position.call
            return position
        position.call = no_op  # It stays for what it has declared to the other ranks.
        outer = [position] if position.may_differ or position.together else []
        return Branch(None, [*outer, self.plan(inner, main_only)], main_only)


def _is_tree(hook: Hook) -> bool:
    said = spec_of(hook)
    return isinstance(hook, HookGroup) or bool(said.open or said.key or said.together)


def _check_periods(places: list[Placement]) -> None:
    hook = spec_of(places[0].hook)
    periods = [p.triggers for p in places if all(t.moments & Event.STEP for t in p.triggers)]
    if hook.key and not hook.meaning and any(period != periods[0] for period in periods):
        warn(
            f"{describe(hook)} stands under different triggers, and both count in the memory "
            f"{hook.key!r}. Give one a name= of its own, or join the triggers with |"
        )


def close_all(run: Runtime, error: BaseException | None) -> None:
    """Close all in reverse order. No failure skips the rest or hides an earlier one."""
    original = error
    while exits := run.callbacks.exits or run.callbacks.last_exits:
        raised = (None,) * 3 if error is None else (type(error), error, error.__traceback__)
        try:
            exits.pop()(*raised)
        except BaseException as failure:
            if error is None:
                error = failure
            elif failure is not error:
                error.add_note(f"fnhooks: closing failed too, with {failure!r}")
    # Break the cycles through the hooks, which would hold the model until a collection.
    run.callbacks.wrappers.clear()
    run.shared.clear()
    run.feed, run.held, run.clock.read = None, NO_BATCH, time.perf_counter
    run.tree, run.callbacks = Branch(None, [], main_only=False), Callbacks()
    if error is not None and original is None:
        raise error
