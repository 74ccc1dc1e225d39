"""One exception for each kind of the library's errors. The native half finds them by name."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._native import Message, Request


class Error(Exception):
    """A failed call. Its text names the address, the call, the cause and the way out."""

    __module__ = "nearwire"

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "nearwire"


class _KeepsMessage(Error):
    message: "Message | Request | None" = None
    """What was received, if it could not be read as an array, an object or the like."""

    def __reduce__(self) -> tuple[object, ...]:
        # A message does not pickle.
        return type(self), self.args, vars(self) | {"message": None}


class InvalidAddress(Error, ValueError):
    """The address has an unknown scheme or option, or a bad name or value."""


class Unsupported(Error, ValueError):
    """The scheme cannot do this."""


class NotFound(Error, FileNotFoundError):
    """Nobody opened the name in time."""


class InUse(Error, OSError):
    """The name has a live owner."""


class PermissionDenied(_KeepsMessage, PermissionError):
    """The name is another user's, the credentials were refused, or a sender is not trusted."""


class Closed(Error, EOFError):
    """The other side closed cleanly, or this end is closed."""


class PeerLost(Error, ConnectionResetError):
    """The other side died or aborted. A receiver gets this after the last message that was sent."""


class Lagged(Error):
    """The subscriber fell behind, and lost messages. The next receive goes on after the gap."""

    missed: int = 0
    """How many it lost."""


class Rejected(Error):
    """The server answered the call with an error."""

    reason: str = ""
    """The server's own words."""


class Unanswered(Error):
    """The server dropped the request without answering it."""


class TimedOut(Error, TimeoutError):
    """The timeout passed. Nothing was sent or received, except as `sent` says."""

    sent: int = 0
    """How many messages of a `send_batch`, or bytes of a stream's `write`, had been taken."""


class Full(TimedOut, BlockingIOError):
    """A `try_` call, or one with `timeout=0`, found no room."""


class TooLarge(Error, ValueError):
    """The message is over a limit."""


class InvalidData(_KeepsMessage, ValueError):
    """The message cannot be encoded or decoded as asked."""


class Forked(Error, RuntimeError):
    """The end belongs to the process that this one was forked from."""


class Corrupt(Error):
    """The peer's control data, or a queue file, makes no sense."""


class Incompatible(Error):
    """The peer has another version of the shared-memory layout, or a queue file another format."""


class Exhausted(Error, OSError):
    """Memory or descriptors ran out. Nothing is lost, and the call can be repeated."""


class Io(Error, OSError):
    """Any other failure of a system call."""
