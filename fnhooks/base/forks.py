"""Keeping a loader's fork out of the tensor work of our own threads."""

import os
import threading

# torch sets each kernel up at its first use, under a lock. A child that is forked meanwhile
# inherits that lock held, and hangs when it needs the same kernel.
held_off = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=held_off.acquire, after_in_parent=held_off.release, after_in_child=held_off.release
    )
