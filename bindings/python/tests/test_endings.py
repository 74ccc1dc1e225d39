"""However a program ends, its receiver learns whether it ended well."""

import pickle
import signal
import textwrap

import pytest

import nearwire

PRELUDE = """
import os, signal, sys, threading, time, nearwire

signal.signal(signal.SIGINT, signal.default_int_handler)

def opened():
    tx = nearwire.Sender(sys.argv[1])
    tx.send(b"one")
    return tx

def in_thread(target, *args):
    thread = threading.Thread(target=target, args=args)
    thread.start()
    thread.join()

def end(*held):
    {end}
"""
FAILURES = {
    "exception": "raise ValueError",
    "ctrl-c": "raise KeyboardInterrupt",
    "exit 3": "sys.exit(3)",
}
SUCCESSES = {"return": "pass", "exit 0": "sys.exit(0)"}
DAEMON = "threading.Thread(target=lambda: time.sleep(600), daemon=True).start()\n"
HOLDERS = {
    "block": "with opened(): end()",
    "global": "tx = opened(); end()",
    "global beside a daemon": DAEMON + "tx = opened(); end()",
    "global under a hook": "sys.excepthook = lambda *_: None; tx = opened(); end()",
    "local": "def main(): tx = opened(); end()\nmain()",
    "attribute": "class App:\n def run(self): self.tx = opened(); end()\nApp().run()",
    "argument": "end(opened())",
    "generator": "def sink():\n with opened(): yield\nheld = sink(); next(held); end()",
    "thread's local": "def work(): tx = opened(); end()\nin_thread(work)",
    "thread's argument": "threading.Thread(target=end, args=[opened()]).start()",
    "thread's global": "def work(): global tx; tx = opened(); end()\nin_thread(work)",
    "thread under a hook": "kept = []; threading.excepthook = kept.append\n"
    "def work(): tx = opened(); end()\nin_thread(work)",
    "async block": "async def main():\n async with aio.Sender(opened()): end()\n"
    "asyncio.run(main())",
    "async local": "async def main(): tx = aio.Sender(opened()); end()\nasyncio.run(main())",
}


@pytest.fixture
def rx(names):
    """A killed sender looks clean on a byte stream, so here only an abort gives `PeerLost`."""
    with nearwire.Receiver(f"unix://{names}/a") as rx:
        yield rx


@pytest.fixture
def run(script):
    def start(code, rx, end="pass"):
        return script(PRELUDE.format(end=end) + textwrap.dedent(code), rx.address)

    return start


def story(rx):
    told = []
    with pytest.raises(nearwire.Error) as ending:
        while True:
            told.append(str(rx.recv(30), "ascii"))
    return [*told, ending.typename]


@pytest.mark.parametrize("end", FAILURES.values(), ids=FAILURES)
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_failure_aborts_a_sender_wherever_it_is_held(run, rx, holder, end):
    run(holder, rx, end)
    assert story(rx) == ["one", "PeerLost"]


@pytest.mark.parametrize("end", SUCCESSES.values(), ids=SUCCESSES)
@pytest.mark.parametrize("holder", HOLDERS.values(), ids=HOLDERS)
def test_a_success_closes_a_sender_wherever_it_is_held(run, holder, end):
    # On shm, a sender that is not closed is lost.
    with nearwire.Receiver("shm://a") as rx:
        child = run(holder, rx, end)
        assert story(rx) == ["one", "Closed"]
    assert (child.communicate(), child.returncode) == (("", ""), 0)


CLEAN = {
    "closed generator": "def sink():\n with opened(): yield\nheld = sink(); next(held); del held",
    "bare exit": "with opened(): sys.exit()",
    "handled exception": "tx = opened()\ntry: 1 / 0\nexcept ZeroDivisionError: pass",
    "report of a failure": "try: 1 / 0\nexcept ZeroDivisionError:\n opened()\n raise",
    "report from a hook": "threading.excepthook = lambda _: [opened()].clear()\n"
    "in_thread(lambda: 1 / 0)",
    "another thread's failure": "tx = opened(); in_thread(lambda: 1 / 0)",
    "failed child": "tx = opened()\nif os.fork() == 0: sys.exit(3)\nos.wait()",
}


@pytest.mark.parametrize("code", CLEAN.values(), ids=CLEAN)
def test_a_failure_that_is_not_the_senders_leaves_it_clean(run, rx, code):
    run(code, rx)
    assert story(rx) == ["one", "Closed"]


def test_a_sender_that_outlives_a_failed_thread_in_use_is_clean(run, rx):
    run("def work(): global tx; tx = opened(); 1 / 0\nin_thread(work); tx.send(b'two')", rx)
    assert story(rx) == ["one", "two", "Closed"]


def test_a_failed_threads_sender_is_lost_while_its_program_goes_on(run, rx):
    run("def work(): tx = opened(); 1 / 0\nin_thread(work); input()", rx)
    assert story(rx) == ["one", "PeerLost"]


@pytest.mark.parametrize(("end", "ending"), [("pass", "Closed"), ("sys.exit('no')", "PeerLost")])
def test_an_atexit_function_can_still_send(script, rx, end, ending):
    early = "import atexit; atexit.register(lambda: tx.send(b'two'))"
    script(early + PRELUDE.format(end=end) + "tx = opened(); end()", rx.address)
    assert story(rx) == ["one", "two", ending]


def test_ctrl_c_while_the_exit_waits_for_a_thread_aborts_its_sender(run, rx):
    code = """
        def work():
            tx = opened()
            threading.main_thread().join()
            print("waiting")
            time.sleep(600)
        threading.Thread(target=work).start()
    """
    child = run(code, rx)
    assert child.stdout.readline() == "waiting\n"
    child.send_signal(signal.SIGINT)
    assert story(rx) == ["one", "PeerLost"]


def test_an_exit_does_not_hang_on_a_thread_that_waits_for_a_local_senders_close(python):
    child = python("""
        import threading
        def main():
            tx, rx = nearwire.channel()
            threading.Thread(target=lambda: print(len(list(rx)))).start()
            tx.send(b"one")
            sys.exit(0)
        main()
    """)
    assert (child.communicate(), child.returncode) == (("1\n", ""), 0)


def test_a_cancelled_task_aborts_its_sender(run, rx):
    code = """
        async def main():
            async with aio.Sender(opened()):
                asyncio.current_task().cancel()
                await asyncio.sleep(600)
        asyncio.run(main())
    """
    run(code, rx)
    assert story(rx) == ["one", "PeerLost"]


WORKER = """
    def local(): tx = opened(); end()
    def kept(): global tx; tx = opened(); end()
    if __name__ == "__main__":
        context = multiprocessing.get_context("{method}")
        {start}
"""
METHODS = ["fork", "forkserver", "spawn"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("work", "end"), [("local", "sys.exit(3)"), ("kept", "raise ValueError")])
def test_a_worker_that_fails_is_lost(run, rx, method, work, end):
    run(WORKER.format(method=method, start=f"context.Process(target={work}).start()"), rx, end)
    assert story(rx) == ["one", "PeerLost"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("context.Process(target=kept).start()", "pass"),
        ("context.Process(target=local).start()", "sys.exit(0)"),
        ("pool = context.Pool(1); pool.apply(kept); pool.close(); pool.join()", "pass"),
        ("concurrent.futures.ProcessPoolExecutor(1, context).submit(kept).result()", "pass"),
    ],
)
def test_a_healthy_worker_closes_what_it_left_open(run, method, start, end):
    with nearwire.Receiver("shm://a") as rx:
        run(WORKER.format(method=method, start=start), rx, end)
        assert story(rx) == ["one", "Closed"]


@pytest.mark.parametrize("kinds", ["Receiver Sender", "Subscriber Publisher"])
def test_abort_follows_the_last_message_and_a_later_close_does_nothing(kinds):
    source, sink = (getattr(nearwire, kind) for kind in kinds.split())
    with source("shm://a") as rx:
        with sink("shm://a") as tx:
            tx.send(b"one")
            tx.abort()
        assert tx.closed and story(rx) == ["one", "PeerLost"]


def test_abort_ends_a_send_that_another_thread_is_blocked_in(blocked):
    tx, rx = nearwire.channel("shm?capacity=4KiB")
    sends = blocked(lambda: [tx.send(b"one") for _ in range(10_000)])
    tx.abort()
    assert isinstance(sends.exception(30), nearwire.Closed) and story(rx)[-1] == "PeerLost"


def with_an_untaken_message():
    rx = nearwire.Receiver("shm://a")
    with nearwire.Sender("shm://a") as tx:
        tx.send(b"one")
    return rx


def test_a_close_that_loses_a_message_raises_unless_an_exception_is_on_its_way():
    with pytest.raises(nearwire.Error, match="close"):
        with_an_untaken_message().close()
    with pytest.raises(nearwire.Error, match="close"), with_an_untaken_message():
        pass
    with pytest.raises(ZeroDivisionError), with_an_untaken_message():
        raise ZeroDivisionError


@pytest.mark.parametrize(
    "start",
    ["rx = work()", "work()", DAEMON + "rx = work()", "sys.exit(in_worker())"],
    ids=["global", "dropped", "beside a daemon", "worker"],
)
def test_a_loss_with_nobody_to_raise_to_is_printed_and_fails_the_exit(python, start):
    code = """
import multiprocessing, threading
def work():
    rx = nearwire.Receiver("shm://a")
    print("open")
    os.read(stdin, 1)
    return rx
def in_worker():
    worker = multiprocessing.get_context("fork").Process(target=lambda: kept.append(work()))
    worker.start()
    worker.join()
    return worker.exitcode
kept, stdin = [], os.dup(0)
"""
    child = python(code + start)
    assert child.stdout.readline() == "open\n"
    with nearwire.Sender("shm://a") as tx:
        tx.send(b"one")
    errors = child.communicate("\n")[1]
    assert child.returncode == 1 and errors.startswith("nearwire: shm://a")


def test_a_line_that_changes_while_its_send_waits_stays_one_line(names, blocked):
    address, line = f"unix://{names}/a?framing=lines", bytearray(b"a" * (1 << 22))
    with nearwire.Receiver(address) as rx, nearwire.Sender(address) as tx:
        sending = blocked(tx.send, line)
        # Once the send has the end, it has looked at the line.
        with pytest.raises(TimeoutError, match="another thread"):
            while True:
                tx.flush(0)
        line[-2:] = b"\nb"
        assert len(rx.recv(30)) == len(line)
        sending.result(30)


def test_what_a_process_leaves_untaken_of_its_own_is_no_failure(python):
    child = python("rx = nearwire.Receiver('shm://a'); nearwire.Sender('shm://a').send(b'one')")
    assert (child.communicate(), child.returncode) == (("", ""), 0)


def test_a_gap_is_raised_with_its_count_which_survives_pickling():
    with nearwire.Subscriber("shm://t") as subscriber, nearwire.Publisher("shm://t") as publisher:
        for number in range(5000):
            publisher.send(number.to_bytes(2))
        with pytest.raises(nearwire.Lagged) as caught:
            subscriber.recv(0)
        missed = pickle.loads(pickle.dumps(caught.value)).missed
        assert missed > 0 and subscriber.recv(0) == missed.to_bytes(2)


# Each gives the GIL up inside Python code that the native half has called.
CALLS = {
    "strided array": "tx.send_array(numpy.ones((1000, 1000))[:, ::2])",
    "conversion": "tx.send_array(Slow())",
    "timeout": "tx.flush(Slow())",
    "spawn": "nearwire.spawn(Slow())",
    "received array": "tx.send_array([1]); numpy.ndarray = nap; rx.recv_array()",
    "error": "nearwire.TimedOut.__init__ = nap; rx.recv(0)",
    "reason": "client.start(b''); server.recv().__exit__(None, Slow(), None)",
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_the_interpreter_exits_cleanly_while_a_daemon_thread_is_in_a_call(python, call):
    child = python(f"""
        import threading, numpy
        rx, tx = nearwire.Subscriber("shm://t?depth=1"), nearwire.Publisher("shm://t")
        server, client = nearwire.Server("shm://s"), nearwire.Client("shm://s")
        started = threading.Event()

        def nap(*args, **kwargs):
            started.set()
            while True:
                time.sleep(0.001)

        class Slow(Exception):
            __array__ = __float__ = __iter__ = __str__ = nap

        class SlowExit:
            def __del__(self, sleep=time.sleep):
                sleep(0.2)

        def work():
            tx.flush()
            while True:
                {call}
                started.set()

        sys.slow_exit = SlowExit()
        threading.Thread(target=work, daemon=True).start()
        started.wait()
    """)
    assert (child.communicate(), child.returncode) == (("", ""), 0)


@pytest.mark.parametrize(
    "end, status",
    [
        ("sys.exit(3)", 3),
        ("leave(3)", 3),
        ("raise SystemExit('a reason')", 1),
        ("raise type('Quit', (SystemExit,), {})(2)", 2),
        ("sys.exit()", 0),
        ("error = SystemExit(3); error.code = 0; raise error", 0),
        ("try: sys.exit(3)\nexcept SystemExit as error: assert error.code == 3", 0),
    ],
)
def test_a_failing_exit_is_seen_without_help_from_the_c_library(python, end, status):
    # Both the name and Python's cached attribute are from before the watch begins.
    watch = "from sys import exit as leave; SystemExit().code\n"
    watch += "nearwire._exit_status.on_failing_exit(lambda: print('failed'))\n"
    program = python(watch + end)
    assert ("failed" in program.communicate()[0], program.returncode) == (status != 0, status)
