"""Messages between ranks, and how long a rank waits for one.

A rank that is late may be stuck in a fetch or a step, which must end at the training group's
time-out. Or it may be in a slow hook or a save, which may take hours. Only that rank knows which.

So while a run is open, a thread looks at it ten times in each time-out. It sends a notice to the
ranks that would wait for this one, and they read the notices ahead of the next message:

    what the thread sees              the notice    how long the others wait from then on
    hooks, a save or a load           SLOW          a day
    another step than last time       TRAINING      the training group's time-out
    the same fetch or step            none

A step pays nothing for this. A gloo wait cannot be taken up again once it has timed out, which is
why the rank that waits cannot ask.
"""

from __future__ import annotations

import contextlib
import datetime
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

# Ranks wait so long for a debug shell or for one rank's evaluation. A rank that dies closes its
# sockets, which ends the wait at once.
LONG_WAIT = datetime.timedelta(days=1)

_LOOKS_PER_TIMEOUT = 10
_PACKET_TAG = 0
_PAYLOAD_TAG = 1
_PREFIX_BYTES = 2


class Prefix(NamedTuple):
    """The first two bytes of a message or a notice."""

    is_notice: bool
    is_slow: bool  # Whether the sender's next message may take long.


class Link:
    """This rank's connections in one gloo group. All runs with the same time-out share it."""

    def __init__(self, group: Any, timeout: datetime.timedelta, lengths: dict[int, int]) -> None:
        """`lengths` has the bytes of a message for each rank that this one sends packets to."""
        self.group = weakref.ref(group)  # torch destroys the group along with the default one.
        self.timeout = timeout
        self.lengths = lengths
        # For each open run, a function that gives the step it is training, or None if it is not.
        self.runs: list[Callable[[], int | None]] = []
        self.long_waits = 0  # How many `long_wait` blocks are open.
        self.patience: datetime.timedelta | None = None  # Within `waiting_at_most`.
        self.is_exchanging = False
        self.last_sent_slow_notice = False
        self.is_slow: dict[int, bool] = {}  # What each rank has last said of itself.
        # gloo drops a send if its work object is freed, so each is kept until it has been read.
        self.unread_notices: dict[int, list[Any]] = {rank: [] for rank in lengths}
        self.sends: list[Any] = []  # Those that the current exchange completes.
        self.sending = threading.Lock()
        self.thread_cleanup = contextlib.ExitStack()

    # Messages.

    @contextlib.contextmanager
    def exchanging(self, topic: str) -> Iterator[None]:
        """A block in which every rank hears from every other one, directly or not."""
        self.is_exchanging = True
        try:
            yield
            # Only now are all ranks known to have arrived, so that no send waits for a slow one.
            while self.sends:
                self.sends.pop().wait(self.timeout)
        except RuntimeError as error:
            error.add_note(
                f"fnhooks: rank {dist.get_rank(self.group())} was waiting for the other ranks to "
                f"agree on {topic!r}. One of them has failed, or its batch or step has taken over "
                f"{self.timeout.total_seconds():g} s, which is the timeout= of the training's "
                "process group"
            )
            raise
        finally:
            self.is_exchanging = False

    def send(self, message: bytes, destination: int) -> None:
        # Outside a run no thread could send a notice later, so this rank counts as slow.
        prefix = Prefix(is_notice=False, is_slow=not self.runs)
        with self.sending:
            self.sends += self.unread_notices[destination]
            self.unread_notices[destination] = []
            self.sends.append(self.start_send(bytes(prefix) + message, destination, _PACKET_TAG))
            self.last_sent_slow_notice = False

    def receive(self, length: int, source: int) -> bytes:
        """The next message from `source`. Each notice ahead of it begins the wait anew."""
        while True:
            # A rank that we have not heard from yet may still be loading.
            may_take_long = self.long_waits or self.is_slow.get(source, True)
            timeout = self.patience or (LONG_WAIT if may_take_long else self.timeout)
            received = self.read(_PREFIX_BYTES + length, source, _PACKET_TAG, timeout)
            prefix = Prefix(*map(bool, received[:_PREFIX_BYTES]))
            self.is_slow[source] = prefix.is_slow
            if not prefix.is_notice:
                return received[_PREFIX_BYTES:]

    def swap_payloads(self, payload: bytes, destination: int, source: int) -> bytes:
        """Send and receive equally many bytes, once the ranks have met. They may be very many."""
        sending = self.start_send(payload, destination, _PAYLOAD_TAG)
        received = self.read_payload(len(payload), source)
        sending.wait(LONG_WAIT)
        return received

    def send_payload(self, payload: bytes, destinations: list[int]) -> None:
        for destination in destinations:
            self.start_send(payload, destination, _PAYLOAD_TAG).wait(LONG_WAIT)

    def read_payload(self, length: int, source: int) -> bytes:
        return self.read(length, source, _PAYLOAD_TAG, LONG_WAIT)

    def start_send(self, data: bytes, destination: int, tag: int) -> Any:
        tensor = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        return dist.isend(tensor, group=self.group(), group_dst=destination, tag=tag)

    def read(self, length: int, source: int, tag: int, timeout: datetime.timedelta) -> bytes:
        buffer = bytearray(length)
        tensor = torch.frombuffer(buffer, dtype=torch.uint8)
        receiving: Any = dist.irecv(tensor, group=self.group(), group_src=source, tag=tag)
        receiving.wait(timeout)
        return bytes(buffer)

    # Notices.

    @contextlib.contextmanager
    def long_wait(self) -> Iterator[None]:
        self.long_waits += 1
        try:
            yield
        finally:
            self.long_waits -= 1

    @contextlib.contextmanager
    def waiting_at_most(self, seconds: float) -> Iterator[None]:
        self.patience = datetime.timedelta(seconds=seconds)
        try:
            yield
        finally:
            self.patience = None

    def announce_slow_work(self) -> None:
        if not self.last_sent_slow_notice:
            self.notify(is_slow=True)

    def notify(self, is_slow: bool) -> None:
        prefix = bytes(Prefix(is_notice=True, is_slow=is_slow))
        with self.sending:
            self.last_sent_slow_notice = is_slow
            for destination, length in self.lengths.items():
                notice = prefix + bytes(length)  # The receiver expects a message's length.
                with contextlib.suppress(RuntimeError):  # The next exchange reports a lost rank.
                    sending = self.start_send(notice, destination, _PACKET_TAG)
                    self.unread_notices[destination].append(sending)

    @contextlib.contextmanager
    def watching(self, training_step: Callable[[], int | None]) -> Iterator[None]:
        if not self.runs:
            self.start_thread()
        self.runs.append(training_step)
        try:
            yield
        finally:
            self.runs.remove(training_step)
            if not self.runs:
                self.thread_cleanup.close()
                self.announce_slow_work()  # Whatever follows the run may take long.

    def start_thread(self) -> None:
        stopped = threading.Event()
        thread = threading.Thread(target=self.watch, args=[stopped], name="fnhooks", daemon=True)
        thread.start()
        self.thread_cleanup.callback(thread.join)
        self.thread_cleanup.callback(stopped.set)

    def watch(self, stopped: threading.Event) -> None:
        steps_before = None
        while not stopped.wait(self.timeout.total_seconds() / _LOOKS_PER_TIMEOUT):
            steps = [training_step() for training_step in list(self.runs)]
            # A rank that is in an exchange may be waiting for a third one's slow hook.
            if None in steps or self.long_waits or self.is_exchanging:
                self.announce_slow_work()
                steps_before = None
            elif steps != steps_before or self.last_sent_slow_notice:
                self.notify(is_slow=False)
                steps_before = steps
