"""Opening the hooks of a run, and building the tree that executes them.

A managed hook, such as `checkpoint`, is opened once for each run and yields the hook to call. That
may be a group of hooks, with further managed ones in it.
"""

from __future__ import annotations

from toolz import groupby

from fnhooks.engine import ranks
from fnhooks.engine.conditions import OnCount, missing_count
from fnhooks.engine.events import Event
from fnhooks.engine.messages import describe, logger, warn
from fnhooks.engine.plan import GroupNode, HookNode, Node
from fnhooks.engine.runtime import Runtime
from fnhooks.engine.scope import Scope
from fnhooks.engine.spec import identity, no_op, spec_of
from fnhooks.engine.triggers import (
    HookGroup,
    HookPath,
    as_group,
    hook_paths,
    paths_within,
    wrapped_hook,
)
from fnhooks.engine.wrapping import WrapperNode, called_nodes
from fnhooks.state import Hook, count_key


def open_hooks(run: Runtime, hook: Hook) -> None:
    """Open the managed hooks within `hook`, and set `run.tree`."""
    opener = _Opener(run)
    opener.open(list(hook_paths(hook)))
    run.tree = as_group(hook).to_node(opener.make_node)
    _claim_wrapped_keys(run)
    _claim_trigger_keys(run)
    _check_counts(run)
    for node in run.tree.hook_nodes():
        if node.main_only:
            node.call = _on_rank_0(node.call) if ranks.is_main() else no_op
    for node in called_nodes(run.tree):
        for wrap in run.callbacks.hook_wrappers:
            node.call = wrap(str(node), node.call)


def _on_rank_0(hook: Hook) -> Hook:
    alone = ranks.alone()(hook)
    return ranks.slow_work()(alone) if ranks.world().link else alone


class _Opener:
    """Opens each managed hook once, in however many places of the tree it stands."""

    def __init__(self, run: Runtime) -> None:
        self.run = run
        # Both go by a hook's `identity`.
        self.yielded: dict[object, Hook] = {}
        self.open_on_all_ranks: set[object] = set()

    def open(self, paths: list[HookPath]) -> None:
        self.run.hook_paths.extend(paths)
        paths = [path for path in paths if not _may_share_its_key(path)]
        for path in paths:  # All keys first, so that a clash is refused before anything opens.
            spec = spec_of(path.hook)
            if spec.key:
                self.run.claim(spec.key, spec.key_content or spec, spec)
        for same_hook in groupby(lambda path: identity(path.hook), paths).values():
            if spec_of(same_hook[0].hook).open:
                self._open_managed(same_hook)
            else:
                _warn_if_triggers_differ(same_hook)

    def _open_managed(self, paths: list[HookPath]) -> None:
        hook = paths[0].hook
        main_only = all(path.main_only for path in paths)
        if spec_of(hook).together and not main_only:
            self.open_on_all_ranks.add(identity(hook))
        if identity(hook) in self.yielded or (main_only and not ranks.is_main()):
            return
        inner = Scope(self.run, hook, main_only)._open()
        self.yielded[identity(hook)] = inner
        if _needs_own_nodes(inner):
            inner_paths: list[HookPath] = []
            for path in paths:
                inner_paths += paths_within(path._replace(hook=inner))
            self.open(inner_paths)

    def make_node(self, hook: Hook, main_only: bool) -> Node:
        """The node for a single hook. For a managed one, it calls what that has yielded."""
        if wrapped := wrapped_hook(hook):
            nodes = as_group(wrapped).to_node(self.make_node, main_only)
            return WrapperNode(hook, wrapped, nodes, main_only)
        # One `log` that stands both inside and outside `main_process` needs all ranks in both.
        main_only = main_only and identity(hook) not in self.open_on_all_ranks
        node = HookNode(hook, main_only)
        inner = self.yielded.get(identity(hook)) if node.spec.open else None
        if inner is None:
            return node
        if not _needs_own_nodes(inner):
            node.call = inner
            return node
        children: list[Node] = [as_group(inner).to_node(self.make_node, main_only)]
        if node.needs_agreement or node.together:
            # Keep a no-op here, so that its together= and stops= still make the ranks agree.
            node.call = no_op
            children.insert(0, node)
        return GroupNode(None, children, main_only)


def _needs_own_nodes(hook: Hook) -> bool:
    """Whether a hook that a managed one has yielded is more than a function to call."""
    spec = spec_of(hook)
    if isinstance(hook, HookGroup) or wrapped_hook(hook):
        return True
    return bool(spec.open or spec.key or spec.together)


def _count_under_different_triggers(paths: list[HookPath]) -> bool:
    """One `early_stop` under two triggers would count the evaluations of both in one memory."""
    spec = spec_of(paths[0].hook)
    if not spec.key or spec.key_content:
        return False
    step_triggers = []
    for path in paths:
        if all(Event.STEP in trigger.possible_events for trigger in path.triggers):
            step_triggers.append(path.triggers)
    return any(triggers != step_triggers[0] for triggers in step_triggers)


def _warn_if_triggers_differ(paths: list[HookPath]) -> None:
    if _count_under_different_triggers(paths):
        spec = spec_of(paths[0].hook)
        warn(
            f"{describe(spec)} stands under different triggers, and both count in the memory "
            f"{spec.key!r}. Both uses would advance one counter, such as the patience of "
            "early_stop. Give one a name= of its own, or join the triggers with |"
        )


def _may_share_its_key(path: HookPath) -> bool:
    """A wrapper may skip its hook, or give it a memory of its own, so a shared key may be sound.

    That does not hold for a managed hook, which also works outside its calls.
    """
    return path.is_wrapped and not spec_of(path.hook).open


def _claim_wrapped_keys(run: Runtime) -> None:
    """Claim the keys that may be shared, after all others, and tell of those that are."""
    paths_by_key = groupby(lambda path: spec_of(path.hook).key, run.hook_paths)
    for key, paths in paths_by_key.items():
        specs = [spec_of(path.hook) for path in paths if _may_share_its_key(path)]
        if not key or not specs:
            continue
        has_one_owner = all(run.try_claim(key, spec.key_content or spec, spec) for spec in specs)
        is_shared = not has_one_owner or _count_under_different_triggers(paths)
        if is_shared and ranks.is_main():
            logger.warning(
                "fnhooks: %s, inside a wrapper, shares the memory %r with another hook, or with "
                "itself under another trigger. If each is to count by itself, give one a name= of "
                "its own",
                describe(specs[0]),
                key,
            )


def _claim_trigger_keys(run: Runtime) -> None:
    for group in run.tree.group_nodes():
        for atom in group.memory_keys:
            hooks = group.hook_nodes()
            first_hook = hooks[0].spec.name if hooks else ""
            description = repr([atom, *(hook.spec for hook in hooks)])
            group.memory_keys[atom] = run.claim_numbered(atom.memory_key(first_hook), description)


def _check_counts(run: Runtime) -> None:
    """Raise if a budget or an `of=` names something that no `count` counts."""
    for name in run.limits.counts:
        if not run.is_claimed(count_key(name)):
            raise missing_count(name, "max_counts")
    names: list[str] = []
    for group in run.tree.group_nodes():
        names += [atom.of for atom in group.atoms if isinstance(atom, OnCount)]
    names += [node.spec.needs_count for node in run.tree.hook_nodes() if node.spec.needs_count]
    for name in names:
        if not run.is_claimed(count_key(name)):
            raise missing_count(name)
