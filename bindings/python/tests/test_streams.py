"""`nearwire.io` makes a channel into a binary file, which is complete only if it was closed."""

import io
import multiprocessing
import os
import pickle
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import nearwire
from nearwire.io import Reader, Writer


def stream(scheme="shm"):
    tx, rx = nearwire.channel(scheme)
    return Writer(tx, timeout=30), Reader(rx, timeout=30)


def test_a_file_is_copied_whole(scheme):
    if scheme == "udp":
        with pytest.raises(nearwire.Unsupported):
            stream(scheme)
        return
    writer, reader = stream(scheme)
    data = os.urandom(1 << 20)

    def send():
        with writer:
            shutil.copyfileobj(io.BytesIO(data), writer)

    with ThreadPoolExecutor() as pool, reader:
        sending = pool.submit(send)
        assert reader.read() == data and reader.read(1) == b""
        sending.result(30)


def test_lines_pickles_and_text_cross_the_bounds_of_messages():
    writer, reader = stream("shm?max_message=5")
    with writer:
        writer.writelines([b"first line\n", b"second\n", b"abcdef"])
        pickle.dump({"pears": 3}, writer)
        text = io.TextIOWrapper(writer, "utf-8", write_through=True)
        text.write("Grüße\nlast")
    assert reader.peek().startswith(b"f")
    assert (next(reader), reader.readline(3), reader.readline()) == (
        b"first line\n",
        b"sec",
        b"ond\n",
    )
    into = bytearray(4)
    assert (reader.read(2), reader.readinto(into), into) == (b"ab", 4, b"cdef")
    assert pickle.load(reader) == {"pears": 3}
    with io.TextIOWrapper(reader, "utf-8") as lines:
        assert list(lines) == ["Grüße\n", "last"]
    with pytest.raises(nearwire.Closed):
        reader.read()


@pytest.mark.parametrize("scheme", ["shm", "unix", "mq"])
@pytest.mark.parametrize("ending", ["exception", "abort", "drop"])
def test_a_stream_that_is_not_closed_is_cut_short(scheme, ending):
    writer, reader = stream(scheme)
    writer.write(b"flushed")
    writer.flush()
    if ending == "exception":
        with pytest.raises(ZeroDivisionError), writer:
            writer.write(1 / 0)
    elif ending == "abort":
        writer.abort()
    del writer
    with pytest.raises(nearwire.PeerLost):
        reader.read()
    assert reader.read1() == b"flushed"
    with pytest.raises(nearwire.PeerLost):
        reader.read1()


@pytest.mark.parametrize(
    "wrap", [io.TextIOWrapper, lambda raw: io.TextIOWrapper(io.BufferedWriter(raw))]
)
def test_a_dropped_wrapper_leaves_the_ending_to_the_writers_block(wrap):
    def send(writer, divisors):
        with writer:
            wrap(writer).writelines(str(4 // divisor) for divisor in divisors)

    writer, reader = stream("shm")
    send(writer, [1, 2])
    assert reader.read() == b"42"

    writer, reader = stream("shm")
    with pytest.raises(ZeroDivisionError):
        send(writer, [1, 0])
    with pytest.raises(nearwire.PeerLost):
        reader.read()


def test_an_exception_that_ends_a_wrappers_block_cuts_the_stream_short():
    writer, reader = stream("shm")
    with pytest.raises(ZeroDivisionError), io.TextIOWrapper(writer) as text:
        text.write("half")
        text.write(str(1 / 0))
    with pytest.raises(nearwire.PeerLost):
        reader.read()

    writer, reader = stream("shm")
    try:
        raise ValueError
    except ValueError:
        with io.TextIOWrapper(writer) as text:
            text.write("whole")
    assert reader.read() == b"whole"


def test_a_stream_that_is_open_at_the_exit_is_cut_short(python):
    reader = Reader(nearwire.Receiver("shm://upload"), timeout=30)
    child = python("""
        import threading
        writer = nearwire.io.Writer(nearwire.Sender("shm://upload"))
        writer.write(b"unflushed")
        threading.Thread(target=lambda: time.sleep(600), daemon=True).start()
    """)
    with pytest.raises(nearwire.PeerLost):
        reader.read()
    assert child.wait() == 0


def test_a_read_that_times_out_or_is_interrupted_consumes_nothing(interrupt):
    writer, reader = stream()
    writer.write(b"half ")
    writer.flush()
    reader.set_timeout(0.01)
    with pytest.raises(nearwire.TimedOut):
        reader.readline()
    reader.set_timeout(None)
    interrupt(lambda: (writer.write(b"a line\n"), writer.flush(), 1 / 0))
    with pytest.raises(ZeroDivisionError):
        reader.read()
    assert reader.readline() == b"half a line\n"


def test_a_write_that_times_out_says_how_much_it_took(blocked):
    writer, reader = stream("pipe")
    data = os.urandom(1 << 22)
    writer.set_timeout(0.01)
    with pytest.raises(nearwire.TimedOut) as timeout:
        writer.write(data)
    writer.set_timeout(30)
    read = blocked(reader.read)
    with writer:
        writer.write(data[timeout.value.sent :])
    assert read.result(30) == data


def test_a_close_from_another_thread_stops_a_write_and_cuts_the_stream_short(blocked):
    writer, reader = stream("unix")
    writer.set_timeout(None)
    write = blocked(writer.write, bytes(1 << 24))
    writer.close()
    assert isinstance(write.exception(30), nearwire.Closed)
    with pytest.raises(nearwire.PeerLost):
        reader.read()


def test_a_watched_childs_death_cuts_the_stream_short_and_ctrl_c_still_works(interrupt):
    code = "import nearwire; tx, rx = nearwire.parent(); rx.recv()"
    child, _tx, rx = nearwire.spawn([sys.executable, "-c", code], "unix")
    with child:
        reader = Reader(rx, timeout=30)
        reader.watch(child.pid)
        interrupt(lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            reader.read()
        child.kill()
        with pytest.raises(nearwire.PeerLost):
            reader.read()


def test_a_receiver_can_carry_one_stream_after_another(names):
    address = f"file://{names}/queue"
    for data in (b"one", b"two"):
        with Writer(nearwire.Sender(address)) as writer:
            writer.write(data)
    first = Reader(nearwire.Receiver(address), timeout=30)
    assert first.read() == b"one"
    with Reader(first.into_inner(), timeout=30) as second:
        assert (first.closed, second.read()) == (True, b"two")


def test_a_forked_child_cannot_end_its_parents_stream():
    writer, reader = stream()
    writer.write(b"before ")

    def child():
        with pytest.raises(nearwire.Forked):
            writer.close()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    with writer:
        writer.write(b"and after")
    assert (process.exitcode, reader.read()) == (0, b"before and after")
