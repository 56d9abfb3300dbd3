"""A reader for `torch.distributed.checkpoint`. Import it only when needed, since that is slow."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.filesystem import FileSystemReader

from fnhooks.wrappers import serialization


class ShardReader(FileSystemReader):
    """Reads tensors from only those files that this rank needs.

    `fetch(name)` returns a local path to one of the folder's files. torch's own `read_data` would
    raise if the user has set `load.mmap`.
    """

    def __init__(self, fetch: Callable[[str], Path]) -> None:
        super().__init__(fetch(".metadata").parent)
        self._fetch = fetch

    def read_data(self, plan: Any, planner: Any) -> Any:
        for item in plan.items:
            target = planner.resolve_tensor(item).detach()
            target.copy_(self._read_item(item))
            planner.commit_tensor(item, target)
        done: Any = torch.futures.Future()
        done.set_result(None)
        return done

    def _read_item(self, item: Any) -> Any:
        """Load one saved shard, and return the part of it that `item` asks for."""
        place = self.storage_data[item.storage_index]
        with self._fetch(place.relative_path).open("rb") as file:
            tensor = serialization.load(self._slice_file(file, place))
        for dim, (start, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
            tensor = tensor.narrow(dim, start, length)
        return tensor
