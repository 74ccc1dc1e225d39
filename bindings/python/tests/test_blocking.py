"""A blocked call leaves other threads running, and ends at a signal or a close."""

import multiprocessing
import signal
import threading

import pytest

import nearwire

# Each makes `end`, and a `call` that blocks for good.
FILL = "\ndef call():\n    while True: end.send(bytes(4000))"
KERNEL = ["file", "pipe", "pipe?wait=spin", "unix", "tcp", "seqpacket", "dgram", "mq?chunk", "sysv"]
SCHEMES = ["shm", "shm?wait=spin", *KERNEL]
BLOCKED = {
    **{f"recv {s}": f"tx, end = nearwire.channel('{s}'); call = end.recv" for s in SCHEMES},
    **{f"send {s}": f"end, rx = nearwire.channel('{s}')" + FILL for s in SCHEMES},
    "named": "end = nearwire.Receiver(f'unix://{names}/a'); call = end.recv",
    "recv_into": "tx, end = nearwire.channel('shm?wait=spin'); buffer = bytearray(1 << 20)\n"
    "tx.send(buffer); end.recv_into(buffer); call = lambda: end.recv_into(buffer)",
    "batch": "end, rx = nearwire.channel('unix')\n"
    "call = lambda: end.send_batch([bytes(1000)] * 10_000)",
    "stream": "tx, rx = nearwire.channel(); end = nearwire.io.Reader(rx); call = end.read",
    "wait set": "tx, end = nearwire.channel()\n"
    "call = lambda: nearwire.WaitSet().wait([end]).recv()",
    "drain": "end, rx = nearwire.channel(); end.send(b''); call = end.drain",
    "accept": "end = nearwire.listen('shm://a'); call = end.accept",
    "accept tcp": "end = nearwire.listen('tcp://127.0.0.1:0'); call = end.accept",
    "subscriber": "end = nearwire.Subscriber('shm://a'); call = end.recv_array",
    "subscribers": "end = nearwire.Publisher('shm://a'); call = end.wait_for_subscribers",
    "publisher": "rx = nearwire.Subscriber('shm://a?overflow=block')\n"
    "end = nearwire.Publisher('shm://a')" + FILL,
    "server": "end = nearwire.Server('shm://a'); call = end.recv",
    "call": "server = nearwire.Server('shm://a')\n"
    "end = nearwire.Client('shm://a'); call = lambda: end.call(b'')",
}
OPENS = {
    kind: f"call = lambda: nearwire.{kind}('{address}?connect_timeout=10min')"
    for kind, address in [("Sender", "shm://a"), ("connect", "shm://a"), ("Client", "shm://a")]
} | {"worker": "call = lambda: nearwire.Server(f'unix://{names}/a?connect_timeout=10min')"}


@pytest.mark.parametrize("setup", BLOCKED.values(), ids=BLOCKED)
def test_closing_from_another_thread_ends_a_blocked_call(setup, blocked, names):
    scope = {"nearwire": nearwire, "names": names}
    exec(setup, scope)
    call = blocked(scope["call"])
    scope["end"].close()
    assert isinstance(call.exception(30), nearwire.Closed)


@pytest.mark.parametrize("setup", (BLOCKED | OPENS).values(), ids=BLOCKED | OPENS)
def test_other_threads_run_and_ctrl_c_is_a_plain_keyboard_interrupt(setup, python, names):
    child = python(
        """
        import threading
        names = sys.argv[2]
        signal.signal(signal.SIGINT, signal.default_int_handler)
        exec(sys.argv[1])
        try:
            threading.Timer(0.2, print, ["another thread"]).start()
            call()
        except KeyboardInterrupt as error:
            print(repr(error), error.__context__, error.__cause__)
        """,
        setup,
        str(names),
    )
    assert child.stdout.readline() == "another thread\n"
    child.send_signal(signal.SIGINT)
    assert child.stdout.read() == "KeyboardInterrupt() None None\n"
    assert (child.wait(), child.stderr.read()) == (0, "")


def test_a_message_that_comes_as_a_handler_raises_is_kept(interrupt, scheme):
    tx, rx = nearwire.channel(scheme)
    interrupt(lambda: (tx.send(b"kept"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        rx.recv()
    assert rx.recv(10) == b"kept"


def test_a_reply_that_comes_as_a_handler_raises_is_kept(interrupt):
    server, client = nearwire.Server("shm://s"), nearwire.Client("shm://s")
    call = client.start(b"ping")
    interrupt(lambda: (server.recv().reply(b"kept"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        client.wait(call)
    assert client.wait(call, 10) == b"kept"


def test_an_interrupted_send_leaves_a_byte_stream_whole(interrupt, blocked):
    tx, rx = nearwire.channel("pipe")
    interrupt(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        tx.send(bytes(1 << 22))
    blocked(tx.send, b"next")
    assert [rx.recv(10), rx.recv(10)] == [bytes(1 << 22), b"next"]


@pytest.mark.parametrize("scheme", ["pipe", "unix"])
def test_a_send_that_a_close_cut_in_two_fails_on_both_sides(blocked, scheme):
    tx, rx = nearwire.channel(scheme)
    send = blocked(tx.send, bytes(1 << 23))
    with pytest.raises(TimeoutError, match="another thread"):
        while True:
            tx.flush(0)
    tx.close()
    assert isinstance(send.exception(30), nearwire.Closed)
    with pytest.raises(nearwire.PeerLost):
        rx.recv(10)


def test_a_handler_may_close_the_end_that_it_interrupted_but_not_use_it(interrupt):
    rx = nearwire.Receiver("shm://jobs")
    interrupt(rx.recv)
    with pytest.raises(RuntimeError, match="signal handler"):
        rx.recv()
    interrupt(rx.close)
    assert list(rx) == []
    nearwire.Receiver("shm://jobs").close()


def test_a_thread_that_waits_for_its_turn_keeps_its_timeout_and_sees_a_close(blocked):
    rx = nearwire.Receiver("shm://jobs")
    calls = [blocked(rx.recv), blocked(rx.recv)]
    with pytest.raises(TimeoutError):
        rx.recv(0.01)
    assert (rx.try_recv(), rx.senders) == (None, 0)
    rx.close()
    nearwire.Receiver("shm://jobs").close()
    assert all(isinstance(call.exception(30), EOFError) for call in calls)


def test_threads_share_both_ends_without_loss(scheme):
    if scheme == "udp":
        scheme = "shm?capacity=4KiB"
    tx, rx = nearwire.channel(scheme)
    received = []
    jobs = [
        lambda n=n: [tx.send(bytes([n]) + i.to_bytes(2)) for i in range(2000)] for n in range(3)
    ]
    jobs += [lambda: received.extend([bytes(rx.recv(60)) for _ in range(3000)])] * 2
    threads = [threading.Thread(target=job) for job in jobs]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert len(set(received)) == 6000


def test_a_fork_while_another_thread_is_blocked_does_not_hang(blocked):
    tx, rx = nearwire.channel()
    call = blocked(rx.recv)

    def child():
        with pytest.raises(nearwire.Forked):
            rx.recv()
        rx.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    tx.send(b"still here")
    assert (process.exitcode, call.result(30)) == (0, b"still here")


def test_a_program_exits_cleanly_while_daemon_threads_use_ends(python):
    child = python("""
        import threading
        idle, (tx, rx) = nearwire.Receiver("shm://idle"), nearwire.channel("pipe")
        send = lambda: [tx.send(b"") for _ in iter(int, 1)]
        for job in [idle.recv, send, lambda: list(map(len, rx))]:
            threading.Thread(target=job, daemon=True).start()
        time.sleep(0.2)
    """)
    assert (child.communicate(), child.returncode) == (("", ""), 0)
