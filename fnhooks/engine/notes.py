"""The keys that the library uses in `Scope.notes`.

The notes are plain data about a run that is no part of its state. A checkpoint stores rank 0's, so
the values of these constants never change.
"""

# The `max_steps`, `max_epochs` and `max_counts` that the script gave.
LIMITS = "limits"
# For each optimizer, the names of the parameters that a hook has taken out of its groups.
TAKEN_OUT = "taken_out"
# The buffers that are meant to be finite, as BatchNorm's are and an attention mask is not.
FINITE_BUFFERS = "statistics"
# For each folder of checkpoints, by its path, the steps at which a save was last due.
SAVES = "saves"
# For each key that may have a number, such as "log:console#2", a description of its hook.
KEY_OWNERS = "key_owners"
# The hooks of this step that a failed evaluation has kept from running, and any stop before it.
POSTPONED = "postponed"
# For a branch: the step of the checkpoint that it began from, and the id of that run.
BRANCH_STEP = "branched_at"
PARENT_RUN = "parent"
# The names of the run's TensorBoard files, each with the last step that counts in it.
EVENT_FILES = "tensorboard"

# The config that `run_record` was given. A file stores it as its own entry, `config`.
CONFIG = "run_record:config"
# The global generators as the block of `with running(...)` began. Each rank stores its own.
BLOCK_RNG = "block_rng"
# The checksums of the frozen parameters as the run began. Only a returned state carries them.
FROZEN_CHECKSUMS = "base"
NOT_STORED_AS_NOTES = (CONFIG, BLOCK_RNG, FROZEN_CHECKSUMS)

# Prefixes, to which a name is added: "jsonl:metrics.jsonl".
# A log's elapsed times. Its sums are in `state.memory` under the same key.
LOG_PREFIX = "log:"
# A JSON Lines log's path, its first and last rows, and how many logs had been set aside beside it.
JSONL_PREFIX = "jsonl:"
# The rows that a log's sinks had yet to write. The log's key follows.
UNWRITTEN_PREFIX = "unwritten:"
# The sums of a `mean` or of a hook that judges a metric, which are in `state.memory` alone.
MEAN_PREFIX = "mean:"
