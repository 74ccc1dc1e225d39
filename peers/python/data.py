"""Objects and tables between two processes, over each subject."""

import multiprocessing
import pickle
import tempfile
from collections.abc import Callable
from typing import Any

import nearwire

# How to send a value, and how to receive one.
Link = tuple[Callable[[Any], object], Callable[[], Any]]
# Made before the fork. Each side calls it afterwards, with whether it leads.
Opener = Callable[[bool], Link]


def small_dict() -> dict[str, Any]:
    return {"frame": 7, "camera": "left", "exposure": 0.01, "box": (10, 20, 30, 40)}


def frame_dict() -> dict[str, Any]:
    import numpy as np

    rgb = np.random.default_rng(1).integers(256, size=(1080, 1920, 3), dtype=np.uint8)
    return {**small_dict(), "rgb": rgb}


def table(rows: int) -> Any:
    """A pandas frame with five columns of integers and five of floats."""
    import numpy as np
    import pandas as pd

    random = np.random.default_rng(1)
    columns = {f"int{index}": random.integers(1 << 40, size=rows) for index in range(5)}
    floats = {f"float{index}": random.random(rows) for index in range(5)}
    return pd.DataFrame({**columns, **floats})


def prepare(subject: str) -> Opener:
    family = subject.removeprefix("python ").partition("?")[0]
    if family == "Pipe":
        return over_pipe()
    if family == "Queue":
        return over_queue()
    if family == "pyzmq":
        return over_zmq
    return lambda leads: over_nearwire(leads, family)


def over_nearwire(leads: bool, call: str) -> Link:
    """The way back always carries objects."""
    tx, rx = nearwire.listen("shm://data").accept() if leads else nearwire.connect("shm://data")
    if call == "pickle and send":
        dumps, loads, send, recv = pickle.dumps, pickle.loads, tx.send, rx.recv
        return lambda value: send(dumps(value, 5)), lambda: loads(recv())
    there: dict[str, Link] = {
        # The other subject for small objects needs these two Python calls, so this has them too.
        "send_object": (lambda value: tx.send_object(value), lambda: rx.recv_object()),
        "send_array": (lambda value: tx.send_array(value["rgb"]), rx.recv_array),
        "send_table": (tx.send_table, lambda: rx.recv().table),
    }
    back = there["send_object"]
    return (there[call][0], back[1]) if leads else (back[0], there[call][1])


def over_pipe() -> Opener:
    """One-way pipes are faster than a socket pair, and plain pickle than `Connection.send`."""
    down, up = multiprocessing.Pipe(duplex=False), multiprocessing.Pipe(duplex=False)

    def link(leads: bool) -> Link:
        writer, reader = (down[1], up[0]) if leads else (up[1], down[0])
        dumps, loads, send, recv = pickle.dumps, pickle.loads, writer.send_bytes, reader.recv_bytes
        return lambda value: send(dumps(value, 5)), lambda: loads(recv())

    return link


def over_queue() -> Opener:
    down: multiprocessing.Queue[Any] = multiprocessing.Queue()
    up: multiprocessing.Queue[Any] = multiprocessing.Queue()
    return lambda leads: (down.put, up.get) if leads else (up.put, down.get)


def over_zmq(leads: bool) -> Link:
    """Each out-of-band buffer is a frame of its own, which pyzmq does not copy."""
    import zmq

    socket = zmq.Context().socket(zmq.PAIR)
    socket.sndbuf = socket.rcvbuf = 8 << 20
    (socket.bind if leads else socket.connect)(f"ipc://{tempfile.gettempdir()}/data")

    def send(value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        first = pickle.dumps(value, 5, buffer_callback=buffers.append)
        socket.send_multipart([first, *buffers], copy=False)

    def recv() -> Any:
        first, *buffers = (frame.buffer for frame in socket.recv_multipart(copy=False))
        return pickle.loads(first, buffers=buffers)

    return send, recv
