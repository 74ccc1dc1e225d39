"""What the ends of `nearwire.aio` share: opening, timeouts, closing and taking turns."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, Self, TypeVar

from . import _native
from ._async_wait import Waiters
from ._errors import Closed, NotFound, TimedOut

_T = TypeVar("_T")
_E = TypeVar("_E", bound="_native._End")
_Task = asyncio.Task[Any] | None

# The pause between attempts to open, in seconds.
_OPEN_RETRY_PAUSE = 0.01
# An end that is always ready lets other tasks run after this many calls.
_CALLS_BEFORE_YIELD = 64


def _running_task() -> _Task:
    """`None` in a coroutine that the garbage collector closes, which can await nothing."""
    try:
        return asyncio.current_task()
    except RuntimeError:
        return None


async def _retry_open(attempt: Callable[[float], _T | None]) -> _T:
    start = time.monotonic()
    while (opened := attempt(time.monotonic() - start)) is None:
        await asyncio.sleep(_OPEN_RETRY_PAUSE)
    return opened


class _End(Generic[_E]):
    _kind: type[_E]

    def __init__(self, end: str | _E) -> None:
        self._waiters = Waiters()
        self._calls = 0
        self._closed = False
        self._address = end if isinstance(end, str) else end.address
        self._end = self._kind._try_open(end, 0.0) if isinstance(end, str) else end._take_over()

    @property
    def end(self) -> _E:
        """The blocking end, for its attributes and its calls that never wait. Do not close it."""
        if self._end is None:
            raise NotFound("this end is not open yet: await it first")
        return self._end

    @property
    def address(self) -> str:
        """The address that this end was opened with. For port 0, it has the real port."""
        return self._address if self._end is None else self._end.address

    def close(self) -> None:
        """Closes this end, and raises if that loses a message. Calls in it raise `Closed`."""
        self._end_waits()
        if self._end is not None:
            self._end.close()

    def _end_waits(self) -> None:
        self._closed = True
        self._waiters.wake()

    async def aclose(self) -> None:
        """Like `close`, but what that could wait for is waited for in the event loop."""
        self.close()

    async def _run(
        self, timeout: float | None, call: Callable[..., Awaitable[_T]], *args: Any
    ) -> _T:
        if timeout is None or timeout == math.inf:
            return await call(*args)
        if not timeout > 0:
            # The count is reset so that this call does not yield, which would time it out untried.
            timeout = self._calls = 0
        try:
            async with asyncio.timeout(timeout):
                return await call(*args)
        except TimeoutError as error:
            if isinstance(error, TimedOut):
                raise
            _native._count_error()
            raise TimedOut(f"{self._end or type(self).__name__}: timed out") from None

    async def _ready(self) -> _E:
        self._calls += 1
        if self._calls % _CALLS_BEFORE_YIELD == 0:
            await asyncio.sleep(0)
        return self._end or await _retry_open(self._attempt)

    def _attempt(self, waited: float) -> _E | None:
        if self._closed:
            raise Closed("this end is closed")
        self._end = self._end or self._kind._try_open(self._address, waited)
        return self._end

    async def __aenter__(self) -> Self:
        await self._ready()
        return self

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        self._end_waits()
        if self._end is not None:
            self._end.__exit__(kind, error, traceback)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    def __repr__(self) -> str:
        return f"<async {self._end or type(self).__name__}>"


class _Outgoing(_End[_E]):
    """An end that sends. The tasks that share it take turns, in the order in which they came."""

    def __init__(self, end: str | _E) -> None:
        super().__init__(end)
        self._turn = asyncio.Lock()
        self._alarm: _native._Alarm | None = None

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        if self._closed or (self._end is not None and not self._end._can_reopen):
            raise TypeError("only an open end that was made from an address can be pickled")
        return type(self), (self.address,)

    def _set_alarm(self, alarm: _native._Alarm, began: float) -> None:
        raise NotImplementedError

    async def _retry(self, attempt: Callable[[_E], _T]) -> _T:
        """Repeats `attempt`, which must not wait, each time that there may be room for it."""
        began = time.monotonic()
        async with self._turn:
            end = await self._ready()
            while True:
                try:
                    return attempt(end)
                except TimedOut:
                    self._alarm = self._alarm or _native._Alarm()
                self._set_alarm(self._alarm, began)
                await self._waiters.readable(self._alarm.fileno())
