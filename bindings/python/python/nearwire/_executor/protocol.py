"""The messages between a pool and its workers.

One that is about tasks has a header and a pickle as its first parts. If the pickle has out-of-band
buffers, a part follows that says which of them were read-only, and then the buffers.
"""

import io
import pickle
import struct
import traceback
from concurrent.futures.process import _RemoteTraceback
from multiprocessing.reduction import ForkingPickler
from typing import Any

from .. import _native

ADDRESS = "shm?max_message=64GiB&trust"

# The tags of messages to a worker. The first message has no tag, and carries descriptors.
CALL = 1
"""One task: its function, arguments and keywords."""
BATCH = 2
"""Several: their function, whether each item is a tuple of arguments, and the items."""

# The tags of messages from a worker.
READY = 3
"""It has run the initializer. The one byte says whether SIGINT interrupts its tasks."""
VALUE = 4
VALUES = 5
"""The results of several tasks, as the board's log had them."""
ERROR = 6
"""A task's exception, or before `READY` the initializer's. The header ends in its traceback."""

IDLE = 7
"""Says nothing, in either direction. A sender frees its idle memory only when it sends."""

HEADER = struct.Struct("QQd")
"""The first task's ticket, the number of tasks, and in an answer the seconds that they took."""

Parts = list[Any]
PROTOCOL = 5

# A writable buffer below this size is quicker to copy into the pickle than to send as a part.
_SHORTEST_PART = 16 << 10
_MOST_BUFFERS = 65_000


def pack(value: object) -> Parts:
    """The parts that follow the header. Connections and the like pickle as in `multiprocessing`."""
    if (plain := _native._pickle_plain(value)) is not None:
        return [plain]
    buffers: list[memoryview] = []

    def is_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        # A read-only buffer would come out of the pickle as `bytes`, and so stay read-only.
        if (view.nbytes < _SHORTEST_PART and not view.readonly) or len(buffers) == _MOST_BUFFERS:
            return True
        buffers.append(view)
        return False

    file = io.BytesIO()
    ForkingPickler(file, PROTOCOL, True, is_in_band).dump(value)
    if not buffers:
        return [file.getvalue()]
    return [file.getvalue(), bytes(view.readonly for view in buffers), *buffers]


def unpack(message: _native.Message, parts: list[memoryview], *, is_result: bool) -> Any:
    """The value in a message. Its arrays are writable, and nobody else sees a write."""
    if len(parts) == 2:
        return pickle.loads(parts[1])
    buffers = _native._writable_parts(message, bytes(parts[2]), is_result)
    return pickle.loads(parts[1], buffers=buffers)


def pack_error(error: BaseException) -> tuple[bytes, Parts]:
    """The traceback and the parts. An exception that does not pickle gives way to that error."""
    text = "".join(traceback.format_exception(error))
    try:
        parts = pack(error)
    except BaseException as failure:
        text += f"\nThat exception could not be pickled: {failure!r}\n"
        try:
            parts = pack(failure)
        except BaseException:
            parts = pack(pickle.PicklingError(f"cannot pickle a {type(error).__name__}"))
    return text.encode(errors="backslashreplace"), parts


def unpack_error(message: _native.Message, parts: list[memoryview]) -> BaseException:
    """The exception in an `ERROR`, or the one that unpickling it has raised."""
    try:
        error = unpack(message, parts, is_result=True)
        if not isinstance(error, BaseException):
            raise pickle.UnpicklingError(f"an exception was unpickled as a {type(error).__name__}")
    except BaseException as failure:
        error = failure.with_traceback(None)
    text = str(parts[0][HEADER.size :], "utf-8")
    cause = _RemoteTraceback(f'\n"""\n{text}"""')  # type: ignore[arg-type]
    # Unlike an assignment, this also works on an exception that is a frozen dataclass.
    object.__setattr__(error, "__cause__", cause)
    return error


def call_pickled(data: bytes) -> object:
    """The function of a batch whose tasks were pickled one by one."""
    function, args, kwargs = pickle.loads(data)
    return function(*args, **kwargs)
