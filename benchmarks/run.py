"""Run every benchmark, each in a process of its own, and print the tables for the docs."""

import os
import platform
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

with socket.create_server(("127.0.0.1", 0)) as free:
    TWO_RANKS = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    TWO_RANKS.append(f"--master-port={free.getsockname()[1]}")

JOBS = [
    ["whole_hook.py"],
    [*TWO_RANKS, "whole_hook.py"],
    ["saves.py"],
    ["fresh_processes.py"],
    ["growth.py"],
    ["empty_steps.py"],
]

if __name__ == "__main__":
    names = "torch", "pytorch-ignite", "pytorch-pfn-extras", "lightning"
    print(f"{os.cpu_count()} cores, Python {platform.python_version()}", end=", ")
    print(*(f"{name} {version(name)}" for name in names), sep=", ")
    print("\n| work | median (quartiles) | target | |\n|---|---|---|---|", flush=True)
    env = os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    for job in JOBS:
        subprocess.run([sys.executable, *job], cwd=Path(__file__).parent, env=env, check=True)
