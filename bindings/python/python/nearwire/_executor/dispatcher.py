"""The thread that sends a pool's tasks and receives their results."""

import contextlib
import math
import signal
import time

from .. import _native
from .._errors import Closed, Error, PeerLost, TimedOut
from . import protocol
from .connection import Worker
from .control import Control
from .errors import broken, copy_of
from .idle import IdleWait, seconds_until
from .scheduling import LARGEST_AHEAD, PATIENCE, Scheduler
from .work import Work

# How long a task has after Ctrl-C before its worker is killed, in seconds.
_INTERRUPT_GRACE = 1.0


class Dispatcher:
    def __init__(self, control: Control, max_tasks_per_child: int | None) -> None:
        self._control = control
        self._workers = control.workers
        self._backlog = control.backlog
        self._scheduler = Scheduler(control.workers.most, max_tasks_per_child)
        self._wait_set = _native.WaitSet()
        self._idle = IdleWait(control)
        self._kill_time = math.inf

    def run(self) -> None:
        try:
            while self._step():
                pass
        except BaseException as error:
            self._abandon(error)
        finally:
            self._control.shortcut.end()
            self._workers.end()
            self._control.has_ended.set()

    def _step(self) -> bool:
        """Does what can be done now, and waits for an event. False once the pool has ended."""
        workers, now = self._workers, time.monotonic()
        workers.adopt_new()
        due = math.inf
        if workers.leaving and (failure := workers.reap(now)):
            self._control.fail(failure)
        if self._control.is_closing:
            due = self._wind_down(now)
            if not (workers.active or workers.leaving or self._control.has_more()):
                return False

        is_backlogged = self._dispatch(now)
        due = min(due, self._revoke_overdue(now, is_backlogged))
        if workers.leaving:
            due = min(due, workers.next_reap(now))
        if self._control.is_closing and not is_backlogged and not self._is_any_assigned():
            due = min(due, now if workers.active else math.inf)
        # The flag is set before the last look at the backlog, so that no submit goes unnoticed.
        self._control.awaits_work = not is_backlogged
        if is_backlogged or not self._backlog:
            self._wait(due)
        self._control.awaits_work = False
        return True

    def _is_any_assigned(self) -> bool:
        return any(worker.assigned for worker in self._workers.active)

    def _wait(self, due: float) -> None:
        """Waits for an event or until `due`, and handles the event."""
        sources: dict[object, Worker | None] = {}
        for worker in self._workers.active:
            if worker.assigned or worker.held_until == math.inf:
                sources[worker.rx] = worker
            if not worker.is_ready:
                sources[worker.rx] = sources[worker.process.sentinel] = worker
        if not sources:
            lendable = self._scheduler.worker_to_lend(self._workers.active)
            for worker in self._idle.wait(due, lendable):
                self._lose(worker)
            return
        sources[self._control.wakeup.fd] = None
        try:
            ready = self._wait_set.wait(sources, seconds_until(due))
        except TimedOut:
            return
        if (sender := sources[ready]) is None:
            self._control.wakeup.clear()
        elif ready is not sender.rx or not self._receive(sender):
            self._lose(sender)

    def _receive(self, worker: Worker, *, takes_all: bool = False) -> bool:
        """Handles a worker's messages. False if it has gone."""
        # Unless it takes all, one worker that keeps answering must not hold the others up.
        for _ in range(1 << 62 if takes_all else max(len(worker.assigned), 1)):
            try:
                message = worker.rx.try_recv()
            except Error:
                return False
            if message is None:
                break
            self._handle(worker, message)
        if self._scheduler.is_spent(worker) and not takes_all:
            self._workers.dismiss(worker)
        return True

    def _handle(self, worker: Worker, message: _native.Message) -> None:
        if message.tag == protocol.IDLE:
            return
        worker.last_active = time.monotonic()
        self._idle.note_message(len(message), worker.last_active)
        worker.held_until = 0
        if message.tag == protocol.READY:
            worker.is_ready, worker.is_interruptible = True, message == b"\1"
        elif not worker.is_ready:
            cause = protocol.unpack_error(message, message.parts)
            self._control.fail(broken(f"a worker's initializer raised {cause!r}", cause))
        elif timing := worker.take_answer(message):
            self._scheduler.note_time(*timing)

    def _take_back(self, worker: Worker) -> bool:
        """Queues again what a worker has not started, and takes the results that it has so far.
        False if it has gone."""
        self._backlog.put_back(worker.revoke())
        is_there = self._receive(worker, takes_all=True)
        worker.take_logged()
        return is_there

    def _lose(self, worker: Worker) -> None:
        worker.was_wanted = bool(worker.assigned) or worker.was_wanted
        self._take_back(worker)
        self._workers.dismiss(worker, is_lost=True)

    def _revoke(self, worker: Worker) -> None:
        if not self._take_back(worker):
            self._lose(worker)
        elif self._scheduler.is_spent(worker):
            self._workers.dismiss(worker)

    def _revoke_overdue(self, now: float, is_backlogged: bool) -> float:
        """Takes work back from workers that are slow to start it. It gives when to look again."""
        active, due = self._workers.active, math.inf
        idle = None if is_backlogged else self._scheduler.idle_worker(active, now)
        is_any_idle = idle is not None and idle.is_ready
        for worker in [*active]:
            if worker.held_until > now:
                due = min(due, worker.held_until)
            # Behind a long task there may be tasks to take back, and before it results in the log.
            if not (worker.assigned and (worker.has_unclaimed() or worker.count_assigned() > 1)):
                continue
            revoke_time = self._scheduler.revoke_time(worker, is_any_idle, now)
            due = min(due, revoke_time)
            if now < revoke_time:
                continue
            if worker.has_claimed() and now > worker.last_active + PATIENCE:
                self._scheduler.note_time(worker.assigned[0].kind, now - worker.last_active)
            _hold(worker, now, is_working=worker.has_claimed())
            self._revoke(worker)
        return due

    def _dispatch(self, now: float) -> bool:
        """Sends work to the workers that can take it. True if some has to wait."""
        backlog, scheduler, active = self._backlog, self._scheduler, self._workers.active
        while backlog:
            work = backlog.first()
            if self._control.cancels or self._control.failure is not None or work.is_cancelled():
                backlog.popleft()
                self._drop(work)
                continue
            worker = scheduler.idle_worker(active, now)
            if worker is None and self._replace_worker():
                continue
            worker = worker or scheduler.busy_worker(active, work, now)
            if worker is None or not self._assign(worker, work, now):
                return True
        return False

    def _assign(self, worker: Worker, work: Work, now: float) -> bool:
        """Takes the first tasks of the first work from the backlog. False if they must wait."""
        try:
            packed = work.pack(self._scheduler.batch_size(worker, work))
        except BaseException as error:
            _fail(self._backlog.take(1), error)
            return True
        size = sum(map(len, packed.parts))
        if worker.assigned and size > LARGEST_AHEAD:
            return False
        work = self._backlog.take(packed.tasks)
        if not work.begin():
            return True
        try:
            worker.send(work, packed)
        except (TimedOut, PeerLost, Closed) as error:
            work.undo_begin()
            self._backlog.appendleft(work)
            if isinstance(error, TimedOut):
                _hold(worker, now, is_working=bool(worker.assigned))
            else:
                worker.was_wanted = True
                self._lose(worker)
        except (Error, MemoryError) as error:
            work.fail(error.with_traceback(None))
        worker.last_size = size
        self._idle.note_message(size, now)
        return True

    def _drop(self, work: Work) -> None:
        if self._control.failure is None or work.is_cancelled():
            work.cancel()
        elif work.begin():
            work.fail(copy_of(self._control.failure))

    def _replace_worker(self) -> bool:
        """Starts a worker in place of one that has left. False if the pool has them all."""
        workers = self._workers
        if len(workers.processes) == workers.most and not workers.new:
            return False
        with self._control.lock:
            try:
                if not workers.new and len(workers.processes) < workers.most:
                    workers.start()
            except Exception as error:
                if workers.processes:
                    return False
                self._control.fail(broken(f"a worker could not be started: {error!r}", error))
        workers.adopt_new()
        return True

    def _wind_down(self, now: float) -> float:
        """Ends the workers of a pool that is closing. It gives when to look again."""
        workers = self._workers
        is_forced = bool(
            self._control.interrupts or self._control.signal_for_all or self._control.failure
        )
        for worker in [*workers.active] if self._control.cancels or is_forced else ():
            if worker.has_unclaimed() and (is_forced or worker.count_assigned() > 1):
                self._revoke(worker)
        if number := self._control.signal_for_all:
            self._control.signal_for_all = None
            for worker in workers.everyone():
                worker.signal(number)
        due = self._stop_tasks(now) if self._control.interrupts else math.inf
        if not self._is_any_assigned() and not self._control.has_more():
            for worker in [*workers.active]:
                workers.dismiss(worker)
        return due

    def _stop_tasks(self, now: float) -> float:
        """After Ctrl-C: interrupts the tasks, and later kills them. It gives when that is."""
        if self._kill_time == math.inf:
            self._kill_time = now + _INTERRUPT_GRACE
            for worker in self._workers.active:
                if worker.is_interruptible and (worker.assigned or not worker.is_ready):
                    worker.signal(signal.SIGINT)
        for worker in self._workers.everyone():
            if self._control.interrupts > 1 or (worker.is_interruptible and now >= self._kill_time):
                worker.signal(signal.SIGKILL)
        return self._kill_time if now < self._kill_time else math.inf

    def _abandon(self, error: BaseException) -> None:
        """Fails all work after an exception in this thread, as from a future's callback."""
        with self._control.lock:
            self._control.fail(broken(f"the pool's thread raised {error!r}", error))
        self._workers.adopt_new()
        self._control.shortcut.take_back()
        for worker in self._workers.everyone():
            worker.hang_up()
            worker.signal(signal.SIGKILL)
            worker.release()
            for work in worker.assigned:
                work.undo_begin()
                self._backlog.append(work)
        while self._backlog:
            # Further callbacks may raise in the same way.
            with contextlib.suppress(BaseException):
                self._drop(self._backlog.take(self._backlog.first().tasks))


def _hold(worker: Worker, now: float, *, is_working: bool) -> None:
    """Gives a worker no work until its next message, or for a while if none is due."""
    worker.held_until = math.inf if is_working or not worker.is_ready else now + PATIENCE


def _fail(work: Work, error: BaseException) -> None:
    if work.begin():
        work.fail(error.with_traceback(None))
