"""Waits in an asyncio event loop."""

import asyncio
from collections.abc import Callable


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
