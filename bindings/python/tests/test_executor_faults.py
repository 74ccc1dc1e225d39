"""`nearwire.Executor` through kills, Ctrl-C, exits, and what does not pickle."""

import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import pickle
import random
import select
import signal
import textwrap
import threading
import time
from concurrent.futures.process import BrokenProcessPool

import numpy as np
import pytest

import nearwire
import tasks

METHODS = ["fork", "forkserver", "spawn"]


def test_workers_killed_at_random_fail_only_the_task_in_hand():
    choose, array = random.Random(17), np.arange(50 << 17)
    with nearwire.Executor(2) as pool:
        for _ in range(8):
            futures = [pool.submit(tasks.slow_echo, array) for _ in range(3)]
            time.sleep(choose.uniform(0, 0.2))
            if pids := [*pool._processes]:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(choose.choice(pids), signal.SIGKILL)
            errors = [error for each in futures if (error := each.exception(60))]
            assert len(errors) <= 1 and all(type(each) is nearwire.WorkerLost for each in errors)
            assert all(
                np.array_equal(each.result(), array) for each in futures if not each.exception()
            )


@pytest.mark.parametrize(
    ("task", "words", "exitcode"),
    [
        ((tasks.die,), "SIGKILL", -9),
        ((tasks.die, signal.SIGTERM), "SIGTERM", -15),
        ((os._exit, 3), "status 3", 3),
    ],
)
def test_a_lost_worker_says_how_it_died_and_is_replaced(task, words, exitcode):
    with nearwire.Executor(1) as pool:
        for _ in range(25 if exitcode == 3 else 1):
            futures = [pool.submit(os.getpid), pool.submit(*task), pool.submit(os.getpid)]
            error = pickle.loads(pickle.dumps(futures[1].exception(60)))
            assert isinstance(error, BrokenProcessPool) and words in str(error)
            assert (error.pid, error.exitcode) == (futures[0].result(), exitcode)
            assert futures[2].result(60) != error.pid


def test_a_kill_inside_a_batch_loses_no_result_and_repeats_no_task(tmp_path):
    steps, log = [*range(2000), ("die",), *range(500)], tmp_path / "log"
    with nearwire.Executor(2) as pool:
        results = pool.map(tasks.log_and_act, [str(log)] * len(steps), range(len(steps)), steps)
    assert list(itertools.islice(results, 2000)) == list(range(2000))
    with pytest.raises(nearwire.WorkerLost):
        next(results)
    assert sorted(map(int, log.read_text().split())) == list(range(len(steps)))


def test_a_stopped_worker_holds_no_task_that_it_has_not_started():
    with nearwire.Executor(2) as pool:
        pid = pool.submit(os.getpid).result()
        os.kill(pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WNOWAIT)
            assert sum(pool.map(abs, range(1000), timeout=60)) == 499_500
        finally:
            os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("task", "error", "words"),
    [
        ((tasks.echo, threading.Lock()), TypeError, "pickle"),
        ((lambda: 1,), pickle.PicklingError, "lambda"),
        ((tasks.open_file,), TypeError, "pickle"),
        ((tasks.echo, tasks.FailsToLoad()), KeyError, "cannot load"),
        ((tasks.FailsToLoad,), KeyError, "cannot load"),
        ((tasks.raise_with_lock,), TypeError, "pickle"),
        ((tasks.raise_needs_two,), TypeError, "second"),
        ((tasks.fail, tasks.FrozenError()), tasks.FrozenError, ""),
        ((tasks.fail, SystemExit(4)), SystemExit, "4"),
    ],
)
def test_what_does_not_pickle_or_unpickle_fails_alone(task, error, words):
    with nearwire.Executor(1) as pool:
        futures = [pool.submit(os.getpid), pool.submit(*task), pool.submit(os.getpid)]
        assert type(futures[1].exception(60)) is error and words in str(futures[1].exception())
        assert futures[0].result() == futures[2].result()
        if task[0].__name__.startswith("raise"):
            assert task[0].__name__ in str(futures[1].exception().__cause__)


@pytest.mark.parametrize("step", [("FailsToLoad",), ("open_file",), ("echo", threading.Lock())])
def test_inside_a_batch_it_fails_alone_too(step):
    with nearwire.Executor(1) as pool:
        results = pool.map(tasks.act, [*[("Box", 1)] * 500, step, *range(500)])
        assert list(itertools.islice(results, 500)) == [tasks.Box(1)] * 500
        with pytest.raises((KeyError, TypeError)):
            next(results)


def wait_for_each(pool):
    """Makes the pool lend its worker out, so that the next call takes the shortcut."""
    while not pool._control.shortcut.channel.is_free:
        assert pool.submit(abs, -1).result() == 1


def test_calls_that_are_waited_for_in_turn_fail_like_any_other():
    failures = [
        (nearwire.WorkerLost, tasks.die),
        (KeyError, tasks.fail, KeyError()),
        (KeyError, tasks.FailsToLoad),
        (TypeError, tasks.echo, threading.Lock()),
    ]
    with nearwire.Executor(1) as pool:
        for error, *task in failures:
            wait_for_each(pool)
            with pytest.raises(error):
                pool.submit(*task).result(60)
        for task, expected in [((time.sleep, 0.02), None), ((bytes, 2 << 20), bytes(2 << 20))]:
            wait_for_each(pool)
            assert pool.submit(*task).result(60) == expected
        wait_for_each(pool)
        assert concurrent.futures.wait([pool.submit(abs, 1)], 60).done
        wait_for_each(pool)
        last = pool.submit(abs, -2)
    assert last.result(0) == 2


def test_signal_handlers_that_raise_at_any_moment_lose_no_result(script):
    program = script("""
import signal, nearwire
class Alarm(Exception): pass
is_armed = False
def ring(*_):
    global is_armed
    if is_armed:
        is_armed = False
        raise Alarm
signal.signal(signal.SIGALRM, ring)
signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
pool, alarms, number = nearwire.Executor(1), 0, 0
pool.submit(abs, 0).result()
while alarms < 1000:
    future, number = None, number + 1
    try:
        is_armed = True
        future = pool.submit(abs, -number)
        future.result()
        is_armed = False
    except Alarm:
        alarms += 1
    except RuntimeError as error:
        # Python's own Condition.wait does this if a handler raises just as it lets go of its lock.
        assert isinstance(error.__context__, Alarm), error
    if future is not None:
        assert future.result(60) == number
signal.setitimer(signal.ITIMER_REAL, 0)
signal.signal(signal.SIGALRM, lambda *_: pool.shutdown())
signal.setitimer(signal.ITIMER_REAL, 0.05)
try:
    while True:
        assert pool.submit(abs, -1).result(60) == 1
except RuntimeError as error:
    print(error)
""")
    assert program.communicate(timeout=100) == ("cannot schedule new futures after shutdown\n", "")


@pytest.mark.parametrize(
    "call, locked_in", [("future.result()", "wait"), ("wait([future])", "__exit__")]
)
def test_a_signal_handler_can_shut_a_pool_down_while_a_future_is_locked(script, call, locked_in):
    program = script(f"""
import signal, sys, time, nearwire
from concurrent.futures import wait

def signal_once(frame, event, _):
    if (event, frame.f_code.co_name) == ("call", "{locked_in}") and "self" in frame.f_locals:
        sys.setprofile(None)
        signal.raise_signal(signal.SIGALRM)

if __name__ == "__main__":
    pool = nearwire.Executor(1)
    signal.signal(signal.SIGALRM, lambda *_: print(pool.shutdown()))
    future = pool.submit(time.sleep, 1)
    sys.setprofile(signal_once)
    {call}
    print(future.done())
""")
    assert program.communicate(timeout=60) == ("None\nTrue\n", "")


def test_a_task_whose_cancel_succeeded_never_runs(tmp_path):
    for round in range(200):
        pool = nearwire.Executor(1)
        future = pool.submit(tasks.touch, tmp_path / str(round))
        is_cancelled = future.cancel()
        pool.shutdown()
        assert (tmp_path / str(round)).exists() != is_cancelled


def test_as_completed_yields_every_future_that_a_shutdown_cancels():
    pool = nearwire.Executor(2)
    futures, seen = [pool.submit(time.sleep, 0.05) for _ in range(100)], 0
    for _ in concurrent.futures.as_completed(futures, timeout=60):
        pool.shutdown(cancel_futures=True)
        seen += 1
    assert seen == 100 and futures[-1].cancelled()


@pytest.mark.slow
def test_2_5_gib_pass_both_ways():
    sent = np.zeros(5 << 29, np.uint8)
    sent[:: 1 << 20] = np.arange(2560) % 251
    with nearwire.Executor(1) as pool:
        received = pool.submit(tasks.echo, sent).result()
    assert received.shape == sent.shape
    assert np.array_equal(received[:: 1 << 20], sent[:: 1 << 20])


@pytest.mark.parametrize(
    ("initializer", "words"),
    [
        ((tasks.fail, KeyError("no GPU")), "no GPU"),
        ((tasks.die,), "SIGKILL"),
        ((os._exit, 0), "status 0"),
    ],
)
def test_an_initializer_that_fails_breaks_the_pool_with_that_cause(initializer, words, tmp_path):
    def start():
        tasks.touch(tmp_path / "starts")
        initializer[0](*initializer[1:])

    with nearwire.Executor(2, multiprocessing.get_context("fork"), start) as pool:
        with pytest.raises(BrokenProcessPool, match=words):
            list(pool.map(abs, range(10), timeout=60))
        with pytest.raises(BrokenProcessPool, match=words):
            pool.submit(abs, 1)
    assert len((tmp_path / "starts").read_text()) <= 4


def test_max_tasks_per_child_counts_every_task():
    with nearwire.Executor(1, max_tasks_per_child=2) as pool:
        futures = [pool.submit(os.getpid) for _ in range(10)]
    assert [len([*same]) for _, same in itertools.groupby(each.result() for each in futures)] == [
        2
    ] * 5
    with nearwire.Executor(1, max_tasks_per_child=300) as pool:
        pids = list(pool.map(tasks.act, [("getpid",)] * 700))
    assert [len([*same]) for _, same in itertools.groupby(pids)] == [300, 300, 100]


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_task_can_run_pools_and_programs(method):
    with nearwire.Executor(1, multiprocessing.get_context(method)) as pool:
        assert pool.submit(tasks.nest, method).result(60) == (285, 285, b"285\n")


@pytest.mark.slow
def test_many_tasks_can_be_submitted_before_any_result_is_read():
    block = os.urandom(1 << 20)
    with nearwire.Executor(2) as pool:
        tiny = [pool.submit(tasks.square, number) for number in range(200_000)]
        large = [pool.submit(bytes.find, block, block[at : at + 32]) for at in range(2000)]
        assert all(each.result() == number**2 for number, each in enumerate(tiny))
        assert [each.result() for each in large] == list(range(2000))


def test_a_callback_that_ends_the_pools_thread_fails_the_other_tasks(tmp_path):
    with nearwire.Executor(1) as pool:
        first = pool.submit(tasks.await_file, tmp_path / "go")
        others = [pool.submit(time.sleep, 60) for _ in range(3)]
        for future in [first, *others]:
            future.add_done_callback(lambda _: tasks.fail(SystemExit()))
        tasks.touch(tmp_path / "go")
        assert all(type(each.exception(60)) is BrokenProcessPool for each in others)


PROGRAM = """
import multiprocessing, os, signal, sys, threading, time, nearwire

def work(seconds):
    if seconds:
        os.write(1, f"{os.getpid()}\\n".encode())
    time.sleep(seconds)

def stubborn(seconds):
    while True:
        try:
            return work(seconds)
        except KeyboardInterrupt:
            time.sleep(seconds)

def holding_the_gil(_):
    work(0.001)
    return 9**9**9**9

def nest(seconds):
    with nearwire.Executor(2) as inner:
        inner.submit(work, seconds).result()

def start(task=work, **options):
    pool = nearwire.Executor(2, multiprocessing.get_context(sys.argv[1]), **options)
    # Short tasks come first, so that the long ones are sent ahead.
    if task is work:
        list(pool.map(work, [0] * 100))
    return pool, [pool.submit(task, 600) for _ in range(100)]

if __name__ == "__main__":
    os.setpgid(0, 0)
    signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def started(script, ending, method="fork"):
    """Starts the program, and gives it with the pidfds of its two workers once those are busy."""
    program = script(PROGRAM + textwrap.indent(ending, "    "), method)
    return program, [os.pidfd_open(int(program.stdout.readline())) for _ in range(2)]


def assert_gone(pidfds):
    for pidfd in pidfds:
        assert select.select([pidfd], [], [], 60)[0]
        os.close(pidfd)


ENDINGS = {
    "leaving the block": "pool, futures = start()\nwith pool:\n    pass",
    "inside the block": "pool, futures = start()\nwith pool:\n    futures[0].result()",
    "without a block": "pool, futures = start()\nfutures[-1].result()",
    "at the exit": "pool, futures = start()",
    "in a map": "with nearwire.Executor(2) as p:\n    list(p.map(work, [0] * 99 + [600] * 99))",
    "nested": "pool, futures = start(nest)\nwith pool:\n    pass",
    "tasks that go on": "pool, futures = start(stubborn)\nwith pool:\n    pass",
}


@pytest.mark.parametrize(
    ("ending", "method", "kill"),
    [(ending, "fork", os.killpg) for ending in ENDINGS]
    + [("leaving the block", method, os.killpg) for method in METHODS[1:]]
    + [("inside the block", "fork", os.kill)],
)
def test_one_ctrl_c_ends_everything_and_starts_no_further_task(script, ending, method, kill):
    program, workers = started(script, ENDINGS[ending], method)
    # The program must have come to its wait.
    time.sleep(0.3)
    kill(program.pid, signal.SIGINT)
    further, errors = program.communicate(timeout=60)
    assert further == "" and errors.count("Traceback") == errors.count("KeyboardInterrupt") == 1
    assert_gone(workers)


def test_workers_that_ignore_ctrl_c_finish_their_tasks_until_the_second(script):
    options = "initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)"
    program, workers = started(script, f"pool, _ = start({options})\nwith pool:\n    pass")
    time.sleep(0.3)
    os.killpg(program.pid, signal.SIGINT)
    assert not select.select(workers, [], [], 1.5)[0]
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate(timeout=60)[0] == ""
    assert_gone(workers)


def test_a_program_that_catches_ctrl_c_keeps_its_pool(script):
    ending = """with nearwire.Executor(2) as pool:
    futures = [pool.submit(work, 600) for _ in range(2)]
    try:
        time.sleep(600)
    except KeyboardInterrupt:
        print(repr(futures[0].exception()), pool.submit(abs, -1).result())"""
    program, workers = started(script, ending)
    time.sleep(0.3)
    os.killpg(program.pid, signal.SIGINT)
    assert program.communicate(timeout=60) == ("KeyboardInterrupt() 1\n", "")
    assert_gone(workers)


@pytest.mark.parametrize("method", METHODS)
def test_workers_outlive_the_thread_that_started_them_and_not_their_parent(script, method):
    ending = """kept = []
thread = threading.Thread(target=lambda: kept.append(start(holding_the_gil)))
thread.start()
thread.join()
if os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
os.write(2, b"joined\\n")
time.sleep(600)"""
    program, workers = started(script, ending, method)
    while program.stderr.readline() not in ("joined\n", ""):
        pass
    assert not select.select(workers, [], [], 0.1)[0]
    program.kill()
    assert_gone(workers)


@pytest.mark.parametrize("method", METHODS)
def test_the_exit_waits_for_tasks_that_are_left(script, method):
    # Unless they are forked, workers go on being started after the script has ended.
    ending = """context = multiprocessing.get_context(sys.argv[1])
limit = None if sys.argv[1] == "fork" else 1
nearwire.Executor(2, context, max_tasks_per_child=limit).map(work, iter([0.3] * 4))"""
    program = script(PROGRAM + textwrap.indent(ending, "    "), method)
    pids, errors = program.communicate(timeout=60)
    assert (len(pids.split()), errors, program.returncode) == (4, "", 0)
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids.split())


def test_a_signal_handler_can_shut_a_pool_down_while_a_worker_starts():
    class SignalsWhenPickled:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR1)
            return int, ()

    pool = nearwire.Executor(2, multiprocessing.get_context("spawn"), id, [SignalsWhenPickled()])
    before = signal.signal(signal.SIGUSR1, lambda *_: pool._processes and pool.shutdown())
    try:
        futures = [pool.submit(time.sleep, 0.5), pool.submit(abs, 0)]
        assert [future.result(60) for future in futures] == [None, 0]
    finally:
        pool.shutdown()
        signal.signal(signal.SIGUSR1, before)


def test_kill_workers_ends_tasks_that_would_never_end(tmp_path):
    with nearwire.Executor(1) as pool:
        pool.submit(abs, 0).result()
        futures = [pool.submit(tasks.act, ("touch_and_hang", tmp_path / "began")) for _ in range(3)]
        tasks.await_file(tmp_path / "began")
        pool.kill_workers()
    assert type(futures[0].exception()) is nearwire.WorkerLost and futures[-1].cancelled()
