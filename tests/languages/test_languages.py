"""Every language against every other. Each peer has the same roles:

listen ADDRESS, answer -      Answer each message reversed, with the next tag, and an array doubled.
ask ADDRESS                   Send messages of many sizes and an array, and check the answers.
spawn SCHEME COMMAND...       The same, to a program that it starts.
work ADDRESS, call ADDRESS    Answer one request reversed; make one call and print the reply.
give ADDRESS                  Send a batch of "o" and "k", and then its stdout with the tag 7.
take ADDRESS                  Receive those, and write the batch as a line to that descriptor.
"""

import asyncio
import re
import signal
import subprocess
import sys
import threading

import pytest
from conftest import ROOT, run

import nearwire
from nearwire import aio

PEERS = {
    "rust": [ROOT / "target/debug/peer_rust"],
    "c": [ROOT / "target/cmake/bin/peer_c"],
    "c++": [ROOT / "target/cmake/bin/peer_cpp"],
    "python": [sys.executable, ROOT / "tests/languages/peer.py"],
}


@pytest.fixture(params=PEERS)
def first(request):
    return PEERS[request.param]


@pytest.fixture(params=PEERS)
def second(request):
    return PEERS[request.param]


@pytest.fixture
def broker(start, names):
    """A broker, and its addresses for a queue by scheme."""
    frames = ["tcp://127.0.0.1:0", f"unix://{names}/broker", "shm://broker"]
    flags = [word for address in frames for word in ("--frames", address)]
    process = start(
        *[ROOT / "target/debug/nearwire", "broker", "--nats", "127.0.0.1:0", *flags],
        stderr=subprocess.PIPE,
    )
    ports = {}
    while len(ports) < 2:
        line = process.stderr.readline()
        assert line, "the broker has ended"
        ports.update(re.findall(r"(tcp|nats)://127.0.0.1:(\d+)", line))
    frames[0] = f"tcp://127.0.0.1:{ports['tcp']}"
    addresses = [f"{address}?queue=jobs" for address in frames]
    addresses.append(f"nats://127.0.0.1:{ports['nats']}/jobs?reply_timeout=60s")
    return process, {
        address.split(":")[0]: f"{address}&connect_timeout=60s" for address in addresses
    }


@pytest.mark.parametrize("address", ["shm://pair", "unix://{}/pair"])
def test_each_pair_exchanges_messages_and_arrays_both_ways(first, second, address, names, start):
    address = address.format(names)
    listener = start(*first, "listen", address)
    assert run(*second, "ask", address + "?connect_timeout=60s") == "ok\n"
    assert listener.wait() == 0


@pytest.mark.parametrize("scheme", ["shm", "pipe"])
def test_each_language_spawns_each(first, second, scheme):
    assert run(*first, "spawn", scheme, *second, "answer", "-") == "ok\n"


@pytest.mark.parametrize("address", ["shm://pair", "unix://{}/pair"])
def test_each_pair_passes_a_batch_and_a_descriptor(first, second, address, names, start):
    address = address.format(names)
    taker = start(*first, "take", address)
    assert run(*second, "give", address + "?connect_timeout=60s") == "ok\n"
    assert (taker.communicate()[0], taker.returncode) == ("", 0)


def test_each_language_calls_each_directly_and_through_the_broker(first, second, broker, start):
    for address in ["shm://service?connect_timeout=60s", *broker[1].values()]:
        worker = start(*first, "work", address)
        assert run(*second, "call", address) == "ok\n"
        assert worker.wait() == 0


def test_a_cpp_camera_feeds_a_numpy_consumer(start):
    viewer = start(
        sys.executable, ROOT / "bindings/python/examples/viewer.py", "shm://c?overflow=block"
    )
    run(ROOT / "target/cmake/bin/camera", "shm://c", "30")
    expected = [f"(1080, 1920, 3) uint8 brightness {number}, missed 0" for number in range(30)]
    assert (viewer.communicate()[0].splitlines(), viewer.returncode) == (expected, 0)


@pytest.mark.parametrize("scheme", ["tcp", "unix", "shm", "nats"])
@pytest.mark.parametrize("is_broker_gone", [False, True])
def test_a_close_ends_a_python_workers_wait(broker, scheme, is_broker_gone):
    process, addresses = broker
    worker = nearwire.Server(addresses[scheme])
    if is_broker_gone:
        process.kill()
    threading.Timer(0.3, worker.close).start()
    assert list(worker) == []


@pytest.mark.parametrize("scheme", ["tcp", "unix", "shm", "nats"])
def test_a_python_client_goes_on_after_a_signal_ends_its_call(broker, scheme):
    worker, client = nearwire.Server(broker[1][scheme]), nearwire.Client(broker[1][scheme])
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()
    with pytest.raises(KeyboardInterrupt):
        client.call(b"first")
    signal.signal(signal.SIGUSR1, before)
    call = client.start(b"second")
    for _ in range(2):
        request = worker.recv(30)
        request.reply(request)
    assert client.wait(call, 30) == b"second"


@pytest.mark.parametrize("scheme", ["tcp", "unix", "shm", "nats"])
def test_async_calls_and_their_worker_share_a_loop(broker, scheme):
    async def serve(worker):
        async for request in worker:
            request.reply(request)

    async def main(address):
        async with aio.Server(address) as worker, aio.Client(address) as client:
            serving = asyncio.create_task(serve(worker))
            requests = [bytes([number]) * 2000 * number for number in range(100)]
            assert await asyncio.gather(*map(client.call, requests)) == requests
        await serving

    asyncio.run(main(broker[1][scheme]))
