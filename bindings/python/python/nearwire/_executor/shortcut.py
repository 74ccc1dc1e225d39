"""Lets a program that waits for each result in turn talk to a worker itself.

Waking the dispatcher, and being woken by it, takes longer than all the rest of a short call. So
when a pool is idle and its last results were waited for, the dispatcher lends one worker out.
`submit` then sends to that worker, and `result` receives from it. Anything else, such as a second
task, an exception or a slow task, makes the dispatcher take the worker back and carry on as usual.
"""

import concurrent.futures
import contextlib
import operator
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from .. import _native
from . import protocol
from .connection import Worker
from .work import Call

_T = TypeVar("_T")

PATIENCE = 0.001
"""How long, in seconds, a task may take before the dispatcher takes over."""

# A worker is lent once this many results have been waited for. If the dispatcher then has to take
# over because nobody waits, that result is late, so the count falls back by far.
_WAITS_TO_LEND = 2
_WAITS_AFTER_MISS = -100


class Shortcut:
    def __init__(self, wakeup: _native._Wakeup) -> None:
        self.is_watched = False
        """Whether the dispatcher will look at it within `PATIENCE`, without being woken."""
        self.is_recalled = False
        """Whether the program has given up waiting, so that the dispatcher must take over."""
        self.channel = _native._Shortcut()
        self.waits = 0
        self._wake: Callable[[], None] = wakeup.set
        self._worker: Worker | None = None

    # These methods are for the program's threads.

    def send(self, call: Call, future: "Future[Any]") -> bool:
        """False if the call must go the usual way."""
        try:
            parts = call.pack(1).parts
        except Exception:
            if _fails(lambda: call.pack(1)):
                return False
            raise
        if len(parts) > 1:
            return False
        ticket = self.channel.ticket
        answers = future._answers = []
        call.begin()
        header = protocol.HEADER.pack(ticket, 1, 0)
        if not self.channel.send(call, answers, ticket, protocol.CALL, (header, parts[0])):
            future._answers = None
            call.undo_begin()
            return False
        if not self.is_watched:
            self._wake()
        return True

    def receive(self, future: "Future[Any]", answers: list[_native.Message]) -> None:
        try:
            if not answers:
                self.channel.receive(protocol.VALUE, PATIENCE, answers)
            if answers:
                _finish(future, answers[0])
        except BaseException:
            # A signal handler has raised. Nobody else has the answer, so it must not end here.
            if answers and not future.done():
                _finish(future, answers[0])
            raise
        future._answers = None
        if not answers:
            self.is_recalled = True
            self._wake()

    # These are for the dispatcher.

    def is_wanted(self) -> bool:
        return self.waits >= _WAITS_TO_LEND

    def end(self) -> None:
        """Lets go of the pool's descriptor, which futures that are kept would keep open."""
        self._wake = lambda: None

    def lend(self, worker: Worker) -> None:
        self._worker, self.is_recalled = worker, False
        worker.lend(self.channel)

    def take_back(self, *, is_unattended: bool = False) -> None:
        if self._worker is not None:
            self._worker.take_back(self.channel)
            if is_unattended and not self.is_recalled:
                self.waits = _WAITS_AFTER_MISS
            self._worker = None


def _fails(step: Callable[[], object]) -> bool:
    """Repeats a step that has raised. If it works now, the exception was a signal handler's."""
    try:
        step()
    except Exception:
        return True
    return False


def _finish(future: "Future[Any]", answer: _native.Message) -> None:
    try:
        value = protocol.unpack(answer, answer.parts, is_result=True)
    except Exception as error:
        if not _fails(lambda: protocol.unpack(answer, answer.parts, is_result=True)):
            raise
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            future.set_exception(error.with_traceback(None))
        return
    try:  # noqa: SIM105, since `suppress` takes a twentieth of a whole call
        future.set_result(value)
    except concurrent.futures.InvalidStateError:
        pass


class _Condition(threading.Condition):
    """Its `with` runs no Python code. Ctrl-C could come there with the lock held, on which the
    dispatcher would then wait for ever."""

    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))


class Future(concurrent.futures.Future[_T]):
    """Its `result` can fetch the result itself."""

    _answers: list[_native.Message] | None = None
    """If its task went to the lent worker: a list that gets the answer."""

    def __init__(self, shortcut: Shortcut) -> None:
        super().__init__()
        self._condition.__class__ = _Condition
        self._shortcut = shortcut

    def result(self, timeout: float | None = None) -> _T:
        if self._state != "FINISHED":
            self._shortcut.waits += 1
            if (answers := self._answers) is not None and (timeout is None or timeout >= PATIENCE):
                self._shortcut.receive(self, answers)
        try:
            return super().result(timeout)
        finally:
            # Otherwise a task's exception would refer to its own future, through this frame.
            del self


def is_any_future_locked_by_caller() -> bool:
    """Whether this is a signal handler that has interrupted a call which holds a future's lock."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals is vars(concurrent.futures._base):
            # A future's own methods lock it, and `wait` and `as_completed` lock a set of them.
            one, many = frame.f_locals.get("self"), frame.f_locals.get("fs")
            for future in many if isinstance(many, set | list) else [one]:
                if isinstance(future, Future) and future._condition._is_owned():  # type: ignore[attr-defined]
                    return True
    return False
