import random
import select
from pathlib import Path

import numpy as np
import pytest

import nearwire

SUBSCRIBE = """
    subscriber, count, last = nearwire.Subscriber(sys.argv[1]), 0, -1
    print("ready")
    for message in subscriber:
        number = int.from_bytes(message[:4])
        assert last < 0 or number == last + 1 + message.missed, (last, number)
        count, last = count + 1, number
    print(count, subscriber.missed)
"""


def test_subscribers_account_for_100_000_unpaced_messages(python):
    lossless, latest = (
        python(SUBSCRIBE, f"shm://t?{way}") for way in ["overflow=block", "depth=1"]
    )
    with nearwire.Publisher("shm://t") as publisher:
        publisher.wait_for_subscribers(2)
        for number in range(100_000):
            publisher.send(number.to_bytes(4))
    assert lossless.communicate() == ("ready\n100000 0\n", "")
    assert sum(map(int, latest.communicate()[0].split()[1:])) == 100_000


def test_what_a_publisher_sent_just_before_it_exited_arrives(python):
    publisher = python("""
        publisher = nearwire.Publisher("shm://t")
        publisher.wait_for_subscribers()
        for number in range(15):
            publisher.send(bytes([number]))
    """)
    with nearwire.Subscriber("shm://t") as subscriber:
        assert publisher.wait() == 0
        assert [message[0] for message in subscriber] == list(range(15))


def test_killed_subscribers_cost_the_others_nothing_and_the_publisher_no_memory(python):
    def shared_memory():
        lines = Path("/proc/self/maps").read_text().splitlines()
        spans = [line.split()[0].split("-") for line in lines if "memfd:" in line]
        return sum(int(end, 16) - int(start, 16) for start, end in spans)

    hoard = """
        held = []
        for message in nearwire.Subscriber("shm://t?depth=4"):
            held = [*held[-7:], message]
    """
    steady = [python(SUBSCRIBE, "shm://t?overflow=block&depth=4") for _ in range(2)]
    seeded, sent, most = random.Random(1), 0, 0
    with nearwire.Publisher("shm://t") as publisher:
        for _ in range(20):
            victim = python(hoard)
            publisher.wait_for_subscribers(3)
            for _ in range(seeded.randrange(30, 80)):
                publisher.send(sent.to_bytes(4) * (1 << 18))
                sent += 1
            victim.kill()
            victim.wait()
            most = max(most, shared_memory())
    for subscriber in steady:
        assert subscriber.communicate() == (f"ready\n{sent} 0\n", "")
    # At most 25 messages of 1 MiB are in use at once. A leak would be 12 for each victim.
    assert most < 96 << 20


def test_a_killed_server_fails_the_call_and_its_successor_serves_the_same_client(python):
    python("held = nearwire.Server('shm://s').recv(); os.kill(os.getpid(), 9)")
    with nearwire.Client("shm://s?connect_timeout=60s") as client:
        with pytest.raises(nearwire.PeerLost):
            client.call(b"ping")
        python("nearwire.Server('shm://s').recv().reply(b'pong')")
        assert client.call(b"ping") == b"pong"


def test_each_call_gets_its_own_answer():
    server, client = nearwire.Server("shm://s"), nearwire.Client("shm://s")
    replied, rejected, left = (
        client.start(b"a"),
        client.start(b"b"),
        client.start_loan(client.loan(1)),
    )
    client.cancel(client.start(b"d"))
    assert client.try_wait_any() is None
    first = server.recv()
    server.recv().reject("no \N{SNOWMAN}")
    assert select.select([client], [], [], 10)[0] and client.wait_any() == rejected
    with pytest.raises(nearwire.Rejected) as caught:
        client.wait(rejected)
    assert caught.value.reason == "no \N{SNOWMAN}"
    with server.recv() as kept:
        assert len(kept) == 1
    with pytest.raises(nearwire.Unanswered):
        client.wait(left)
    with pytest.raises(TimeoutError):
        client.wait(replied, 0.01)
    with first:
        first.reply(first)
    assert (client.wait(replied), client.wait_any(), server.clients) == (b"a", None, 1)


def test_arrays_go_both_ways_in_a_call(blocked):
    server, client = nearwire.Server("shm://s"), nearwire.Client("shm://s")
    reply = blocked(client.call_array, np.arange(100_000))
    request = server.recv()
    request.reply_array(request.array.sum())
    assert reply.result(10).array == 4_999_950_000
    with pytest.raises(TimeoutError):
        client.call(b"nobody answers", timeout=0.01)


SHARED_SERVERS = {
    "blocking": """
        for request in nearwire.Server("shm://work?shared"):
            print("busy")
            request.reply_object(request.object or sys.stdin.read())
    """,
    "async": """
        import asyncio
        async def serve():
            async for request in nearwire.aio.Server("shm://work?shared"):
                print("busy")
                request.reply_object(request.object or sys.stdin.read())
        asyncio.run(serve())
    """,
}


@pytest.mark.parametrize("program", SHARED_SERVERS.values(), ids=SHARED_SERVERS)
def test_a_shared_server_that_is_slow_and_then_killed_fails_only_its_call(python, blocked, program):
    address, first = "shm://work?connect_timeout=60s", python(program)
    with nearwire.Client(address) as one, nearwire.Client(address) as other:
        slow = blocked(one.call_object, None)
        assert first.stdout.readline() == "busy\n"
        waiting = blocked(other.call_object, {"frame": np.ones(1 << 20)})
        python(program)
        assert waiting.result(60).object["frame"].sum() == 1 << 20
        first.kill()
        assert isinstance(slow.exception(60), nearwire.PeerLost)
        assert one.call_object("next", timeout=60).object == "next"
