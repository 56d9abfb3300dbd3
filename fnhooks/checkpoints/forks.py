"""A lock that keeps a `DataLoader` from forking while one of our threads works on tensors.

torch sets each kernel up at its first use, under a lock of its own. A worker that is forked at
that moment inherits the lock in its held state, and hangs when it needs the same kernel. So our
background threads do their tensor work inside `with no_fork:`, and a fork waits for them.
"""

import os
import threading

no_fork = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=no_fork.release
    )
