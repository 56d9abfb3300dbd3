"""The rate of an optimizer's parameter group: what a scheduler gives, times a factor.

As torch's schedulers do with `initial_lr`, both are kept in the group, and so are saved with it.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch

from fnhooks.base.digests import is_on_host

ParamGroup: TypeAlias = dict[str, Any]

KEYS = ("initial_lr", "scheduled_lr", "lr_factor", "lr_factors")


def number(rate: Any) -> Any:
    """A float, or for a tensor on a device a copy there, since reading it would be a wait."""
    return float(rate) if is_on_host(rate) else rate.reshape(()).clone()


def set_value(group: ParamGroup, key: str, value: Any) -> None:
    if isinstance(group.get(key), torch.Tensor):  # A compiled optimizer holds on to this tensor.
        group[key].fill_(number(value))
    else:
        group[key] = value


def unshare(optimizer: Any) -> None:
    """Give each group its own rate. torch hands one tensor to all groups, and to later ones."""
    seen = set()
    for holder in [*optimizer.param_groups, getattr(optimizer, "defaults", {})]:
        if isinstance(rate := holder.get("lr"), torch.Tensor):
            holder["lr"] = copy.deepcopy(rate) if id(rate) in seen else rate
            seen.add(id(rate))


def base_rate(group: ParamGroup) -> Any:
    """The group's rate before any schedule."""
    if "initial_lr" not in group:
        group["initial_lr"] = float(group["lr"])
    return number(group["initial_lr"])


def unscaled_rate(group: ParamGroup) -> Any:
    return number(group.get("scheduled_lr", base_rate(group)))


def set_factor(group: ParamGroup, factor: float) -> None:
    set_value(group, "lr", unscaled_rate(group) * factor)
    group["lr_factor"] = factor


@contextlib.contextmanager
def scheduling(groups: Sequence[ParamGroup]) -> Iterator[None]:
    """In the block, the rates are without their factor, for a scheduler to read and set."""
    scaled = [group for group in groups if "lr_factor" in group]
    for group in scaled:
        set_value(group, "lr", unscaled_rate(group))
    yield
    for group in scaled:
        group["scheduled_lr"] = number(group["lr"])
        set_factor(group, group["lr_factor"])
