"""One round of one subject from Python. nearwire-peers starts it with a job, and reads the time."""

import ctypes
import json
import math
import os
import signal
import struct
import sys
import time
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import links

Job = dict[str, Any]

# The slow consumer's work on each frame, in seconds.
SLOW = 0.05
# The seconds between two tables whose receiving is timed.
TABLE_PERIOD = 0.05
PR_SET_PDEATHSIG = 1


def pin(job: Job, side: int) -> None:
    if "unpinned" not in job["subject"]:
        os.sched_setaffinity(0, {job["cpus"][side]})


def fork(job: Job, follow: Callable[[], None]) -> None:
    """The child is killed when this process ends."""
    if os.fork() == 0:
        try:
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
            os.close(sys.stdout.fileno())
            pin(job, 1)
            follow()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def write_number(pipe: int, number: float) -> None:
    os.write(pipe, struct.pack("d", number))


def read_number(pipe: int) -> float:
    return float(struct.unpack("d", os.read(pipe, 8))[0])


def exchange(job: Job, seconds: float) -> float:
    """A message is one call on each side, and is checked whole. The last of a phase is answered."""
    echoes, open_link = job["experiment"] == "pingpong", links.prepare(job["subject"], job["size"])
    data, last = bytes(job["size"]), b"\1" * job["size"]

    def follow() -> None:
        send, recv = open_link(False)
        while echoes:
            send(recv())
        while True:
            if recv() != data:
                send(last)

    fork(job, follow)
    pin(job, 0)
    send, recv = open_link(True)

    def phase(length: float) -> float:
        start, count = time.perf_counter(), 1
        while time.perf_counter() - start < length:
            if echoes:
                for _ in range(100):
                    send(data)
                    if recv() != data:
                        raise RuntimeError("the wrong message came back")
            else:
                for _ in range(100):
                    send(data)
            count += 100
        send(last)
        if recv() != last:
            raise RuntimeError("the last message was not answered")
        return (time.perf_counter() - start) / count

    return [phase(length) for length in (0, seconds / 4, seconds)][-1]


def many_pairs(job: Job, seconds: float) -> float:
    """All pairs make round trips at once. Each pair's mean time counts alike, so that one which
    has the CPUs to itself cannot hide others that starve."""
    pairs, data = job["numbers"]["pairs"], bytes(job["size"])
    (reports, report), (starts, start) = os.pipe(), os.pipe()

    def follow(open_link: links.Opener) -> None:
        send, recv = open_link(False)
        while True:
            send(recv())

    def lead(open_link: links.Opener) -> None:
        send, recv = open_link(True)

        def phase(end: float) -> float:
            begin, count = time.monotonic(), 0
            while count == 0 or time.monotonic() < end:
                for _ in range(10):
                    send(data)
                    if recv() != data:
                        raise RuntimeError("the wrong message came back")
                count += 10
            return (time.monotonic() - begin) / count

        write_number(report, phase(0))
        warm = read_number(starts)
        phase(warm)
        write_number(report, phase(warm + seconds))
        # The load stays the same until the last pair has finished.
        phase(math.inf)

    for pair in range(pairs):
        open_link = links.prepare(job["subject"], job["size"], f"link{pair}")
        fork(job, partial(follow, open_link))
        fork(job, partial(lead, open_link))
    # Each pair reports once when it is connected, and is then told when the warm-up ends.
    for _ in range(pairs):
        read_number(reports)
    warm = time.monotonic() + seconds / 4
    for _ in range(pairs):
        write_number(start, warm)
    return sum(read_number(reports) for _ in range(pairs)) / int(pairs)


def fan_out(job: Job, seconds: float) -> float:
    """The producer writes every frame whole, and the fast consumer counts those that reach it."""
    # Importing NumPy takes as long as a short round, so only this work does it.
    import numpy as np

    import frames

    produce, consume = frames.prepare(job["subject"])
    results, report = os.pipe()

    def fast() -> None:
        # Like `map`, a consumer lets go of each frame before it waits for the next.
        numbers = map(lambda frame: int(frame.reshape(-1)[:8].view(np.uint64)[0]), consume(False))
        before = next(numbers)
        for length in (seconds / 2, seconds):
            start, count = time.perf_counter(), 0
            while time.perf_counter() - start < length:
                number = next(numbers)
                if number <= before:
                    raise RuntimeError("a frame came twice, or out of order")
                before, count = number, count + 1
        write_number(report, (time.perf_counter() - start) / count)

    def slow() -> None:
        for _ in consume(True):
            time.sleep(SLOW)

    def source() -> None:
        pin(job, 0)
        frame = np.random.default_rng(1).integers(256, size=frames.SHAPE, dtype=np.uint8)
        number, publish = frame.reshape(-1)[:8].view(np.uint64), produce()
        number[0] = 0
        while True:
            number[0] += 1
            publish(frame)

    for role in (fast, slow, source):
        fork(job, role)
    os.close(report)
    return read_number(results)


def carry(job: Job, seconds: float) -> float:
    """A small dict comes back. A large value is acknowledged, with the next already under way."""
    import data

    work, open_link = job["variant"], data.prepare(job["subject"])
    echoes = work == "small dict"
    makers = {"small dict": data.small_dict, "frame dict": data.frame_dict}
    value = makers[work]() if work in makers else data.table(job["numbers"]["rows"])
    size = len(value["rgb"] if "send_array" in job["subject"] else value)

    def follow() -> None:
        send, recv = open_link(False)
        while echoes:
            send(recv())
        while True:
            send(len(recv()))

    fork(job, follow)
    pin(job, 0)
    send, recv = open_link(True)
    expected, repeats = (value, 100) if echoes else (size, 1)
    if not echoes:
        send(value)

    def phase(length: float) -> float:
        start, count = time.perf_counter(), 0
        while count == 0 or time.perf_counter() - start < length:
            for _ in range(repeats):
                send(value)
                if recv() != expected:
                    raise RuntimeError("the wrong answer came back")
            count += repeats
        return (time.perf_counter() - start) / count

    return [phase(length) for length in (0, 0, seconds / 4, seconds)][-1]


def receive_tables(job: Job, seconds: float) -> float:
    """The median time from a table that waits in the channel to a `pyarrow.Table`."""
    import statistics

    import data

    rows, open_link = job["numbers"]["rows"], data.prepare("send_table")
    table, (results, report), (signals, signal_sent) = data.table(rows), os.pipe(), os.pipe()

    def follow() -> None:
        send, recv = open_link(False)
        times = []
        while read_number(signals):
            start = time.perf_counter()
            received = recv().num_rows
            times.append(time.perf_counter() - start)
            send(received)
        write_number(report, statistics.median(times[2:]))

    fork(job, follow)
    pin(job, 0)
    send, recv = open_link(True)
    start, count = time.perf_counter(), 0
    while count < 7 or time.perf_counter() - start < seconds:
        due = time.perf_counter() + TABLE_PERIOD
        send(table)
        # Tables of any size come at one rate, so that the receiver's caches are equally cold.
        time.sleep(max(0, due - time.perf_counter()))
        write_number(signal_sent, True)
        if recv() != rows:
            raise RuntimeError("the wrong table arrived")
        count += 1
    write_number(signal_sent, False)
    return read_number(results)


def run_pool(job: Job, seconds: float) -> float:
    """The program and its workers are free to move between the two CPUs."""
    import pools

    os.sched_setaffinity(0, job["cpus"])
    return pools.measure(job["subject"], job["variant"], seconds)


def main() -> None:
    job = json.loads(sys.argv[1])
    seconds = job["duration"]["secs"] + job["duration"]["nanos"] / 1e9
    works = {
        "frames": fan_out,
        "small dict": carry,
        "frame dict": carry,
        "table": carry,
        "table's receiver": receive_tables,
        **dict.fromkeys(["pool call", "pool map", "pool frame", "pool compute"], run_pool),
    }
    work = many_pairs if "pairs" in job["numbers"] else works.get(job["variant"], exchange)
    each = work(job, seconds)
    print(json.dumps({"Done": {"figures": {"ns": each * 1e9}, "latency": {}}}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
