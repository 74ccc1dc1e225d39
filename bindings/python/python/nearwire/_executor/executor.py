"""`nearwire.Executor`."""

import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import signal
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.context import BaseContext
from typing import Any, ParamSpec, TypeVar

from . import shutdown
from .control import Control
from .dispatcher import Dispatcher
from .shortcut import Future
from .work import Call, Flattened, Map, run_chunk
from .workers import Workers

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Executor(concurrent.futures.Executor):
    """A pool of processes, in place of `concurrent.futures.ProcessPoolExecutor`.

    It has the same arguments. Arrays travel through shared memory, `map` batches short tasks by
    itself, and a worker that dies fails only its own task, with `WorkerLost`.
    """

    __module__ = "nearwire"

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: BaseContext | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
    ) -> None:
        if max_workers is None:
            max_workers = len(os.sched_getaffinity(0))
        if max_workers <= 0:
            raise ValueError("max_workers must be greater than 0")
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if mp_context is None:
            mp_context = multiprocessing.get_context((max_tasks_per_child and "spawn") or None)
        workers = Workers(max_workers, mp_context, initializer, tuple(initargs))
        if max_tasks_per_child is not None:
            _check_count("max_tasks_per_child", max_tasks_per_child)
            if workers.is_forking:
                raise ValueError(
                    "max_tasks_per_child would fork again and again beside threads; "
                    "pass an mp_context for spawn or forkserver, or none"
                )

        # Progress bars and schedulers read these attributes of Python's own pool.
        self._max_workers = max_workers
        self._mp_context = mp_context
        self._processes = workers.processes
        self._control = Control(workers, lambda it: Dispatcher(it, max_tasks_per_child).run())
        shutdown.end_at_exit(self._control)
        weakref.finalize(self, self._control.close).atexit = False

    @property
    def _broken(self) -> str | bool:
        """Programs read this of Python's own pool, to learn whether they need a new one."""
        return self._control.failure is not None and str(self._control.failure)

    def submit(
        self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> concurrent.futures.Future[_T]:
        """Has a worker call `fn(*args, **kwargs)`, and gives the future of its result."""
        shortcut = self._control.shortcut
        future: Future[_T] = Future(shortcut)
        call = Call(future, fn, args, kwargs)
        if not (self._control.may_take_shortcut() and shortcut.send(call, future)):
            self._submit(call, 1)
        return future

    def _submit(self, work: Call | Map, tasks: int) -> None:
        if shutdown.is_exiting:
            raise RuntimeError("cannot schedule new futures after interpreter shutdown")
        self._control.submit(work, tasks)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[_T]:
        """Like the built-in `map`, with the calls spread over the workers.

        The iterables are read to their end before it returns. With `buffersize`, only that many
        tasks are ahead of the results that were yielded, so they can be endless. `timeout` counts
        from this call. Short tasks need no `chunksize`, which makes each chunk one task.
        """
        if chunksize < 1:
            raise ValueError("chunksize must be >= 1")
        if buffersize is not None:
            _check_count("buffersize", buffersize)
        deadline = None if timeout is None else time.monotonic() + timeout
        is_starred = len(iterables) != 1 or chunksize > 1
        items = zip(*iterables, strict=False) if is_starred else iter(iterables[0])
        task: Callable[..., Any] = fn
        if chunksize > 1:
            task = functools.partial(run_chunk, fn)
            items, is_starred = _chunks(items, chunksize), False

        results: Iterator[Any]
        if getattr(self.submit, "__func__", None) is not Executor.submit:
            # A subclass expects to see every task there.
            calls = (self.submit(task, *(item if is_starred else [item])) for item in items)
            results = _results_of(deque(itertools.islice(calls, buffersize)), calls, deadline)
        elif buffersize is None and all(type(each) in (list, tuple, range) for each in iterables):
            results = Map(task, is_starred).start_all(list(items), deadline, self._submit)
        else:
            results = Map(task, is_starred).start(items, buffersize, deadline, self._submit)
        return results if chunksize == 1 else Flattened.of(results)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Ends the pool once its tasks are done. `cancel_futures` drops those that still wait."""
        self._control.close(cancels=cancel_futures)
        if wait:
            shutdown.wait_for(self._control)

    def terminate_workers(self) -> None:
        """Cancels the tasks that have not started, and sends SIGTERM to every worker."""
        self._control.close(cancels=True, signal_for_all=signal.SIGTERM)

    def kill_workers(self) -> None:
        """Cancels the tasks that have not started, and sends SIGKILL to every worker."""
        self._control.close(cancels=True, signal_for_all=signal.SIGKILL)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, KeyboardInterrupt) and not self._control.interrupts:
            self._control.interrupt()
        self.shutdown()


def _check_count(name: str, count: object) -> None:
    if not isinstance(count, int):
        raise TypeError(f"{name} must be an integer or None")
    if count < 1:
        raise ValueError(f"{name} must be None or > 0")


def _results_of(
    futures: deque[concurrent.futures.Future[_T]],
    more: Iterator[concurrent.futures.Future[_T]],
    deadline: float | None,
) -> Iterator[_T]:
    try:
        while futures:
            futures[0].result(None if deadline is None else deadline - time.monotonic())
            yield futures.popleft().result()
            futures.extend(itertools.islice(more, 1))
    finally:
        for future in futures:
            future.cancel()


def _chunks(items: Iterator[_T], size: int) -> Iterator[tuple[_T, ...]]:
    while chunk := tuple(itertools.islice(items, size)):
        yield chunk
