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
