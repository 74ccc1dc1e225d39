"""Pickled objects, whose senders must be trusted, and where a message came from."""

import dataclasses
import os
import pickle
import sys
import threading
import time

import numpy as np
import pytest

import nearwire


@dataclasses.dataclass
class Frame:
    number: int
    rgb: np.ndarray
    depth: np.ndarray


class Creates:
    """Unpickling it creates a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture
def ends():
    tx, rx = nearwire.channel()
    with rx, tx:
        yield tx, rx
        assert rx.try_recv() is None


def test_arrays_inside_an_object_lie_in_the_message(ends):
    tx, rx = ends
    sent = Frame(7, np.arange(1 << 20, dtype=np.int32), np.asfortranarray(np.eye(3)[::-1]))
    tx.send_object({"frame": sent, "strided": sent.rgb[::1000]})
    message = rx.recv()
    received = message.object
    assert received["frame"].number == 7 and np.array_equal(received["strided"], sent.rgb[::1000])
    for name in ["rgb", "depth"]:
        array = getattr(received["frame"], name)
        assert np.array_equal(array, getattr(sent, name)) and not array.flags.writeable
        assert np.shares_memory(array, np.frombuffer(message, np.uint8))


def test_more_arrays_than_a_message_has_parts_still_arrive(ends):
    tx, rx = ends
    tx.send_object([pickle.PickleBuffer(b"x") for _ in range(70_000)])
    assert rx.recv_object() == [b"x"] * 70_000


def test_plain_values_arrive_with_their_types_and_what_they_share(ends):
    tx, rx = ends
    numbers = [
        0,
        255,
        256,
        -1,
        2**31,
        -(2**31) - 1,
        2**39,
        -(2**39),
        2**63,
        -(2**63),
        0.5,
        -0.0,
        1e999,
    ]
    texts = ["", "é" * 200, "\ud800", "x" * 9000, b"", b"\0" * 300]
    nested = [(), (1,), [[]], {1: {(2, None): [True, False]}}, {3}, bytearray(1), np.float64(1)]
    for value in [*numbers, *texts, *nested, numbers, tuple(texts), [0] * 10_000]:
        tx.send_object(value)
        assert repr(rx.recv_object()) == repr(value)

    shared, loop, deep = [1], {}, []
    loop["self"] = loop
    for _ in range(100):
        deep = [deep]
    for value in [[shared, (shared,)], loop, deep]:
        tx.send_object(value)
    (first, (second,)), loop = rx.recv_object(), rx.recv_object()
    assert first is second and loop["self"] is loop and rx.recv_object() == deep


def test_what_does_not_pickle_raises_before_anything_is_sent(ends):
    tx, _ = ends
    for value in [threading.Lock(), {"rgb": np.zeros(1 << 20), "then": (x for x in ())}]:
        with pytest.raises(TypeError, match="cannot pickle"):
            tx.send_object(value)


def test_what_does_not_unpickle_is_invalid_and_the_channel_goes_on(ends, tmp_path):
    tx, rx = ends
    tx.send_object(Creates(tmp_path))
    tx.send(pickle.dumps(Creates(tmp_path / "never")))
    tx.send_object("next")
    with pytest.raises(nearwire.InvalidData, match="FileExistsError") as caught:
        rx.recv_object()
    assert len(caught.value.message.parts) == 1
    assert pickle.loads(pickle.dumps(caught.value)).args == caught.value.args
    with pytest.raises(nearwire.InvalidData, match="send_object"):
        rx.recv_object()
    assert rx.recv_object() == "next" and not (tmp_path / "never").exists()


@pytest.mark.parametrize(
    "address", ["tcp://127.0.0.1:0?", "udp://127.0.0.1:0?", "file://{}/jobs?mode=660"]
)
def test_nothing_from_the_network_or_other_users_is_unpickled_without_trust(address, tmp_path):
    for option in ["", "&trust"]:
        made = tmp_path / f"made{option}"
        address = address.format(tmp_path)
        with nearwire.Receiver(address + option) as rx, nearwire.Sender(rx.address) as tx:
            tx.send_object(Creates(made))
            if option:
                while not made.exists():
                    rx.recv_object(timeout=60)
                continue
            with pytest.raises(nearwire.PermissionDenied, match=r"\?trust") as caught:
                rx.recv_object(timeout=60)
            with pytest.raises(nearwire.PermissionDenied):
                _ = caught.value.message.object
            assert not made.exists() and not caught.value.message.is_trusted


WORKERS = {
    "exception": "rx = open_queue()\nwhile True:\n    work(rx.recv_object())",
    "with": "with open_queue() as rx:\n    while True:\n        work(rx.recv_object())",
    "kill": "rx = open_queue()\nrx.recv_object()\nrx.recv_object()\nos.kill(os.getpid(), 9)",
    "caught outside": """
def one(rx):
    work(rx.recv_object())
with open_queue() as rx:
    for _ in range(2):
        try:
            one(rx)
        except KeyError:
            pass
""",
    "returned by a function": """
def take(rx):
    return rx.recv_object()
def one(rx):
    work(take(rx))
with open_queue() as rx:
    for _ in range(2):
        try:
            one(rx)
        except KeyError:
            pass
""",
    "beside a second queue": """
def one(rx):
    job = rx.recv_object()
    tx.send_object(0)
    other.recv_object()
    work(job)
tx, other = nearwire.channel("file")
with open_queue() as rx:
    for _ in range(2):
        try:
            one(rx)
        except KeyError:
            pass
""",
    "wait_for": """
import asyncio
async def one(rx):
    work(await asyncio.wait_for(rx.recv_object(), 60))
async def main():
    async with nearwire.aio.Receiver(sys.argv[1]) as rx:
        for _ in range(2):
            try:
                await one(rx)
            except KeyError:
                pass
asyncio.run(main())
""",
    "wait_for beside another task": """
import asyncio, contextlib
async def idle(rx):
    with contextlib.suppress(TimeoutError):
        await rx.recv_object(timeout=0.05)
async def main():
    rx = await nearwire.aio.Receiver(sys.argv[1])
    for _ in range(2):
        await asyncio.wait_for(rx.recv_object(), 60)
    await asyncio.create_task(idle(rx))
    os.kill(os.getpid(), 9)
asyncio.run(main())
""",
    "asyncio": """
import asyncio
async def one(rx):
    work(await rx.recv_object())
async def main():
    async with nearwire.aio.Receiver(sys.argv[1]) as rx:
        for _ in range(2):
            try:
                await one(rx)
            except KeyError:
                pass
asyncio.run(main())
""",
}


@pytest.mark.parametrize("worker", WORKERS.values(), ids=WORKERS)
def test_a_job_whose_object_fails_stays_in_its_queue(worker, python, tmp_path):
    address = f"file://{tmp_path}/jobs"
    with nearwire.Sender(address) as tx:
        tx.send_object({"name": "done", "kept": pickle.PickleBuffer(b"array")})
        tx.send_object({"fails": True})
    helpers = "open_queue = lambda: nearwire.Receiver(sys.argv[1])\nkept = []\n"
    helpers += "def work(job):\n    kept.append((job['name'], job['kept']))\n"
    python(helpers + worker, address).communicate()
    with nearwire.Receiver(address) as rx:
        assert rx.recv_object(timeout=60) == {"fails": True}
    with nearwire.Receiver(address) as rx:
        assert rx.try_recv() is None


def test_a_message_says_where_it_came_from(python):
    with nearwire.Receiver("shm://origin") as rx, nearwire.Sender("shm://origin") as tx:
        start = time.time()
        child = python("nearwire.Sender('shm://origin?stamp').send_batch([b'one', b'two'])")
        one, two = rx.recv(timeout=60), rx.recv(timeout=60)
        tx.send(b"own")
        own = rx.recv(timeout=60)
    assert (one, one.sequence, two.sequence, own.sequence) == (b"one", 0, 1, 0)
    assert len({one.sender, two.sender, own.sender}) == 2 and one.sender.id == two.sender.id
    assert (one.sender.pid, own.sender.pid) == (child.pid, os.getpid())
    assert start <= one.time <= two.time <= time.time()
    assert (own.time, own.subject, own.is_trusted) == (None, None, True)


def test_ends_with_different_schemas_are_incompatible():
    with (
        nearwire.Receiver("shm://poses?schema=Pose2"),
        pytest.raises(nearwire.Incompatible, match=r'"Pose1".*"Pose2"'),
    ):
        nearwire.Sender("shm://poses?schema=Pose1")


def test_a_child_that_drops_its_privileges_is_no_longer_trusted():
    if os.geteuid() != 0:
        assert "CI" not in os.environ, "this test needs root"
        pytest.skip("only root can become another user")
    code = """
import nearwire, os
tx, rx = nearwire.parent()
rx.recv()
os.setuid(12345)
tx.send_object("as another user")
rx.recv()
"""
    child, tx, rx = nearwire.spawn([sys.executable, "-c", code], "pipe")
    with child, rx, tx:
        tx.send(b"start")
        with pytest.raises(nearwire.PermissionDenied):
            rx.recv_object(timeout=60)
        tx.send(b"end")
