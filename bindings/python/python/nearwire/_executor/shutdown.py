"""Waits for pools to end: at `shutdown`, at the exit of the program, and through Ctrl-C."""

import multiprocessing.util
import os
import sys
import threading
import weakref

from .control import Control

# This process's pools. Each stays for as long as its executor or its thread does.
_pools: weakref.WeakSet[Control] = weakref.WeakSet()
_hooked_process = 0
is_exiting = False


def wait_for(pool: Control) -> None:
    """Waits for a pool that is closing. Ctrl-C interrupts the pool, and is raised afterwards."""
    if (thread := pool.thread_to_wait_for()) is None:
        return
    try:
        # Before Python 3.13, a `join` that is interrupted takes its thread for ended.
        pool.has_ended.wait()
        thread.join()
        pool.thread = None
    except KeyboardInterrupt:
        pool.interrupt()
        try:
            pool.has_ended.wait()
        except KeyboardInterrupt:
            pool.interrupt()
        raise


def end_at_exit(pool: Control) -> None:
    global _hooked_process
    _pools.add(pool)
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
    pools = [each for each in _pools if each.pid == os.getpid()]
    for pool in pools:
        if is_interrupted and not pool.interrupts:
            pool.interrupt()
        pool.close()
    try:
        for pool in pools:
            wait_for(pool)
    except KeyboardInterrupt:
        for pool in pools:
            pool.interrupt()
        raise


def _forget_exit() -> None:
    global is_exiting
    is_exiting = False


# `atexit` would be too late: Python first waits for every thread, and so for the pools'.
threading._register_atexit(_end_all)  # type: ignore[attr-defined]
os.register_at_fork(after_in_child=_forget_exit)
