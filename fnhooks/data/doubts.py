"""The cases in which data can be seen not to resume exactly, and their warnings."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from fnhooks.base import rng
from fnhooks.base.digests import digest, is_on_host
from fnhooks.base.messages import warn
from fnhooks.data import loaders


def inexact(cause: str) -> None:
    warn(f"this resume may not be exact: {cause}")


def of_loaders(parts: list[Any], mid_epoch: bool, started: bool, own_state: bool) -> str | None:
    """`started`: persistent workers were running. `own_state`: the data's state will be loaded."""
    for loader in loaders.loaders_among(parts):
        if not loader.num_workers:
            continue
        if mid_epoch and loader.num_workers > 1 and not getattr(loader, "in_order", True):
            return "with in_order=False, samples may be lost or repeated; leave it out"
        kept = started and loader.persistent_workers
        if (kept or (own_state and mid_epoch)) and _seems_random(loader):
            cause = "persistent workers are seeded only once" if kept else "its state omits theirs"
            remedy = "persistent_workers=False" if kept else "a plain DataLoader"
            return (
                f"the dataset draws random numbers in the loader's workers, and {cause}; "
                f"use {remedy}"
            )
    if own_state and mid_epoch and any(map(_drops_its_buffer, parts)):
        return (
            "the stream's state omits the samples in its shuffle buffer, so they are lost. "
            "A plain DataLoader replays the epoch and loses none"
        )
    return None


def batch_digest(batch: Any) -> int:
    """It leaves out what may be a time or a machine's own path, and what a GPU holds."""
    return digest(batch, lambda leaf: is_on_host(leaf) and not isinstance(leaf, str | float))


ANOTHER_BATCH = (
    "the epoch begins with another batch than it did. Either the data has changed, or its order "
    "comes from something that is not saved, such as an unseeded generator or an earlier pass"
)


def shared_generators(names: set[str]) -> str:
    return (
        f"the data draws from the global {' and '.join(sorted(names))} generator between "
        "batches, and so does training. That is harmless unless the data keeps what it "
        "drew (a shuffle buffer, a batch fetched ahead); to be sure, give it a generator of its own"
    )


def _drops_its_buffer(part: Any) -> bool:
    return type(part).__name__ == "BufferShuffledExamplesIterable"  # Of Hugging Face's datasets.


def check_epoch_arrived(data: Any, parts: list[Any]) -> None:
    """Warn if, in a later epoch, the code that loads the samples still has the first one's."""
    for loader in loaders.loaders_among(parts):
        for part in loaders.parts(loader.dataset) if loader.persistent_workers else ():
            values = getattr(part, "__dict__", {}).values() if loaders.takes_epoch(part) else None
            if values is not None and not any(map(_is_shared, values)):
                return warn(
                    f"set_epoch cannot reach the copies of {type(part).__name__} in persistent "
                    "workers, so every epoch is the first; use persistent_workers=False"
                )
    samplers = [part for part in parts if isinstance(part, DistributedSampler)]
    # A subclass may lack both attributes, as those of transformers lack the first.
    stuck = samplers and all(
        getattr(one, "shuffle", True) and getattr(one, "epoch", None) == 0 for one in samplers
    )
    if stuck and not loaders.is_stateful(data):
        warn(
            f"set_epoch cannot reach the DistributedSampler in {type(data).__name__}, so every "
            "epoch has one order; pass the epoch on in your own set_epoch"
        )


def _is_shared(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_shared()  # type: ignore[no-untyped-call,no-any-return]
    return type(value).__module__.startswith("multiprocessing")


def _seems_random(loader: Any) -> bool:
    """Whether loading a few samples draws random numbers. A worker tries, to leave no trace."""
    if loaders.is_surely_fixed(loader):
        return False
    probe: Any = _Probe(loader.dataset, None if loader.batch_sampler is None else loader.collate_fn)
    context = loader.multiprocessing_context
    return all(DataLoader(probe, None, num_workers=1, multiprocessing_context=context))


class _Probe:
    def __init__(self, dataset: Any, collate: Any) -> None:
        self.dataset, self.collate = dataset, collate

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> bool:
        size, unshared = 8 if self.collate else None, torch.Generator()
        own = [*loaders.generators(self.dataset), *loaders.generators(self.collate)]
        before = rng.capture(), rng.summary(own)
        try:
            next(iter(DataLoader(self.dataset, size, collate_fn=self.collate, generator=unshared)))
        except Exception:  # It may need its own `worker_init_fn`, so nothing can be said.
            return True
        return bool(rng.changed(before[0], rng.capture())) or before[1] != rng.summary(own)
