"""The workers and iterators that loaders keep."""

from __future__ import annotations

import contextlib
import copy
import gc
import threading
from typing import Any

from torch.utils.data import DataLoader


def workers_started(data: Any) -> bool:
    """Whether it is a loader whose persistent workers are running."""
    return isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None


def drop_workers(data: Any) -> None:
    """Make a loader with persistent workers start new ones at its next pass."""
    if workers_started(data):
        drop_iterator(data)


def drop_iterator(loader: Any) -> None:
    loader._iterator = None


def is_loaders_thread(thread: threading.Thread) -> bool:
    """Whether it is one that only carries batches from a loader's workers."""
    return thread.name.endswith(("QueueFeederThread", "pin_memory_loop)"))


def drops_its_buffer(part: Any) -> bool:
    """Whether it is the shuffle buffer of Hugging Face's datasets, which their state leaves out."""
    return type(part).__name__ == "BufferShuffledExamplesIterable"


def drop_dead_workers() -> None:
    """`drop_workers` for each loader of the process that has lost one, whoever holds it."""
    for value in gc.get_objects():
        if issubclass(type(value), DataLoader) and getattr(value, "_iterator", None) is not None:
            with contextlib.suppress(AttributeError, AssertionError):  # A loader of another kind.
                if not all(worker.is_alive() for worker in value._iterator._workers):
                    drop_workers(value)


def with_own_iterator(data: Any) -> Any:
    """The data, or for a loader that keeps its iterator, a copy that leaves that one alone."""
    if hasattr(data, "_iterator"):
        data = copy.copy(data)
        data._iterator = None
    return data
