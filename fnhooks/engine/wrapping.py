"""Running a hook that the user has put inside a function of their own:

    def timed(hook):
        @functools.wraps(hook)
        def wrapper(state, step):
            began = time.perf_counter()
            state, stop = hook(state, step)
            return state.record({"seconds": time.perf_counter() - began}), stop

        return wrapper

`functools.wraps` sets `wrapper.__wrapped__`. The run follows that, opens the hook, and builds its
nodes as if it stood there bare. While the wrapper is being called, `hook(state, step)` runs those
nodes. So a wrapper that only passes the call on changes nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

from fnhooks.engine import ranks
from fnhooks.engine.plan import GroupNode, HookNode, HookPass
from fnhooks.engine.spec import bound_to, spec_of
from fnhooks.state import Hook, State


class _WrapperCall(HookNode):
    """The wrapper itself, which an error must not confuse with the hook that it wraps."""

    def __str__(self) -> str:
        return f"the wrapper of {super().__str__()}"


class WrapperNode(GroupNode):
    """A wrapper, with `inner`, the nodes of the hook that it wraps."""

    def __init__(self, wrapper: Hook, wrapped: Hook, inner: GroupNode, main_only: bool) -> None:
        super().__init__(None, [inner], main_only)
        self._wrapped = wrapped
        self._inner = inner
        self.wrapper = _WrapperCall(wrapper, main_only)
        if self.skipped_on_this_rank:
            # Pass the call on, since a `log` that also stands outside `main_process` runs here too.
            self.wrapper.call = wrapped
        elif main_only:
            self.wrapper.call = ranks.alone()(self.wrapper.call)
        self.together = self.together or (spec_of(wrapper).together and not main_only)

    def update_due(self, step: int) -> None:
        super().update_due(step)
        self.due = step + 1  # Like any plain function, it is called even if its hook is not due.

    def run_step(self, hook_pass: HookPass) -> None:
        self._call_wrapper(hook_pass, self._inner.run_step)

    def run_event(self, hook_pass: HookPass, event_is_named: bool) -> None:
        if not event_is_named and hook_pass.event not in self._inner.named_events:
            return
        # A wrapper may have skipped its hook on some ranks, so only those may get past the return.
        hook_pass.needs_agreement |= self.wrapper.needs_agreement
        last_steps = {node: node.last_step for node in self._inner.hook_nodes()}
        hooks_have_run = all(step == hook_pass.step for step in last_steps.values())
        if hooks_have_run and self.wrapper.last_step == hook_pass.step:
            return

        def run_inner(hook_pass: HookPass) -> None:
            for node, last_step in last_steps.items():
                node.last_step = last_step  # A wrapper that retries calls its hook again.
            self._inner.run_event(hook_pass, event_is_named)

        self._call_wrapper(hook_pass, run_inner)

    def _call_wrapper(self, hook_pass: HookPass, run_inner: Callable[[HookPass], None]) -> None:
        call = _InnerCall(hook_pass, run_inner)
        with bound_to(self._wrapped, call):
            self.wrapper.run_step(hook_pass)


def called_nodes(tree: GroupNode) -> Iterator[HookNode]:
    """The node of each function that the run calls: the single hooks, and the wrappers too."""
    for node in tree.nodes():
        if isinstance(node, WrapperNode):
            yield node.wrapper
        elif isinstance(node, HookNode):
            yield node


class _InnerCall:
    """What `hook(state, step)` means inside the wrapper: a part of the pass that is under way."""

    def __init__(self, hook_pass: HookPass, run_inner: Callable[[HookPass], None]) -> None:
        self._pass = hook_pass
        self._run_inner = run_inner
        self._world = ranks.world()  # Under `main_process`, the wrapper runs without the others.
        self._latest_hook = hook_pass.latest_hook

    def __call__(self, state: State, step: int) -> tuple[State, bool]:
        outer = self._pass
        inner = HookPass(state, step, outer.event, outer.elapsed)
        # The nodes know when they are due only for the run's own step. At another, check them all.
        inner.due_step = outer.due_step if step == outer.step else math.inf
        outer.inner_pass = inner
        try:
            with bound_to(None, None), ranks.use_world(self._world):
                self._run_inner(inner)
        finally:
            outer.inner_pass = None
        # If no hook has run, an `every_seconds` above the wrapper must not start its interval anew.
        self._latest_hook = inner.latest_hook or self._latest_hook
        outer.latest_hook = self._latest_hook
        outer.finished_groups += inner.finished_groups
        outer.needs_agreement |= inner.needs_agreement
        return inner.result()
