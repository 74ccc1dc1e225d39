"""A two-way link for small messages, over each subject."""

import ctypes
import multiprocessing
import tempfile
from collections.abc import Callable
from typing import Any

import nearwire

Link = tuple[Callable[[bytes], object], Callable[[], Any]]
# Made before the fork. Each side calls it afterwards, with whether it leads.
Opener = Callable[[bool], Link]


def prepare(subject: str, size: int) -> Opener:
    family, _, settings = subject.removeprefix("python ").partition("?")
    if family == "iceoryx2":
        return lambda leads: over_iceoryx(leads, size, "poll" in settings)
    return (
        {"nearwire": over_nearwire, "pyzmq": over_zmq}[family] if family != "Pipe" else over_pipe()
    )


def over_nearwire(leads: bool) -> Link:
    tx, rx = nearwire.listen("shm://link").accept() if leads else nearwire.connect("shm://link")
    return tx.send, rx.recv


def over_pipe() -> Opener:
    """One-way pipes are faster than the default socket pair, and bytes skip pickle."""
    down, up = multiprocessing.Pipe(duplex=False), multiprocessing.Pipe(duplex=False)
    return lambda leads: (
        (down[1].send_bytes, up[0].recv_bytes) if leads else (up[1].send_bytes, down[0].recv_bytes)
    )


def over_zmq(leads: bool) -> Link:
    import zmq

    socket = zmq.Context().socket(zmq.PAIR)
    socket.sndhwm = socket.rcvhwm = 100_000
    (socket.bind if leads else socket.connect)(f"ipc://{tempfile.gettempdir()}/zmq")
    # The class's own send only prepares options that are not used here.
    return super(zmq.Socket, socket).send, socket.recv


def over_iceoryx(leads: bool, size: int, polls: bool) -> Link:
    from iceoryx import Topic

    outgoing, incoming = (Topic(name, size, 1, 1024) for name in ("ab" if leads else "ba"))
    receive = incoming.subscribe(polls)
    publish = outgoing.publish(polls)

    def recv() -> bytes:
        sample = receive()
        return ctypes.string_at(sample.payload_ptr, size)

    return lambda data: publish(lambda address: ctypes.memmove(address, data, size)), recv
