"""Writing and reading checkpoints, on a disk or in an object store. From the top down:

- `history` and `folders` choose which checkpoint to load, and which ones to remove.
- `loading`, `weights`, `optimizers`, `per_rank` and `frozen_parameters` convert between live
  objects and a file's content.
- `files`, `encoding` and `trailer` define the format of one file. `shard_files` and `shards` add
  the folder of sharded tensors beside it.
- `stores`, `urls` and `locks` move the bytes.
"""
