"""Messages between Linux processes: fast shared memory that survives kill -9.

with nearwire.Receiver("shm://jobs") as rx, nearwire.Sender("shm://jobs") as tx:
    tx.send(b"hello")
    print(bytes(rx.recv(timeout=1.0)))

The address chooses the mechanism and carries the options. `nearwire.aio` has the ends for asyncio.
"""

from typing import TYPE_CHECKING

from . import _endings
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
from ._native import (
    Client,
    Listener,
    Loan,
    Message,
    Publisher,
    Receiver,
    Request,
    Sender,
    Server,
    Subscriber,
    Token,
    __version__,
    channel,
    connect,
    listen,
    parent,
    spawn,
)

_endings.install()

if TYPE_CHECKING:
    from . import aio as aio
else:

    def __getattr__(name: str) -> object:
        # Importing asyncio takes far longer than importing this package.
        if name == "aio":
            return __import__("nearwire.aio", fromlist=["aio"])
        raise AttributeError(f"module 'nearwire' has no attribute {name!r}")


__all__ = [
    "Client",
    "Closed",
    "Corrupt",
    "Error",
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
    "PeerLost",
    "PermissionDenied",
    "Publisher",
    "Receiver",
    "Rejected",
    "Request",
    "Sender",
    "Server",
    "Subscriber",
    "TimedOut",
    "Token",
    "TooLarge",
    "Unanswered",
    "Unsupported",
    "__version__",
    "channel",
    "connect",
    "listen",
    "parent",
    "spawn",
]
