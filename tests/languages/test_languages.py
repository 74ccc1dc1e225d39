"""Every language against every other. Each peer has the same roles:

listen ADDRESS, answer -      Answer each message reversed, with the next tag, and an array doubled.
                              Answer parts, and named arrays, in the reverse order.
ask ADDRESS                   Send each of those, with messages of many sizes. Check the answers.
spawn SCHEME COMMAND...       The same, to a program that it starts.
work ADDRESS, call ADDRESS    Answer one request reversed; make one call and print the reply.
give ADDRESS                  Send a batch of "o" and "k", and then its stdout with the tag 7.
take ADDRESS                  Receive those, and write the batch as a line to that descriptor.

Rust and C++ have typed ends, and one more role. The last is only for C++:

step FROM TO                  Pass each Pose on with the next frame. Print the error for any other.
subject ADDRESS               Subscribe, print "ready", and print the first message's subject.
"""

import asyncio
import ctypes
import re
import signal
import subprocess
import sys
import threading

import numpy as np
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
CAMERA = ROOT / "target/cmake/bin/camera"
VIEWER = [sys.executable, ROOT / "bindings/python/examples/viewer.py"]
POSE = np.dtype([("frame", "<u8"), ("position", "<f4", 2)])


class Pose(ctypes.Structure):
    _fields_ = (("frame", ctypes.c_uint64), ("position", ctypes.c_float * 2))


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
def test_each_pair_exchanges_messages_parts_and_arrays(first, second, address, names, start):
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


@pytest.mark.parametrize("address", ["shm://{1}", "unix://{0}/{1}"])
@pytest.mark.parametrize("order", [("rust", "c++"), ("c++", "rust")], ids="-".join)
def test_a_struct_passes_between_typed_ends_numpy_and_ctypes(order, address, names, start):
    a, b, c = (address.format(names, name) + "?schema=Pose&connect_timeout=60s" for name in "abc")
    record = np.array((7, [0.5, 1.5]), POSE)
    with nearwire.Receiver(c) as rx:
        steps = [start(*PEERS[order[0]], "step", a, b), start(*PEERS[order[1]], "step", b, c)]
        with nearwire.Sender(a) as tx:
            tx.send(b"odd")
            tx.send(record)
            tx.send_array(record)
            tx.send(Pose(7, (0.5, 1.5)))
        messages = list(rx)
    assert len(messages) == 3
    for message in messages:
        assert np.frombuffer(message, POSE)[0] == np.array((9, [0.5, 1.5]), POSE)
        pose = Pose.from_buffer_copy(message)
        assert (pose.frame, pose.position[:]) == (9, [0.5, 1.5])
    assert "has 16 bytes, and the message 3" in steps[0].communicate()[0]
    assert [step.wait() for step in steps] == [0, 0]


def test_each_language_is_refused_by_a_receiver_of_another_schema(first, second, start):
    start(*first, "take", "shm://poses?schema=Pose")
    command = [*second, "give", "shm://poses?schema=Twist&connect_timeout=60s"]
    giver = subprocess.run(command, capture_output=True, text=True)
    assert giver.returncode == 1
    assert {"Pose", "Twist"} <= set(re.findall(r"(?<!=)\b\w+", giver.stderr)), giver.stderr


def test_a_cpp_wildcard_subscriber_learns_the_subject(broker, start):
    server = broker[1]["nats"].rpartition("/")[0]
    subscriber = start(*PEERS["c++"], "subject", f"{server}/cameras.*")
    assert subscriber.stdout.readline() == "ready\n"
    with nearwire.Publisher(f"{server}/cameras.front") as publisher:
        publisher.send(b"frame")
    assert (subscriber.stdout.read(), subscriber.wait()) == ("cameras.front\n", 0)


def shown(frame):
    return (
        f"front {frame}: (1080, 1920, 3) uint8, brightness {frame % 256}, nearest 1.5 m, missed 0\n"
    )


def test_a_cpp_camera_feeds_a_numpy_consumer(start):
    viewer = start(*VIEWER, "shm://c?overflow=block")
    run(CAMERA, "shm://c", "30")
    assert (viewer.communicate()[0], viewer.returncode) == ("".join(map(shown, range(30))), 0)


@pytest.fixture
def streaming(start):
    """A camera without an end, and a viewer that has shown its first frame."""

    def enable_ctrl_c():  # A test run that was started in the background ignores it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    address = "shm://c?overflow=block&depth=2"
    viewer = start(*VIEWER, address, stderr=subprocess.PIPE, preexec_fn=enable_ctrl_c)
    camera = start(CAMERA, "shm://c", "2000000000")
    assert viewer.stdout.readline() == shown(0)
    return camera, viewer


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_the_viewer_shows_whole_frames_and_says_whether_the_camera_died(streaming, ending):
    camera, viewer = streaming
    camera.send_signal(ending)
    lines, complaint = viewer.stdout.readlines(), viewer.stderr.read()
    assert lines == [shown(frame + 1) for frame in range(len(lines))]
    if ending == signal.SIGINT:
        assert (camera.wait(), viewer.wait(), complaint) == (0, 0, "")
    else:
        assert viewer.wait() == 1 and complaint.startswith("the camera has died: ")


def test_ctrl_c_ends_the_viewer_quietly_and_then_the_camera(streaming):
    camera, viewer = streaming
    viewer.send_signal(signal.SIGINT)
    assert (viewer.communicate()[1], viewer.returncode) == ("", 130)
    camera.send_signal(signal.SIGINT)
    assert camera.wait() == 0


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
