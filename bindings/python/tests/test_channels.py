import array
import errno
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import nearwire


def test_a_first_program():
    with nearwire.Receiver("shm://jobs") as rx, nearwire.Sender("shm://jobs") as tx:
        tx.send(b"hello", tag=7)
        message = rx.recv(timeout=1.0)
    assert (bytes(message), len(message), message.tag) == (b"hello", 5, 7)
    assert memoryview(message).readonly and memoryview(message) == b"hello"
    assert message == b"hello" and message != b"hell" and message != "hello"
    assert (message[0], message[-2:]) == (104, b"lo") and b"ell" in message
    assert rx.closed and "closed" in repr(rx) and "hello" in repr(message)


def test_every_scheme_carries_messages_loans_and_arrays(scheme):
    tx, rx = nearwire.channel(scheme)
    loan = tx.loan(10)
    loan[:4] = b"loan"
    loan.truncate(4)
    tx.send(b"")
    tx.send_loan(loan)
    tx.send_array(np.eye(3))
    assert [rx.recv(10), rx.recv()] == [b"", b"loan"]
    received = rx.recv_array()
    assert received.flags.aligned and (received == np.eye(3)).all()
    assert rx.try_recv() is None
    with pytest.raises(TimeoutError):
        rx.recv(timeout=0.01)


def test_a_spawned_program_answers_on_every_scheme(scheme):
    code = "import nearwire; tx, rx = nearwire.parent(); tx.send(rx.recv()[::-1]); rx.recv()"
    child, tx, rx = nearwire.spawn([sys.executable, "-c", code], scheme)
    with child, tx, rx:
        tx.send(b"abc")
        assert rx.recv(30) == b"cba"
        tx.send(b"bye")
        assert child.wait() == 0


def test_spawn_passes_its_options_on_and_raises_what_popen_does():
    reader, writer = os.pipe()
    code = (
        f"import os, nearwire; nearwire.parent(); os.write({writer}, os.environb[b'A']); print(1)"
    )
    child, _tx, _rx = nearwire.spawn(
        [sys.executable, "-c", code], env={"A": "b"}, pass_fds=[writer], stdout=subprocess.PIPE
    )
    assert (child.communicate()[0], os.read(reader, 9)) == (b"1\n", b"b")
    os.close(reader)
    os.close(writer)
    with pytest.raises(FileNotFoundError):
        nearwire.spawn(["/no/such/program"])


@pytest.mark.parametrize(
    "data",
    [
        bytearray(b"abc"),
        memoryview(b"abcdef")[::2],
        array.array("i", [1, 2]),
        np.arange(12).reshape(3, 4).T,
        np.zeros(2, [("Ox", "u1")]),
        np.zeros((0, 3)),
    ],
)
def test_any_buffer_is_sent_as_its_bytes(data):
    tx, rx = nearwire.channel()
    tx.send(data)
    assert bytes(rx.recv()) == memoryview(data).tobytes()


@pytest.mark.parametrize("data", ["text", 1, None, np.array([{}]), np.zeros(1, [("a", "O")])])
def test_what_is_not_plain_bytes_is_refused(data):
    tx, rx = nearwire.channel()
    with pytest.raises(TypeError):
        tx.send(data)
    assert rx.try_recv() is None


def test_iteration_ends_at_a_clean_close_and_raises_at_a_death(python):
    with nearwire.Receiver("shm://jobs") as rx:
        python("tx = nearwire.Sender('shm://jobs'); tx.send(b'a'); tx.send(b'b')")
        assert list(rx) == [b"a", b"b"]
        python("tx = nearwire.Sender('shm://jobs'); tx.send(b'c'); os.kill(os.getpid(), 9)")
        assert next(rx) == b"c"
        with pytest.raises(nearwire.PeerLost):
            next(rx)


def test_errors_are_also_the_builtin_ones():
    tx, rx = nearwire.channel("shm?capacity=4KiB&max_message=100")
    owner = nearwire.Receiver("shm://taken")

    def fill(timeout):
        while True:
            tx.send(b"a", timeout=timeout)

    for call, ours, builtin in [
        (lambda: nearwire.Sender("smh://a"), nearwire.InvalidAddress, ValueError),
        (lambda: nearwire.Sender("shm://a?connect_timeout=0s"), nearwire.NotFound, OSError),
        (lambda: nearwire.Receiver(owner.address), nearwire.InUse, OSError),
        (lambda: rx.recv(-1), nearwire.TimedOut, TimeoutError),
        (lambda: tx.send(bytes(101)), nearwire.TooLarge, ValueError),
        (lambda: fill(0), nearwire.Full, BlockingIOError),
        (lambda: fill(0.01), nearwire.TimedOut, TimeoutError),
        (lambda: tx.drain(0.01), nearwire.TimedOut, TimeoutError),
        (lambda: (rx.close(), rx.recv()), nearwire.Closed, EOFError),
        (lambda: tx.send(b"a"), nearwire.Closed, EOFError),
    ]:
        with pytest.raises(ours) as caught:
            call()
        assert isinstance(caught.value, nearwire.Error) and isinstance(caught.value, builtin)
        copy = pickle.loads(pickle.dumps(caught.value))
        assert type(copy) is ours and str(copy) == str(caught.value) and str(copy).startswith("s")
    with pytest.raises(nearwire.Io) as caught:
        nearwire.Receiver("unix:///dev/null/a")
    assert caught.value.errno == errno.ENOTDIR
    with pytest.raises(ValueError, match="NaN"):
        owner.recv(float("nan"))


@pytest.mark.parametrize(
    "address", ["shm://a", "unix://{}/a", "seqpacket://{}/a", "tcp://127.0.0.1:0"]
)
def test_a_listener_gives_ends_both_ways(address, names):
    with nearwire.listen(address.format(names)) as listener:
        assert listener.try_accept() is None
        tx, rx = nearwire.connect(listener.address)
        assert select.select([listener], [], [], 10)[0]
        their_tx, their_rx = listener.accept()
    tx.send(b"there")
    their_tx.send(their_rx.recv())
    assert select.select([rx], [], [], 10)[0] and rx.recv() == b"there"


def test_descriptors_go_with_a_message():
    tx, rx = nearwire.channel()
    reader, writer = os.pipe()
    tx.send_with_fds(b"take it", [writer])
    [copy] = rx.recv().take_fds()
    os.write(copy, b"x")
    assert os.read(reader, 1) == b"x"
    for fd in (reader, writer, copy):
        os.close(fd)
    with pytest.raises(OSError):
        tx.send_with_fds(b"closed", [copy])


def test_a_loan_that_finds_no_room_can_be_sent_again():
    tx, rx = nearwire.channel("shm?capacity=4KiB")
    with pytest.raises(nearwire.Full):
        while True:
            tx.send(b"a", timeout=0)
    loan = tx.loan(3)
    loan[:] = b"abc"
    with pytest.raises(TimeoutError):
        tx.send_loan(loan, timeout=0.01)
    while rx.try_recv() is not None:
        pass
    tx.send_loan(loan, tag=2)
    message = rx.recv()
    assert (message, message.tag) == (b"abc", 2)
    with pytest.raises(ValueError, match="has been sent"):
        tx.send_loan(loan)


def test_a_file_keeps_what_a_killed_receiver_held(python, names):
    address = f"file://{names}/queue"
    nearwire.Sender(address).send(b"job")
    child = python("held = nearwire.Receiver(sys.argv[1]).recv(); os.kill(os.getpid(), 9)", address)
    assert child.wait() == -signal.SIGKILL
    assert nearwire.Receiver(address).recv(10) == b"job"


def test_a_timeout_outlasts_signals():
    _tx, rx = nearwire.channel()
    handled = []
    before = signal.signal(signal.SIGUSR1, lambda *_: handled.append(time.monotonic()))
    script = f"while kill -USR1 {os.getpid()}; do sleep 0.01; done"
    with subprocess.Popen(["sh", "-c", script]) as storm:
        try:
            while not handled:
                time.sleep(0.01)
            start = time.monotonic()
            with pytest.raises(TimeoutError):
                rx.recv(0.5)
            assert time.monotonic() - start >= 0.5
        finally:
            storm.kill()
    signal.signal(signal.SIGUSR1, before)
    assert any(start < when < start + 0.5 for when in handled)


def produce(number):
    with nearwire.Sender("shm://results") as tx:
        tx.send_array(np.full(100_000, number))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing_children_open_their_own_ends(method):
    with nearwire.Receiver("shm://results") as rx:
        with multiprocessing.get_context(method).Pool(2) as pool:
            pool.map(produce, range(4))
        assert sorted(message.array[-1] for message in rx) == [0, 1, 2, 3]
        with pytest.raises(TypeError, match="open its address"):
            pickle.dumps(rx)


def test_only_a_token_crosses_a_fork():
    tx, rx = nearwire.channel()

    def child():
        with token.open() as own:
            try:
                rx.recv()
            except nearwire.Forked:
                rx.close()
                own.send(b"forked")

    with tx.into_token() as token:
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
    assert list(rx) == [b"forked"]
    process.join()
