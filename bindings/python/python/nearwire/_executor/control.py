"""What the program's threads share with the dispatcher.

They only add to the backlog and set flags. So a `KeyboardInterrupt` in one of them, which can come
between any two steps, never leaves a worker's state half changed.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool

from .. import _native
from .._errors import Forked
from .backlog import Backlog
from .errors import copy_of
from .shortcut import Shortcut, is_any_future_locked_by_caller
from .work import Call, Map
from .workers import Workers


class Control:
    def __init__(self, workers: Workers, run: Callable[["Control"], None]) -> None:
        """The first task starts a thread that calls `run`."""
        self.workers = workers
        self.backlog = Backlog()
        self.wakeup = _native._Wakeup()
        self.shortcut = Shortcut(self.wakeup)
        self.lock = threading.RLock()
        """For starting workers, and for the last task before the end. A signal handler may take it
        while its thread has it."""
        self.pid = os.getpid()
        self.thread: threading.Thread | None = None
        """From the first task until it has been joined."""
        self._run = run

        # What the program asks for.
        self.is_closing = False
        self.cancels = False
        self.interrupts = 0
        self.signal_for_all: int | None = None

        # What the dispatcher tells it.
        self.awaits_work = False
        self.failure: BrokenProcessPool | None = None
        """Why the pool is broken."""
        self.has_ended = threading.Event()

    def check_open(self) -> None:
        if self.pid != os.getpid():
            raise Forked("this pool belongs to the process that this one was forked from")
        if self.failure is not None:
            raise copy_of(self.failure)
        if self.is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def may_take_shortcut(self) -> bool:
        return self.shortcut.channel.is_free and not (self.is_closing or self.backlog)

    def submit(self, work: Call | Map, tasks: int) -> None:
        self.check_open()
        with self.lock:
            if self.is_closing:
                self.check_open()
            try:
                if len(self.workers.processes) < self.workers.most:
                    self._start_workers_for(tasks)
                self.backlog.append(work)
            finally:
                if self.thread is None and self.workers.new:
                    self._start_thread()
        if self.awaits_work or self.workers.new:
            self.wakeup.set()

    def _start_thread(self) -> None:
        thread = threading.Thread(
            target=self._run, args=[self], name="nearwire-executor", daemon=False
        )
        try:
            thread.start()
        finally:
            # Ctrl-C can end the wait for a thread that does start.
            if thread.ident is not None or thread in threading.enumerate():
                self.thread = thread

    def _start_workers_for(self, tasks: int) -> None:
        """Starts them in the caller's thread, which then gets the error if that fails."""
        workers = self.workers
        if workers.is_forking:
            # A fork is safest before there are threads, so all are started at the first task.
            wanted = workers.most if self.thread is None else 0
        else:
            wanted = (
                tasks + len(self.backlog) + sum(bool(each.assigned) for each in [*workers.active])
            )
        while len(workers.processes) < min(wanted, workers.most):
            workers.start()

    def close(self, *, cancels: bool = False, signal_for_all: int | None = None) -> None:
        """Lets the pool end once its work is done, or has been cancelled."""
        self.cancels |= cancels
        self.signal_for_all = signal_for_all or self.signal_for_all
        self.is_closing = True
        self.wakeup.set()

    def interrupt(self) -> None:
        """Cancels all work, and interrupts the tasks that run. The second call kills them."""
        self.interrupts += 1
        self.close(cancels=True)

    def thread_to_wait_for(self) -> threading.Thread | None:
        """`None` if there is none, or if that needs the caller to go on: in a future's callback, or
        in a signal handler that has interrupted `submit` or a future's call."""
        if self.pid != os.getpid() or self.lock._is_owned():  # type: ignore[attr-defined]
            return None
        if is_any_future_locked_by_caller():
            return None
        with self.lock:
            return None if self.thread is threading.current_thread() else self.thread

    # These are for the dispatcher.

    def has_more(self) -> bool:
        with self.lock:
            return bool(self.backlog or self.workers.new)

    def fail(self, failure: BrokenProcessPool) -> None:
        self.failure = self.failure or failure
        self.is_closing = True
