"""A job leaves its queue only when it is done."""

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
address, kept, waiting = sys.argv[1], [], nearwire.WaitSet()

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
    "wait set": "while True:\n job = waiting.wait([rx]).recv()\n handle(bytes(job))",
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


CATCHES = {
    "except": "try:\n{0}\nexcept BaseException: pass",
    "exit": "try:\n{0}\nexcept (ValueError, KeyboardInterrupt): sys.exit(0)",
    "kept": "try:\n{0}\nexcept BaseException as error: kept.append(error)",
    "suppress": "with contextlib.suppress(BaseException):\n{0}",
    "exit in a block": "with rx:\n try:\n{1}\n except BaseException: pass\n sys.exit(0)",
}
UNSEEN = {
    "recv": "while True:\n job = rx.recv()\n handle(job)",
    "break": "while True:\n job = rx.recv(30)\n if job == b'3': break\n handle(job)",
    "try_recv": "while (job := rx.try_recv()) is not None: handle(job)",
    "range": "for _ in range(3):\n job = rx.recv()\n handle(job)",
    "attribute": "while True:\n handle.job = rx.recv()\n handle(handle.job)",
    "wrapper": "take = lambda: rx.recv()\nwhile True:\n job = take()\n handle(job)",
    "iter": "for job in iter(rx.recv, None): handle(job)",
    "named iterator": "it = enumerate(rx)\nfor index, job in it: handle(job)",
    "passed iterator": "it = iter(rx)\ndef work():\n for job in it: handle(job)\nwork()",
    "next": "it = iter(rx)\nwhile True: handle(next(it))",
    "named generator": "it = jobs(rx)\nfor data in it: handle(data)",
}


@pytest.mark.parametrize("place", ["module", "function"])
@pytest.mark.parametrize("catch", CATCHES)
@pytest.mark.parametrize("loop", UNSEEN)
def test_a_job_stays_whose_failure_is_caught_outside_its_loop(run, queue, loop, catch, place):
    loops = [textwrap.indent(UNSEEN[loop], indent) for indent in (" ", "  ")]
    assert run(PLACES[place], CATCHES[catch].format(*loops), "raise ValueError") == ("", "")
    assert rest(queue) == "23"


CAUGHT = {
    "break": "while True:\n try:\n  job = rx.recv()\n  handle(job)\n except ValueError: break",
    "own block": "@contextlib.contextmanager\ndef quiet():\n try: yield\n except ValueError: pass\n"
    "with quiet():\n while True:\n  job = rx.recv()\n  handle(job)",
    "wrapper with a variable": "def take():\n job = rx.recv()\n return job\n"
    "try:\n while True:\n  job = take()\n  handle(job)\nexcept ValueError: pass",
    "wrapper with a block": "def take():\n with threading.Lock(): return rx.recv()\n"
    "try:\n while True:\n  job = take()\n  handle(job)\nexcept ValueError: pass",
    "wrapper that retries": "def take():\n while True:\n  try: job = rx.recv()\n"
    "  except nearwire.Corrupt: continue\n  return job.tag, job\n"
    "try:\n while True:\n  tag, job = take()\n  handle(job)\nexcept ValueError: pass",
    "wait set": "try:\n while True:\n  waiting.wait([rx])\n  job = rx.recv()\n  handle(job)\n"
    "except ValueError: pass",
    "wait within the work": "try:\n while True:\n  job = rx.recv()\n"
    "  if job == b'2': rx.recv().nack(); waiting.try_wait([rx]); raise ValueError\n"
    "except ValueError: pass",
    "our error": "try:\n while True:\n  job = rx.recv()\n"
    "  if job == b'2': nearwire.Receiver('shm://other').recv(0)\nexcept nearwire.TimedOut: pass",
    "await": "async def loop(rx):\n try:\n  while True:\n   job = await rx.recv()\n   handle(job)\n"
    " except ValueError: pass\nasyncio.run(loop(aio.Receiver(rx)))",
    "async iterator": "async def loop(rx):\n it = aiter(rx)\n try:\n"
    "  async for job in it: handle(job)\n except ValueError: pass\n"
    "asyncio.run(loop(aio.Receiver(rx)))",
}


@pytest.mark.parametrize("loop", CAUGHT.values(), ids=CAUGHT)
def test_a_job_stays_however_the_failure_that_ends_its_loop_is_caught(run, queue, loop):
    assert run(PLACES["function"], loop, "raise ValueError") == ("", "")
    assert rest(queue) == "23"


FINISHED = {
    "timeout": "try:\n while True: job = rx.recv(0)\nexcept Exception: pass",
    "empty": "try:\n while (job := rx.try_recv()) is not None: pass\nexcept Exception: pass",
    "del": "try:\n for _ in range(3):\n  job = rx.recv()\n  del job\nexcept Exception: pass",
    "rebound": "try:\n for _ in range(3):\n  job = rx.recv()\n  job = bytes(job)\n"
    "except Exception: pass",
    "batch": "batch = []\ntry:\n while len(batch) < 3:\n  job = rx.recv(30)\n  batch.append(job)\n"
    "except (nearwire.TimedOut, nearwire.Closed): pass",
    "finally": "try:\n for _ in range(3): job = rx.recv()\nfinally: kept.clear()",
    "block": "with rx:\n for _ in range(3): job = rx.recv()",
    "exit in a block": "with rx:\n while True:\n  job = rx.recv()\n  if job == b'3': sys.exit(0)",
    "handled": "while True:\n try:\n  job = rx.recv()\n  if job == b'3': break\n  1 / 0\n"
    " except Exception: continue",
    "receive alone": "while True:\n try: job = rx.recv()\n except Exception: break\n"
    " if job == b'3': break",
    "wrapper": "def take():\n job = rx.recv(0)\n return job\n"
    "try:\n while True: job = take()\nexcept Exception: pass",
    "wait set": "try:\n while True:\n  waiting.wait([rx], 0)\n  job = rx.recv()\n"
    "except Exception: pass",
    "wait set with a stop": "tx, stop = nearwire.channel()\ntry:\n"
    " while waiting.wait([rx, stop]) is rx:\n  job = rx.recv()\n  if job == b'3': tx.send(b'')\n"
    "except Exception: pass",
    "no loop": "rx.recv(); rx.recv()\ntry:\n job = rx.recv()\n len(job)\nexcept Exception: pass",
    "comprehension": "[bytes(job) for _, job in zip(range(3), rx)]",
    "islice": "import itertools; batch = list(itertools.islice(rx, 3))",
    "signal handler": "signal.signal(signal.SIGTERM, lambda *_: kept.append(0))\n"
    "while not kept:\n job = rx.recv()\n if job == b'3': signal.raise_signal(signal.SIGTERM)",
}


@pytest.mark.parametrize("place", ["module", "function"])
@pytest.mark.parametrize("loop", FINISHED.values(), ids=FINISHED)
def test_a_job_that_cannot_have_failed_is_done(run, queue, loop, place):
    assert run(PLACES[place], loop, "pass") == ("", "")
    assert rest(queue) == ""


@pytest.mark.parametrize("place", ["module", "function", "caught"])
def test_a_job_whose_handler_raises_stop_iteration_stays(run, queue, place):
    run(PLACES[place], LOOPS["for"], "next(iter([]))")
    assert rest(queue) == "23"


SIGTERM = "signal.raise_signal(signal.SIGTERM)"
ON_SIGTERM = {
    "stays": "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n",
    "goes": "def leave(number, frame):\n signal.signal(number, signal.SIG_DFL)\n sys.exit(0)\n"
    "signal.signal(signal.SIGTERM, leave)\n",
}


@pytest.mark.parametrize("handler", ON_SIGTERM.values(), ids=ON_SIGTERM)
@pytest.mark.parametrize("place", ["module", "function", "worker"])
@pytest.mark.parametrize("loop", ["for", "recv", "with", "async for", "await"])
def test_a_job_that_an_exit_on_a_signal_interrupts_stays(run, queue, loop, place, handler):
    assert run(handler + PLACES[place], LOOPS[loop], SIGTERM) == ("", "")
    assert rest(queue) == "23"


BATCHES = {
    "variable": "batch = []\nfor job in rx:\n batch.append(job)\n handle(job)",
    "expression": "[handle(job) or job for job in rx]",
}


@pytest.mark.parametrize("place", ["module", "function"])
@pytest.mark.parametrize("loop", BATCHES.values(), ids=BATCHES)
def test_a_batch_that_an_exit_on_a_signal_interrupts_stays(run, queue, loop, place):
    assert run(ON_SIGTERM["stays"] + PLACES[place], loop, SIGTERM) == ("", "")
    assert rest(queue) == "123"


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


def test_every_job_of_a_comprehension_that_fails_stays(run, queue):
    run(PLACES["caught"], "[handle(job) or job for job in iter(rx.recv, None)]", "raise ValueError")
    assert rest(queue) == "123"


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
    "recv in a try": "while True:\n try: job = rx.recv()\n except Exception: job.nack()",
    "recv with two clauses": "while True:\n try: job = rx.recv(0.01)\n"
    " except nearwire.TimedOut: continue\n except Exception: job.nack()",
    "comprehensions": "for job in rx: [job[i] for i in [0]]; sum(job[i] for i in [0])",
    "wait set": "while True:\n if waiting.wait([rx]) is rx: job = rx.recv(); array = job.array",
    "wait set in a try": "try:\n while waiting.wait([rx]) is rx: job = rx.recv()\n"
    "except KeyboardInterrupt: pass",
    "wait set beside a busy source": "zero = open('/dev/zero')\nwhile True:\n"
    " if waiting.wait([rx, zero]) is rx: job = rx.recv()",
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


def test_a_job_that_is_used_after_a_timeout_is_not_taken_for_done(queue):
    fill(queue, "1")
    with nearwire.Receiver(queue) as rx, pytest.raises(ValueError):
        while True:
            try:
                job = rx.recv(0.05)
            except nearwire.TimedOut:
                with job:
                    raise ValueError from None
    assert rest(queue) == "1"


def test_a_job_that_is_used_after_a_wait_set_is_not_taken_for_done(queue):
    fill(queue, "1")
    waiting = nearwire.WaitSet()
    with nearwire.Receiver(queue) as rx:
        while waiting.try_wait([rx]) is rx:
            job = rx.recv()
        assert job.awaits_ack
        job.nack()
        assert not job.awaits_ack
    assert rest(queue) == "1"


def test_a_job_that_only_an_except_clause_reads_is_not_taken_for_done_at_a_wait(queue):
    fill(queue, "1")
    waiting = nearwire.WaitSet()
    with nearwire.Receiver(queue) as rx:
        try:
            while True:
                if waiting.try_wait([rx]) is not rx:
                    raise RuntimeError
                job = rx.recv()
        except RuntimeError:
            job.nack()
    assert rest(queue) == "1"


def test_a_job_from_before_a_loop_is_not_taken_for_done_at_its_first_wait(queue):
    def work(rx):
        job = rx.recv()
        while True:
            number = int(bytes(job))
            nearwire.WaitSet().try_wait([rx])
            print(1 / (number - 1))
            job = rx.recv()

    fill(queue, "1")
    with pytest.raises(ZeroDivisionError), nearwire.Receiver(queue) as rx:
        work(rx)
    assert rest(queue) == "1"


def test_a_job_that_a_wait_set_fetched_and_nobody_took_stays(queue):
    fill(queue)
    with nearwire.Receiver(queue) as rx:
        assert nearwire.WaitSet().wait([rx], 30) is rx
    assert rest(queue) == "123"


SHARED = {
    "closure": "for job in rx: kept.append(lambda: job)",
    "global": "def use(): return job\ndef loop():\n global job\n for job in rx: pass\nloop()",
    "outer variable": "def outer():\n job = None\n def loop():\n  nonlocal job\n"
    "  for job in rx: pass\n loop()\nouter()",
    "view": "for job in rx:\n view = memoryview(job)\n kept.append(lambda: view)",
}


@pytest.mark.parametrize("place", ["module", "function"])
@pytest.mark.parametrize("loop", SHARED.values(), ids=SHARED)
def test_a_job_that_other_code_can_read_is_not_taken_for_done(script, queue, loop, place):
    code = PLACES[place].format("print()\n" + loop, textwrap.indent("print()\n" + loop, " "))
    worker = script(PRELUDE.format(end="pass") + code, queue)
    assert worker.stdout.readline() == "\n"
    with nearwire.Sender(queue) as tx, pytest.raises(TimeoutError):
        tx.send(b"1")
        tx.drain(0.7)
    assert worker.poll() is None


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
