"""Parts, named arrays, objects and tables go over every pattern, blocking and async."""

import asyncio
import threading

import numpy as np
import pandas as pd
import pytest

import nearwire
from nearwire import aio

RGB = np.arange(60_000, dtype=np.uint16).reshape(100, 200, 3)
FRAME = pd.DataFrame({"x": [1.5, 2.5]}, index=pd.Index(["a", "b"], name="key"))

# For each kind of call: its arguments, and a check of the message that arrives.
KINDS = {
    "parts": (([b"head", RGB],), lambda got: got.parts == [b"head", RGB.tobytes()]),
    "parts?short": (([b"head", b""],), lambda got: got.parts == [b"head", b""]),
    "array": ((RGB,), lambda got: np.array_equal(np.from_dlpack(got), RGB)),
    "arrays": (
        ({"rgb": RGB}, {"frame": 7}),
        lambda got: np.array_equal(got.arrays["rgb"], RGB) and got.meta == {"frame": 7},
    ),
    "object": (({"rgb": RGB},), lambda got: np.array_equal(got.object["rgb"], RGB)),
    "object?short": ((None,), lambda got: got.object is None),
    "table": ((FRAME,), lambda got: got.table.to_pandas().equals(FRAME)),
}


@pytest.fixture(params=KINDS)
def kind(request):
    """The ending of the call's name, its arguments, and the check."""
    return request.param.partition("?")[0], *KINDS[request.param]


@pytest.fixture(params=["shm", "file", "unix", "topic"])
def pattern(request, names):
    """The names of a sending and a receiving class, and their address."""
    if request.param == "topic":
        return "Publisher", "Subscriber", "shm://content"
    place = "content" if request.param == "shm" else names / "content"
    return "Sender", "Receiver", f"{request.param}://{place}"


def test_each_kind_is_sent(kind, pattern):
    (ending, arguments, check), (sender, receiver, address) = kind, pattern
    with getattr(nearwire, receiver)(address) as rx, getattr(nearwire, sender)(address) as tx:
        send = getattr(tx, f"send_{ending}")
        sending = threading.Thread(target=send, args=arguments, kwargs={"tag": 9})
        sending.start()
        message = rx.recv(timeout=60)
        sending.join()
        assert check(message) and message.tag == 9


def test_each_kind_is_sent_from_asyncio(kind, pattern):
    (ending, arguments, check), (sender, receiver, address) = kind, pattern

    async def main():
        async with getattr(aio, receiver)(address) as rx, getattr(aio, sender)(address) as tx:
            send = getattr(tx, f"send_{ending}")
            _, message = await asyncio.gather(send(*arguments, tag=9), rx.recv())
            assert check(message) and message.tag == 9
            await tx.send_object(None)
            assert await rx.recv_object(timeout=60) is None

    asyncio.run(main())


def test_each_kind_is_a_request_and_a_reply(kind):
    ending, arguments, check = kind

    def serve():
        for _ in range(2):
            with server.recv(timeout=60) as request:
                assert check(request)
                getattr(request, f"reply_{ending}")(*arguments)

    async def call():
        async with aio.Client("shm://content") as client:
            return await getattr(client, f"call_{ending}")(*arguments)

    with nearwire.Server("shm://content") as server, nearwire.Client("shm://content") as client:
        serving = threading.Thread(target=serve)
        serving.start()
        assert check(getattr(client, f"call_{ending}")(*arguments))
        assert check(asyncio.run(call()))
        serving.join()


def test_a_full_channel_gives_full_and_sends_nothing(kind):
    ending, arguments, _ = kind
    tx, rx = nearwire.channel()
    with rx, tx:
        sent = 0
        with pytest.raises(nearwire.Full):
            while True:
                getattr(tx, f"send_{ending}")(*arguments, timeout=0)
                sent += 1
        assert sum(1 for _ in iter(rx.try_recv, None)) == sent


@pytest.mark.parametrize("attribute", ["parts", "arrays", "meta", "object", "table"])
def test_a_cut_or_foreign_message_is_invalid_and_the_channel_goes_on(kind, attribute):
    ending, arguments, check = kind
    tx, rx = nearwire.channel()
    with rx, tx:
        getattr(tx, f"send_{ending}")(*arguments)
        whole = bytes(rx.recv())
        for damaged in [b"", whole[:7], whole[:40], whole[:-1], whole[:-8], whole + b"\0"]:
            tx.send(damaged)
            with pytest.raises(nearwire.InvalidData) as caught:
                getattr(rx.recv(), attribute)
            assert caught.value.message == damaged
        tx.send(whole)
        assert check(rx.recv())
