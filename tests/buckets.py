"""An S3 server on loopback: moto's, or with S3_SERVER=<path of `weed`>, SeaweedFS."""

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from support import wait_for


def free_ports(count):
    with contextlib.ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def command(folder, port):
    if not (weed := os.environ.get("S3_SERVER")):
        return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", f"{port}"]
    keys = [{"accessKey": "made-up", "secretKey": "made-up"}]
    identities = [
        {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    ]
    Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
    parts = [
        f"{part}.port{grpc}" for part in ("master", "volume", "filer") for grpc in ("", ".grpc")
    ]
    ports = (f"-{n}={p}" for n, p in zip([*parts, "s3.port.grpc"], free_ports(7), strict=True))
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-volume.max=200"]
    s3 = ["-s3", f"-s3.port={port}", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0"]
    return [
        weed,
        "server",
        f"-dir={folder}",
        "-master.volumeSizeLimitMB=1024",
        *options,
        *ports,
        *s3,
    ]


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
    }


def client():
    import s3fs

    return s3fs.S3FileSystem(skip_instance_cache=True, use_listings_cache=False)


@contextlib.contextmanager
def serving(folder):
    """Yields the port of a server that has a bucket named `bucket`, and points clients at it."""
    (port,) = free_ports(1)
    os.environ.update(environment(port))
    with open(Path(folder, "server.log"), "w") as log:
        server = subprocess.Popen(command(folder, port), stdout=log, stderr=log, cwd=folder)

    def is_ready():
        with contextlib.suppress(Exception), socket.create_connection(("127.0.0.1", port)):
            store = client()
            store.exists("bucket") or store.mkdir("bucket")
            store.pipe("bucket/ready", b"1")
            return True

    try:
        wait_for(is_ready, server)
        yield port
    finally:
        server.send_signal(signal.SIGKILL)
        server.wait()


class Line:
    """The network between a client and the server, which can be cut, stalled or refused."""

    def __init__(self, target):
        self.target, self.listener = target, socket.create_server(("127.0.0.1", 0))
        self.port = self.listener.getsockname()[1]
        self.up, self.budget, self.stalled = True, None, threading.Event()
        self.forbidden, self.downloaded, self.ends_after = (), 0, math.inf
        threading.Thread(target=self.accept, daemon=True).start()

    def accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self.listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.target))
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self.pump, args=ends, daemon=True).start()

    def pump(self, source, target, upload):
        with contextlib.suppress(OSError), source:
            while (data := source.recv(1 << 16)) and self.up:
                if upload and data.startswith(self.forbidden):
                    source.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
                    continue
                self.downloaded += 0 if upload else len(data)
                if self.downloaded > self.ends_after:
                    break
                if upload and self.budget is not None:
                    self.budget -= len(data)
                    if self.budget < 0:
                        self.stalled.set()
                        continue
                target.sendall(data)
        with contextlib.suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
