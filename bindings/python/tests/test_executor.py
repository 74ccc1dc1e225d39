"""`nearwire.Executor` as a program uses it. `test_executor_faults.py` has what can go wrong."""

import asyncio
import concurrent.futures
import functools
import gc
import itertools
import multiprocessing
import os
import pickle
import threading
import time
import weakref

import numpy as np
import pytest

import nearwire
import tasks

METHODS = ["fork", "forkserver", "spawn"]


@pytest.fixture
def pool():
    with nearwire.Executor(2, multiprocessing.get_context("fork")) as pool:
        yield pool
    assert not pool._processes


def until(is_done):
    deadline = time.monotonic() + 60
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.parametrize("method", METHODS)
def test_it_stands_in_for_pythons_pool(method):
    context = multiprocessing.get_context(method)
    with nearwire.Executor(2, context, tasks.set_state, ["set"]) as pool:
        futures = [pool.submit(pow, 2, exp=number) for number in range(20)]
        assert isinstance(futures[0], concurrent.futures.Future)
        assert sum(each.result() for each in concurrent.futures.as_completed(futures)) == 2**20 - 1
        assert not concurrent.futures.wait(futures).not_done
        assert list(pool.map(divmod, [7, 9, 11], iter([2, 4]))) == [(3, 1), (2, 1)]
        assert list(pool.map(tasks.square, range(7), chunksize=3)) == [0, 1, 4, 9, 16, 25, 36]

        async def ask():
            return await asyncio.get_running_loop().run_in_executor(pool, tasks.get_state)

        assert asyncio.run(ask()) == "set"
        ours, theirs = context.Pipe()
        with ours, theirs:
            pool.submit(theirs.send, "through a connection").result()
            assert ours.recv() == "through a connection"
    with pytest.raises(RuntimeError, match="after shutdown"):
        pool.submit(abs, 1)


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (ValueError, {"max_workers": 0}),
        (TypeError, {"initializer": 1}),
        (ValueError, {"max_tasks_per_child": 0}),
        (TypeError, {"max_tasks_per_child": 1.5}),
        (ValueError, {"max_tasks_per_child": 1, "mp_context": multiprocessing.get_context("fork")}),
    ],
)
def test_arguments_are_refused_as_by_pythons_pool(error, arguments):
    for kind in [concurrent.futures.ProcessPoolExecutor, nearwire.Executor]:
        with pytest.raises(error):
            kind(**arguments)


@pytest.mark.parametrize("size", [0, 100, 20_000, 3_000_000])
@pytest.mark.parametrize("is_writable", [True, False])
def test_arrays_arrive_writable_and_a_write_stays_on_its_side(pool, size, is_writable):
    sent = np.arange(size, dtype=np.int32).reshape(2, -1).T
    sent.flags.writeable = is_writable
    expected = ~sent
    for result in [pool.submit(tasks.invert, sent).result(), *pool.map(tasks.invert, [sent] * 3)]:
        assert np.array_equal(result, expected) and np.array_equal(~sent, expected)
        result[...] = 0


def test_ten_thousand_results_can_be_kept(pool):
    fds = len(os.listdir("/proc/self/fd"))
    kept = list(pool.map(functools.partial(np.full, 5000), range(10_000)))
    assert [array[-1] for array in kept] == list(range(10_000))
    assert len(os.listdir("/proc/self/fd")) < fds + 100


def test_large_results_stay_as_they_are_through_later_tasks_forks_and_the_pools_end():
    def is_intact():
        return all(
            array[0] == -1 and (array[1:] == index).all() for index, array in enumerate(kept)
        )

    with nearwire.Executor(1) as pool:
        kept = list(pool.map(functools.partial(np.full, 1 << 18), range(50)))
        for array in kept:
            array[0] = -1
        pool.submit(tasks.die).exception()
        assert sum(array[0] for array in pool.map(np.ones, [1 << 18] * 50)) == 50 and is_intact()
    assert is_intact()


def test_a_task_and_its_result_are_not_kept_after_their_use(pool):
    argument = tasks.Box(1)
    future = pool.submit(tasks.echo, argument)
    results = pool.map(tasks.echo, [argument, argument])
    gone = [weakref.ref(each) for each in [argument, future, future.result(), next(results)]]
    del argument, future
    until(lambda: not any(each() for each in gone))


@pytest.mark.parametrize(
    "item",
    [
        lambda number: number,
        lambda number: ("é" * (number % 3000), None, 0.5, 10**30),
        lambda number: {"list": [number]},
        lambda number: tasks.Box(number) if number % 3 else number,
        lambda number: bytes(100_000) if number % 500 == 0 else bytearray(3),
    ],
    ids=["numbers", "tuples", "dicts", "some objects", "some large"],
)
def test_map_gives_every_result_in_order(pool, item):
    items = [item(number) for number in range(5000)]
    for given in [items, iter(items)]:
        results = list(pool.map(tasks.echo, given))
        assert results == items and [*map(type, results)] == [*map(type, items)]


def test_each_task_of_a_batch_has_its_own_copy_of_its_arguments(pool):
    shared = []
    assert set(pool.map(tasks.append_one, [shared] * 3000)) == {1}
    assert set(pool.map(functools.partial(tasks.append_one, shared), range(3000))) == {1}


def test_map_raises_at_the_task_that_failed_and_runs_those_after_it(pool, tmp_path):
    steps = [*range(3000), ("fail", KeyError("this one")), ("touch", str(tmp_path / "after"))]
    results = pool.map(tasks.act, steps)
    until((tmp_path / "after").exists)
    assert list(itertools.islice(results, 3000)) == list(range(3000))
    with pytest.raises(KeyError, match="this one") as caught:
        next(results)
    assert "in fail\n    raise error" in str(caught.value.__cause__)


def test_map_starts_each_item_before_it_asks_for_the_next(pool, tmp_path):
    def items():
        for number in range(20):
            yield from range(100)
            yield "touch", str(tmp_path / str(number))
            tasks.await_file(tmp_path / str(number))

    assert len(list(pool.map(tasks.act, items()))) == 2020


def test_map_with_a_buffersize_reads_only_that_far_ahead(pool):
    counter = itertools.count()
    results = pool.map(tasks.square, counter, buffersize=4)
    assert list(itertools.islice(results, 10)) == [number**2 for number in range(10)]
    assert 10 <= next(counter) <= 14
    assert list(pool.map(abs, range(1000), buffersize=1, chunksize=7)) == list(range(1000))
    for error, size in [(ValueError, 0), (TypeError, 2.0)]:
        with pytest.raises(error, match="buffersize"):
            pool.map(abs, [], buffersize=size)


def test_map_goes_through_the_submit_of_a_subclass():
    class Counting(nearwire.Executor):
        count = 0

        def submit(self, *args):
            self.count += 1
            return super().submit(*args)

    with Counting(1) as pool:
        assert list(pool.map(pow, range(5), [2] * 5, buffersize=2)) == [0, 1, 4, 9, 16]
        assert list(pool.map(abs, range(5), chunksize=2)) == list(range(5))
    assert pool.count == 8


@pytest.mark.parametrize("ending", ["timeout", "close", "drop"])
def test_a_map_that_times_out_or_is_left_cancels_the_rest(tmp_path, ending):
    release, ran = str(tmp_path / "release"), str(tmp_path / "ran")
    with nearwire.Executor(1) as pool:
        steps = [("await_file", release), ("touch", ran)]
        if ending == "timeout":
            with pytest.raises(TimeoutError):
                next(results := pool.map(tasks.act, steps, timeout=0.05))
        else:
            # The first task is slow, so that nothing is sent ahead.
            results = pool.map(tasks.act, [("slow_echo", 1, 0.05), *steps])
            assert next(results) == 1
            results = results.close() if ending == "close" else None
        tasks.touch(release)
    assert not os.path.exists(ran)


@pytest.mark.parametrize("uses_map", [True, False])
@pytest.mark.parametrize("behind", [0, 2000])
def test_a_long_task_holds_no_short_one_before_or_behind_it(pool, tmp_path, uses_map, behind):
    last, seen = str(tmp_path / "last"), str(tmp_path / "seen")
    steps = [*range(2000), ("await_file", seen), *range(behind), *[("touch", last)][:behind]]
    if uses_map:
        results = pool.map(tasks.act, steps, timeout=60)
    else:
        results = (each.result(60) for each in [pool.submit(tasks.act, step) for step in steps])
    try:
        assert list(itertools.islice(results, 2000)) == list(range(2000))
        until(lambda: not behind or os.path.exists(last))
    finally:
        tasks.touch(seen)


def test_a_task_that_was_sent_ahead_of_a_long_one_can_be_cancelled_again(tmp_path):
    release, ran = str(tmp_path / "release"), str(tmp_path / "ran")
    with nearwire.Executor(1) as pool:
        list(pool.map(tasks.act, range(100)))
        pool.submit(tasks.act, ("await_file", release))
        behind = pool.submit(tasks.act, ("touch", ran))
        time.sleep(0.01)
        until(behind.cancel)
        tasks.touch(release)
    assert not os.path.exists(ran)


def test_callbacks_and_other_threads_can_submit(pool):
    results = []

    def chain(future):
        results.append(future.result())
        if future.result() % 100:
            pool.submit(tasks.echo, future.result() + 1).add_done_callback(chain)

    def start(first):
        pool.submit(tasks.echo, first).add_done_callback(chain)

    for first in range(1, 400, 100):
        threading.Thread(target=start, args=[first]).start()
    until(lambda: len(results) == 400)
    assert sorted(results) == list(range(1, 401))


def test_a_pool_that_is_dropped_finishes_its_work_and_leaves_nothing():
    def resources():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), threading.active_count()

    before = resources()
    pool = nearwire.Executor(2)
    results, processes = pool.map(tasks.square, range(100)), [*pool._processes.values()]
    kept = pool.submit(abs, -1)
    del pool
    assert sum(results) == 328_350 and kept.result() == 1
    until(lambda: all(process.exitcode == 0 for process in processes))
    processes.clear()
    until(lambda: resources() <= before)


def test_an_idle_pool_sleeps_and_frees_the_memory_of_large_messages(pool):
    def wakeups():
        threads = [f"/proc/{pid}" for pid in pool._processes]
        threads.append(f"/proc/self/task/{pool._control.thread.native_id}")
        return [status(thread, "voluntary_ctxt_switches") for thread in threads]

    def status(path, key):
        with open(f"{path}/status") as lines:
            return next(int(line.split()[1]) for line in lines if line.startswith(key))

    def shared_mib():
        return sum(status(f"/proc/{pid}", "RssShmem") for pid in ["self", *pool._processes]) >> 10

    before = shared_mib()
    pool.submit(tasks.echo, np.ones(64 << 20, np.uint8)).result()
    assert shared_mib() > before + 100
    until(lambda: shared_mib() < before + 20)
    earlier = wakeups()
    time.sleep(0.5)
    # A worker looks for signals ten times a second.
    assert max(now - then for now, then in zip(wakeups(), earlier, strict=True)) < 20


ENDS_AS_ARGUMENTS = """
import sys, nearwire

def send_with(end, text):
    with end:
        return bytes(end.call(text)) if hasattr(end, "call") else end.send(text)

if __name__ == "__main__":
    context = multiprocessing.get_context(sys.argv[1])
    with (
        nearwire.Receiver("shm://channel") as rx,
        nearwire.Subscriber("shm://topic") as subscriber,
        nearwire.Server("shm://service") as server,
        nearwire.Sender("shm://channel") as tx,
        nearwire.Publisher("shm://topic") as publisher,
        nearwire.Client("shm://service") as client,
        nearwire.Executor(1, context) as pool,
    ):
        call = pool.submit(send_with, client, b"ping")
        server.recv(timeout=60).reply(b"pong")
        pool.submit(send_with, publisher, b"task").result()
        process = context.Process(target=send_with, args=(tx, b"process"))
        process.start()
        assert rx.recv(timeout=60).sender.pid == process.pid
        process.join()
        tx.send(b"open")
        print(call.result(), bytes(subscriber.recv(timeout=60)), bytes(rx.recv(timeout=60)))
"""


@pytest.mark.parametrize("method", METHODS)
def test_named_ends_open_again_in_a_task_or_a_process(script, method):
    printed = script(ENDS_AS_ARGUMENTS, method).communicate(timeout=100)
    assert printed == ("b'pong' b'task' b'open'\n", "")


def test_other_ends_do_not_pickle():
    with nearwire.listen("shm://both") as listener, nearwire.Receiver("shm://one") as owner:
        closed = nearwire.Sender("shm://one")
        with pickle.loads(pickle.dumps(nearwire.aio.Sender(closed))).end as copy:
            assert copy.address == "shm://one"
        for end in [listener, owner, closed, *nearwire.connect("shm://both"), *nearwire.channel()]:
            with pytest.raises(TypeError, match="open its address"):
                pickle.dumps(end)
