"""Run every benchmark, each in a process of its own, and print the tables for the docs."""

import os
import platform
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path


def on_ranks(count, *script):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = "--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}"
    return ["-m", "torch.distributed.run", f"--nproc-per-node={count}", *meeting, *script]


JOBS = [
    ["whole_hook.py", "peers"],
    ["whole_hook.py", "digits"],
    ["whole_hook.py", "wide"],
    on_ranks(2, "whole_hook.py", "wide"),
    on_ranks(2, "whole_hook.py", "digits"),
    on_ranks(2, "whole_hook.py", "workers"),
    *(on_ranks(count, "exchanges.py") for count in (2, 4, 8)),
    ["saves.py"],
    ["fresh_processes.py"],
    ["growth.py"],
    ["features.py"],
    ["empty_steps.py"],
]

if __name__ == "__main__":
    names = "torch", "pytorch-ignite", "pytorch-pfn-extras", "lightning"
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}", end=", ")
    print(*(f"{name} {version(name)}" for name in names), sep=", ")
    print("\n| work | median (quartiles) |\n|---|---|", flush=True)
    env = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    for job in JOBS:
        subprocess.run([sys.executable, *job], cwd=Path(__file__).parent, env=env, check=True)
