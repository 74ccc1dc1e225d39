import signal
import subprocess
import sys
import tempfile
import textwrap
import threading
import time
from concurrent.futures import Future
from pathlib import Path

import pytest

SCHEMES = ["shm", "file", "pipe", "fifo", "unix", "tcp", "seqpacket", "dgram", "udp", "mq", "sysv"]


@pytest.fixture(autouse=True)
def names(monkeypatch):
    """Every shm name of a test lies in a directory of its own."""
    with tempfile.TemporaryDirectory(prefix="nearwire-") as directory:
        monkeypatch.setenv("NEARWIRE_DIR", directory)
        yield Path(directory)


@pytest.fixture(params=SCHEMES)
def scheme(request):
    return request.param


@pytest.fixture
def interpreter():
    """Starts Python with these arguments. It is killed after the test."""
    children = []

    def start(*args):
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        children.append(subprocess.Popen([sys.executable, "-u", *args], text=True, **pipes))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()


@pytest.fixture
def python(interpreter):
    """Starts a program, with nearwire imported."""

    def start(code, *args):
        source = "import os, signal, sys, time, nearwire\n" + textwrap.dedent(code)
        return interpreter("-c", source, *args)

    return start


@pytest.fixture
def script(interpreter, tmp_path):
    """Starts a program from a file, which the workers of multiprocessing can import."""
    # These take longer to import than most programs take to run.
    imports = {
        "aio.": "import asyncio; from nearwire import aio",
        "concurrent.": "import concurrent.futures",
        "multiprocessing.": "import multiprocessing",
    }

    def start(source, *args):
        needed = [line for name, line in imports.items() if name in source]
        (tmp_path / "program.py").write_text("\n".join([*needed, source]))
        return interpreter(tmp_path / "program.py", *args)

    return start


@pytest.fixture
def blocked():
    """Starts a call in a thread, and gives its future once that thread sleeps in the kernel."""

    def start(call, *args):
        future, entered = Future(), threading.Event()

        def run():
            entered.set()
            try:
                future.set_result(call(*args))
            except BaseException as error:
                future.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        entered.wait()
        # It could also be asleep for the GIL, which this thread gives up in between.
        for _ in range(5):
            time.sleep(0.01)
            assert not future.done(), future.result()
        return future

    return start


@pytest.fixture
def interrupt():
    """Runs a signal handler in this thread, a moment from now."""
    before = signal.getsignal(signal.SIGUSR1)

    def soon(handler):
        signal.signal(signal.SIGUSR1, lambda *_: handler())
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]).start()

    yield soon
    signal.signal(signal.SIGUSR1, before)
