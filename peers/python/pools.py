"""Process pools of two workers, and the work that they are timed on."""

import concurrent.futures
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import nearwire

WORKERS = 2
TINY_TASKS = 100_000
# `scripts/peers` installs Ray here, since only this part needs it.
RAY = Path(__file__).parents[2] / "target/ray"


class Pool(NamedTuple):
    call: Callable[[Callable[[Any], Any], Any], Any]
    map: Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]
    close: Callable[[], object]


def echo(value: Any) -> Any:
    return value


def square(number: int) -> int:
    return number * number


def compute(seconds: float) -> float:
    """Takes this much CPU time, however fast the machine is at the moment."""
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(1000))
    return seconds


def start(subject: str) -> Pool:
    name = subject.removeprefix("python ")
    if name == "Ray":
        return start_ray()
    if name == "Pool":
        pool = multiprocessing.Pool(WORKERS)
        return Pool(lambda task, item: pool.apply(task, [item]), pool.map, pool.terminate)
    kind = nearwire.Executor if name == "Executor" else concurrent.futures.ProcessPoolExecutor
    executor = kind(WORKERS)
    return Pool(
        lambda task, item: executor.submit(task, item).result(),
        lambda task, items: list(executor.map(task, items)),
        executor.shutdown,
    )


def start_ray() -> Pool:
    """Its arrays arrive read-only, with no copy."""
    sys.path.insert(0, str(RAY))
    os.environ.update(PYTHONPATH=str(RAY), RAY_USAGE_STATS_ENABLED="0")
    import ray

    ray.init(
        num_cpus=WORKERS,
        include_dashboard=False,
        log_to_driver=False,
        logging_level="ERROR",
        object_store_memory=1 << 30,
        _node_ip_address="127.0.0.1",
    )
    remote_echo = ray.remote(lambda value: value)

    def call(task: Callable[[Any], Any], item: Any) -> Any:
        assert task is echo
        return ray.get(remote_echo.remote(item))

    return Pool(call, lambda task, items: [call(task, item) for item in items], ray.shutdown)


def prepare(pool: Pool, work: str) -> Callable[[], int]:
    """A step of the work. It checks the results, and gives the number of its tasks."""
    if work == "pool frame":
        import data

        frame = data.frame_dict()["rgb"]
        return lambda: _checked(1, pool.call(echo, frame)[-1, -1, -1], frame[-1, -1, -1])
    if work == "pool call":
        return lambda: _checked(20, [pool.call(square, 7) for _ in range(20)][-1], 49)
    task: Callable[[Any], Any] = square if work == "pool map" else compute
    items = range(TINY_TASKS) if work == "pool map" else [0.01] * 40
    last = task(items[-1])
    return lambda: _checked(len(items), pool.map(task, items)[len(items) - 1], last)


def _checked(tasks: int, result: object, expected: object) -> int:
    if result != expected:
        raise RuntimeError("the wrong result came back")
    return tasks


def measure(subject: str, work: str, seconds: float) -> float:
    """The seconds for each task, once the workers have started."""
    pool = start(subject)
    step = prepare(pool, work)
    pool.map(echo, range(200))
    if work != "pool map":
        step()

    def phase(length: float) -> float:
        begin, tasks = time.perf_counter(), 0
        while tasks == 0 or time.perf_counter() - begin < length:
            tasks += step()
        return (time.perf_counter() - begin) / tasks

    if work in ("pool call", "pool frame"):
        phase(seconds / 2)
    each = phase(seconds)
    pool.close()
    return each
