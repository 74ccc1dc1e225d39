"""Sees a failing exit where the C library hides the exit status, as musl does."""

import functools
import gc
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from . import _native


def on_failing_exit(report: Callable[[], None]) -> None:
    """Calls `report` when an uncaught `SystemExit` ends the program with a status other than 0.

    Python has no hook for that. But it reads the exception's `code` to get the status, and that is
    the only read on the main thread with no Python function on the stack.
    """
    slot = vars(SystemExit)["code"]
    # These are kept here because a module's globals are cleared while the interpreter exits.
    own_frame, own_thread, main_thread = sys._getframe, threading.get_ident, threading.main_thread

    def read(error: SystemExit) -> object:
        code = slot.__get__(error)
        is_success = code is None or (isinstance(code, int) and code == 0)
        if not is_success and own_frame().f_back is None and own_thread() == main_thread().ident:
            report()
        return code

    # A built-in class shows only a read-only view of its attributes.
    [attributes] = gc.get_referents(vars(SystemExit))
    attributes["code"] = property(read, slot.__set__, slot.__delete__, slot.__doc__)
    _native._note_changed_class(SystemExit)
    if sys.version_info < (3, 12):
        _make_exit_raise_an_object()


def _make_exit_raise_an_object() -> None:
    """Python 3.11 makes no exception object for a `sys.exit` that passes no handler, and so would
    have no `code` to read."""
    plain_exit = sys.exit

    @functools.wraps(plain_exit)
    def exit_past_a_handler(status: str | int | None = None, /) -> NoReturn:
        try:
            plain_exit(status)
        except SystemExit:
            raise

    # This finds `sys` itself, and each module that has run `from sys import exit`.
    for module in list(sys.modules.values()):
        # A lazy module has a class of its own, and would be loaded by a look at its names.
        names = vars(module) if type(module) is ModuleType else {}
        for name in [name for name, value in list(names.items()) if value is plain_exit]:
            names[name] = exit_past_a_handler
