"""What the executor's tests have their workers run. It is quick to import."""

import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import nearwire

state = None


def echo(value):
    return value


def square(number):
    return number * number


def set_state(value):
    global state
    state = value


def get_state():
    return state


def fail(error):
    raise error


def die(number=signal.SIGKILL):
    os.kill(os.getpid(), number)


def touch(path):
    with open(path, "a") as file:
        file.write("x")


def touch_and_hang(path):
    touch(path)
    time.sleep(600)


def getpid():
    return os.getpid()


def await_file(path):
    while not os.path.exists(path):
        time.sleep(0.002)


def act(step):
    """A number is returned. A tuple names a function of this module, and gives its arguments."""
    return step if isinstance(step, int) else globals()[step[0]](*step[1:])


def log_and_act(path, index, step):
    with open(path, "a") as file:
        file.write(f"{index}\n")
    return act(step)


def invert(array):
    array[...] = ~array
    return array


def slow_echo(value, seconds=0.01):
    time.sleep(seconds)
    return value


def append_one(values, _=None):
    values.append(1)
    return len(values)


def open_file():
    return os.fdopen(os.dup(0), closefd=False)


@dataclasses.dataclass(frozen=True)
class Box:
    value: int


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    def __reduce__(self):
        return FrozenError, ()


class FailsToLoad:
    def __reduce__(self):
        return fail, (KeyError("cannot load"),)


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def raise_needs_two():
    raise NeedsTwo(1, 2)


def raise_with_lock():
    raise ValueError(threading.Lock())


def nest(method):
    context = multiprocessing.get_context(method)
    with nearwire.Executor(2, context) as pool, context.Pool(1) as other:
        sums = sum(pool.map(square, range(10))), sum(other.map(square, range(10)))
    left_open = nearwire.Executor(1, context)
    globals()["state"] = left_open, left_open.submit(square, 2)
    return *sums, subprocess.check_output([sys.executable, "-c", "print(285)"])
