"""How the dispatcher waits while no worker has a task."""

import math
import select
import time

from . import shortcut
from .connection import Worker
from .control import Control

# How long a pool must be idle, in seconds, before the memory of its large messages is freed, and
# the size from which that is worth it.
_IDLE_TIME = 3.5
_LARGE = 1 << 20


def seconds_until(due: float) -> float | None:
    return None if due == math.inf else max(due - time.monotonic(), 0)


class IdleWait:
    """It uses `poll`. A wait set would spin for an answer, while the program needs the CPU."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._free_time = math.inf

    def note_message(self, size: int, now: float) -> None:
        if size >= _LARGE or self._free_time < math.inf:
            self._free_time = now + _IDLE_TIME

    def wait(self, due: float, lendable: Worker | None) -> list[Worker]:
        """Waits for the program or until `due`, and gives the workers that have died."""
        active, due = self._control.workers.active, min(due, self._free_time)
        sentinels = {worker.process.sentinel: worker for worker in active}
        poll = select.poll()
        for fd in (self._control.wakeup.fd, *sentinels):
            poll.register(fd, select.POLLIN)
        if lendable is not None and self._control.shortcut.is_wanted():
            ended = self._lend_until_needed(lendable, poll, due)
        else:
            ended = self._poll(poll, due)
        if time.monotonic() >= self._free_time:
            self._free_time = math.inf
            for worker in active:
                worker.free_idle_memory()
        return [sentinels[fd] for fd in ended]

    def _poll(self, poll: "select.poll", due: float) -> list[int]:
        """Waits for a wake-up or until `due`. It gives the sentinels of workers that have ended."""
        timeout = seconds_until(due)
        ready = [fd for fd, _ in poll.poll(timeout and timeout * 1000)]
        if self._control.wakeup.fd in ready:
            self._control.wakeup.clear()
            ready.remove(self._control.wakeup.fd)
        return ready

    def _lend_until_needed(self, worker: Worker, poll: "select.poll", due: float) -> list[int]:
        """Like `_poll`, with the worker lent out for as long as there is nothing else to do."""
        lent, channel = self._control.shortcut, self._control.shortcut.channel
        lent.lend(worker)
        seen, ended = channel.ticket, list[int]()
        while not (ended or self._is_needed(due)):
            # The flag is cleared before the look, so that a later task wakes this thread.
            lent.is_watched = False
            is_used, seen = seen != channel.ticket, channel.ticket
            if not is_used and not channel.is_free and seen == channel.ticket:
                lent.take_back(is_unattended=True)
                break
            lent.is_watched = is_used
            ended = self._poll(
                poll, min(due, time.monotonic() + shortcut.PATIENCE) if is_used else due
            )
        lent.take_back()
        return ended

    def _is_needed(self, due: float) -> bool:
        has_news = (
            self._control.backlog
            or self._control.workers.new
            or self._control.is_closing
            or self._control.shortcut.is_recalled
        )
        return bool(has_news) or time.monotonic() >= due
