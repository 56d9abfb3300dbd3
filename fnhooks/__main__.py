"""`python -m fnhooks FOLDER...`, which compares the runs in some folders in a table."""

import signal
import sys

from fnhooks.runs.table import main

__all__ = ["main"]

if __name__ == "__main__":
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # End quietly when `| head` closes the pipe.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    sys.exit(main())
