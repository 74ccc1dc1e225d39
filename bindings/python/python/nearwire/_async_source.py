"""What the receiving ends of `nearwire.aio` share: waiting for an item, and `async for`."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from types import FrameType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from . import _native, _settling
from ._async_end import _End, _running_task, _Task
from ._async_wait import IdleChecks, TracebackSearches, expects_timeout
from ._errors import Closed
from ._native import Message, Request

if TYPE_CHECKING:
    from numpy.typing import NDArray


_T = TypeVar("_T")
_R = TypeVar("_R")
_E = TypeVar("_E", bound="_native._End")
_Out = TypeVar("_Out", bound=_native.Receiver | _native.Subscriber)


class _Source(_End[_E], Generic[_E, _T]):
    def __init__(self, end: str | _E) -> None:
        super().__init__(end)
        self._searches = TracebackSearches()

    def _try_take(self) -> _T | None:
        raise NotImplementedError

    def _receive(self, timeout: float | None) -> Awaitable[_T]:
        return self._receive_with(self._try_take, timeout)

    async def _receive_with(self, attempt: Callable[[], _R | None], timeout: float | None) -> _R:
        return await self._run(
            timeout, self._take, attempt, lambda: timeout is not None or expects_timeout()
        )

    async def _take(self, attempt: Callable[[], _R | None], can_time_out: Callable[[], bool]) -> _R:
        end: Any = await self._ready()
        checks = None
        # Nothing is awaited between a take and the return, so a cancellation loses nothing.
        while (taken := attempt()) is None:
            self._calls = 0
            if _native._has_unsettled() and end._source:
                checks = checks or IdleChecks(end._source, can_time_out())
                await checks.readable(self._waiters, end.fileno())
            else:
                await self._waiters.readable(end.fileno())
        if end._source:
            self._searches.keep_going()
        return taken

    def __aiter__(self) -> AsyncIterator[_T]:
        end: Any = self._end
        return _Loop(self) if end is None or end._source else self

    async def __anext__(self) -> _T:
        try:
            # A loop that asks for the next item has finished with its last, even if this times out.
            return await self._take(self._try_take, lambda: False)
        except Closed:
            raise StopAsyncIteration from None


class _Loop(Generic[_T]):
    """The iterator of an `async for` over jobs or requests. Its native part sees the loop end."""

    def __init__(self, source: _Source[Any, _T]) -> None:
        self._source = source
        self._progress = _native._Loop()
        self._has_started = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> _T:
        self._progress.release()
        item = await self._source.__anext__()
        if not self._has_started and (caller := sys._getframe().f_back) is not None:
            self._progress.start_in(caller)
            self._has_started = True
        if isinstance(item, Message | Request):
            self._progress.hold(item)
        return item


class _Messages(_Source[_Out, Message]):
    def _try_take(self) -> Message | None:
        return self.end.try_recv()

    async def recv(self, timeout: float | None = None) -> Message:
        """Waits for the next message."""
        return await self._receive(timeout)

    def try_recv(self) -> Message | None:
        """Takes the next message if it is there, and otherwise gives `None`."""
        return self._try_take()

    async def recv_array(self, timeout: float | None = None) -> NDArray[Any]:
        """Receives a read-only array, without a copy."""
        # NumPy is imported first. If it is missing, no message has been taken yet.
        from . import _arrays  # noqa: F401

        return (await self.recv(timeout)).array

    def recv_object(self, timeout: float | None = None) -> Coroutine[Any, Any, Any]:
        """Receives what was sent with `send_object`, unless its sender is not trusted.

        A job from file:// is done at this task's next receive, or when it closes the receiver.
        """
        # The caller works on the job, also if `wait_for` runs the receive in a task of its own.
        return self._recv_object(sys._getframe(1), _running_task(), timeout)

    async def _recv_object(self, frame: FrameType, caller: _Task, timeout: float | None) -> Any:
        value, watch = await self._receive_with(
            lambda: self.end._try_recv_object(self._begin_job(caller)), timeout
        )
        if watch is not None:
            _settling.watch_frame(frame, watch)
        return value

    def _begin_job(self, caller: _Task) -> int:
        """Precedes a receive that gives no `Message`, and gives the `id` of the task that asks."""
        return 0
