"""The pool's exceptions."""

import signal
from concurrent.futures.process import BrokenProcessPool


class WorkerLost(BrokenProcessPool):
    """The worker died while it had this task. The pool goes on, with a new one in its place."""

    __module__ = "nearwire"

    pid: int | None = None
    """The worker's process."""
    exitcode: int | None = None
    """Its exit status, or minus the number of the signal that ended it."""


def describe_end(exitcode: int | None) -> str:
    if exitcode is None:
        return "died"
    if exitcode >= 0:
        return f"exited with status {exitcode}"
    names = {number.value: number.name for number in signal.Signals}
    return f"was killed by {names.get(-exitcode, f'signal {-exitcode}')}"


def broken(text: str, cause: BaseException) -> BrokenProcessPool:
    error = BrokenProcessPool(f"{text}, so the pool cannot be used")
    error.__cause__ = cause
    return error


def copy_of(failure: BrokenProcessPool) -> BrokenProcessPool:
    """An exception that is raised many times would collect all their tracebacks."""
    error = type(failure)(*failure.args)
    vars(error).update(vars(failure))
    error.__cause__ = failure.__cause__
    return error
