"""A wait set gives the first source that is ready, and loses nothing when it is stopped."""

import multiprocessing
import os
import signal
import socket

import pytest

import nearwire


def test_it_gives_the_receiver_that_has_a_message(scheme, blocked):
    waiting = nearwire.WaitSet()
    (_idle_tx, idle), (tx, rx) = nearwire.channel(), nearwire.channel(scheme)
    assert waiting.try_wait([idle, rx]) is None
    with pytest.raises(nearwire.TimedOut):
        waiting.wait([idle, rx], 0.01)
    wait = blocked(waiting.wait, [idle, rx])
    tx.send(b"hello")
    assert wait.result(30) is rx
    assert waiting.try_wait([idle, rx]) is rx
    assert rx.try_recv() == b"hello"


def test_it_takes_any_mix_of_ends_and_descriptors():
    subscriber, publisher = nearwire.Subscriber("shm://t"), nearwire.Publisher("shm://t")
    server, client = nearwire.Server("shm://s"), nearwire.Client("shm://s")
    listener = nearwire.listen("shm://l")
    near, far = socket.socketpair()
    reader, writer = os.pipe()
    sources = {subscriber, server, client, listener, near, reader}
    waiting = nearwire.WaitSet()

    publisher.send(b"frame")
    assert waiting.wait(sources, 30) is subscriber and subscriber.try_recv() == b"frame"
    for find_call in (client.wait_any, client.try_wait_any):
        call = client.start(b"ping")
        assert waiting.wait(sources, 30) is server
        server.try_recv().reply(b"pong")
        assert waiting.wait(sources, 30) is client
        assert find_call() == call and client.try_wait(call) == b"pong"
    _ends = nearwire.connect("shm://l")
    assert waiting.wait(sources, 30) is listener and listener.try_accept()
    far.send(b"x")
    assert waiting.wait(sources, 30) is near and near.recv(1)
    os.write(writer, b"x")
    assert waiting.wait(sources, 30) == reader and os.read(reader, 1)
    assert waiting.try_wait(sources) is None
    for close in (near.close, far.close, lambda: os.close(reader), lambda: os.close(writer)):
        close()


def test_busy_sources_take_turns_and_one_may_be_listed_twice():
    (a_tx, a), (b_tx, b) = nearwire.channel(), nearwire.channel()
    a_tx.send_batch([b"a"] * 3)
    b_tx.send_batch([b"b"] * 3)
    waiting = nearwire.WaitSet()
    assert b"".join(waiting.wait([a, b], 30).recv() for _ in range(5)) == b"ababa"
    assert waiting.wait([a, a, b, b], 30) is b


def test_what_cannot_be_waited_for_is_refused_and_not_consumed():
    tx, rx = nearwire.channel()
    tx.send(b"kept")
    waiting = nearwire.WaitSet()
    for sources in (rx, [rx, tx], [None]):
        with pytest.raises(TypeError):
            waiting.wait(sources)
    for sources in ([], [-1]):
        with pytest.raises(ValueError):
            waiting.wait(sources)
    assert (waiting.try_wait([]), rx.recv(0)) == (None, b"kept")


def test_a_close_from_another_thread_makes_that_end_ready(blocked, scheme):
    (idle_tx, idle), (_tx, rx) = nearwire.channel(), nearwire.channel(scheme)
    wait = blocked(nearwire.WaitSet().wait, [idle, rx])
    rx.close()
    assert wait.result(30) is rx
    with pytest.raises(nearwire.Closed):
        rx.recv()
    idle_tx.send(b"unharmed")
    assert idle.recv(30) == b"unharmed"


def test_an_end_that_another_thread_is_in_hides_no_other_source(blocked):
    (busy_tx, busy), (tx, rx) = nearwire.channel(), nearwire.channel()
    receive = blocked(busy.recv)
    waiting = nearwire.WaitSet()
    tx.send(b"")
    assert waiting.wait([busy, rx], 30).recv() == b""
    wait = blocked(waiting.wait, [busy, rx])
    assert waiting.try_wait([rx]) is None
    busy_tx.send_batch([b"one", b"two"])
    assert (receive.result(30), wait.result(30).recv()) == (b"one", b"two")


def test_a_message_that_comes_as_a_handler_raises_is_kept(interrupt, scheme):
    tx, rx = nearwire.channel(scheme)
    interrupt(lambda: (tx.send(b"kept"), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        nearwire.WaitSet().wait([rx])
    assert rx.recv(30) == b"kept"


def test_a_handler_may_close_an_end_of_the_set_but_not_use_it(interrupt):
    rx, waiting = nearwire.Receiver("shm://jobs"), nearwire.WaitSet()
    interrupt(rx.recv)
    with pytest.raises(RuntimeError, match="signal handler"):
        waiting.wait([rx])
    interrupt(rx.close)
    assert waiting.wait([rx]) is rx
    nearwire.Receiver("shm://jobs").close()


def test_a_forked_child_can_use_a_set_that_its_parent_waits_in(blocked):
    (tx, rx), waiting = nearwire.channel(), nearwire.WaitSet()
    wait = blocked(waiting.wait, [rx])

    def child():
        with pytest.raises(nearwire.Forked):
            waiting.wait([rx]).recv()
        own_tx, own = nearwire.channel()
        own_tx.send(b"own")
        assert waiting.wait([own]).recv() == b"own"

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    tx.send(b"still here")
    assert (process.exitcode, wait.result(30).recv()) == (0, b"still here")


def test_a_program_exits_cleanly_while_a_daemon_thread_waits(python):
    child = python("""
        import threading
        sources = [nearwire.Receiver("shm://idle"), nearwire.Server("shm://s")]
        threading.Thread(target=nearwire.WaitSet().wait, args=[sources], daemon=True).start()
        time.sleep(0.1)
    """)
    assert (child.communicate(), child.returncode) == (("", ""), 0)


def test_a_request_that_a_waiting_loop_has_not_answered_fails(python):
    server = python("""
        server, waiting = nearwire.Server("shm://s"), nearwire.WaitSet()
        while True:
            request = waiting.wait([server]).recv()
    """)
    with pytest.raises(nearwire.Unanswered):
        nearwire.Client("shm://s?connect_timeout=60s").call(b"", 30)
    server.send_signal(signal.SIGKILL)
