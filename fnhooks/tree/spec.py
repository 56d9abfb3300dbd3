"""What a single hook can tell the run about itself: its name, its key, and a resource it owns."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar, cast

import attrs

from fnhooks.base import arguments
from fnhooks.base.messages import describe
from fnhooks.state import State

P = ParamSpec("P")
T = TypeVar("T")


@attrs.frozen(repr=False)
class Call:
    """The call that built a value. It compares by what was meant, and prints as it was typed."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = attrs.field(eq=False)
    kwargs: dict[str, Any] = attrs.field(eq=False)
    meant: dict[str, Any] = attrs.field(hash=False)

    def __repr__(self) -> str:
        named = (f"{name}={describe(value)}" for name, value in self.kwargs.items())
        return f"{self.function.__name__}({', '.join([*map(describe, self.args), *named])})"


@attrs.frozen(repr=False)
class HookSpec:
    """A hook, sink or function, as a value. It is either `call` itself, or what `open` yields."""

    origin: Any  # A `Call`, or the user's own function.
    call: Any = attrs.field(default=None, eq=False)
    open: Callable[..., Any] | None = attrs.field(default=None, eq=False)
    kind: Literal["hook", "sink", "function"] = "hook"
    key: str | None = None
    together: bool = False
    stops: bool = True
    # Hooks with one meaning may share `key`, since what they keep there is the same whoever runs.
    meaning: object = None
    of: str | None = None  # The name of a `count` that it needs.

    def __call__(self, *args: Any) -> Any:
        if self.kind == "sink":
            raise TypeError(f"{self!r} is opened and written by a run; give it to log(...)")
        if self.call is None:
            raise RuntimeError(
                f"{self!r} owns a resource, so it cannot be called by hand or from inside a plain "
                "function. Put it in the hook that you give to fit() or running()"
            )
        return self.call(*args)

    def __repr__(self) -> str:
        return describe(self.origin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self.origin, Call):  # Its closures cannot be pickled, but can be built again.
            return _built_again, (self.origin, self.key, self.together, self.stops)
        return object.__reduce_ex__(self, protocol)


def _built_again(call: Call, key: str | None, together: bool, stops: bool) -> HookSpec:
    built: HookSpec = call.function(*call.args, **call.kwargs)
    return attrs.evolve(built, key=key, together=together, stops=stops)


def spec_of(hook: Any) -> HookSpec:
    return hook if isinstance(hook, HookSpec) else HookSpec(hook, hook)


def factory(build: Callable[P, T]) -> Callable[P, T]:
    """Make the function that a built-in returns a frozen value that reads as the call."""
    flags = {name for name, value in (build.__kwdefaults__ or {}).items() if type(value) is bool}
    signature = functools.cache(lambda: inspect.signature(build))

    @functools.wraps(build)
    def built(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in flags & kwargs.keys():
            arguments.flag(name, kwargs[name])
        value, bound = build(*args, **kwargs), signature().bind(*args, **kwargs)
        bound.apply_defaults()
        origin = Call(built, args, kwargs, bound.arguments)
        if isinstance(value, HookSpec):
            return cast(T, attrs.evolve(value, origin=origin))
        return cast(T, HookSpec(origin, value, kind="function"))

    return built


def no_op(state: State, step: int) -> tuple[State, bool]:
    return state, False


def is_our_factory(value: Any) -> bool:
    if not inspect.isfunction(value) or value is no_op:
        return False
    module = sys.modules.get(value.__module__)
    return str(value.__module__).startswith("fnhooks.") and value in vars(module).values()
