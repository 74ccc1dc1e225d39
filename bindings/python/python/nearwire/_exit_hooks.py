"""Reports the endings that the exit status does not show: of threads, workers and Ctrl-C."""

import atexit
import os
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from . import _exit_status, _native

_ThreadHook = Callable[[threading.Thread], None]
# The modules that end a forked worker with `os._exit`, and so skip the usual exit.
_LAUNCHERS = ("multiprocessing.forkserver", "multiprocessing.popen_fork")


def install() -> None:
    """Adds the hooks. None of them changes what the program itself sees."""
    atexit.register(_end_program)
    if not _native._sees_exit_status():
        _exit_status.on_failing_exit(_native._set_failed)
    # Each thread has a function under this name, which calls `threading.excepthook`. A property on
    # the class takes precedence over it, so ours runs whatever hook the program sets, and whenever.
    threading.Thread._invoke_excepthook = property(_get_thread_hook, _set_thread_hook)  # type: ignore[attr-defined]
    _watch_worker()
    os.register_at_fork(after_in_child=_watch_worker)


def _set_thread_hook(thread: threading.Thread, hook: _ThreadHook) -> None:
    vars(thread)["_invoke_excepthook"] = hook


def _get_thread_hook(thread: threading.Thread) -> _ThreadHook:
    return _end_thread


def _end_thread(thread: threading.Thread) -> None:
    # The program's hook comes first, since it may send a last word or answer a request.
    try:
        vars(thread)["_invoke_excepthook"](thread)
    finally:
        if (error := sys.exception()) is not None:
            _native._end_thread(error)
            if _native._has_unsettled():
                from . import _settling

                _settling.settle_thread(error)


def _end_program() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    # Python waits for every thread but daemons before this runs. If one is left, Ctrl-C ended that.
    others = set(threading.enumerate()) - {threading.main_thread(), threading.current_thread()}
    if isinstance(uncaught, KeyboardInterrupt) or any(not thread.daemon for thread in others):
        _native._set_failed()
    if uncaught is not None and not _native._sees_exit_status():
        _native._set_failed()
    # `_signals` is imported with the first job, so without it there are no jobs to keep.
    signals = sys.modules.get(f"{__package__}._signals")
    if signals is not None and signals.program.may_be_ending_by_signal():
        _native._keep_jobs_at_exit()
    if _native._has_unsettled():
        from . import _settling

        _settling.settle_finished_calls()
        # Python never frees the main module's variables in a forked worker, or while a daemon
        # thread runs, so these jobs would never be dropped.
        for job in _settling.jobs_in_main():
            job._settle_at_exit()


class _WorkerExit:
    """Stands in for `os._exit`, and first finishes a worker that multiprocessing is ending."""

    def __init__(self) -> None:
        self._exit = os._exit

    def __call__(self, status: int) -> NoReturn:
        caller = sys._getframe().f_back
        if caller is None or caller.f_globals.get("__name__") not in _LAUNCHERS:
            self._exit(status)
        try:
            _end_program()
        finally:
            _native._finish_and_exit(status)


def _watch_worker() -> None:
    if not isinstance(os._exit, _WorkerExit) and any(name in sys.modules for name in _LAUNCHERS):
        os._exit = _WorkerExit()
