"""Look at and reset the worker processes and the iterator that a data loader keeps.

A `DataLoader` with `persistent_workers=True` keeps its iterator, and with it the workers, in the
private attribute `_iterator`. So does torchdata's `StatefulDataLoader`. When that attribute is
None, the loader makes a new iterator at its next pass.
"""

from __future__ import annotations

import contextlib
import copy
import gc
import threading
from typing import Any

from torch.utils.data import DataLoader


def workers_started(data: Any) -> bool:
    """Whether `data` is a loader whose persistent workers are running."""
    return isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None


def drop_workers(data: Any) -> None:
    """Make a loader with persistent workers start new ones at its next pass."""
    if workers_started(data):
        drop_iterator(data)


def drop_iterator(loader: Any) -> None:
    loader._iterator = None


def drop_dead_workers() -> None:
    """Call `drop_workers` on every loader in the process of which a worker has died."""
    for value in gc.get_objects():
        # `isinstance` would raise on a weak proxy whose object has died.
        is_loader = issubclass(type(value), DataLoader)
        if not is_loader or getattr(value, "_iterator", None) is None:
            continue
        # A subclass may have another kind of iterator, and only the process that has started a
        # worker may ask whether it is alive.
        with contextlib.suppress(AttributeError, AssertionError):
            if not all(worker.is_alive() for worker in value._iterator._workers):
                drop_workers(value)


def with_own_iterator(data: Any) -> Any:
    """Return data that can be iterated without resetting a pass over `data` that is under way.

    For a loader that keeps its iterator, this is a shallow copy. Other data is returned as it is.
    """
    if not hasattr(data, "_iterator"):
        return data
    loader = copy.copy(data)
    drop_iterator(loader)
    return loader


def is_dataloader_thread(thread: threading.Thread) -> bool:
    """Whether the thread is one that only carries batches to or from a loader's workers."""
    return thread.name.endswith(("QueueFeederThread", "(_pin_memory_loop)"))


def is_hf_shuffle_buffer(part: Any) -> bool:
    """Whether `part` is the shuffle buffer of a Hugging Face dataset, which `state_dict` omits."""
    return type(part).__name__ == "BufferShuffledExamplesIterable"
