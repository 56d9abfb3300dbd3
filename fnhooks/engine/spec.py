"""What a run must know of a single hook: its name, its memory key, and the resource it owns.

A plain function needs none of this. `declare`, `managed` and the built-in hooks return a
`HookSpec`, which is callable as the hook that it describes.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, TypeVar, cast

import attrs

from fnhooks.engine import arguments
from fnhooks.engine.kinds import are_equal
from fnhooks.engine.messages import describe
from fnhooks.state import Hook, State

Role: TypeAlias = Literal["evaluates", "saves", "polls"] | None
F = TypeVar("F", bound=Callable[..., Any])

# While a user's wrapper runs: the hook that it wraps, and what calling that hook does.
_binding: ContextVar[tuple[object, Hook | None]] = ContextVar(
    "fnhooks.binding", default=(None, None)
)


@contextlib.contextmanager
def bound_to(hook: object, call: Hook | None) -> Iterator[None]:
    """In the block, calling `hook` calls `call` instead. `tree.Wrapper` explains why."""
    token = _binding.set((hook, call))
    try:
        yield
    finally:
        _binding.reset(token)


def bound_call(hook: object) -> Hook | None:
    bound_hook, call = _binding.get()
    return call if bound_hook is hook else None


def remedy_for_call_by_hand() -> str:
    """What to do about a hook that needs the run, and that the user's own code has called."""
    bound_hook, _ = _binding.get()
    if bound_hook is not None:
        return (
            "A wrapper can call only the one hook that its outermost functools.wraps names, here "
            f"{describe(bound_hook)}. Build a trigger or a chain first and wrap that, or give each "
            "hook a wrapper of its own and chain those"
        )
    return (
        "Put it in the hook that you give to fit() or running(). If a function of yours calls it, "
        "decorate that function with @functools.wraps(the_hook). To call it on another thread, "
        "that function must also pass its context: "
        "pool.submit(contextvars.copy_context().run, the_hook, state, step).result()"
    )


@attrs.frozen(repr=False, slots=False)
class FactoryCall:
    """The call that built a built-in hook, such as `checkpoint("a", keep=2)`.

    It prints as it was typed. It compares by `bound_arguments`, which include the defaults.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...] = attrs.field(eq=False)
    kwargs: dict[str, Any] = attrs.field(eq=False)
    bound_arguments: dict[str, Any] = attrs.field(hash=False, eq=attrs.cmp_using(are_equal))

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def __repr__(self) -> str:
        positional = [describe(value) for value in self.args]
        named = [f"{name}={describe(value)}" for name, value in self.kwargs.items()]
        return f"{self.function.__name__}({', '.join(positional + named)})"


# It has slots, so that `functools.wraps` finds no fields to copy onto the user's wrapper.
@attrs.frozen(repr=False)
class HookSpec:
    """A hook, a sink or a step function, as a value that prints, compares and pickles.

    Attributes:
        origin: The `FactoryCall` that built it, or the user's own function.
        call: The function to call. None if it has `open` instead.
        open: For a managed hook, `open(scope)`, which yields the hook for one run.
        kind: What it is, so that a sink or a step that is passed as a hook can be refused.
        key: The key that it uses in `state.memory`. Two different hooks cannot have one key.
        together: All ranks must run it at the same steps, and it stops all or none of them.
        stops: False if it never stops a run.
        key_content: Hooks with an equal `key_content` may have one `key`, since they keep the same
            thing there. For `track_best`, that is the metric and the mode.
        role: What sets a few built-in hooks apart. After one that "evaluates" has raised, only one
            that "saves" is still run at that step. One that "polls" looks for a lasting request
            from outside, so several ranks may leave it out for a fraction of a second.
        needs_count: The name of a `count` without which it cannot work.
    """

    origin: Any
    call: Any = attrs.field(default=None, eq=False)
    open: Callable[..., Any] | None = attrs.field(default=None, eq=False)
    kind: Literal["hook", "sink", "function"] = "hook"
    key: str | None = None
    together: bool = False
    stops: bool = True
    key_content: object = None
    role: Role = None
    needs_count: str | None = None

    @property
    def name(self) -> str:
        """Its name without arguments. Checkpoints store it, in the key of `every_seconds`."""
        if isinstance(self.origin, FactoryCall):
            return self.origin.function.__name__
        # A callable object may print its fields, which may be other ones after a resume.
        return describe(self.origin).partition("(")[0]

    def __call__(self, *args: Any) -> Any:
        if call := bound_call(self):
            return call(*args)
        if self.kind == "sink":
            raise TypeError(f"{self!r} is opened and written by a run; give it to log(...)")
        if self.call is None:
            raise RuntimeError(
                f"{self!r} owns a resource, so it cannot be called by hand or from inside a plain "
                f"function. {remedy_for_call_by_hand()}"
            )
        return self.call(*args)

    def __repr__(self) -> str:
        return describe(self.origin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self.origin, FactoryCall):
            # Its closures cannot be pickled, but the factory can make them again.
            return rebuild, (self.origin, self.key, self.together, self.stops)
        return object.__reduce_ex__(self, protocol)


def rebuild(call: FactoryCall, key: str | None, together: bool, stops: bool) -> HookSpec:
    """Unpickle a built-in hook, with what `declare` had added to it."""
    spec: HookSpec = call()
    return attrs.evolve(spec, key=key, together=together, stops=stops)


def spec_of(hook: Any) -> HookSpec:
    """The hook's own spec, or the default one for a plain function."""
    if isinstance(hook, HookSpec):
        return hook
    return HookSpec(origin=hook, call=hook)


def with_role(role: Role, hook: Any) -> HookSpec:
    return attrs.evolve(spec_of(hook), role=role)


def identity(hook: Any) -> object:
    """Equal for two hooks that a run treats as one: the same object, or two with one key."""
    return spec_of(hook).key or id(hook)


def factory(build: F) -> F:
    """Decorate a function that builds a hook, so that the hook prints and pickles as that call.

    It also refuses text for any keyword argument whose default is True or False.
    """
    defaults = build.__kwdefaults__ or {}
    flags = {name for name, default in defaults.items() if isinstance(default, bool)}

    @functools.wraps(build)
    def build_spec(*args: Any, **kwargs: Any) -> HookSpec:
        for name in flags & kwargs.keys():
            arguments.flag(name, kwargs[name])
        built = build(*args, **kwargs)
        bound = inspect.signature(build).bind(*args, **kwargs)
        bound.apply_defaults()
        origin = FactoryCall(build_spec, args, kwargs, bound.arguments)
        if isinstance(built, HookSpec):
            return attrs.evolve(built, origin=origin)
        return HookSpec(origin, call=built, kind="function")

    return cast(F, build_spec)


def no_op(state: State, step: int) -> tuple[State, bool]:
    """The hook that does nothing."""
    return state, False


def is_our_factory(value: Any) -> bool:
    """Whether it is a function such as `checkpoint`, which the user has forgotten to call."""
    if not inspect.isfunction(value) or value is no_op:
        return False
    if not str(value.__module__).startswith("fnhooks."):
        return False
    return value in vars(sys.modules[value.__module__]).values()
