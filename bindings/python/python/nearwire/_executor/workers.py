"""The processes of a pool: starts them, reaps them, and tells when starting more is of no use."""

import collections
import dataclasses
import math
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.process import BaseProcess
from typing import Any

from .connection import Worker
from .errors import WorkerLost, describe_end

# How many workers in a row may be killed without having taken a task, before the pool is broken.
# The lower limit holds until one has got through its initializer.
_MOST_FAILED_STARTS = 20
_MOST_FAILED_FIRST_STARTS = 3
# In seconds: how long a worker that has lost its channel may take to exit, and how long its exit
# status may take to come once its process has gone. It never comes if SIGCHLD is ignored.
_EXIT_WAIT = 0.5


@dataclasses.dataclass
class _Leaving:
    worker: Worker
    is_lost: bool
    """False if the pool has told it to leave."""
    since: float
    gone_since: float = math.inf

    def has_ended(self, now: float) -> bool:
        if self.worker.process.exitcode is not None:
            return True
        try:
            os.kill(self.worker.pid, signal.SIGKILL if self._is_overdue(now) else 0)
        except ProcessLookupError:
            self.gone_since = min(self.gone_since, now)
        except PermissionError:
            pass
        return now > self.gone_since + _EXIT_WAIT

    def _is_overdue(self, now: float) -> bool:
        return self.is_lost and now > self.since + _EXIT_WAIT and self.gone_since == math.inf


class Workers:
    """Any thread may `start` one, with the dispatcher's lock. All else is for the dispatcher."""

    def __init__(
        self,
        most: int,
        context: Any,
        initializer: Callable[..., object] | None,
        initargs: tuple[Any, ...],
    ) -> None:
        self.most = most
        self.is_forking = context.get_start_method() == "fork"
        self.active: list[Worker] = []
        self.new: collections.deque[Worker] = collections.deque()
        """Those that have been started, and that the dispatcher has yet to make active."""
        self.leaving: list[_Leaving] = []
        self.processes: dict[int, BaseProcess] = {}
        """All of those, by their ids."""
        self._arguments = (context, initializer, initargs)
        self._main_file = getattr(sys.modules["__main__"], "__file__", None)
        self._failed_starts = 0
        self._has_been_ready = False

    def start(self) -> None:
        # Python deletes this when the main script ends. A worker that is started during the exit
        # would then not import the script's functions.
        if self._main_file is not None:
            vars(sys.modules["__main__"]).setdefault("__file__", self._main_file)
        worker = Worker(*self._arguments)
        self.processes[worker.pid] = worker.process
        self.new.append(worker)

    def end(self) -> None:
        """Lets go of the initializer's arguments, such as queues and locks."""
        self._arguments = (None, None, ())

    def adopt_new(self) -> None:
        while self.new:
            self.active.append(self.new.popleft())

    def everyone(self) -> list[Worker]:
        return [*self.active, *(leaving.worker for leaving in self.leaving)]

    def dismiss(self, worker: Worker, *, is_lost: bool = False) -> None:
        self.active.remove(worker)
        worker.hang_up()
        self.leaving.append(_Leaving(worker, is_lost, time.monotonic()))
        self._has_been_ready |= worker.is_ready

    def next_reap(self, now: float) -> float:
        """When to call `reap`. Exits are polled, since a grandchild can keep a sentinel open."""
        waited = now - max(leaving.since for leaving in self.leaving)
        return now + min(max(waited / 4, 0.0005), 0.05)

    def reap(self, now: float) -> BrokenProcessPool | None:
        """Forgets the workers that have exited, and fails their tasks. It gives the pool's error if
        workers cannot start."""
        failure = None
        for leaving in [each for each in self.leaving if each.has_ended(now)]:
            worker = leaving.worker
            self.leaving.remove(leaving)
            self.processes.pop(worker.pid, None)
            worker.release()
            if worker.assigned or worker.finished:
                self._failed_starts = 0
            elif leaving.is_lost:
                failure = self._note_failed_start(worker) or failure
            while worker.assigned:
                work = worker.take_first(worker.assigned[0].tasks)
                work.fail(_lost(worker, "while it had this task"))
        return failure

    def _note_failed_start(self, worker: Worker) -> BrokenProcessPool | None:
        if worker.is_ready and not worker.was_wanted:
            return None
        self._failed_starts += 1
        has_been_ready = self._has_been_ready or any(each.is_ready for each in self.active)
        most = _MOST_FAILED_STARTS if has_been_ready else _MOST_FAILED_FIRST_STARTS
        # Anybody can send a signal, but the next worker would repeat an exit.
        has_exited = not worker.is_ready and (worker.process.exitcode or 0) >= 0
        if has_exited or self._failed_starts >= most:
            return _lost(worker, "as it started, in its initializer or while importing the program")
        return None


def _lost(worker: Worker, when: str) -> WorkerLost:
    exitcode = worker.process.exitcode
    error = WorkerLost(f"the worker (process {worker.pid}) {describe_end(exitcode)} {when}")
    error.pid, error.exitcode = worker.pid, exitcode
    return error
