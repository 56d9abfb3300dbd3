"""A reader for `torch.distributed.checkpoint`. Import it only when needed, since that is slow."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import FileSystemReader

from fnhooks.wrappers import serialization

# All that the metadata may name, beside dtypes and a path.
_ALLOWED_NAMES = {
    "torch": ["Size"],
    "torch.serialization": ["_get_layout"],
    "torch.distributed.checkpoint.filesystem": ["_StorageInfo"],
    "torch.distributed.checkpoint.metadata": [
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    ],
}


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only torch's descriptions of shards, and so can run no code."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "pathlib":
            return lambda *parts: None  # Where the folder was written, which a load does not need.
        if (module, name) == ("builtins", "getattr"):  # Python 3.11.4 pickles an enum's member so.
            return lambda enum, member: metadata._MEM_FORMAT_ENCODING[member]
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in _ALLOWED_NAMES.get(module, ()):
            return super().find_class(module, name)
        culprit = f"{module}.{name}"
        raise pickle.UnpicklingError(
            f"the shards' .metadata is refused, since it names {culprit!r}, which could run code"
        )


class ShardReader(FileSystemReader):
    """Reads tensors from only those files that this rank needs.

    `fetch(name)` returns a local path to one of the folder's files. torch's own `read_data` would
    raise if the user has set `load.mmap`, and its `read_metadata` unpickles anything.
    """

    def __init__(self, fetch: Callable[[str], Path]) -> None:
        super().__init__(fetch(".metadata").parent)
        self._fetch = fetch
        # It is read here, since torch takes any error in `read_metadata` for a missing file.
        with fetch(".metadata").open("rb") as file:
            self._metadata = _MetadataUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._metadata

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
