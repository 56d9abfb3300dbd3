"""Keeping a loader's fork out of the tensor work of our own threads."""

import os
import threading

# torch sets each kernel up at its first use, under a lock. A child that is forked meanwhile
# inherits that lock held, and hangs when it needs the same kernel.
no_fork = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
