"""The ends for asyncio. They wait on descriptors in the event loop, and start no thread.

async with aio.Receiver("shm://jobs") as rx, aio.Sender("shm://jobs") as tx:
    await tx.send(b"hello")
    print(bytes(await rx.recv()))

Each takes an address, or takes over a blocking end such as one from `nearwire.spawn`. If the other
side is not there yet, `await`, `async with` or the first call waits for it.

Every call can be cancelled. A cancelled receive has taken nothing. A cancelled send has sent
nothing, except that a byte stream finishes a message that it has begun.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Coroutine, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native
from ._async_content import _CallsWithContent
from ._async_end import _Outgoing, _retry_open, _running_task, _Task
from ._async_sink import _Sink
from ._async_source import _Messages, _Source
from ._async_wait import Waiters
from ._errors import Closed, Error, TimedOut, Unsupported
from ._native import Loan, Message, Request

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from ._native import _Buffer, _Descriptors, _Shape, _Writable

__all__ = [
    "Client",
    "Listener",
    "Publisher",
    "Receiver",
    "Sender",
    "Server",
    "Subscriber",
    "connect",
    "listen",
]

_R = TypeVar("_R")


class Receiver(_Messages[_native.Receiver]):
    """An async `nearwire.Receiver`. `async for` ends at a clean close."""

    _kind = _native.Receiver

    def __init__(self, end: str | _native.Receiver) -> None:
        super().__init__(end)
        # The tasks that have taken a job without its `Message`. Each may be working on one.
        self._copiers: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()

    def recv_into(
        self, buffer: _Writable, timeout: float | None = None
    ) -> Coroutine[Any, Any, int]:
        """Copies the next message to the start of `buffer`, and gives its length in bytes.

        A job from file:// is done at this task's next receive, or when it closes the receiver.
        """
        return self._recv_into(buffer, _running_task(), timeout)

    async def _recv_into(self, buffer: _Writable, caller: _Task, timeout: float | None) -> int:
        # The view keeps the buffer from being resized between attempts.
        with memoryview(buffer) as view:  # type: ignore[arg-type]
            return await self._receive_with(
                lambda: self.end._try_recv_into(view, self._begin_job(caller)), timeout
            )

    def _begin_job(self, caller: _Task) -> int:
        task = asyncio.current_task() if caller is None or caller.done() else caller
        self._release_job(task)
        if self.end._source and task is not None and task not in self._copiers:
            self._copiers.add(task)
            task.add_done_callback(functools.partial(_end_copier, weakref.ref(self.end)))
        return 0 if task is None else id(task)

    def _try_take(self) -> Message | None:
        self._release_job(_running_task())
        return self.end.try_recv()

    def _end_waits(self) -> None:
        self._release_job(_running_task())
        super()._end_waits()

    def _release_job(self, task: _Task) -> None:
        """Notes that a task has finished with the job that it copied, if any."""
        if self._copiers and task is not None:
            self.end._release_task(id(task), has_failed=False)


def _end_copier(receiver: weakref.ref[_native.Receiver], task: asyncio.Task[Any]) -> None:
    if (end := receiver()) is not None:
        # Calling `exception()` would keep asyncio from reporting one that nobody else retrieves.
        has_failed = task.cancelled() or _native._is_failure(task._exception)
        end._release_task(id(task), has_failed)


class Subscriber(_Messages[_native.Subscriber]):
    """An async `nearwire.Subscriber`. `async for` ends when the last publisher has closed."""

    _kind = _native.Subscriber


class Server(_Source[_native.Server, Request]):
    """An async `nearwire.Server`. A request's `reply` is not awaited."""

    _kind = _native.Server

    def _try_take(self) -> Request | None:
        return self.end.try_recv()

    async def recv(self, timeout: float | None = None) -> Request:
        """Waits for the next request."""
        return await self._receive(timeout)

    def try_recv(self) -> Request | None:
        """Takes the next request if it is there, and otherwise gives `None`."""
        return self._try_take()


class Listener(_Source[_native.Listener, "tuple[Sender, Receiver]"]):
    """An async `nearwire.Listener`."""

    _kind = _native.Listener

    def _try_take(self) -> tuple[Sender, Receiver] | None:
        ends = self.end.try_accept()
        return None if ends is None else (Sender(ends[0]), Receiver(ends[1]))

    async def accept(self, timeout: float | None = None) -> tuple[Sender, Receiver]:
        """Waits for the next connection."""
        return await self._receive(timeout)

    def try_accept(self) -> tuple[Sender, Receiver] | None:
        """Takes the next connection if it is there, and otherwise gives `None`."""
        return self._try_take()


class Sender(_Sink[_native.Sender]):
    """An async `nearwire.Sender`."""

    _kind = _native.Sender
    # The task that finishes a message whose send was cancelled, or ran out of time.
    _finisher: asyncio.Task[None] | None = None

    async def send(
        self,
        data: _Buffer,
        *,
        tag: int = 0,
        timeout: float | None = None,
        fds: _Descriptors | None = None,
    ) -> None:
        """Sends any buffer, and waits for room. `fds` must stay open until it returns."""
        await self._send(lambda end: end.send(data, tag=tag, timeout=0, fds=fds), timeout)

    async def send_with_fds(self, data: _Buffer, fds: _Descriptors) -> None:
        """The same as `send(data, fds=fds)`."""
        await self.send(data, fds=fds)

    def try_send(self, data: _Buffer, *, tag: int = 0, fds: _Descriptors | None = None) -> None:
        """Like `send`, but raises `Full` instead of waiting. It needs a running event loop."""
        asyncio.get_running_loop()
        self._try_send(lambda end: end.try_send(data, tag=tag, fds=fds))
        try:
            self.end.flush(0)
        except TimedOut:
            self._finish_later()

    async def _send(self, attempt: Callable[[_native.Sender], None], timeout: float | None) -> None:
        is_queued = False

        def send(end: _native.Sender) -> None:
            nonlocal is_queued
            if not is_queued:
                attempt(end)
                is_queued = True
            # A byte stream may have taken only a part.
            end.flush(0)

        try:
            await super()._send(send, timeout)
        except (TimedOut, asyncio.CancelledError) as error:
            if is_queued:
                self._finish_later()
            if not is_queued or isinstance(error, asyncio.CancelledError):
                raise

    def _finish_later(self) -> None:
        if not self._closed and self._finisher is None:
            self._finisher = asyncio.create_task(self._finish())

    async def _finish(self) -> None:
        try:
            # Nobody awaits this task. The program's next call gets the same error.
            with contextlib.suppress(Error):
                await self._flush()
        finally:
            self._finisher = None

    def _is_sending(self) -> bool:
        return self._finisher is None and self._turn.locked()

    async def drain(self, timeout: float | None = None) -> None:
        """Waits until the receiver has taken every message."""
        await self._call(lambda end: end.drain(0), timeout)

    async def _hand_over(self) -> None:
        # Closing a TCP connection waits for the peer's kernel to have every byte.
        is_tcp = self.address.lower().startswith("tcp")
        # In a sandbox that cannot drain, the close itself has to wait.
        with contextlib.suppress(Unsupported):
            await (self._retry(lambda end: end.drain(0)) if is_tcp else self._flush())


class Publisher(_Sink[_native.Publisher]):
    """An async `nearwire.Publisher`."""

    _kind = _native.Publisher

    async def wait_for_subscribers(self, count: int = 1, timeout: float | None = None) -> None:
        """Waits until there are at least `count` subscribers. Sends wait behind it."""
        await self._run(timeout, self._retry, lambda end: end.wait_for_subscribers(count, 0))


class Client(_Outgoing[_native.Client], _CallsWithContent):
    """An async `nearwire.Client`. The calls of any number of tasks run at once."""

    _kind = _native.Client

    def __init__(self, end: str | _native.Client) -> None:
        super().__init__(end)
        self._answers = Waiters(self._dispatch)
        self._pending: dict[int, asyncio.Future[Message | Error]] = {}
        # When a call last started, or a server was last seen to be there.
        self._last_saw_server = 0.0

    async def call(self, data: _Buffer, timeout: float | None = None) -> Message:
        """Sends any buffer, and waits for the reply.

        A cancelled call may reach the server, unless it waits for a shared one or in a broker.
        """
        return await self._run(timeout, self._call, lambda end: end.start(data, 0))

    async def call_loan(self, loan: Loan, timeout: float | None = None) -> Message:
        """Like `call`, with a loan."""
        return await self._run(timeout, self._call, lambda end: end.start_loan(loan, 0))

    async def _call_with(self, kind: str, value: Any, meta: Any, timeout: float | None) -> Message:
        async def call() -> Message:
            packed = await self._lend(lambda end: end._pack(kind, value, meta))
            return await (self.call_loan(packed) if isinstance(packed, Loan) else self.call(packed))

        return await self._run(timeout, call)

    async def loan(self, size: int, timeout: float | None = None) -> Loan:
        """Lends `size` bytes to fill in place. Without a server, it waits for one."""
        return await self._run(timeout, self._lend, lambda end: end.loan(size))

    async def loan_array(
        self, shape: _Shape, dtype: DTypeLike, timeout: float | None = None
    ) -> Loan:
        """Lends an array to fill in place, through `loan.array`."""
        return await self._run(timeout, self._lend, lambda end: end.loan_array(shape, dtype))

    async def loan_arrays(
        self,
        shapes: Mapping[str, tuple[_Shape, DTypeLike]],
        meta: Any = None,
        timeout: float | None = None,
    ) -> Loan:
        """Lends arrays to fill in place, through `loan.arrays`."""
        return await self._run(timeout, self._lend, lambda end: end.loan_arrays(shapes, meta))

    def _end_waits(self) -> None:
        self._fail_all(Closed("this end is closed"))
        super()._end_waits()

    async def _lend(self, lend: Callable[[_native.Client], _R]) -> _R:
        # An empty loan succeeds once there is a server, and then `lend` does not block.
        await self._retry(lambda end: end.loan(0, timeout=0))
        return lend(self.end)

    def _set_alarm(self, alarm: _native._Alarm, began: float) -> None:
        now = time.monotonic()
        if self.end._set_alarm(alarm, now - max(began, self._last_saw_server)):
            self._last_saw_server = now

    async def _call(self, start: Callable[[_native.Client], int]) -> Message:
        call = await self._retry(start)
        self._last_saw_server = time.monotonic()
        answer = self._pending[call] = asyncio.get_running_loop().create_future()
        try:
            self._answers.watch(self.end.fileno())
            reply: Message | Error = await answer
        finally:
            if self._pending.pop(call, None) is not None and not self._closed:
                self.end.cancel(call)
            if not self._pending:
                self._answers.wake()
        if isinstance(reply, Error):
            raise reply
        return reply

    def _dispatch(self) -> None:
        """Hands each reply that has come to the task that waits for it."""
        try:
            while (call := self.end.try_wait_any()) is not None:
                try:
                    self._answer(call, self.end.wait(call))
                except Error as error:
                    self._answer(call, error)
        except Error as error:
            self._fail_all(error)
        if not self._pending:
            self._answers.wake()
        # An answer may let a call start.
        self._waiters.wake()

    def _answer(self, call: int, reply: Message | Error) -> None:
        answer = self._pending.pop(call, None)
        if answer is not None and not answer.done():
            answer.set_result(reply)

    def _fail_all(self, error: Error) -> None:
        self._answers.wake()
        for answer in self._pending.values():
            if not answer.done():
                answer.set_result(error)


def listen(address: str) -> Listener:
    """Becomes the owner of a name that others `connect` to."""
    return Listener(address)


async def connect(address: str) -> tuple[Sender, Receiver]:
    """Connects both ways to a name on which someone listens, or will within 5 s."""
    tx, rx = await _retry_open(lambda waited: _native._try_connect(address, waited))
    return Sender(tx), Receiver(rx)
