"""`recv_into` fills the program's own buffer, and loses no message or job on the way."""

import asyncio
import contextlib
import ctypes
import itertools
import operator
import pickle
import signal
import threading

import numpy as np
import pytest

import nearwire
from nearwire import aio


def test_a_message_that_does_not_fit_stays(scheme):
    tx, rx = nearwire.channel(scheme)
    buffer = bytearray(8)
    with pytest.raises(nearwire.TimedOut):
        rx.recv_into(buffer, timeout=0)
    tx.send_batch([b"hello", b"next"])
    for short in [bytearray(), memoryview(buffer)[:4]]:
        with pytest.raises(nearwire.TooLarge, match="5-byte"):
            rx.recv_into(short, 10)
    length = rx.recv_into(buffer, 10)
    assert (pickle.loads(pickle.dumps(length)), buffer[:length]) == (5, b"hello")
    assert rx.recv(10) == b"next"


def test_arrays_get_the_large_messages_of_another_process(python):
    rx = nearwire.Receiver("shm://frames")
    python("""
        with nearwire.Sender("shm://frames") as tx:
            for number in range(20):
                tx.send(bytes([number]) * (1 << 20))
                tx.drain()
            tx.send(b"")
    """)
    frame = np.empty((512, 512), np.uint32)
    for number in range(20):
        assert rx.recv_into(frame, 60) == frame.nbytes
        assert (frame.view(np.uint8) == number).all()
    assert rx.recv_into(np.empty(0), 60) == 0
    with pytest.raises(nearwire.Closed):
        rx.recv_into(frame, 60)


def test_a_wrong_buffer_is_refused_and_costs_no_message():
    tx, rx = nearwire.channel()
    tx.send(b"a")
    for buffer, cause in [
        (b"ab", "read-only"),
        (memoryview(bytearray(2)).toreadonly(), "read-only"),
        (memoryview(bytearray(4))[::2], "contiguous"),
        (np.zeros((2, 2), order="F"), "contiguous"),
        (np.array([None]), "Python objects"),
        ("ab", "bytes-like"),
        (None, "bytes-like"),
    ]:
        with pytest.raises(TypeError, match=cause):
            rx.recv_into(buffer, 0)
    assert rx.recv(0) == b"a"


def test_a_buffer_cannot_be_resized_during_the_wait(blocked):
    tx, rx = nearwire.channel()
    buffer = bytearray(2)
    call = blocked(rx.recv_into, buffer)
    # The thread has the buffer by the time that it has the receiver.
    while "another thread" not in str(pytest.raises(nearwire.TimedOut, rx.recv, 0).value):
        pass
    with pytest.raises(BufferError):
        buffer.clear()
    tx.send(b"ab")
    assert (call.result(30), buffer) == (2, b"ab")
    buffer.clear()


@pytest.mark.parametrize("scheme", ["shm", "file", "unix"])
@pytest.mark.parametrize("room", [1, 4], ids=["too short", "long enough"])
def test_a_message_that_comes_as_a_handler_raises_is_kept(interrupt, scheme, room):
    tx, rx = nearwire.channel(scheme)
    interrupt(lambda: (tx.send(b"kept"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        rx.recv_into(bytearray(room))
    assert rx.recv(10) == b"kept"


def test_a_signal_that_the_wait_has_not_seen_loses_no_large_message():
    tx, rx = nearwire.channel()
    buffer = bytearray(1 << 20)
    tx.send(buffer)
    # No bytecode runs between these two calls, so the signal is still pending during the copy.
    steps = [(ctypes.CDLL(None)["raise"], signal.SIGUSR1), (rx.recv_into, buffer)]
    before = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            list(itertools.starmap(operator.call, steps))
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert len(rx.recv(0)) == len(buffer)


@pytest.fixture
def queue(names):
    with nearwire.Sender(f"file://{names}/jobs?capacity=4KiB") as tx:
        tx.send_batch([b"1", b"2", b"3"])
        return tx.address


def rest(queue):
    """What the next receiver gets, joined."""
    with nearwire.Receiver(queue) as rx:
        return "".join(str(job, "ascii") for job in iter(rx.try_recv, None))


PRELUDE = """
import contextlib, signal, sys, threading, nearwire

address, buffer = sys.argv[1], bytearray(1)

def end():
    {end}

def work(rx):
    for _ in range(2):
        rx.recv_into(buffer)
    end()
"""
PLACES = {
    "module": "rx = nearwire.Receiver(address); work(rx)",
    "dropped": "with contextlib.suppress(Exception): work(nearwire.Receiver(address))",
    "block": "with contextlib.suppress(Exception), nearwire.Receiver(address) as rx: work(rx)",
    "finally": "rx = nearwire.Receiver(address)\ntry: work(rx)\nfinally: rx.close()",
    "caught outside": "def step(rx):\n length = rx.recv_into(buffer)\n end()\n"
    "with nearwire.Receiver(address) as rx:\n rx.recv_into(buffer)\n"
    " try: step(rx)\n except Exception: pass",
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize(("end", "left"), [("pass", "3"), ("1 / 0", "23")])
def test_the_last_job_is_done_only_if_its_work_ends_well(script, queue, place, end, left):
    script(PRELUDE.format(end=end) + place, queue).communicate()
    assert rest(queue) == left


@pytest.mark.parametrize("place", ["module", "block"])
@pytest.mark.parametrize("handler", ["sys.exit(0)", "rx.close()"])
def test_a_signal_handler_does_not_finish_the_job_it_interrupts(script, queue, place, handler):
    end = f"signal.signal(15, lambda *_: {handler}); signal.raise_signal(15)"
    assert script(PRELUDE.format(end=end) + PLACES[place], queue).wait() == 0
    assert rest(queue) == "23"


def test_a_job_stays_if_its_own_function_catches_what_ends_the_loop(queue):
    with nearwire.Receiver(queue) as rx:
        try:
            while True:
                length = rx.recv_into(bytearray(1))
                int("not a number" * length)
        except ValueError:
            pass
    assert rest(queue) == "123"


@pytest.mark.parametrize(
    "come_back",
    [
        lambda rx: rx.recv().nack(),
        lambda rx: rx.try_recv().nack(),
        lambda rx: nearwire.WaitSet().wait([rx]),
    ],
    ids=["recv", "try_recv", "wait set"],
)
def test_any_receive_or_wait_finishes_the_last_job(queue, come_back):
    with contextlib.suppress(ZeroDivisionError), nearwire.Receiver(queue) as rx:
        rx.recv_into(bytearray(1))
        come_back(rx)
        raise ZeroDivisionError
    assert rest(queue) == "23"


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("has_failed", [False, True], ids=["at work", "failed"])
def test_one_thread_does_not_finish_the_job_of_another(queue, has_failed):
    has_job, may_end = threading.Event(), threading.Event()

    def work():
        rx.recv_into(bytearray(1))
        has_job.set()
        assert not has_failed
        may_end.wait()

    with nearwire.Receiver(queue) as rx:
        thread = threading.Thread(target=work)
        buffer = bytearray(1)
        rx.recv_into(buffer)
        thread.start()
        has_job.wait()
        if has_failed:
            thread.join()
        rx.try_recv().nack()
    may_end.set()
    assert rest(queue) == "23"


def test_a_task_waits_for_a_message_and_can_be_cancelled():
    async def main():
        tx, blocking = nearwire.channel()
        rx, buffer = aio.Receiver(blocking), bytearray(2)
        with pytest.raises(nearwire.TimedOut):
            await rx.recv_into(buffer, 0)
        cancelled, waiting = [asyncio.create_task(rx.recv_into(buffer)) for _ in range(2)]
        await asyncio.sleep(0)
        with pytest.raises(BufferError):
            buffer.clear()
        tx.send_batch([b"ab", b"", b"long"])
        cancelled.cancel()
        assert (await waiting, buffer, await rx.recv_into(buffer)) == (2, b"ab", 0)
        with pytest.raises(nearwire.TooLarge):
            await rx.recv_into(buffer)
        assert await rx.recv() == b"long"

    asyncio.run(main())


@pytest.mark.parametrize(("end", "left"), [("returns", ""), ("raises", "1"), ("works on", "1")])
def test_one_task_does_not_finish_the_job_of_another(queue, end, left):
    async def work(rx, has_job):
        await rx.recv_into(bytearray(1))
        has_job.set()
        assert end != "raises"
        if end == "works on":
            await asyncio.Event().wait()

    async def main():
        async with aio.Receiver(queue) as rx:
            has_job, buffer = asyncio.Event(), bytearray(1)
            task = asyncio.create_task(work(rx, has_job))
            await has_job.wait()
            if end != "works on":
                await asyncio.gather(task, return_exceptions=True)
            while buffer != b"3":
                await rx.recv_into(buffer)
                if buffer == b"1":
                    return "1"
        return ""

    # A failed job comes again after a pause, which on a slow machine passes within `main`.
    assert (asyncio.run(main()) or rest(queue)) == left
