"""Waits for descriptors in an asyncio event loop, and settles finished jobs meanwhile."""

import asyncio
import sys
import time
from collections.abc import Callable

from . import _native, _settling
from ._frames import stack

_TIMEOUT_NAMES = {"CancelledError", "TimeoutError", "timeout", "timeout_at"}


class Waiters:
    """The tasks that wait for one descriptor, for which an event loop takes only one callback."""

    def __init__(self, on_readable: Callable[[], None] | None = None) -> None:
        self._on_readable = on_readable
        self._futures: dict[asyncio.Future[None], None] = {}
        self._watched: tuple[asyncio.AbstractEventLoop, int] | None = None

    def watch(self, fd: int) -> None:
        watched = (asyncio.get_running_loop(), fd)
        if self._watched != watched:
            self.wake()
            watched[0].add_reader(fd, self._on_readable or self.wake)
            self._watched = watched

    async def readable(self, fd: int) -> None:
        self.watch(fd)
        future = asyncio.get_running_loop().create_future()
        self._futures[future] = None
        try:
            await future
        finally:
            self._futures.pop(future, None)
            if future.cancelled() and not self._futures:
                self.wake()

    def wake(self) -> None:
        """Stops watching, and wakes every task. It must come before the descriptor is closed."""
        if self._watched is not None:
            (loop, fd), self._watched = self._watched, None
            loop.remove_reader(fd)
        futures, self._futures = self._futures, {}
        for future in futures:
            if not future.done() and not future.get_loop().is_closed():
                future.set_result(None)


def expects_timeout() -> bool:
    """Guesses from the names in its code whether the running task has a timeout of its own."""
    task = asyncio.current_task()
    outermost = task and getattr(task.get_coro(), "cr_frame", None)
    for frame in stack(sys._getframe().f_back):
        is_ours = frame.f_globals.get("__package__") == __package__
        if not is_ours and not _TIMEOUT_NAMES.isdisjoint(frame.f_code.co_names):
            return True
        if frame is outermost:
            break
    return False


class IdleChecks:
    """One wait for a job or a request, which now and then settles earlier ones."""

    def __init__(self, source: int, can_time_out: bool) -> None:
        self._source = source
        self._can_time_out = can_time_out
        self._pause = _native._FIRST_CHECK
        self._due = asyncio.get_running_loop().time() + self._pause

    async def readable(self, waiters: Waiters, fd: int) -> None:
        loop = asyncio.get_running_loop()
        timer = loop.call_at(self._due, waiters.wake)
        try:
            await waiters.readable(fd)
        except asyncio.CancelledError:
            # The cancellation must not fail the job from before this wait, which is finished.
            _settling.settle_idle(self._source, self._can_time_out)
            raise
        finally:
            timer.cancel()
        if loop.time() >= self._due:
            _settling.settle_idle(self._source, self._can_time_out)
            self._pause = min(2 * self._pause, _native._LONGEST_CHECK)
            self._due = loop.time() + self._pause


class TracebackSearches:
    """A timer that settles the items in kept tracebacks, even if no task receives any more."""

    def __init__(self) -> None:
        self._due = 0.0

    def keep_going(self) -> None:
        if time.monotonic() >= self._due:
            self._plan()

    def _plan(self) -> None:
        self._due = time.monotonic() + 2 * _settling.SEARCH_PAUSE
        asyncio.get_running_loop().call_later(_settling.SEARCH_PAUSE, self._search, self._due)

    def _search(self, due: float) -> None:
        _settling.settle_tracebacks()
        # If this timer was so late that `keep_going` has set another, that one carries on.
        if due == self._due:
            self._due = 0.0
            if _native._has_unsettled():
                self._plan()
