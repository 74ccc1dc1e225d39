"""Tells the `sys.exit(0)` of a signal handler, which interrupts work, from one that ends it."""

import signal
import sys
import threading
from collections.abc import Iterable
from types import FrameType

from ._frames import has_returned, stack, variables


def has_handler_among(frames: Iterable[FrameType]) -> bool:
    """Whether any of these frames is a call of a signal handler."""
    codes = [getattr(getattr(each, "func", each), "__code__", None) for each in _handlers()]
    return any(frame.f_code in codes or _was_given_its_caller(frame) for frame in frames)


def _was_given_its_caller(frame: FrameType) -> bool:
    """Recognises a handler that has removed itself: its argument is the frame it interrupted."""
    values = [*variables(frame).values()]
    values += [each for value in values if type(value) is tuple for each in value]
    return frame.f_back is not None and any(value is frame.f_back for value in values)


def _handlers() -> list[object]:
    """The program's signal handlers, less Python's and asyncio's, which never exit with 0."""
    handlers = filter(callable, map(signal.getsignal, signal.valid_signals()))
    return [
        each
        for each in handlers
        if each is not signal.default_int_handler
        and getattr(getattr(each, "func", None), "__module__", None) != "asyncio.runners"
    ]


class _Program:
    """Python frees an uncaught `SystemExit` unseen, so where it came from can only be guessed."""

    def __init__(self) -> None:
        self._had_handler = False
        self._main: FrameType | None = None

    def watch(self) -> None:
        """Notes the handlers at the first job, since one may be removed before the exit."""
        self._had_handler = bool(_handlers())
        # The stack gets no variable of its own. That would refer to this very frame, and the cycle
        # would keep the variables of all its callers alive.
        for frame in stack(sys._current_frames().get(threading.main_thread().ident or 0)):
            if frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__":
                self._main = frame

    def may_be_ending_by_signal(self) -> bool:
        """Called once, at the exit. It drops the main module's frame, which Python will free."""
        main, self._main = self._main, None
        has_run_to_end = main is not None and has_returned(main)
        return not has_run_to_end and (self._had_handler or bool(_handlers()))


program = _Program()
