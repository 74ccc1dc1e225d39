"""What a worker process runs."""

import contextlib
import logging
import os
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from .. import _native
from .._errors import Closed, Error, Forked, PeerLost
from . import protocol
from .protocol import HEADER, Parts

# After SIGINT a worker starts no task for this long, in seconds. Its parent has most likely had the
# signal too, and is about to take the tasks back.
_INTERRUPT_PAUSE = 0.5


def main(
    socket: Connection, initializer: Callable[..., object] | None, initargs: tuple[Any, ...]
) -> None:
    interrupts = _Interrupts()
    # These errors say that the pool has gone, or that this is a task's forked child.
    with contextlib.suppress(Closed, PeerLost, Forked):
        with socket:
            tx, rx = _native._parent_connection(protocol.ADDRESS, socket.fileno())
        try:
            # The second descriptor only has to stay open. See `connection._Lifelines`.
            board_file, _lifeline = rx.recv().take_fds()
            worker = _Worker(tx, _native._Board(board_file), interrupts)
            os.close(board_file)
            if worker.initialize(initializer, initargs):
                while True:
                    worker.handle(rx.recv())
        finally:
            # The pool needs no word of what was left untaken.
            with contextlib.suppress(Error):
                rx.close()
            tx.abort()


class _Interrupts:
    """Lets SIGINT raise `KeyboardInterrupt` in a task, and nowhere else."""

    def __init__(self) -> None:
        self.is_in_task = False
        self.paused_until = 0.0
        inherited = signal.getsignal(signal.SIGINT)
        is_asyncios = (
            getattr(getattr(inherited, "func", None), "__module__", "") == "asyncio.runners"
        )
        # Under fork, the worker of a nested pool inherits the handler of the outer one.
        if inherited is signal.default_int_handler or is_asyncios or type(inherited) is type(self):
            signal.signal(signal.SIGINT, self)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    def __call__(self, number: int, frame: object) -> None:
        # The parent repeats a terminal's signal, which must not interrupt the task's clean-up.
        if time.monotonic() >= self.paused_until:
            self.paused_until = time.monotonic() + _INTERRUPT_PAUSE
            if self.is_in_task:
                raise KeyboardInterrupt

    def end_tasks(self) -> bool:
        """False if the program has chosen to ignore SIGINT, or to handle it itself."""
        return signal.getsignal(signal.SIGINT) in (self, signal.default_int_handler, signal.SIG_DFL)

    def run(self, function: Callable[..., Any], *args: Any) -> Any:
        try:
            self.is_in_task = True
            return function(*args)
        finally:
            self.is_in_task = False


class _Worker:
    def __init__(self, tx: _native.Sender, board: _native._Board, interrupts: _Interrupts) -> None:
        self._tx = tx
        self._board = board
        self._interrupts = interrupts
        self._began = 0.0

    def initialize(self, initializer: Callable[..., object] | None, args: tuple[Any, ...]) -> bool:
        try:
            if initializer is not None:
                self._interrupts.run(initializer, *args)
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and self._interrupts.paused_until:
                # The pool takes this for any other kill, and replaces the worker if it goes on.
                signal.signal(signal.SIGINT, signal.SIG_DFL)
                signal.raise_signal(signal.SIGINT)
            logger = logging.getLogger("concurrent.futures")
            logger.critical("Exception in initializer:", exc_info=True)
            self._send_error(0, error)
            return False
        self._tx.send(bytes([self._interrupts.end_tasks()]), tag=protocol.READY)
        return True

    def handle(self, message: _native.Message) -> None:
        if message.tag == protocol.IDLE:
            self._tx.send(b"", tag=protocol.IDLE)
            return
        parts = message.parts
        ticket, tasks, _ = HEADER.unpack(parts[0])
        if not self._claim(ticket):
            return
        if message.tag == protocol.BATCH:
            self._run_batch(message, parts, ticket, tasks)
            return
        try:
            result = self._interrupts.run(_call, message, parts)
        except BaseException as error:
            self._send_error(ticket, error)
        else:
            self._send_value(ticket, result)

    def _claim(self, ticket: int) -> bool:
        self._began = time.monotonic()
        if self._began < self._interrupts.paused_until and self._board.is_claimable(ticket):
            while time.monotonic() < self._interrupts.paused_until:
                time.sleep(0.01)
                if not self._board.is_claimable(ticket):
                    return False
            self._began = time.monotonic()
        return self._board.claim(ticket)

    def _run_batch(
        self, message: _native.Message, parts: list[memoryview], first: int, tasks: int
    ) -> None:
        try:
            batch = self._interrupts.run(lambda: protocol.unpack(message, parts, is_result=False))
        except BaseException as error:
            batch = (_raise, False, [error] * tasks)
        ticket = first
        while True:
            ticket = self._run_logged(batch, ticket - first, ticket)
            if ticket == first + tasks or not self._claim(ticket):
                return

    def _run_logged(self, batch: tuple[Any, ...], index: int, ticket: int) -> int:
        """Runs tasks until one has an outcome that the log cannot take. Gives the next ticket."""
        outcome: Parts | BaseException | None
        try:
            outcome = self._interrupts.run(self._board.run, *batch, index, ticket, protocol.pack)
        except BaseException as error:
            outcome = error
        if log := self._board.read_log(ticket):
            _, tasks, values = log
            self._send(protocol.VALUES, ticket, tasks, [values])
            ticket += tasks
        # A signal can also raise between two tasks, and then fails neither.
        if outcome is None or ticket > self._board.last_claimed:
            return ticket
        if isinstance(outcome, BaseException):
            self._send_error(ticket, outcome)
        else:
            self._send_value(ticket, outcome)
        del outcome
        return ticket + 1

    def _send_value(self, ticket: int, parts: Parts) -> None:
        try:
            self._send(protocol.VALUE, ticket, 1, parts)
        except (Error, MemoryError) as error:
            self._send_error(ticket, error)

    def _send_error(self, ticket: int, error: BaseException) -> None:
        text, parts = protocol.pack_error(error)
        self._send(protocol.ERROR, ticket, 1, parts, text)

    def _send(self, tag: int, ticket: int, tasks: int, parts: Parts, text: bytes = b"") -> None:
        header = HEADER.pack(ticket, tasks, time.monotonic() - self._began) + text
        self._tx.send_parts([header, *parts], tag=tag)


def _call(message: _native.Message, parts: list[memoryview]) -> Parts:
    function, args, kwargs = protocol.unpack(message, parts, is_result=False)
    return protocol.pack(function(*args, **kwargs))


def _raise(error: BaseException) -> NoReturn:
    raise error.with_traceback(None)
