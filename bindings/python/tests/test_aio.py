import asyncio
import functools
import os
import random

import numpy as np
import pytest

import nearwire
from nearwire import aio


def in_a_loop(test):
    """Runs a test in an event loop, and checks that it starts no thread."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        async def main():
            threads, failures = set(os.listdir("/proc/self/task")), []
            asyncio.get_running_loop().set_exception_handler(lambda _, why: failures.append(why))
            await test(*args, **kwargs)
            assert set(os.listdir("/proc/self/task")) <= threads and not failures

        asyncio.run(main())

    return run


def ends(scheme="shm"):
    tx, rx = nearwire.channel(scheme)
    return aio.Sender(tx), aio.Receiver(rx)


@in_a_loop
async def test_a_full_channel_waits_for_a_receiver_in_the_same_loop(scheme):
    tx, rx = ends("shm?capacity=4KiB" if scheme == "udp" else scheme)
    messages = [number.to_bytes(2) * 2000 for number in range(300)]

    async def send():
        await asyncio.gather(*map(tx.send, messages))
        await tx.drain()

    sending = asyncio.create_task(send())
    assert [bytes(await rx.recv()) for _ in messages] == messages
    await sending
    with pytest.raises(nearwire.TimedOut):
        await rx.recv(0.01)


@pytest.mark.parametrize("address", ["shm://a", "tcp://127.0.0.1:0"])
@in_a_loop
async def test_a_large_array_goes_both_ways_and_iteration_ends_at_a_close(address):
    async def echo(listener):
        tx, rx = await listener.accept()
        async with tx, rx:
            async for message in rx:
                await tx.send_array(-message.array)

    async with aio.listen(address) as listener:
        serving = asyncio.create_task(echo(listener))
        tx, rx = await aio.connect(listener.address)
        await tx.send_array(np.arange(3_000_000))
        assert (await rx.recv_array())[-1] == -2_999_999
        await tx.aclose()
        assert [message async for message in rx] == []
        await serving


@pytest.mark.parametrize("address", ["shm://a", "unix://{}/a", "fifo://{}/a"])
@in_a_loop
async def test_a_sender_that_starts_first_does_not_hold_the_loop_up(address, names):
    address = address.format(names)
    sending = asyncio.create_task(aio.Sender(address + "?connect_timeout=60s").send(b"early"))
    await asyncio.sleep(0.05)
    assert await aio.Receiver(address).recv() == b"early"
    await sending
    with pytest.raises(nearwire.NotFound):
        await aio.Sender(address + "b?connect_timeout=50ms")


@in_a_loop
async def test_a_receive_cancelled_as_its_message_arrives_leaves_it_for_the_next(scheme):
    tx, rx = ends(scheme)
    seeded, cancelled = random.Random(1), 0
    for number in range(100):
        receive = asyncio.create_task(rx.recv())
        await asyncio.sleep(0)
        tx.end.send(bytes([number]))
        for _ in range(seeded.randrange(5)):
            await asyncio.sleep(0)
        receive.cancel()
        try:
            message = await receive
        except asyncio.CancelledError:
            message, cancelled = await rx.recv(10), cancelled + 1
        assert message == bytes([number])
    assert cancelled > 10


@in_a_loop
async def test_a_cancelled_send_has_sent_nothing():
    tx, rx = ends("shm?capacity=4KiB")
    sent = 0
    with pytest.raises(TimeoutError):
        while True:
            await tx.send(b"a", timeout=0.01)
            sent += 1
    await tx.aclose()
    assert len([message async for message in rx]) == sent


@pytest.mark.parametrize("scheme", ["unix", "mq?chunk"])
@in_a_loop
async def test_a_message_that_a_cancelled_send_had_begun_is_finished(scheme):
    tx, rx = ends(scheme)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(tx.send(bytes(1 << 23)), 0.01)
    assert await rx.recv(30) == bytes(1 << 23)


@in_a_loop
async def test_a_blocking_end_is_taken_over():
    tx, rx = nearwire.channel()
    with rx:
        taken = aio.Receiver(rx)
    tx.send(b"still open")
    assert await taken.recv(10) == b"still open"


@in_a_loop
async def test_tasks_share_a_receiver_and_a_close_ends_their_waits():
    tx, rx = ends()
    waits = [asyncio.create_task(rx.recv()) for _ in range(3)]
    await asyncio.sleep(0)
    waits.pop().cancel()
    await tx.send(b"one")
    [done], [waiting] = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    rx.close()
    assert done.result() == b"one"
    with pytest.raises(nearwire.Closed):
        await waiting


@in_a_loop
async def test_an_end_that_is_always_ready_lets_other_tasks_run():
    (tx, rx), other = ends(), asyncio.create_task(asyncio.sleep(0))
    for _ in range(1000):
        await tx.send(b"a")
        await rx.recv(timeout=0)
    assert other.done()


@in_a_loop
async def test_a_publisher_waits_for_a_lossless_subscriber():
    async def publish():
        async with aio.Publisher("shm://t") as publisher:
            await publisher.wait_for_subscribers(1)
            for number in range(200):
                loan = publisher.loan_array(5000, np.int64)
                loan.array[:] = number
                await publisher.send_loan(loan)

    publishing = asyncio.create_task(publish())
    await asyncio.sleep(0.02)
    async with aio.Subscriber("shm://t?overflow=block&depth=2") as subscriber:
        assert [message.array[-1] async for message in subscriber] == list(range(200))
    await publishing


async def serve(server):
    async for request in server:
        if request == b"bad":
            request.reject("no")
        else:
            request.reply(request)


@in_a_loop
async def test_thousands_of_calls_run_at_once_on_one_client():
    async with aio.Server("shm://s") as server, aio.Client("shm://s") as client:
        serving = asyncio.create_task(serve(server))
        requests = [number.to_bytes(2) * 100 for number in range(3000)]
        assert await asyncio.gather(*map(client.call, requests)) == requests
        assert (await client.call_array([1, 2])).array.tolist() == [1, 2]
        with pytest.raises(nearwire.Rejected):
            await client.call(b"bad")
    await serving


@in_a_loop
async def test_a_client_outlives_timeouts_and_its_server(python):
    killed = python("held = [*zip(range(2), nearwire.Server('shm://s'))]; os.kill(os.getpid(), 9)")
    client = await aio.Client("shm://s?connect_timeout=2s")
    with pytest.raises(TimeoutError):
        await client.call(b"slow", timeout=0.01)
    with pytest.raises(nearwire.PeerLost):
        await client.call(b"fatal")
    killed.wait()
    calls = await asyncio.gather(*(client.call(b"") for _ in range(100)), return_exceptions=True)
    assert {type(error) for error in calls} == {nearwire.NotFound}

    late = asyncio.create_task(client.call(b"late"))
    await asyncio.sleep(0.02)
    server = aio.Server("shm://s")
    (await server.recv()).reply(b"in time")
    assert await late == b"in time"
    open_call = asyncio.create_task(client.call(b"never answered"))
    await asyncio.sleep(0.02)
    client.close()
    with pytest.raises(nearwire.Closed):
        await open_call
