"""`nearwire record` and `nearwire replay`, both ways against Python's mcap package."""

import io
import os
import pty
import random
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import ROOT, run
from mcap.data_stream import ReadDataStream
from mcap.reader import NonSeekingReader, SeekingReader
from mcap.records import Chunk, MessageIndex
from mcap.stream_reader import get_chunk_data_stream
from mcap.writer import CompressionType, IndexType, Writer

import nearwire

PROGRAM = ROOT / "target/debug/nearwire"
FIXTURE = ROOT / "crates/nearwire-cli/tests/fixtures/version-1.mcap"
TIMEOUT = 60
# The opcode and the length that start a record.
PREFIX = 9


@pytest.fixture
def file(tmp_path):
    return tmp_path / "run.mcap"


def write(file, messages, **options):
    """Writes triples of a topic, a log time and a payload, among records of other kinds."""
    with file.open("wb") as stream:
        writer = Writer(stream, **options)
        writer.start(profile="ros2")
        schema = writer.register_schema("Pose", "jsonschema", b"{}")
        writer.add_attachment(0, 0, "map.png", "image/png", bytes(100_000))
        channels = {}
        for topic, log_time, payload in messages:
            if topic not in channels:
                channels[topic] = writer.register_channel(topic, "json", schema, {"qos": "1"})
            writer.add_message(channels[topic], log_time, payload, publish_time=0)
        writer.add_metadata("robot", {"name": "one"})
        writer.finish()


def receive_all(subscriber):
    """Each message's tag and bytes, up to a clean close."""
    messages = []
    with suppress(nearwire.Closed):
        while True:
            message = subscriber.recv(timeout=TIMEOUT)
            messages.append((message.tag, bytes(message)))
    return messages


def peak_memory(process):
    """Waits for its end, and gives the most memory that it was seen to have had, in MiB."""
    peak = 0
    while process.poll() is None:
        _, _, rest = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")
        peak = int(rest.split()[0]) >> 10 if rest else peak
        time.sleep(0.002)
    assert process.returncode == 0
    return peak


@pytest.mark.parametrize("compression", ["none", "lz4", "zstd"])
def test_python_reads_a_recording_and_replay_keeps_its_tags(file, start, compression):
    sizes = [0, 1, 57, 9000, 1 << 20, 5, 1 << 21, 3]
    sent = [(size % 256, random.Random(size).randbytes(size)) for size in sizes]
    words = ["shm://a?overflow=block", "--out", file, "--count", "8", "--compress", compression]
    recorder, before = start(PROGRAM, "record", *words), time.time_ns()
    with nearwire.Publisher("shm://a?stamp") as publisher:
        publisher.wait_for_subscribers(1, timeout=TIMEOUT)
        with nearwire.Subscriber("shm://a") as witness:
            for tag, payload in sent:
                publisher.send(payload, tag=tag)
            stamps = [witness.recv().time for _ in sent]
    assert recorder.wait() == 0

    for kind in (SeekingReader, NonSeekingReader):
        read = list(kind(io.BytesIO(file.read_bytes()), validate_crcs=True).iter_messages())
        assert [(int(c.metadata["nearwire.tag"]), m.data) for _, c, m in read] == sent
        assert {channel.topic for _, channel, _ in read} == {"shm://a"}
        assert [m.sequence for *_, m in read] == list(range(8))
        assert [m.publish_time / 1e9 for *_, m in read] == pytest.approx(stamps, abs=1e-6, rel=0)
        assert all(before < m.log_time < time.time_ns() for *_, m in read)
    check_summary(file, "" if compression == "none" else compression, [m for *_, m in read])

    with nearwire.Subscriber("shm://a?overflow=block") as subscriber:
        player = start(PROGRAM, "replay", file)
        assert receive_all(subscriber) == sent
    assert player.wait() == 0


def check_summary(file, compression, messages):
    """Follows every index to its message, as a viewer does when it seeks."""
    stream = io.BytesIO(file.read_bytes())
    summary = SeekingReader(stream).get_summary()
    statistics, times = summary.statistics, [message.log_time for message in messages]
    assert (statistics.message_start_time, statistics.message_end_time) == (times[0], times[-1])
    assert statistics.message_count == sum(statistics.channel_message_counts.values()) == len(times)
    assert statistics.chunk_count == len(summary.chunk_indexes) > 1
    assert statistics.channel_count == len(summary.channels)
    found = []
    for index in summary.chunk_indexes:
        stream.seek(index.chunk_start_offset + PREFIX)
        chunk = Chunk.read(ReadDataStream(stream))
        assert chunk.compression == index.compression == compression
        records, length = get_chunk_data_stream(chunk)
        records = records.read(length)
        for channel, offset in index.message_index_offsets.items():
            stream.seek(offset + PREFIX)
            for log_time, at in MessageIndex.read(ReadDataStream(stream)).records:
                header = records[at + PREFIX :][:14]
                assert header[:2] == channel.to_bytes(2, "little")
                assert header[6:] == log_time.to_bytes(8, "little")
                found.append(log_time)
    assert sorted(found) == times


NO_SUMMARY = {
    "index_types": IndexType.NONE,
    "repeat_channels": False,
    "repeat_schemas": False,
    "use_statistics": False,
    "use_summary_offsets": False,
}
LAYOUTS = {
    "zstd": {"chunk_size": 300},
    "lz4": {"chunk_size": 300, "compression": CompressionType.LZ4},
    "no checksums": {"compression": CompressionType.NONE, "enable_crcs": False},
    "no summary": {"chunk_size": 300, **NO_SUMMARY},
    "no chunks": {"use_chunking": False, **NO_SUMMARY},
}


@pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)
def test_replay_plays_pythons_files_in_the_order_of_time(file, start, options):
    times = random.Random(1).sample(range(200), 200)
    write(file, [("/camera/image raw", time, b"%d" % time) for time in times], **options)
    with nearwire.Subscriber("shm:///camera/image_raw") as subscriber:
        player = start(PROGRAM, "replay", file, stderr=subprocess.PIPE)
        assert receive_all(subscriber) == [(0, b"%d" % time) for time in range(200)]
    assert "becomes shm:///camera/image_raw" in player.communicate()[1]
    assert player.returncode == 0


def test_a_list_has_each_topics_count_size_and_rate_and_no_control_character(file):
    imu = [("/imu", 10_000_000 * number, bytes(100)) for number in range(101)]
    write(file, [*imu, ("\x1b[2J\n\u202e", 0, b"")])
    _, odd, row = run(PROGRAM, "replay", file, "--list").splitlines()
    assert row.split() == ["/imu", "101", "10.1", "kB", "1.00", "s", "100", "0", "0", "0"]
    assert odd.isprintable()


@pytest.mark.parametrize("topic", ["file://{}/made", "shm://a?retain=5", "tcp://\x1b[2J"])
def test_a_file_cannot_choose_a_scheme_or_an_option(file, topic):
    write(file, [("fine", 0, b"first"), (topic.format(file.parent), 1, b"second")])
    with nearwire.Subscriber("shm://fine") as subscriber:
        ended = subprocess.run([PROGRAM, "replay", file], capture_output=True, text=True)
        with pytest.raises(TimeoutError):
            subscriber.recv(timeout=0)
    assert ended.returncode == 2 and "--remap" in ended.stderr and "\x1b" not in ended.stderr
    assert list(file.parent.iterdir()) == [file]


def test_the_stored_recording_keeps_its_tags(start):
    with nearwire.Subscriber("shm://camera") as subscriber:
        start(PROGRAM, "replay", FIXTURE, "--speed", "max", stderr=subprocess.DEVNULL)
        assert receive_all(subscriber) == [(0, b"two"), (7, b"three"), (255, b"four")]


def test_a_long_file_is_replayed_in_little_memory(file, start):
    write(file, (("/a", time, bytes(1 << 20)) for time in range(400)))
    assert 0 < peak_memory(start(PROGRAM, "replay", file, "--speed", "max")) < 100


def test_both_show_progress_on_a_terminal(file, start):
    outer, inner = pty.openpty()
    shown = bytearray()

    def until_shown(text):
        while text not in shown:
            shown.extend(os.read(outer, 4096))

    try:
        recorder = start(PROGRAM, "record", "shm://a", "--out", file, stderr=inner)
        for count in (b"1 message, 3.00 B, 0 gaps", b"2 messages"):
            run(PROGRAM, "pub", "shm://a", "one", "--wait-for", "1")
            until_shown(count)
        recorder.send_signal(signal.SIGINT)
        until_shown(b"\r\x1b[Knearwire: recorded 2 messages, 6.00 B\r\n")

        player = start(PROGRAM, "replay", file, "--wait-for", "1", "--loop", stderr=inner)
        until_shown(b"waiting for subscribers: 0 of 1")
        with nearwire.Subscriber("shm://a?depth=1"):
            until_shown(b"replaying: 100%")
        player.terminate()
        assert (recorder.wait(), player.wait()) == (0, -signal.SIGTERM)
    finally:
        os.close(outer)
        os.close(inner)
