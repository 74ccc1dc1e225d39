"""The parent's side of one worker: its process, channel and board, and the work that it has."""

import collections
import contextlib
import fcntl
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterator
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection
from typing import Any

from .. import _native
from .._errors import Error
from . import child, protocol
from .protocol import HEADER
from .work import Packed, Work


class _Lifelines:
    """Pipes that have the kernel kill a worker, whatever it is doing, when this process ends.

    The worker keeps the reading end open, which sends it SIGKILL once no writing end is left.
    `PR_SET_PDEATHSIG` would do that when the thread that started it ends.
    """

    def __init__(self) -> None:
        self._writing_ends: set[int] = set()
        os.register_at_fork(after_in_child=self._forget)

    def open(self, pid: int) -> tuple[int, int]:
        reading, writing = os.pipe()
        self._writing_ends.add(writing)
        with contextlib.suppress(ProcessLookupError):
            fcntl.fcntl(reading, fcntl.F_SETOWN, pid)
        fcntl.fcntl(reading, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
        return reading, writing

    def close(self, writing: int) -> None:
        self._writing_ends.remove(writing)
        os.close(writing)

    def _forget(self) -> None:
        while self._writing_ends:
            os.close(self._writing_ends.pop())


_lifelines = _Lifelines()


@contextlib.contextmanager
def _holding_interrupts(start_method: str) -> Iterator[None]:
    """Has a new process start with SIGINT blocked, so that Ctrl-C makes it print no traceback."""
    if start_method == "spawn":
        # Starting this helper unblocks the signal.
        resource_tracker.ensure_running()
    # A fork server would pass the mask on to every process that it ever starts.
    blocked = [] if start_method == "forkserver" else [signal.SIGINT]
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


class Worker:
    """Once it is made, only the dispatcher's thread uses it."""

    def __init__(
        self, context: Any, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]
    ) -> None:
        self.assigned: collections.deque[Work] = collections.deque()
        """What it has been sent and has not answered, in the order of the tickets."""
        self.finished = 0
        """How many tasks it has answered."""
        self.is_ready = False
        self.was_wanted = False
        """Whether there was work for it when it was lost."""
        self.is_interruptible = True
        self.last_active = time.monotonic()
        """When it last answered, or got work while it had none."""
        self.held_until = 0.0
        """It gets no work before this time, or its next message."""
        self.last_size = 0
        """The bytes of the last message that it was sent."""
        self._next_ticket = 0

        with contextlib.ExitStack() as files, contextlib.ExitStack() as undo:
            self._tx, self.rx, fd = _native._child_connection(protocol.ADDRESS)
            undo.callback(self.hang_up)
            socket = files.enter_context(Connection(fd))
            self.process = context.Process(target=child.main, args=(socket, initializer, initargs))
            with _holding_interrupts(context.get_start_method()):
                self.process.start()
                undo.callback(self.process.kill)
            self.pid: int = self.process.pid

            lifeline, self._lifeline = _lifelines.open(self.pid)
            files.callback(os.close, lifeline)
            undo.callback(self.release)
            board_file = os.memfd_create("nearwire-board")
            files.callback(os.close, board_file)
            self._board = _native._Board(board_file)
            self._tx.send(b"", fds=[board_file, lifeline])
            undo.pop_all()

    def send(self, work: Work, packed: Packed) -> None:
        """Sends the message for all of `work`, or raises as a send that may not wait does."""
        header = HEADER.pack(self._next_ticket, packed.tasks, 0)
        self._tx.send_parts([header, *packed.parts], tag=packed.tag, timeout=0)
        if not self.assigned:
            self.last_active = time.monotonic()
        work.ticket = self._next_ticket
        self._next_ticket += packed.tasks
        self.assigned.append(work)

    def lend(self, shortcut: _native._Shortcut) -> None:
        shortcut.lend(self._tx, self.rx, self._next_ticket)

    def take_back(self, shortcut: _native._Shortcut) -> None:
        """Catches up with what it has done while it was lent."""
        call = shortcut.take_back()
        self.finished += shortcut.ticket - self._next_ticket - bool(call)
        self._next_ticket = shortcut.ticket
        if call:
            call.ticket = self._next_ticket - 1
            self.assigned.append(call)
            self.last_active = time.monotonic()

    def count_assigned(self) -> int:
        return sum(work.tasks for work in self.assigned)

    def has_unclaimed(self) -> bool:
        return not self._board.is_claimable(self._next_ticket)

    def has_claimed(self) -> bool:
        """Whether it has started any of the work that it has."""
        return bool(self.assigned) and not self._board.is_claimable(self.assigned[0].ticket)

    def revoke(self) -> list[Work]:
        """Takes back all the work that it has not started."""
        first_unclaimed = self._board.revoke(self._next_ticket)
        revoked = []
        while (
            self.assigned and self.assigned[-1].ticket + self.assigned[-1].tasks > first_unclaimed
        ):
            work = self.assigned.pop()
            work.undo_begin()
            revoked.append(work)
            if work.ticket < first_unclaimed:
                self.assigned.append(work.split(first_unclaimed - work.ticket))
                self.assigned[-1].ticket = work.ticket
        return revoked

    def take_answer(self, message: _native.Message) -> tuple[int, float] | None:
        """Passes on a message's results. It gives their work's kind, and the seconds for each."""
        parts = message.parts
        ticket, tasks, seconds = HEADER.unpack_from(parts[0])
        if not self.assigned or ticket + tasks <= self.assigned[0].ticket:
            # These results have been read from the log.
            return None
        kind = self.assigned[0].kind
        if message.tag == protocol.VALUES:
            self._take_values(ticket, parts[1])
        elif message.tag == protocol.ERROR:
            self.take_first(1).fail(protocol.unpack_error(message, parts))
        else:
            self._take_value(lambda: protocol.unpack(message, parts, is_result=True))
        return kind, seconds / tasks

    def take_logged(self) -> None:
        """Passes on the results in the log. First `revoke`, and then take its messages."""
        if self.assigned and (log := self._board.read_log(self.assigned[0].ticket)):
            self._take_values(log[0], log[2])

    def _take_values(self, ticket: int, log: bytes | memoryview) -> None:
        values, has_pickles = pickle.loads(log)
        del values[: self.assigned[0].ticket - ticket]
        done = []
        for value in values if has_pickles else ():
            try:
                done.append(pickle.loads(value) if type(value) is bytearray else value)
            except BaseException as error:
                if done:
                    self.take_first(len(done)).succeed(done)
                done = []
                self.take_first(1).fail(error.with_traceback(None))
        if values := done if has_pickles else values:
            self.take_first(len(values)).succeed(values)

    def _take_value(self, load: Callable[[], object]) -> None:
        try:
            value = load()
        except BaseException as error:
            self.take_first(1).fail(error.with_traceback(None))
        else:
            self.take_first(1).succeed([value])

    def take_first(self, tasks: int) -> Work:
        """Removes its first tasks, for the caller to end."""
        work = self.assigned[0]
        first = work.split(tasks)
        if first is work:
            self.assigned.popleft()
        else:
            work.ticket += tasks
        self.finished += tasks
        return first

    def free_idle_memory(self) -> None:
        with contextlib.suppress(Error):
            self._tx.send(b"", tag=protocol.IDLE, timeout=0)

    def signal(self, number: int) -> None:
        if self.process.exitcode is None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.kill(self.pid, number)

    def hang_up(self) -> None:
        """Tells it to exit."""
        for end in (self._tx, self.rx):
            with contextlib.suppress(Error):
                end.close()

    def release(self) -> None:
        """Lets go of the process, which is killed if it still lives."""
        _lifelines.close(self._lifeline)
