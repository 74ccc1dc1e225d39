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


def prepare(subject: str, size: int, name: str = "link") -> Opener:
    """Links that are open at the same time need different names."""
    family, _, settings = subject.removeprefix("python ").partition("?")
    if family == "iceoryx2":
        return lambda leads: over_iceoryx(leads, name, size, "poll" in settings)
    if family == "Pipe":
        return over_pipe()
    over = {"nearwire": over_nearwire, "pyzmq": over_zmq}[family]
    return lambda leads: over(leads, name)


def over_nearwire(leads: bool, name: str) -> Link:
    address = f"shm://{name}"
    tx, rx = nearwire.listen(address).accept() if leads else nearwire.connect(address)
    return tx.send, rx.recv


def over_pipe() -> Opener:
    """One-way pipes are faster than the default socket pair, and bytes skip pickle."""
    down, up = multiprocessing.Pipe(duplex=False), multiprocessing.Pipe(duplex=False)
    return lambda leads: (
        (down[1].send_bytes, up[0].recv_bytes) if leads else (up[1].send_bytes, down[0].recv_bytes)
    )


def over_zmq(leads: bool, name: str) -> Link:
    import zmq

    socket = zmq.Context().socket(zmq.PAIR)
    socket.sndhwm = socket.rcvhwm = 100_000
    (socket.bind if leads else socket.connect)(f"ipc://{tempfile.gettempdir()}/{name}")
    # The class's own send only prepares options that are not used here.
    return super(zmq.Socket, socket).send, socket.recv


def over_iceoryx(leads: bool, name: str, size: int, polls: bool) -> Link:
    from iceoryx import Topic

    outgoing, incoming = (Topic(name + way, size, 1, 1024) for way in ("ab" if leads else "ba"))
    receive = incoming.subscribe(polls)
    publish = outgoing.publish(polls)

    def recv() -> bytes:
        sample = receive()
        return ctypes.string_at(sample.payload_ptr, size)

    return lambda data: publish(lambda address: ctypes.memmove(address, data, size)), recv
