"""The thread that sends a pool's tasks and receives their results.

Other threads only add to its queue and set its flags. So a `KeyboardInterrupt` in one of them,
which can come between any two steps, never leaves a worker's state half changed.
"""

import contextlib
import math
import os
import select
import signal
import threading
import time
from concurrent.futures.process import BrokenProcessPool

from .. import _native
from .._errors import Closed, Error, Forked, PeerLost, TimedOut
from . import protocol, shortcut
from .backlog import Backlog
from .connection import Worker
from .scheduling import LARGEST_AHEAD, PATIENCE, Scheduler
from .work import Call, Map, Work
from .workers import Workers

# In seconds: how long a task has after Ctrl-C before its worker is killed, and how long a pool must
# be idle before the memory of its large messages is freed.
_INTERRUPT_GRACE = 1.0
_IDLE_TIME = 3.5
# A pool whose messages were all shorter than this has too little memory to be worth freeing.
_LARGE = 1 << 20


class Dispatcher:
    def __init__(self, workers: Workers, max_tasks_per_child: int | None) -> None:
        self.workers = workers
        self.failure: BrokenProcessPool | None = None
        """Why the pool is broken."""
        self.has_ended = threading.Event()
        self.thread: threading.Thread | None = None
        """From the first task until it has been joined."""
        self.pid = os.getpid()

        # What other threads ask for. A signal handler may ask while its thread is submitting.
        self._lock = threading.RLock()
        self._queue = Backlog()
        self._is_closing = False
        self._cancels = False
        self._interrupts = 0
        self._signal_for_all: int | None = None
        self._wakeup = _native._Wakeup()
        self._awaits_work = False
        self.shortcut = shortcut.Shortcut(self._wakeup)

        self._scheduler = Scheduler(workers.most, max_tasks_per_child)
        self._wait_set = _native.WaitSet()
        self._kill_time = math.inf
        self._has_large_memory = False
        self._last_message = 0.0

    # These methods are for any thread.

    def check_open(self) -> None:
        if self.pid != os.getpid():
            raise Forked("this pool belongs to the process that this one was forked from")
        if self.failure is not None:
            raise _copy_of(self.failure)
        if self._is_closing:
            raise RuntimeError("cannot schedule new futures after shutdown")

    def may_take_shortcut(self) -> bool:
        return self.shortcut.channel.is_free and not (self._is_closing or self._queue)

    def submit(self, work: Call | Map, tasks: int) -> None:
        self.check_open()
        with self._lock:
            if self._is_closing:
                self.check_open()
            try:
                if len(self.workers.processes) < self.workers.most:
                    self._start_workers_for(tasks)
                self._queue.append(work)
            finally:
                if self.thread is None and self.workers.new:
                    self._start_thread()
        if self._awaits_work or self.workers.new:
            self._wakeup.set()

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run, name="nearwire-executor", daemon=False)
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
                tasks + len(self._queue) + sum(bool(each.assigned) for each in [*workers.active])
            )
        while len(workers.processes) < min(wanted, workers.most):
            workers.start()

    def close(self, *, cancels: bool = False, signal_for_all: int | None = None) -> None:
        """Lets the pool end once its work is done, or has been cancelled."""
        self._cancels |= cancels
        self._signal_for_all = signal_for_all or self._signal_for_all
        self._is_closing = True
        self._wakeup.set()

    def interrupt(self) -> None:
        """Cancels all work, and interrupts the tasks that run. The second call kills them."""
        self._interrupts += 1
        self.close(cancels=True)

    def is_interrupted(self) -> bool:
        return self._interrupts > 0

    def thread_to_wait_for(self) -> threading.Thread | None:
        """`None` if there is none, or if that needs the caller to go on: in a future's callback, or
        in a signal handler that has interrupted `submit`."""
        if self.pid != os.getpid() or self._lock._is_owned():  # type: ignore[attr-defined]
            return None
        with self._lock:
            return None if self.thread is threading.current_thread() else self.thread

    # The rest runs in the pool's own thread.

    def _run(self) -> None:
        try:
            while self._step():
                pass
        except BaseException as error:
            self._abandon(error)
        finally:
            self.shortcut.end()
            self.workers.end()
            self.has_ended.set()

    def _step(self) -> bool:
        """Does what can be done now, and waits for an event. False once the pool has ended."""
        workers, now = self.workers, time.monotonic()
        workers.adopt_new()
        due = math.inf
        if workers.leaving and (failure := workers.reap(now)):
            self._break(failure)
        if self._is_closing:
            due = self._wind_down(now)
            if not (workers.active or workers.leaving or self._has_more()):
                return False

        is_backlogged = self._dispatch(now)
        due = min(due, self._revoke_overdue(now, is_backlogged))
        if workers.leaving:
            due = min(due, workers.next_reap(now))
        if self._is_closing and not is_backlogged and not self._is_any_assigned():
            due = min(due, now if workers.active else math.inf)
        # The flag is set before the last look at the queue, so that no submit goes unnoticed.
        self._awaits_work = not is_backlogged
        if is_backlogged or not self._queue:
            self._wait(due)
        self._awaits_work = False
        return True

    def _has_more(self) -> bool:
        with self._lock:
            return bool(self._queue or self.workers.new)

    def _is_any_assigned(self) -> bool:
        return any(worker.assigned for worker in self.workers.active)

    def _wait(self, due: float) -> None:
        """Waits for an event or until `due`, and handles the event."""
        sources: dict[object, Worker | None] = {}
        for worker in self.workers.active:
            if worker.assigned or worker.held_until == math.inf:
                sources[worker.rx] = worker
            if not worker.is_ready:
                sources[worker.rx] = sources[worker.process.sentinel] = worker
        if not sources:
            self._wait_idle(due)
            return
        sources[self._wakeup.fd] = None
        try:
            ready = self._wait_set.wait(sources, _seconds_until(due))
        except TimedOut:
            return
        if (sender := sources[ready]) is None:
            self._wakeup.clear()
        elif ready is not sender.rx or not self._receive(sender):
            self._lose(sender)

    def _wait_idle(self, due: float) -> None:
        """No answer can come. A wait set would spin for one, while the program needs the CPU."""
        if self._has_large_memory:
            due = min(due, self._last_message + _IDLE_TIME)
        sentinels = {worker.process.sentinel: worker for worker in self.workers.active}
        poll = select.poll()
        for fd in (self._wakeup.fd, *sentinels):
            poll.register(fd, select.POLLIN)
        worker = self._scheduler.worker_to_lend(self.workers.active)
        if worker is not None and self.shortcut.is_wanted():
            ended = self._lend_until_needed(worker, poll, due)
        else:
            ended = self._poll(poll, due)
        for fd in ended:
            self._lose(sentinels[fd])
        if self._has_large_memory and time.monotonic() >= self._last_message + _IDLE_TIME:
            self._has_large_memory = False
            for worker in self.workers.active:
                worker.free_idle_memory()

    def _poll(self, poll: "select.poll", due: float) -> list[int]:
        """Waits for a wake-up or until `due`. It gives the sentinels of workers that have ended."""
        timeout = _seconds_until(due)
        ready = [fd for fd, _ in poll.poll(timeout and timeout * 1000)]
        if self._wakeup.fd in ready:
            self._wakeup.clear()
            ready.remove(self._wakeup.fd)
        return ready

    def _lend_until_needed(self, worker: Worker, poll: "select.poll", due: float) -> list[int]:
        """Like `_poll`, with the worker lent out for as long as there is nothing else to do."""
        lent, channel = self.shortcut, self.shortcut.channel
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
        has_news = self._queue or self.workers.new or self._is_closing or self.shortcut.is_recalled
        return bool(has_news) or time.monotonic() >= due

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
            self.workers.dismiss(worker)
        return True

    def _handle(self, worker: Worker, message: _native.Message) -> None:
        if message.tag == protocol.IDLE:
            return
        self._last_message = worker.last_active = time.monotonic()
        self._has_large_memory |= len(message) >= _LARGE
        worker.held_until = 0
        if message.tag == protocol.READY:
            worker.is_ready, worker.is_interruptible = True, message == b"\1"
        elif not worker.is_ready:
            cause = protocol.unpack_error(message, message.parts)
            self._break(_broken(f"a worker's initializer raised {cause!r}", cause))
        elif timing := worker.take_answer(message):
            self._scheduler.note_time(*timing)

    def _take_back(self, worker: Worker) -> bool:
        """Queues again what a worker has not started, and takes the results that it has so far.
        False if it has gone."""
        self._queue.put_back(worker.revoke())
        is_there = self._receive(worker, takes_all=True)
        worker.take_logged()
        return is_there

    def _lose(self, worker: Worker) -> None:
        worker.was_wanted = bool(worker.assigned) or worker.was_wanted
        self._take_back(worker)
        self.workers.dismiss(worker, is_lost=True)

    def _revoke(self, worker: Worker) -> None:
        if not self._take_back(worker):
            self._lose(worker)
        elif self._scheduler.is_spent(worker):
            self.workers.dismiss(worker)

    def _revoke_overdue(self, now: float, is_backlogged: bool) -> float:
        """Takes work back from workers that are slow to start it. It gives when to look again."""
        active, due = self.workers.active, math.inf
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
        queue, scheduler, active = self._queue, self._scheduler, self.workers.active
        while queue:
            work = queue.first()
            if self._cancels or self.failure is not None or work.is_cancelled():
                queue.popleft()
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
        """Takes the first tasks of the first work out of the queue. False if they must wait."""
        try:
            packed = work.pack(self._scheduler.batch_size(worker, work))
        except BaseException as error:
            _fail(self._queue.take(1), error)
            return True
        size = sum(map(len, packed.parts))
        if worker.assigned and size > LARGEST_AHEAD:
            return False
        work = self._queue.take(packed.tasks)
        if not work.begin():
            return True
        try:
            worker.send(work, packed)
        except (TimedOut, PeerLost, Closed) as error:
            work.undo_begin()
            self._queue.appendleft(work)
            if isinstance(error, TimedOut):
                _hold(worker, now, is_working=bool(worker.assigned))
            else:
                worker.was_wanted = True
                self._lose(worker)
        except (Error, MemoryError) as error:
            work.fail(error.with_traceback(None))
        worker.last_size = size
        self._has_large_memory |= size >= _LARGE
        return True

    def _drop(self, work: Work) -> None:
        if self.failure is None or work.is_cancelled():
            work.cancel()
        elif work.begin():
            work.fail(_copy_of(self.failure))

    def _replace_worker(self) -> bool:
        """Starts a worker in place of one that has left. False if the pool has them all."""
        workers = self.workers
        if len(workers.processes) == workers.most and not workers.new:
            return False
        with self._lock:
            try:
                if not workers.new and len(workers.processes) < workers.most:
                    workers.start()
            except Exception as error:
                if workers.processes:
                    return False
                self._break(_broken(f"a worker could not be started: {error!r}", error))
        workers.adopt_new()
        return True

    def _break(self, failure: BrokenProcessPool) -> None:
        self.failure = self.failure or failure
        self._is_closing = True

    def _wind_down(self, now: float) -> float:
        """Ends the workers of a pool that is closing. It gives when to look again."""
        workers = self.workers
        is_forced = bool(self._interrupts or self._signal_for_all or self.failure)
        for worker in [*workers.active] if self._cancels or is_forced else ():
            if worker.has_unclaimed() and (is_forced or worker.count_assigned() > 1):
                self._revoke(worker)
        if number := self._signal_for_all:
            self._signal_for_all = None
            for worker in workers.everyone():
                worker.signal(number)
        due = self._stop_tasks(now) if self._interrupts else math.inf
        if not self._is_any_assigned() and not self._has_more():
            for worker in [*workers.active]:
                workers.dismiss(worker)
        return due

    def _stop_tasks(self, now: float) -> float:
        """After Ctrl-C: interrupts the tasks, and later kills them. It gives when that is."""
        if self._kill_time == math.inf:
            self._kill_time = now + _INTERRUPT_GRACE
            for worker in self.workers.active:
                if worker.is_interruptible and (worker.assigned or not worker.is_ready):
                    worker.signal(signal.SIGINT)
        for worker in self.workers.everyone():
            if self._interrupts > 1 or (worker.is_interruptible and now >= self._kill_time):
                worker.signal(signal.SIGKILL)
        return self._kill_time if now < self._kill_time else math.inf

    def _abandon(self, error: BaseException) -> None:
        """Fails all work after an exception in this thread, as from a future's callback."""
        with self._lock:
            self._break(_broken(f"the pool's thread raised {error!r}", error))
        self.workers.adopt_new()
        self.shortcut.take_back()
        for worker in self.workers.everyone():
            worker.hang_up()
            worker.signal(signal.SIGKILL)
            worker.release()
            for work in worker.assigned:
                work.undo_begin()
                self._queue.append(work)
        while self._queue:
            # Further callbacks may raise in the same way.
            with contextlib.suppress(BaseException):
                self._drop(self._queue.take(self._queue.first().tasks))


def _hold(worker: Worker, now: float, *, is_working: bool) -> None:
    """Gives a worker no work until its next message, or for a while if none is due."""
    worker.held_until = math.inf if is_working or not worker.is_ready else now + PATIENCE


def _seconds_until(due: float) -> float | None:
    return None if due == math.inf else max(due - time.monotonic(), 0)


def _fail(work: Work, error: BaseException) -> None:
    if work.begin():
        work.fail(error.with_traceback(None))


def _broken(text: str, cause: BaseException) -> BrokenProcessPool:
    error = BrokenProcessPool(f"{text}, so the pool cannot be used")
    error.__cause__ = cause
    return error


def _copy_of(failure: BrokenProcessPool) -> BrokenProcessPool:
    """An exception that is raised many times would collect all their tracebacks."""
    error = type(failure)(*failure.args)
    vars(error).update(vars(failure))
    error.__cause__ = failure.__cause__
    return error
