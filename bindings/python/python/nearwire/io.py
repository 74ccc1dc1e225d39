"""A channel as a binary file, for `shutil.copyfileobj`, `tarfile`, `pickle` and the like.

tx, rx = nearwire.channel()
with nearwire.io.Writer(tx) as writer:
    writer.write(b"99 bottles")
with nearwire.io.Reader(rx) as reader:
    print(reader.read())

Each takes over its end. It is for one thread at a time, but any thread may close it.
"""

from __future__ import annotations

import dis
import io
import sys
from types import FrameType
from typing import TYPE_CHECKING

from . import _native
from ._errors import Closed

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

__all__ = ["Reader", "Writer"]


def _is_failing_with_block(frame: FrameType | None) -> bool:
    """Whether `frame` is calling `__exit__` with an exception.

    The `__exit__` of `TextIOWrapper` and `BufferedWriter` calls `close` and does not pass it on.
    """
    if frame is None:
        return False
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] == "WITH_EXCEPT_START"


class _Stream(io.BufferedIOBase):
    _stream: _native._Writer | _native._Reader

    def set_timeout(self, timeout: float | None) -> None:
        """Limits each wait, in seconds. With `None` there is no limit."""
        self._stream.set_timeout(timeout)

    def watch(self, pid: int) -> None:
        """Says that the other side is process `pid`, the parent or a child of this one.

        Its death is then `PeerLost` on every scheme. Both sides must call this.
        """
        self._stream.watch(pid)

    @property
    def closed(self) -> bool:
        return self._stream.closed

    def close(self) -> None:
        self._stream.close(None)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._stream.close(error)

    def __del__(self) -> None:
        """Replaces the call of `close`, which would end an unfinished stream as complete."""


class Writer(_Stream):
    """Writes a stream of bytes to a `Sender`.

    Only `close`, or the end of its `with` block without an exception, completes the stream.
    Otherwise the reader gets what was flushed, and then `PeerLost`.
    """

    _stream: _native._Writer
    _is_wrapper_dropped = False

    def __init__(self, sender: _native.Sender, timeout: float | None = None) -> None:
        self._stream = _native._Writer(sender, timeout)

    def writable(self) -> bool:
        return True

    def write(self, data: ReadableBuffer, /) -> int:
        """Takes all of `data`. After a timeout, `TimedOut.sent` says how many bytes it took."""
        return self._stream.write(data)

    def flush(self) -> None:
        self._stream.flush()

    def _dealloc_warn(self, wrapper: object) -> None:
        """`TextIOWrapper` and `BufferedWriter` call this before their finalizers call `close`."""
        self._is_wrapper_dropped = True

    def close(self) -> None:
        # An exception drops a wrapper too, so its finalizer must not complete the stream.
        if self._is_wrapper_dropped:
            self._is_wrapper_dropped = False
        else:
            caller = sys._getframe().f_back
            self._stream.close(sys.exception() if _is_failing_with_block(caller) else None)

    def abort(self) -> None:
        """Leaves so that the reader gets what was flushed, and then `PeerLost`."""
        self._stream.abort()


class Reader(_Stream):
    """Reads a stream of bytes from a `Receiver`. A stream that was cut short raises `PeerLost`.

    A read that raises has consumed nothing, and `read1` gives what had come by then.
    """

    _stream: _native._Reader

    def __init__(self, receiver: _native.Receiver, timeout: float | None = None) -> None:
        self._stream = _native._Reader(receiver, timeout)
        self._buffer = bytearray()

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1, /) -> bytes:
        limit = self._start_read(size)
        while limit is None or len(self._buffer) < limit:
            if not self._stream.read_more(self._buffer):
                break
        return self._consume(limit)

    def read1(self, size: int | None = -1, /) -> bytes:
        limit = self._start_read(size)
        if limit != 0:
            self._wait_for_bytes()
        return self._consume(limit)

    def readline(self, size: int | None = -1, /) -> bytes:
        limit = self._start_read(size)
        searched = 0
        while (newline := self._buffer.find(b"\n", searched, limit)) < 0:
            searched = len(self._buffer)
            has_enough = limit is not None and searched >= limit
            if has_enough or not self._stream.read_more(self._buffer):
                return self._consume(limit)
        return self._consume(newline + 1)

    def peek(self, size: int = 0, /) -> bytes:
        """Some of the next bytes, without consuming them. It is empty only at the end."""
        self._start_read(size)
        self._wait_for_bytes()
        return bytes(self._buffer[: max(size, io.DEFAULT_BUFFER_SIZE)])

    def into_inner(self) -> _native.Receiver:
        """Gives the receiver back, for the next stream. Bytes that were read ahead are dropped."""
        return self._stream.into_inner()

    def _start_read(self, size: int | None) -> int | None:
        """Checks that the file is open, and gives the most bytes to read, or `None` for all."""
        if self.closed:
            _native._count_error()
            raise Closed("this stream is closed")
        return None if size is None or size < 0 else size

    def _wait_for_bytes(self) -> None:
        while not self._buffer and self._stream.read_more(self._buffer):
            pass

    def _consume(self, limit: int | None) -> bytes:
        with memoryview(self._buffer) as view:
            data = view[:limit].tobytes()
        del self._buffer[:limit]
        return data
