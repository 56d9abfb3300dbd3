"""What a single hook can tell the run about itself: its name, its key, and a resource it owns."""

from __future__ import annotations

import functools
import inspect
import reprlib
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import attrs

from fnhooks.base import arguments
from fnhooks.state import Hook, State

P = ParamSpec("P")
T = TypeVar("T")

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 120


def describe(value: Any) -> str:
    """A short name for messages and reprs, without an address or a model's whole structure."""
    if inspect.isroutine(value):
        return str(value.__name__)
    if isinstance(value, functools.partial):
        return describe(value.func)
    if type(value).__module__.startswith("fnhooks.") and attrs.has(type(value)):
        return repr(value)
    if " at 0x" in (text := _short.repr(value)) or "\n" in text:
        return f"<{type(value).__name__}>"
    return text


@attrs.frozen(repr=False)
class Call:
    """The call that built a value. Built-ins print, compare and pickle as this."""

    function: Callable[..., Any]
    args: tuple[Any, ...] = attrs.field(hash=False)
    kwargs: dict[str, Any] = attrs.field(hash=False)

    def __call__(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def __repr__(self) -> str:
        named = (f"{name}={describe(value)}" for name, value in self.kwargs.items())
        return f"{self.function.__name__}({', '.join([*map(describe, self.args), *named])})"


@attrs.frozen(repr=False)
class Built:
    """A function with a memory of where it came from: a `Call`, or the user's own function."""

    origin: Any
    call: Any = attrs.field(eq=False)

    def __call__(self, *args: Any) -> Any:
        return self.call(*args)

    def __repr__(self) -> str:
        return describe(self.origin)

    def __reduce_ex__(self, protocol: Any) -> Any:
        if isinstance(self.origin, Call):  # Its closures cannot be pickled, but can be built again.
            return self.origin, ()
        return object.__reduce_ex__(self, protocol)


@attrs.frozen(repr=False)
class Declared(Built):
    """A hook that is either `call` itself, or what `open` yields."""

    open: Callable[..., Any] | None = attrs.field(default=None, eq=False)
    key: str | None = None
    together: bool = False
    stops: bool = True

    def __call__(self, *args: Any) -> Any:
        if self.call is None:
            raise RuntimeError(
                f"{self!r} owns a resource, so it cannot be called by hand or from inside a plain "
                "function. Put it in the hook that you give to fit() or running()"
            )
        return self.call(*args)


def factory(build: Callable[P, T]) -> Callable[P, T]:
    """Make the function that a built-in returns a frozen value that reads as the call."""

    @functools.wraps(build)
    def built(*args: P.args, **kwargs: P.kwargs) -> T:
        value, origin = build(*args, **kwargs), Call(built, args, kwargs)
        if isinstance(value, Built):
            return cast(T, attrs.evolve(value, origin=origin))
        return cast(T, Built(origin, value))

    return built


def declare(
    hook: Hook, *, key: str | None = None, together: bool = False, stops: bool = True
) -> Hook:
    """Say what a run must know of a hook.

    `key` is the memory key that it uses: a run refuses two different hooks with one key.
    `together` says that all ranks must run it at the same steps, and that they stop alike.
    `stops=False` promises that it never stops a run, so ranks need not compare notes after it.

    >>> def count(state, step):
    ...     return state.remember("count", state.memory.get("count", 0) + 1), False
    >>> fh.fit(fh.State(), "abc", lambda state, batch: None, declare(count, key="count")).memory
    {'count': 3}
    """
    check_hook_shape(hook)
    if hasattr(hook, "node"):
        raise TypeError(f"hook must be a single hook, got the combined hook {hook!r}")
    declared = hook if isinstance(hook, Declared) else Declared(hook, hook)
    key = declared.key if key is None else arguments.text("key", key)
    together, stops = together or declared.together, stops and declared.stops
    return attrs.evolve(declared, key=key, together=together, stops=stops)


def carry_on(state: State, step: int) -> tuple[State, bool]:
    return state, False


def check_hook_shape(hook: Any) -> None:
    """Refuse now what could only fail at its first step."""
    if isinstance(hook, Declared) or hasattr(hook, "node"):
        return
    if hasattr(hook, "wakes"):
        fix = f"a trigger gates hooks: write ({hook!r})(your_hook)"
    elif hasattr(hook, "next_check"):
        fix = "a schedule needs a trigger: write on(schedule)(your_hook)"
    elif isinstance(hook, list | tuple):
        fix = "unpack it with *"
    elif isinstance(hook, type) or is_our_factory(hook):
        fix = f"call it first: {hook.__name__}(...)"
    elif inspect.isgeneratorfunction(hook):
        fix = "wrap a generator function with managed(...)"
    elif isinstance(hook, Built) or not callable(hook) or not _takes_state_and_step(hook):
        fix = "if it makes a hook, call it first; if it is a sink, put it in log(...)"
    else:
        return
    raise TypeError(
        f"a hook must be a function (state, step) -> (state, stop), got {describe(hook)}; {fix}"
    )


def is_our_factory(value: Any) -> bool:
    if not inspect.isfunction(value) or value is carry_on:
        return False
    module = sys.modules.get(value.__module__)
    return str(value.__module__).startswith("fnhooks.") and value in vars(module).values()


def _takes_state_and_step(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function, follow_wrapped=False).bind(None, None)
    except TypeError:
        return False
    except ValueError:  # A builtin with no signature; its first call will tell.
        pass
    return True
