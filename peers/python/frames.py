"""1080p frames from a producer to a fast and a slow consumer, over each subject."""

import contextlib
import ctypes
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

import nearwire

SHAPE = (1080, 1920, 3)
SIZE = 1080 * 1920 * 3

Frame = NDArray[np.uint8]
Publish = Callable[[Frame], object]
# The producer's set-up, and a consumer's frames given whether it is the slow one.
Roles = tuple[Callable[[], Publish], Callable[[bool], Iterator[Frame]]]


def prepare(subject: str) -> Roles:
    family, _, settings = subject.removeprefix("python ").partition("?")
    ways = {
        "nearwire": over_nearwire,
        "pyzmq": over_zmq,
        "iceoryx2": over_iceoryx,
        "Pipe": over_pipe,
    }
    return ways[family](settings)


def over_nearwire(_settings: str) -> Roles:
    def produce() -> Publish:
        camera = nearwire.Publisher("shm://camera")
        camera.wait_for_subscribers(2)
        return camera.send_array

    def consume(_slow: bool) -> Iterator[Frame]:
        camera = nearwire.Subscriber("shm://camera?depth=1")
        while True:
            yield camera.recv_array()

    return produce, consume


def over_iceoryx(settings: str) -> Roles:
    from iceoryx import Topic

    def view(address: int) -> Frame:
        return np.ndarray(
            SHAPE, np.uint8, memoryview((ctypes.c_uint8 * SIZE).from_address(address))
        )

    def produce() -> Publish:
        send = Topic("camera", SIZE, 2, 1).publish("poll" in settings)
        return lambda frame: send(lambda address: np.copyto(view(address), frame))

    def consume(_slow: bool) -> Iterator[Frame]:
        receive = Topic("camera", SIZE, 2, 1).subscribe("poll" in settings)
        while True:
            sample = receive()
            yield view(sample.payload_ptr)
            sample.delete()

    return produce, consume


def over_zmq(_settings: str) -> Roles:
    """A socket for each consumer lets the fast one set the pace, so no copy is made in vain."""
    import zmq

    def socket(kind: int, slow: bool) -> zmq.Socket[bytes]:
        made: zmq.Socket[bytes] = zmq.Context.instance().socket(kind)
        made.sndhwm = made.rcvhwm = 1
        made.sndbuf = made.rcvbuf = 8 << 20
        (made.bind if kind == zmq.PUSH else made.connect)(f"ipc://{tempfile.gettempdir()}/{slow}")
        return made

    def produce() -> Publish:
        fast, slow = socket(zmq.PUSH, False), socket(zmq.PUSH, True)

        def publish(frame: Frame) -> None:
            written = zmq.Frame(frame.copy(), copy=False)
            fast.send(written, copy=False)
            with contextlib.suppress(zmq.Again):
                slow.send(written, zmq.NOBLOCK, copy=False)

        return publish

    def consume(slow: bool) -> Iterator[Frame]:
        source = socket(zmq.PULL, slow)
        while True:
            yield np.ndarray(SHAPE, np.uint8, source.recv(copy=False).buffer)

    return produce, consume


def over_pipe(_settings: str) -> Roles:
    """A pipe cannot drop frames, so the slow consumer asks for each."""
    fast, slow = multiprocessing.Pipe(), multiprocessing.Pipe()

    def publish(frame: Frame) -> None:
        fast[0].send_bytes(frame.reshape(-1).data)
        if slow[0].poll():
            slow[0].recv_bytes()
            slow[0].send_bytes(frame.reshape(-1).data)

    def consume(is_slow: bool) -> Iterator[Frame]:
        while True:
            if is_slow:
                slow[1].send_bytes(b"next")
            yield np.ndarray(SHAPE, np.uint8, (slow if is_slow else fast)[1].recv_bytes())

    return lambda: publish, consume
