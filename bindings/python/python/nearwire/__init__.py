"""Messages between Linux processes: fast shared memory that survives kill -9.

with nearwire.Receiver("shm://jobs") as rx, nearwire.Sender("shm://jobs") as tx:
    tx.send(b"hello")
    print(bytes(rx.recv(timeout=1.0)))

The address chooses the mechanism and carries the options. `nearwire.aio` has the ends for asyncio,
and `nearwire.io` makes them into binary files. `nearwire.Executor` is a process pool.
"""

from typing import TYPE_CHECKING

from . import _exit_hooks, _reopening
from ._errors import (
    Closed,
    Corrupt,
    Error,
    Exhausted,
    Forked,
    Full,
    Incompatible,
    InUse,
    InvalidAddress,
    InvalidData,
    Io,
    Lagged,
    NotFound,
    PeerLost,
    PermissionDenied,
    Rejected,
    TimedOut,
    TooLarge,
    Unanswered,
    Unsupported,
)
from ._info import SCHEMES, Address, Capabilities, Status, capabilities, names
from ._native import (
    Client,
    Listener,
    Loan,
    Message,
    Peer,
    Publisher,
    Receiver,
    Request,
    Sender,
    Server,
    Subscriber,
    Tensor,
    Token,
    WaitSet,
    __version__,
    channel,
    connect,
    listen,
    parent,
    spawn,
)

_exit_hooks.install()
_reopening.install()

if TYPE_CHECKING:
    from . import aio as aio
    from . import io as io
    from ._executor.errors import WorkerLost
    from ._executor.executor import Executor
else:

    def __getattr__(name: str) -> object:
        # These are imported on first use. Importing asyncio takes far longer than this package.
        if name in ("aio", "io"):
            return __import__(f"nearwire.{name}", fromlist=[name])
        if module := {"Executor": "executor", "WorkerLost": "errors"}.get(name):
            return getattr(__import__(f"nearwire._executor.{module}", fromlist=[name]), name)
        raise AttributeError(f"module 'nearwire' has no attribute {name!r}")


__all__ = [
    "SCHEMES",
    "Address",
    "Capabilities",
    "Client",
    "Closed",
    "Corrupt",
    "Error",
    "Executor",
    "Exhausted",
    "Forked",
    "Full",
    "InUse",
    "Incompatible",
    "InvalidAddress",
    "InvalidData",
    "Io",
    "Lagged",
    "Listener",
    "Loan",
    "Message",
    "NotFound",
    "Peer",
    "PeerLost",
    "PermissionDenied",
    "Publisher",
    "Receiver",
    "Rejected",
    "Request",
    "Sender",
    "Server",
    "Status",
    "Subscriber",
    "Tensor",
    "TimedOut",
    "Token",
    "TooLarge",
    "Unanswered",
    "Unsupported",
    "WaitSet",
    "WorkerLost",
    "__version__",
    "capabilities",
    "channel",
    "connect",
    "listen",
    "names",
    "parent",
    "spawn",
]
