"""The work that waits for a worker or is with one: a call, or a span of a `map`'s tasks."""

import collections
import contextlib
import functools
import itertools
import pickle
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, InvalidStateError
from concurrent.futures._base import PENDING
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .. import _native
from .protocol import BATCH, CALL, PROTOCOL, Parts, call_pickled, pack

# About the most bytes of arguments in a batch.
_BATCH_BYTES = 256 << 10


Submit = Callable[["Map", int], None]
"""Queues a `Map` that has this many new items."""


class Packed(NamedTuple):
    """A message without its header, for the first `tasks` of some work."""

    tag: int
    tasks: int
    parts: Parts


def _kind_of(function: object) -> int:
    """A number that is the same for calls that run the same code, and so may take as long."""
    while type(function) is functools.partial:
        function = function.args[0] if function.func is run_chunk else function.func
    if type(function) is MethodType:
        function = function.__func__
    return id(function if type(function) in (FunctionType, BuiltinFunctionType) else type(function))


def run_chunk(function: Callable[..., object], chunk: Sequence[tuple[Any, ...]]) -> list[object]:
    """One task of a `map` with a `chunksize`."""
    return [function(*args) for args in chunk]


class Call:
    """One task and its future. `Span` has the same methods, and describes them."""

    __slots__ = ("_future", "_packed", "_task", "kind", "number", "ticket")
    tasks = 1

    def __init__(
        self, future: Future[Any], function: object, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._future = future
        self._task = (function, args, kwargs)
        self._packed: Packed | None = None
        self.kind = _kind_of(function)
        self.number: int | None = None
        self.ticket = 0

    def is_cancelled(self) -> bool:
        return self._future.cancelled()

    def pack(self, most: int) -> Packed:
        # Pickling can have effects, such as handing a descriptor over, so it is never repeated.
        if self._packed is None:
            function, args, kwargs = self._task
            is_simple = not kwargs and _is_pickled_by_name(function) and _is_immutable(args)
            parts = [pickle.dumps(self._task, PROTOCOL)] if is_simple else pack(self._task)
            self._packed = Packed(CALL, 1, parts)
        return self._packed

    def split(self, tasks: int) -> "Call":
        return self

    def begin(self) -> bool:
        return not self._is_set() and self._future.set_running_or_notify_cancel()

    def _is_set(self) -> bool:
        """Whether the program itself has given the future its outcome."""
        return self._future._state == "FINISHED"

    def undo_begin(self) -> None:
        # `Future` has no call for this, without which the task could not be cancelled any more.
        with self._future._condition:
            if not self._is_set():
                self._future._state = PENDING

    def succeed(self, values: Sequence[object]) -> None:
        try:  # noqa: SIM105, since `suppress` takes a tenth of a whole call
            self._future.set_result(values[0])
        except InvalidStateError:
            pass

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self._future.set_exception(error)

    def cancel(self) -> None:
        # Only the second call tells `wait` and `as_completed`.
        if self._future.cancel():
            self._future.set_running_or_notify_cancel()


class Flattened(itertools.chain[Any]):
    """The items of a generator's iterables. It can be closed like a generator, and is quicker."""

    _source: Any

    @classmethod
    def of(cls, source: Iterator[Iterable[Any]]) -> Iterator[Any]:
        flattened: Any = cls.from_iterable(source)
        flattened._source = source
        return flattened  # type: ignore[no-any-return]

    def close(self) -> None:
        self._source.close()
        collections.deque(self, maxlen=0)


class Map:
    """One call of `map`. The program's thread feeds it items, and reads its results."""

    def __init__(self, function: Callable[..., object], is_starred: bool) -> None:
        self.function = function
        self.is_starred = is_starred
        """Whether each item is a tuple of arguments, and not the one argument."""
        self.kind = _kind_of(function)
        self.is_cancelled = False
        self.outcomes: queue.SimpleQueue[tuple[int, Sequence[Any] | BaseException]]
        self.outcomes = queue.SimpleQueue()
        """In any order: an index, and the results from there on or that task's exception."""
        self._fed = 0
        self._fresh: list[Any] = []
        self._is_queued = False
        self._is_complete = False
        self._taken = 0

    def start_all(self, items: list[Any], deadline: float | None, submit: Submit) -> Iterator[Any]:
        """Starts the tasks, and gives their results."""
        self._fresh, self._fed, self._is_complete = items, len(items), True
        if items:
            submit(self, len(items))
        return self._results(deadline, lambda yielded: None)

    def start(
        self, items: Iterator[Any], buffersize: int | None, deadline: float | None, submit: Submit
    ) -> Iterator[Any]:
        """Like `start_all`, for items that may be slow to come, or endless."""

        def refill(yielded: int) -> None:
            if buffersize is not None:
                self._feed(itertools.islice(items, buffersize - (self._fed - yielded)), submit)

        self._feed(itertools.islice(items, buffersize), submit)
        # Only a map that goes on submitting may keep its executor from being dropped.
        return self._results(deadline, refill if buffersize else lambda yielded: None)

    def _feed(self, items: Iterator[Any], submit: Submit) -> None:
        """Each item is within the pool's reach before the next is asked for, which may await it."""
        for item in items:
            self._fresh.append(item)
            self._fed += 1
            if not self._is_queued:
                self._is_queued = True
                submit(self, 1)

    def take_span(self) -> "Span":
        """Gives the dispatcher the items that were fed since its last call, if any."""
        self._is_queued = False
        if self._is_complete:
            items, self._fresh = self._fresh, []
        else:
            items = self._fresh.copy()
            del self._fresh[: len(items)]
        self._taken += len(items)
        return Span(self, items, self._taken - len(items), 0, len(items))

    def _results(self, deadline: float | None, refill: Callable[[int], None]) -> Iterator[Any]:
        return Flattened.of(self._batches(deadline, refill))

    def _batches(self, deadline: float | None, refill: Callable[[int], None]) -> Iterator[Any]:
        """Yields the results in order, several at a time. `refill` is told how many so far."""
        early: dict[int, Sequence[Any] | BaseException] = {}
        index = 0
        try:
            while index < self._fed:
                while index not in early:
                    timeout = None if deadline is None else max(deadline - time.monotonic(), 0)
                    try:
                        early.update([self.outcomes.get(timeout=timeout)])
                    except queue.Empty:
                        raise TimeoutError from None
                outcome: Any = early[index]
                if isinstance(outcome, BaseException):
                    raise outcome
                del early[index]
                index += len(outcome)
                # Only a result that came alone can be large, and nothing here must keep it.
                yield map(list.pop, [outcome]) if len(outcome) == 1 else outcome
                refill(index)
        finally:
            self.is_cancelled = True
            outcome = None
            early.clear()


class _Pickled(NamedTuple):
    """Takes the place of an item whose task has been pickled."""

    parts: Parts


class Span:
    """Consecutive tasks of a `Map`: `tasks` of `items` from `start` on."""

    __slots__ = ("_first_index", "_items", "_map", "_start", "kind", "number", "tasks", "ticket")

    def __init__(self, of: Map, items: list[Any], first_index: int, start: int, tasks: int) -> None:
        self._map = of
        self._items = items
        self._first_index = first_index
        self._start = start
        self.tasks = tasks
        self.kind = of.kind
        self.number: int | None = None
        """Once it has left the backlog, how many tasks had done so before."""
        self.ticket = 0
        """While it is with a worker, that of its first task."""

    def is_cancelled(self) -> bool:
        return self._map.is_cancelled or not self.tasks

    def pack(self, most: int) -> Packed:
        """A message for up to `most` of its first tasks. An exception is the first task's."""
        function, start = self._map.function, self._start
        # Each task must get its own copy of whatever it could change, and fail alone if that does
        # not pickle. So only immutable values share a pickle.
        tasks = _native._count_immutable(self._items, start, most, _BATCH_BYTES)
        if tasks and _is_pickled_by_name(function):
            items = self._items[start : start + tasks]
            return Packed(BATCH, tasks, pack((function, self._map.is_starred, items)))

        pickles: list[bytes] = []
        size = 0
        parts = self._parts_of(start)
        with contextlib.suppress(Exception):
            while len(parts) == 1 and (size := size + len(parts[0])) <= _BATCH_BYTES:
                pickles.append(parts[0])
                if len(pickles) == most:
                    break
                parts = self._parts_of(start + len(pickles))
        if len(pickles) < 2:
            return Packed(CALL, 1, self._parts_of(start))
        return Packed(BATCH, len(pickles), pack((call_pickled, False, pickles)))

    def _parts_of(self, index: int) -> Parts:
        item = self._items[index]
        if type(item) is not _Pickled:
            args = item if self._map.is_starred else (item,)
            item = self._items[index] = _Pickled(pack((self._map.function, args, {})))
        return item.parts

    def split(self, tasks: int) -> "Span":
        """Gives up its first tasks, as work of their own. If that is all, it gives itself."""
        if tasks == self.tasks:
            return self
        first = Span(self._map, self._items, self._first_index, self._start, tasks)
        if self.number is not None:
            first.number, self.number = self.number, self.number + tasks
        self._start += tasks
        self.tasks -= tasks
        return first

    def begin(self) -> bool:
        """Marks it as running. False if it has been cancelled, which ends it."""
        return not self._map.is_cancelled

    def undo_begin(self) -> None:
        """Marks it as waiting again."""

    def succeed(self, values: Sequence[object]) -> None:
        """Gives each of its tasks a result."""
        self._end(values)

    def fail(self, error: BaseException) -> None:
        """Ends the `map`'s results at its first task."""
        self._end(error)

    def cancel(self) -> None:
        """Ends work that has not begun."""
        if self.tasks:
            self._end(CancelledError())

    def _end(self, outcome: Sequence[object] | BaseException) -> None:
        self._items[self._start : self._start + self.tasks] = [None] * self.tasks
        if not self._map.is_cancelled:
            self._map.outcomes.put((self._first_index + self._start, outcome))


def _is_immutable(value: object) -> bool:
    return _native._count_immutable([value], 0, 1, _BATCH_BYTES) == 1


def _is_pickled_by_name(function: object) -> bool:
    if type(function) is BuiltinFunctionType:
        return isinstance(function.__self__, ModuleType)
    return type(function) is FunctionType or type(function) is type


Work = Call | Span
