"""Waits for pools to end: at `shutdown`, at the exit of the program, and through Ctrl-C."""

import multiprocessing.util
import os
import sys
import threading
import weakref

from .dispatcher import Dispatcher

# This process's pools. Each stays for as long as its executor or its thread does.
_dispatchers: weakref.WeakSet[Dispatcher] = weakref.WeakSet()
_hooked_process = 0
is_exiting = False


def wait_for(dispatcher: Dispatcher) -> None:
    """Waits for a pool that is closing. Ctrl-C interrupts the pool, and is raised afterwards."""
    if (thread := dispatcher.thread_to_wait_for()) is None:
        return
    try:
        # Before Python 3.13, a `join` that is interrupted takes its thread for ended.
        dispatcher.has_ended.wait()
        thread.join()
        dispatcher.thread = None
    except KeyboardInterrupt:
        dispatcher.interrupt()
        try:
            dispatcher.has_ended.wait()
        except KeyboardInterrupt:
            dispatcher.interrupt()
        raise


def end_at_exit(dispatcher: Dispatcher) -> None:
    global _hooked_process
    _dispatchers.add(dispatcher)
    if _hooked_process != os.getpid():
        _hooked_process = os.getpid()
        # A process of `multiprocessing` waits for its children before it runs the hook below.
        multiprocessing.util.Finalize(None, _end_all, exitpriority=100)


def _end_all() -> None:
    """Lets every pool finish its work, unless Ctrl-C is ending the program."""
    global is_exiting
    is_exiting = True
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    is_interrupted = isinstance(sys.exception() or uncaught, KeyboardInterrupt)
    dispatchers = [each for each in _dispatchers if each.pid == os.getpid()]
    for dispatcher in dispatchers:
        if is_interrupted and not dispatcher.is_interrupted():
            dispatcher.interrupt()
        dispatcher.close()
    try:
        for dispatcher in dispatchers:
            wait_for(dispatcher)
    except KeyboardInterrupt:
        for dispatcher in dispatchers:
            dispatcher.interrupt()
        raise


def _forget_exit() -> None:
    global is_exiting
    is_exiting = False


# `atexit` would be too late: Python first waits for every thread, and so for the pools'.
threading._register_atexit(_end_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_exit)
