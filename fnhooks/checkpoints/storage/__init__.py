"""Writing and reading checkpoints, on a disk or in an object store. From the top down:

- `weights`, `optimizers` and `per_rank` convert between live objects and a file's content.
- `files` and `encoding` define the format of one file. `shards` adds the folder beside it.
- `folders` names and prunes a run's files, and `archives` checks one and reads its header.
- `stores` and `urls` move the bytes, and keep a folder to one writer.

The last four import no torch, so that the command line starts without it.
"""
