"""`emit` in code that `torch.compile` traces. It is slow to import at any other time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._higher_order_ops import effects

from fnhooks.schedules import Every, Schedule

_calls: list[tuple[Callable[..., None], str, Schedule | None]] = []


def _call(number: int, tensor: torch.Tensor | None, scalar: Any) -> None:
    emit, name, schedule = _calls[number]
    emit(name, scalar if tensor is None else tensor.clone, schedule)  # The graph reuses its memory.


_SCHEMA = "(int number, Tensor? tensor, Scalar? scalar) -> ()"
_TAGS = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
torch.library.define("fnhooks::emit", _SCHEMA, tags=_TAGS)
torch.library.impl("fnhooks::emit", "default", _call)
torch.library.register_fake("fnhooks::emit", lambda *_: None)
# Or the compiler would drop it, since nothing uses its result.
effects._register_effectful_op(torch.ops.fnhooks.emit.default, effects._EffectType.ORDERED)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_one_graph() -> bool:
    return bool(InstructionTranslator.current_tx().one_graph)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _numbered(emit: Callable[..., None], name: str, schedule: Schedule | int | None) -> int:
    _calls.append((emit, name, Every(schedule) if isinstance(schedule, int) else schedule))
    return len(_calls) - 1


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # If it is traced, torch 2.7 takes it for true.


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _between_graphs(emit: Callable[..., None], *given: Any) -> None:
    emit(*given)


def at_run_time(
    emit: Callable[..., None], name: str, value: Any, schedule: Schedule | None
) -> None:
    """Break the graph for a call of `emit`, or where that is forbidden, put the call into it."""
    if not _is_one_graph():
        _between_graphs(emit, name, value, schedule)
    elif not _is_exporting():
        # An `Every` that the traced code has built is no real object, but its period is.
        number = _numbered(emit, name, schedule.n if type(schedule) is Every else schedule)
        value = value() if callable(value) else value
        given = (value.detach(), None) if isinstance(value, torch.Tensor) else (None, value)
        torch.ops.fnhooks.emit(number, *given)
