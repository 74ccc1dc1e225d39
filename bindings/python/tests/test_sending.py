"""Batches, descriptors, and the calls that do not wait."""

import asyncio
import contextlib
import multiprocessing
import os
import socket

import numpy as np
import pytest

import nearwire
from nearwire import aio

MESSAGES = [number.to_bytes(2) * 1000 for number in range(400)]


def fill(tx):
    with contextlib.suppress(nearwire.Full):
        while True:
            tx.try_send(bytes(1000))


def take_all(rx):
    return [bytes(message) for message in iter(rx.try_recv, None)]


@pytest.mark.parametrize("timeout", [None, 30])
def test_a_batch_of_any_buffers_arrives_in_order(scheme, timeout):
    tx, rx = nearwire.channel(scheme)
    strided = np.arange(4, dtype=np.uint8)[::2]
    tx.send_batch([b"one", bytearray(b"two"), b"", strided], timeout=timeout)
    tx.send_batch((), timeout=timeout)
    assert [rx.recv(30) for _ in range(4)] == [b"one", b"two", b"", b"\0\2"]


@pytest.mark.parametrize("timeout", [None, 30])
@pytest.mark.parametrize(
    "ends", [(nearwire.Receiver, nearwire.Sender), (nearwire.Subscriber, nearwire.Publisher)]
)
def test_a_batch_with_a_bad_message_sends_nothing(ends, timeout):
    rx, tx = (end("shm://a?max_message=10") for end in ends)
    with pytest.raises(nearwire.TooLarge):
        tx.send_batch([b"fits", bytes(11)], timeout=timeout)
    for batch in ([b"fits", "text"], b"bytes", iter([b"fits"])):
        with pytest.raises(TypeError):
            tx.send_batch(batch, timeout=timeout)
    tx.send_batch([b"one", b"two"], timeout=timeout)
    assert [rx.recv(30), rx.recv(30), rx.try_recv()] == [b"one", b"two", None]


@pytest.mark.parametrize("scheme", ["shm?capacity=4KiB", "unix", "mq"])
def test_a_batch_that_times_out_can_be_resumed(scheme):
    tx, rx = nearwire.channel(scheme)
    rest, received, timeouts = MESSAGES, [], 0
    while len(received) < len(MESSAGES):
        try:
            tx.send_batch(rest, timeout=0)
            rest = []
            tx.flush(0)
        except nearwire.TimedOut as error:
            rest = rest[error.sent :]
            timeouts += 1
        received += take_all(rx)
    assert received == MESSAGES and timeouts


@pytest.mark.parametrize("scheme", ["shm?capacity=4KiB", "unix", "dgram"])
def test_an_interrupted_batch_has_sent_only_whole_messages_in_order(scheme, interrupt, blocked):
    tx, rx = nearwire.channel(scheme)
    interrupt(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tx.send_batch(MESSAGES)
    blocked(tx.send, b"next" * 500)
    received = [bytes(message) for message in iter(lambda: rx.recv(30), b"next" * 500)]
    assert 0 < len(received) < len(MESSAGES) and received == MESSAGES[: len(received)]


def test_a_batch_in_a_forked_child_is_refused():
    tx, rx = nearwire.channel()

    def child():
        for timeout in (None, 0):
            with pytest.raises(nearwire.Forked):
                tx.send_batch([b"child"], timeout=timeout)

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert (process.exitcode, rx.try_recv()) == (0, None)


@pytest.mark.parametrize("scheme", ["shm", "unix"])
def test_descriptors_go_as_numbers_or_objects_and_untaken_ones_are_closed(scheme):
    tx, rx = nearwire.channel(scheme)
    near, far = socket.socketpair()
    with near:
        with far:
            tx.send(b"taken", tag=3, fds=[far, far.fileno()])
            tx.try_send(b"left", fds=(far,))
        message = rx.recv(30)
        fds = message.take_fds()
        assert (message.tag, len(fds), message.take_fds()) == (3, 2, [])
        for fd in fds:
            os.write(fd, b"x")
            os.close(fd)
        assert rx.recv(30) == b"left"
        near.settimeout(30)
        assert [near.recv(10), near.recv(10)] == [b"xx", b""]


def test_a_send_with_descriptors_that_fails_keeps_no_copy(interrupt):
    tx, rx = nearwire.channel("shm?capacity=4KiB")
    fill(tx)
    near, far = socket.socketpair()
    with near:
        with far:
            with pytest.raises(nearwire.TimedOut):
                tx.send(bytes(1000), fds=[far], timeout=0.01)
            interrupt(lambda: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                tx.send(bytes(1000), fds=[far])
            with pytest.raises(TypeError):
                tx.send(b"", fds=[far, "1"])
        near.settimeout(30)
        assert near.recv(1) == b""
    assert not any(message.take_fds() for message in iter(rx.try_recv, None))


def test_a_try_send_is_full_while_another_thread_waits_for_room(blocked):
    tx, rx = nearwire.channel("shm?capacity=4KiB")
    fill(tx)
    send = blocked(tx.send, bytes(1000))
    with pytest.raises(nearwire.Full):
        tx.try_send(b"")
    take_all(rx)
    send.result(30)


def test_a_publisher_can_try_to_send():
    subscriber = nearwire.Subscriber("shm://t?overflow=block")
    publisher = nearwire.Publisher("shm://t")
    publisher.try_send(b"first", tag=1)
    fill(publisher)
    assert subscriber.recv(30).tag == 1


def test_a_client_can_call_without_waiting():
    server, client = nearwire.Server("shm://s"), nearwire.Client("shm://s")
    answered, dismissed = client.try_start(b"1"), client.try_start(b"2")
    assert client.try_wait(answered) is None
    server.recv(30).reply(b"one")
    request = server.recv(30)
    request.dismiss()
    assert client.try_wait(answered) == b"one"
    with pytest.raises(nearwire.Unanswered):
        client.try_wait(dismissed)
    with pytest.raises(nearwire.Full):
        while True:
            client.try_start(b"")


def test_a_clients_loan_can_time_out_without_a_server():
    with nearwire.Server("shm://s"):
        client = nearwire.Client("shm://s")
    with pytest.raises((nearwire.Closed, nearwire.TimedOut)):
        client.call(b"", 0.01)
    with pytest.raises(nearwire.TimedOut):
        client.loan(1, timeout=0.01)
    with pytest.raises(nearwire.TimedOut):
        asyncio.run(aio.Client(client).loan_array(1, np.uint8, timeout=0.01))


def run_with_async_ends(scheme, test):
    async def main():
        tx, rx = nearwire.channel(scheme)
        await test(aio.Sender(tx), aio.Receiver(rx))

    asyncio.run(main())


@pytest.mark.parametrize("scheme", ["shm?capacity=4KiB", "unix", "mq"])
def test_async_batches_wait_for_room_and_are_not_interleaved(scheme):
    async def test(tx, rx):
        sending = asyncio.gather(tx.send_batch(MESSAGES), tx.send_batch([b"a", b"b"]))
        await asyncio.sleep(0)
        with pytest.raises(nearwire.Full):
            tx.try_send(b"")
        assert [bytes(await rx.recv(30)) for _ in range(402)] == [*MESSAGES, b"a", b"b"]
        await sending

    run_with_async_ends(scheme, test)


@pytest.mark.parametrize("scheme", ["shm?capacity=4KiB", "pipe"])
def test_an_async_batch_that_times_out_delivers_as_many_as_it_says(scheme):
    async def test(tx, rx):
        with pytest.raises(nearwire.TimedOut) as timeout:
            await tx.send_batch([message * 3 for message in MESSAGES * 2], timeout=0.01)
        assert timeout.value.sent
        for message in (MESSAGES * 2)[: timeout.value.sent]:
            assert await rx.recv(30) == message * 3
        assert rx.try_recv() is None

    run_with_async_ends(scheme, test)


def test_an_async_try_send_finishes_a_message_of_which_a_stream_took_a_part():
    async def test(tx, rx):
        tx.try_send(bytes(1 << 22))
        assert await rx.recv(30) == bytes(1 << 22)

    run_with_async_ends("unix", test)


def test_an_async_send_passes_descriptors():
    async def test(tx, rx):
        with open(os.devnull) as file:
            await tx.send(b"", fds=[file])
            await tx.send_with_fds(b"", [file])
            tx.try_send(b"", fds=[file])
        for _ in range(3):
            [fd] = (await rx.recv(30)).take_fds()
            os.close(fd)

    run_with_async_ends("shm", test)


def test_a_sequence_that_claims_a_huge_length_is_refused():
    tx, rx = nearwire.channel("shm")
    with rx, tx:
        with pytest.raises(TypeError):
            tx.send_batch(range(2**62))
        with pytest.raises(OSError):
            tx.send(b"", fds=range(2**30, 2**62))
        with pytest.raises(nearwire.TooLarge):
            nearwire.WaitSet().try_wait(range(2**62))
