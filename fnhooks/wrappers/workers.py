"""Look at and reset the worker processes and the iterator that a data loader keeps.

A `DataLoader` with `persistent_workers=True` keeps its iterator, and with it the workers, in the
private attribute `_iterator`. So does torchdata's `StatefulDataLoader`. When that attribute is
None, the loader makes a new iterator at its next pass.
"""

from __future__ import annotations

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterDataPipe


class Message:
    """On its way through a queue to another process, this turns into `function(*args)` there."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = (function, args)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def is_loader(value: Any) -> bool:
    """Not for Accelerate's wrapper, which `isinstance` takes for the loader inside it."""
    return issubclass(type(value), DataLoader)


def bare_loader(data: Any) -> Any:
    """The loader inside Accelerate's wrapper, or `data` itself."""
    return getattr(data, "__dict__", {}).get("base_dataloader", data)


def is_of_torchdata(loader: Any) -> bool:
    return is_loader(loader) and type(loader).__iter__.__module__.startswith("torchdata.")


def workers_started(data: Any) -> bool:
    """Whether `data` is a loader whose persistent workers are running."""
    return isinstance(data, DataLoader) and data.persistent_workers and data._iterator is not None


def has_unused_iterator(loader: Any) -> bool:
    """Whether torchdata's loader has made its next pass already, to be able to tell its state."""
    return is_of_torchdata(loader) and loader._initial_iter_for_state_dict


def iterator_of(loader: Any) -> Any:
    return getattr(loader, "_iterator", None)


def is_loaders_iterator(name: str, value: Any) -> bool:
    return name == "_iterator" and hasattr(type(value), "_reset")


def has_tasks(loader: Any) -> bool:
    """Whether its workers have been asked for batches that have not arrived."""
    return bool(loader._iterator._tasks_outstanding)


def last_worker(loader: Any) -> int:
    """The worker that has loaded the latest batch of torchdata's loader."""
    return int(loader._iterator._last_yielded_worker_id)


def has_met_the_end(iterator: Any) -> bool:
    """Whether a loader without workers has used up its iterable dataset, for a short batch."""
    return bool(getattr(getattr(iterator, "_dataset_fetcher", None), "ended", False))


@contextlib.contextmanager
def replaced(value: Any, **attributes: Any) -> Iterator[None]:
    """Within the block, it has these attributes. A `DataLoader` refuses a plain assignment."""
    originals = {name: vars(value)[name] for name in attributes}
    vars(value).update(attributes)
    try:
        yield
    finally:
        vars(value).update(originals)


def index_sampler(loader: Any) -> Any:
    """What gives the loader the indices of each batch."""
    return loader._index_sampler


@contextlib.contextmanager
def with_index_sampler(loader: Any, stand_in: Any) -> Iterator[None]:
    """A pass that begins in the block takes its indices from the stand-in."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    if workers_started(loader):
        loader._iterator._index_sampler = stand_in
    try:
        with replaced(loader, **{name: stand_in}):
            yield
    finally:
        if workers_started(loader):  # Their iterator serves later passes too.
            loader._iterator._index_sampler = index_sampler(loader)


def sending_to_all(loader: Any, message: Message) -> contextlib.AbstractContextManager[None]:
    """If the block begins a pass, each persistent worker gets the message first, and echoes it.

    It takes the place of a seed that torch sends at that moment, and that only a DataPipe has.
    """
    if isinstance(loader.dataset, IterDataPipe):
        return contextlib.nullcontext()
    return replaced(loader._iterator, _shared_seed=message)


def drop_iterator(loader: Any) -> None:
    """Its next pass begins with a new iterator, and not with a state that torchdata has loaded."""
    loader = bare_loader(loader)
    loader._iterator = None
    if is_of_torchdata(loader):
        loader.next_iter_state = None
        loader._initial_iter_for_state_dict = False


def drop_dead_workers() -> None:
    """Make each loader of which a persistent worker has died start new ones at its next pass."""
    for value in gc.get_objects():
        if not is_loader(value) or iterator_of(value) is None:
            continue
        # A subclass may have another kind of iterator, and only the process that has started a
        # worker may ask whether it is alive.
        with contextlib.suppress(AttributeError, AssertionError):
            are_alive = all(worker.is_alive() for worker in value._iterator._workers)
            if value.persistent_workers and not are_alive:
                drop_iterator(value)


def with_own_iterator(data: Any) -> Any:
    """Return data that can be iterated without resetting a pass over `data` that is under way.

    For a loader that keeps its iterator, this is a shallow copy. Other data is returned as it is.
    """
    if not isinstance(data, DataLoader):
        return data
    # `copy.copy` would ask Accelerate's for its `__class__`.
    loader: Any = object.__new__(type(data))
    vars(loader).update(vars(data))
    if bare_loader(data) is not data:
        loader.base_dataloader = with_own_iterator(bare_loader(data))
    drop_iterator(loader)
    return loader


def is_dataloader_thread(thread: threading.Thread) -> bool:
    """Whether the thread is one that only carries batches to or from a loader's workers."""
    return thread.name.endswith(("QueueFeederThread", "(_pin_memory_loop)"))


def is_hf_shuffle_buffer(part: Any) -> bool:
    """Whether `part` is the shuffle buffer of a Hugging Face dataset, which `state_dict` omits."""
    return type(part).__name__ == "BufferShuffledExamplesIterable"
