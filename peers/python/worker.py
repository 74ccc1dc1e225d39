"""One round of one subject from Python. nearwire-peers starts it with a job, and reads the time."""

import json
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np

import frames
import links

Job = dict[str, Any]

# The slow consumer's work on each frame, in seconds.
SLOW = 0.05


def pin(job: Job, side: int) -> None:
    if "unpinned" not in job["subject"]:
        os.sched_setaffinity(0, {job["cpus"][side]})


def fork(job: Job, follow: Callable[[], None]) -> None:
    """The child is killed with the round's process group."""
    if os.fork() == 0:
        try:
            os.close(sys.stdout.fileno())
            pin(job, 1)
            follow()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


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


def fan_out(job: Job, seconds: float) -> float:
    """The producer writes every frame whole, and the fast consumer counts those that reach it."""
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
        os.write(report, str((time.perf_counter() - start) / count).encode())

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
    return float(os.read(results, 100))


def main() -> None:
    job = json.loads(sys.argv[1])
    seconds = job["duration"]["secs"] + job["duration"]["nanos"] / 1e9
    each = (fan_out if job["variant"] == "frames" else exchange)(job, seconds)
    print(json.dumps({"Done": {"figures": {"ns": each * 1e9}, "latency": {}}}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    main()
