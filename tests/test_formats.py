"""What `recv`, `sub` and `call` print, in each `--format` and on a terminal."""

import base64
import json
import os
import pty
import random
import signal
import subprocess
import time

import numpy
import pandas
import polars
import pytest
from conftest import ROOT

import nearwire

PROGRAM = ROOT / "target/debug/nearwire"
HOSTILE = "\x1b[2J\x07\x9b1m\x7f\r\u202e"


class Trap:
    """Unpickling it makes a directory."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.fixture
def printed(tmp_path):
    """Gives what `recv` prints for all that `send` gives a sender."""

    def printed(send, *flags, options=""):
        with (tmp_path / "out").open("wb") as out:
            recv = subprocess.Popen([PROGRAM, "recv", "shm://in", *flags], stdout=out)
        with recv, nearwire.Sender(f"shm://in?connect_timeout=60s{options}") as tx:
            send(tx)
        assert recv.returncode == 0
        return (tmp_path / "out").read_bytes()

    return printed


def on_terminal(words, send):
    ours, theirs = pty.openpty()
    with (
        subprocess.Popen([PROGRAM, *words], stdout=theirs) as program,
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        send()
        shown = b""
        try:
            while more := screen.read(4096):
                shown += more
        except OSError:
            # That is how a terminal says that its program has ended.
            pass
    assert program.returncode == 0
    return shown.decode().replace("\r\n", "\n")


def test_text_and_hex_give_every_byte(printed):
    everything = bytes(range(256))
    assert printed(lambda tx: tx.send(everything)) == everything + b"\n"
    assert (
        printed(lambda tx: tx.send(everything), "--format=HEX") == everything.hex().encode() + b"\n"
    )


def test_json_has_the_tag_the_origin_and_the_payload(printed):
    def send(tx):
        tx.send(f"grüß\n{HOSTILE}".encode(), tag=9)
        tx.send(b"\xff\x00")

    output = printed(send, "--format", "json", options="&stamp").decode()
    assert output.replace("\n", "").isprintable()
    text, binary = map(json.loads, output.splitlines())
    assert (text["tag"], text["encoding"], text["payload"]) == (9, "utf-8", f"grüß\n{HOSTILE}")
    assert (binary["encoding"], base64.b64decode(binary["payload"])) == ("base64", b"\xff\x00")
    assert (binary["size"], binary["missed"]) == (2, 0)
    origin = binary["origin"]
    assert (origin["pid"], origin["sequence"], origin["subject"]) == (os.getpid(), 1, None)
    assert origin["sender"] == text["origin"]["sender"] and abs(time.time() - origin["time"]) < 600


def test_json_counts_what_a_subscriber_missed(start):
    with nearwire.Publisher("shm://news") as news:
        sub = start(PROGRAM, "sub", "shm://news?depth=1", "--format=json", "--count=1")
        news.wait_for_subscribers(1)
        sub.send_signal(signal.SIGSTOP)
        os.waitpid(sub.pid, os.WUNTRACED)
        for number in range(4):
            news.send(b"%d" % number)
        sub.send_signal(signal.SIGCONT)
        line = json.loads(sub.stdout.readline())
    assert (line["payload"], line["missed"]) == ("3", 3)


def test_a_summary_says_what_a_message_holds_and_never_unpickles(printed, tmp_path):
    def send(tx):
        tx.send(b"x")
        tx.send_array(numpy.zeros((108, 192, 3), "u1"))
        tx.send_array(numpy.zeros(4, ">f4"))
        tx.send_arrays(
            {"depth": numpy.zeros((2, 3), "f4"), "\x1b": numpy.array(True)}, meta={"n": 7}
        )
        tx.send_parts([b"ab", b""])
        tx.send_object(Trap(tmp_path / "sprung"))
        tx.send_table(pandas.DataFrame({"id": [1, 2], "kind": pandas.Categorical(["a", "b"])}))
        tx.send_table(polars.DataFrame({"name\n": ["a"] * 1500, "at": [[0.5]] * 1500}))

    lines = printed(send, "--format=summary").decode().splitlines()
    assert lines[0] == "1 byte" and all(line.endswith(" bytes") for line in lines[1:])
    assert [line.rpartition(", ")[0] for line in lines[1:]] == [
        "array uint8 (108, 192, 3)",
        "array >f4 (4,)",
        'arrays {depth: float32 (2, 3), \\u{1b}: bool ()}, meta {"n":7}',
        "parts [2, 0]",
        "Python object",
        "table {id: int64, kind: dictionary of string}, 2 rows",
        "table {name\\n: string, at: list}, 1,500 rows",
    ]
    assert not (tmp_path / "sprung").exists()


def test_a_damaged_message_gets_a_summary_of_one_line(printed):
    tx, rx = nearwire.channel()
    tx.send_table(pandas.DataFrame({"id": [1], "at": [pandas.Timestamp(0)], "name": ["a"]}))
    tx.send_table(polars.DataFrame({"at": [[0.5]], "id": [1]}))
    tx.send_arrays({"a": numpy.zeros(2)}, meta=[1])
    samples = [bytes(rx.recv()) for _ in range(3)]
    dice = random.Random(18)

    def send(tx):
        for _ in range(30_000):
            damaged = bytearray(dice.choice(samples))
            for _ in range(dice.randint(1, 4)):
                damaged[dice.randrange(len(damaged))] = dice.choice(
                    [0, 1, 0x7F, 0xFF, dice.randrange(256)]
                )
            tx.send(damaged)

    lines = printed(send, "--format=summary").decode().split("\n")
    assert len(lines) == 30_001 and all(line.endswith(" bytes") for line in lines[:-1])


@pytest.mark.parametrize("flags", [[], ["--raw"]])
def test_a_terminal_gets_no_control_character_and_no_binary_payload(flags):
    def send():
        with nearwire.Sender("shm://in?connect_timeout=60s") as tx:
            tx.send(f"grüß\t{HOSTILE}".encode())
            tx.send(b"\xff\x1b" + bytes(100_000))
            tx.send_array(numpy.zeros(3, "i2"))

    expected = [
        "grüß\t\\u{1b}[2J\\u{7}\\u{9b}1m\\u{7f}\\r\\u{202e}",
        "<100,002 bytes: \\xff\\x1b" + "\\x00" * 62 + "…>",
        "<array int16 (3,), 70 bytes>",
        "",
    ]
    assert on_terminal(["recv", "shm://in", *flags], send) == ("" if flags else "\n").join(expected)


def test_a_reply_cannot_steer_a_terminal_either(start):
    start(PROGRAM, "reply", "shm://echo", "--echo")
    shown = on_terminal(["call", "shm://echo?connect_timeout=60s", "\x1b[2J"], lambda: None)
    assert shown == "\\u{1b}[2J\n"
