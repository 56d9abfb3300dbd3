"""Make `emit` work inside code that `torch.compile` traces.

`emit` must run at every step, and not just once while the code is traced. Normally we break the
graph and call it in between. With `fullgraph=True` a break is an error, so the call goes into the
graph as a custom operator, `fnhooks::emit`. An operator takes only tensors and numbers. So the
other arguments are kept in a list, `_call_sites`, and the operator gets an index into it.

Import this module only while tracing, since it is slow to import at any other time.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._higher_order_ops import effects

from fnhooks.schedules import Every, Schedule

_call_sites: list[Callable[[Any], None]] = []  # Each call of `emit`, with all but its value.


def trace_emit(emit: Callable[..., None], name: str, value: Any, schedule: Schedule | None) -> None:
    """While tracing, arrange for `emit(name, value, schedule)` to be called when the code runs."""
    if not _is_fullgraph():
        _call_outside_graph(emit, name, value, schedule)
        return
    if _is_exporting():
        return
    # An `Every` that the traced code has built is not a real object yet, but its period is.
    schedule_or_period = schedule.n if type(schedule) is Every else schedule
    index = _register_call_site(emit, name, schedule_or_period)
    if callable(value):
        value = value()
    if isinstance(value, torch.Tensor):
        torch.ops.fnhooks.emit(index, value.detach(), None)
    else:
        torch.ops.fnhooks.emit(index, None, value)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _call_outside_graph(emit: Callable[..., None], *args: Any) -> None:
    emit(*args)


# The compiler does not trace a function with `assume_constant_result`. It calls it, once.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_fullgraph() -> bool:
    return bool(InstructionTranslator.current_tx().one_graph)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    return torch.compiler.is_exporting()  # If this call is traced, torch 2.7 always answers True.


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register_call_site(
    emit: Callable[..., None], name: str, schedule: Schedule | int | None
) -> int:
    """Returns the index in `_call_sites`. An int for `schedule` is the period of an `Every`."""
    if isinstance(schedule, int):
        schedule = Every(schedule)
    _call_sites.append(functools.partial(emit, name, schedule=schedule))
    return len(_call_sites) - 1


def _run_operator(index: int, tensor: torch.Tensor | None, scalar: Any) -> None:
    # The graph reuses the tensor's memory, so it must be copied. `emit` gets the method `clone`,
    # which it calls only if it needs the value at this step.
    _call_sites[index](scalar if tensor is None else tensor.clone)


def _define_operator() -> None:
    schema = "(int number, Tensor? tensor, Scalar? scalar) -> ()"
    tags = [torch.Tag.cudagraph_unsafe] if hasattr(torch.Tag, "cudagraph_unsafe") else []
    torch.library.define("fnhooks::emit", schema, tags=tags)
    torch.library.impl("fnhooks::emit", "default", _run_operator)
    torch.library.register_fake("fnhooks::emit", lambda *_: None)
    # Without a declared effect, the compiler would drop the operator: nothing uses its result.
    operator = torch.ops.fnhooks.emit.default
    if torch.__version__ >= "2.13":
        torch.fx.node.has_side_effect(operator)
    else:
        # An older inductor ignores `has_side_effect`. This way keeps the operator, but wraps it in
        # another, which hides the tag that keeps it out of CUDA graphs.
        effects._register_effectful_op(operator, effects._EffectType.ORDERED)


_define_operator()
