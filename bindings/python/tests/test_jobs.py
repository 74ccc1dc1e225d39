"""A job leaves its queue only when it is done, and no caller waits for a handler that raised."""

import asyncio
import contextlib
import itertools
import queue as queues
import signal
import sys
import textwrap

import numpy as np
import pytest

import nearwire
from nearwire import aio


@pytest.fixture
def queue(names):
    return f"file://{names}/jobs"


def fill(queue, *jobs):
    with nearwire.Sender(queue) as tx:
        for job in jobs or "123":
            tx.send(job.encode())


def rest(queue):
    """What the next receiver gets, joined."""
    with nearwire.Receiver(queue) as rx:
        return "".join(str(job, "ascii") for job in iter(rx.try_recv, None))


PRELUDE = """
import contextlib, os, signal, sys, threading, time, nearwire

signal.signal(signal.SIGINT, signal.default_int_handler)
address, kept = sys.argv[1], []

def handle(job):
    if job == b"2":
        {end}

def jobs(rx):
    for job in rx:
        yield bytes(job)

def in_thread(target):
    thread = threading.Thread(target=target)
    thread.start()
    thread.join()
"""
LOOPS = {
    "for": "for job in rx: handle(job)",
    "for, with a copy": "for job in rx: handle(bytes(job))",
    "enumerate": "for index, job in enumerate(rx): handle(job)",
    "recv": "while True:\n job = rx.recv()\n handle(bytes(job))",
    "with": "while True:\n with rx.recv() as job: handle(job)",
    "generator": "for data in jobs(rx): handle(data)",
    "generator of recv": "def each():\n while True:\n  job = rx.recv()\n  yield bytes(job)\n"
    "for data in each(): handle(data)",
    "async for": "async def loop():\n async for job in aio.Receiver(rx): handle(job)\n"
    "asyncio.run(loop())",
    "await": "async def loop(rx):\n while True:\n  job = await rx.recv()\n  handle(job)\n"
    "asyncio.run(loop(aio.Receiver(rx)))",
}
MAIN = "def main():\n rx = nearwire.Receiver(address)\n{1}\n"
PLACES = {
    "module": "rx = nearwire.Receiver(address)\n{0}",
    "function": MAIN + "main()",
    "block": "with contextlib.suppress(BaseException), nearwire.Receiver(address) as rx:\n{2}",
    "caught": MAIN + "try: main()\nexcept BaseException: pass",
    "kept": MAIN + "try: main()\nexcept BaseException as error: kept.append(error)",
    "thread": MAIN + "in_thread(main)",
    "worker": MAIN + "multiprocessing.get_context('fork').Process(target=main).start()",
}


@pytest.fixture
def run(script, queue):
    def finish(place, loop, end):
        fill(queue)
        code = place.format(loop, textwrap.indent(loop, " "), textwrap.indent(loop, "  "))
        return script(PRELUDE.format(end=end) + code, queue).communicate()

    return finish


FAILURES = ["raise ValueError", "raise KeyboardInterrupt", "sys.exit(3)"]


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("loop", LOOPS)
def test_a_job_whose_handler_fails_stays(run, queue, loop, place):
    # Every loop and every place meets each kind of failure.
    turn = [*LOOPS].index(loop) + [*PLACES].index(place)
    run(PLACES[place], LOOPS[loop], FAILURES[turn % len(FAILURES)])
    assert rest(queue) == "23"


@pytest.mark.parametrize("place", ["module", "function", "thread", "worker"])
@pytest.mark.parametrize("loop", [name for name in LOOPS if "generator" not in name])
def test_a_job_whose_handler_exits_with_0_is_done(run, queue, loop, place):
    assert run(PLACES[place], LOOPS[loop], "sys.exit(0)") == ("", "")
    assert rest(queue) == "3"


@pytest.mark.parametrize("loop", ["for", "with", "async for"])
def test_a_job_that_an_exit_on_a_signal_interrupts_stays(run, queue, loop):
    on_sigterm = "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n"
    run(on_sigterm + PLACES["function"], LOOPS[loop], "signal.raise_signal(signal.SIGTERM)")
    assert rest(queue) == "23"


LEFT = {
    "for": "for job in rx:\n if job == b'2': break",
    "enumerate": "for index, job in enumerate(rx):\n if index: break",
    "zip": "for _, job in zip(range(2), rx): view = memoryview(job)",
    "generator": "for data in jobs(rx):\n if data == b'2': break",
    "async for": "async def loop():\n async for job in aio.Receiver(rx):\n"
    "  if job == b'2': break\n os._exit(0)\nasyncio.run(loop())",
}


@pytest.mark.parametrize("place", ["module", "function"])
@pytest.mark.parametrize("loop", LEFT.values(), ids=LEFT)
def test_the_last_job_of_a_loop_that_ends_well_is_done_at_once(run, queue, loop, place):
    if loop == LEFT["generator"] and sys.version_info >= (3, 14):
        pytest.skip("a generator's variable outlives its loop, so the job is in doubt and stays")
    assert run(PLACES[place], loop + "\nos._exit(0)", "pass") == ("", "")
    assert rest(queue) == "3"


def test_a_job_in_a_global_is_done_at_a_normal_exit_beside_a_daemon_thread(run, queue):
    code = "threading.Thread(target=lambda: time.sleep(600), daemon=True).start(); job = rx.recv()"
    assert run(PLACES["module"], code, "pass") == ("", "")
    assert rest(queue) == "23"


def test_a_job_is_done_though_a_kept_exception_holds_its_function(run, queue):
    code = "job = rx.recv()\ntry: 1 / 0\nexcept ZeroDivisionError as error: kept.append(error)"
    assert run(PLACES["function"], code, "pass") == ("", "")
    assert rest(queue) == "23"


def test_a_retry_loop_gets_the_failed_job_again(queue):
    fill(queue)
    seen = []
    with nearwire.Receiver(queue) as rx:
        while len(seen) < 4:
            with contextlib.suppress(ValueError):
                for job in itertools.islice(rx, 4 - len(seen)):
                    seen.append((bytes(job), job.deliveries))
                    if seen[-1] == (b"2", 1):
                        raise ValueError
    assert sorted(seen) == [(b"1", 1), (b"2", 1), (b"2", 2), (b"3", 1)]
    assert rest(queue) == ""


def test_every_job_of_a_batch_that_fails_stays(queue):
    def work():
        batch = list(itertools.islice(nearwire.Receiver(queue), 2))
        raise ValueError(len(batch))

    fill(queue)
    with contextlib.suppress(ValueError):
        work()
    assert rest(queue) == "123"


def test_the_first_of_ack_and_nack_counts_and_other_schemes_ignore_both(queue):
    fill(queue)
    with nearwire.Receiver(queue) as rx:
        done, failed = rx.recv(), rx.recv()
        done.ack()
        done.nack()
        with failed:
            failed.nack()
    assert (done, rest(queue)) == (b"1", "23")
    tx, rx = nearwire.channel()
    tx.send(b"plain")
    with rx.recv() as message:
        message.nack()
    assert (message, message.deliveries, rx.try_recv()) == (b"plain", 1, None)


WAITING = {
    "for": "for job in rx: pass",
    "views": "for job in rx: view = memoryview(job)[1:]; array = job.array[::2]",
    "enumerate": "for index, job in enumerate(rx): pass",
    "generator": "for job in (each for each in rx): pass",
    "recv": "while True: job = rx.recv()",
    "recv with a timeout": "while True:\n with contextlib.suppress(TimeoutError): job = rx.recv(0)",
    "recv_array": "while True: array = rx.recv_array()",
    "async for": "async def loop():\n async for job in aio.Receiver(rx): array = job.array\n"
    "asyncio.run(loop())",
    "await": "async def loop(rx):\n while True: job = await rx.recv()\n"
    "asyncio.run(loop(aio.Receiver(rx)))",
}


@pytest.mark.parametrize("place", ["module", "function"])
@pytest.mark.parametrize("loop", WAITING.values(), ids=WAITING)
def test_a_waiting_loop_holds_up_no_sender_and_no_drain(script, queue, loop, place):
    code = PLACES[place].format(loop, textwrap.indent(loop, " "))
    worker = script(PRELUDE.format(end="pass") + code, queue + "?capacity=64KiB")
    with nearwire.Sender(queue + "?capacity=64KiB") as tx:
        for _ in range(3):
            tx.send_array(np.zeros(40_000, np.uint8), timeout=30)
        tx.drain(30)
    worker.send_signal(signal.SIGINT)
    worker.wait()
    assert rest(queue) == ""


def hand_over_in_a_task(rx, handed, wrap):
    async def loop():
        async with aio.Receiver(rx) as jobs:
            async for job in jobs:
                if job == b"end":
                    return
                handed.put(wrap(job))

    asyncio.run(loop())


def hand_over_in_a_thread(rx, handed, wrap):
    with rx:
        for index, job in enumerate(rx):
            if job == b"end":
                return index
            handed.put(wrap(job))


@pytest.mark.parametrize("wrap", [lambda job: job, lambda job: (0, job), memoryview])
@pytest.mark.parametrize("loop", [hand_over_in_a_task, hand_over_in_a_thread])
def test_a_job_that_was_handed_over_stays_until_it_is_dropped_there(queue, blocked, loop, wrap):
    handed = queues.Queue()
    looping = blocked(loop, nearwire.Receiver(queue), handed, wrap)
    with nearwire.Sender(queue) as tx:
        tx.send(b"1")
        held = handed.get()
        with pytest.raises(TimeoutError):
            tx.drain(0.7)
        del held
        tx.drain(30)
        tx.send(b"end")
    looping.result(30)


def test_a_job_that_waits_for_its_partner_is_not_taken_for_done(queue):
    fill(queue, "1")
    with nearwire.Receiver(queue) as rx:
        first = rx.recv()
        with pytest.raises(TimeoutError):
            second = rx.recv(0.05)
            pytest.fail(f"{second} came")
        first.nack()
    assert rest(queue) == "1"


def test_waiting_leaves_a_functions_locals_as_they_were(queue):
    fill(queue, "1")
    with nearwire.Receiver(queue) as rx, pytest.raises(TimeoutError):
        while True:
            job = rx.recv(0.05)
            shown = locals()
    assert shown["job"] is job


def test_a_job_whose_thread_raises_stays_though_the_loop_still_has_it(run, queue):
    loop = (
        "for job in rx:\n"
        " thread = threading.Thread(target=handle, args=[job]); thread.start(); thread.join()\n"
        " if job == b'2': break"
    )
    run(PLACES["function"], loop, "raise ValueError")
    assert rest(queue) == "23"


SERVERS = {
    "leaves the loop": """
        while True:
            try:
                for request in server:
                    handle(request)
            except ValueError as error:
                kept.append(error)
    """,
    "is never back": """
        try:
            for request in server:
                handle(request)
        except ValueError as error:
            kept.append(error)
        input()
    """,
    "caught in the loop": """
        for request in server:
            with contextlib.suppress(ValueError):
                handle(request)
    """,
    "kept in the loop": """
        while True:
            request = server.recv()
            try:
                handle(request)
            except ValueError as error:
                kept.append(error)
    """,
    "pool": """
        pool = concurrent.futures.ThreadPoolExecutor()
        for request in server:
            kept.append(pool.submit(handle, request))
    """,
    "thread": """
        threading.excepthook = kept.append
        threading.Thread(target=lambda: handle(server.recv())).start()
        input()
    """,
    "serving task": """
        async def serve(server):
            request = await server.recv()
            handle(request)
        async def main():
            kept.append(asyncio.create_task(serve(aio.Server(server))))
            await asyncio.sleep(600)
        asyncio.run(main())
    """,
    "serving future": """
        def serve():
            with server:
                request = server.recv()
                handle(request)
        kept.append(concurrent.futures.ThreadPoolExecutor().submit(serve))
        input()
    """,
    "task": """
        async def task(request):
            handle(request)
        async def main():
            async for request in aio.Server(server):
                kept.append(asyncio.create_task(task(request)))
        asyncio.run(main())
    """,
}


@pytest.mark.parametrize("loop", SERVERS.values(), ids=SERVERS)
def test_a_handler_that_raises_does_not_hang_its_caller(python, loop):
    prelude = """
        import asyncio, concurrent.futures, contextlib, threading
        from nearwire import aio
        server, kept = nearwire.Server("shm://s"), []
        def handle(*requests):
            raise ValueError
    """
    python(textwrap.dedent(prelude) + textwrap.dedent(loop))
    with nearwire.Client("shm://s?connect_timeout=60s") as client:
        call = client.start(b"")
        with pytest.raises(nearwire.Unanswered):
            client.wait(call, 30)


def test_a_kept_request_outlasts_a_failed_loop_and_a_wait():
    kept = []
    with nearwire.Server("shm://s") as server, nearwire.Client("shm://s") as client:
        call = client.start(b"")
        with pytest.raises(ValueError):
            for request in server:
                kept.append(request)
                raise ValueError
        with pytest.raises(TimeoutError):
            request = server.recv(0.7)
        kept.pop().reply(b"late")
        assert client.wait(call, 30) == b"late"


def test_a_request_can_be_answered_after_its_loop_has_ended():
    with nearwire.Server("shm://s") as server, nearwire.Client("shm://s") as client:
        left, failed = client.start(b""), client.start(b"")
        for request in server:  # noqa: B007
            break
        request.reply(b"after break")
        try:
            with server:
                for request in server:
                    int(bytes(request))
        except ValueError:
            request.reply(b"after the exception")
        assert [client.wait(left), client.wait(failed)] == [b"after break", b"after the exception"]


def test_a_requests_block_passes_on_its_exception():
    with nearwire.Server("shm://s") as server, nearwire.Client("shm://s") as client:
        failed, answered = client.start(b""), client.start(b"")
        with pytest.raises(KeyError), server.recv():
            raise KeyError("pear")
        with pytest.raises(KeyError), server.recv() as request:
            request.reply(b"in time")
            raise KeyError("pear")
        with pytest.raises(nearwire.Rejected) as caught:
            client.wait(failed)
        assert (caught.value.reason, client.wait(answered)) == ("KeyError: 'pear'", b"in time")
