"""The Python peer. test_languages.py says what each role does."""

import os
import sys

import numpy as np

import nearwire

DESCRIPTOR = 7
ARRAY = 100
PARTS = 101
ARRAYS = 102


def answer(tx, rx):
    for message in rx:
        if message.tag == ARRAY:
            tx.send_array(2 * message.array, tag=ARRAY)
        elif message.tag == PARTS:
            tx.send_parts(message.parts[::-1])
        elif message.tag == ARRAYS:
            tx.send_arrays(dict(reversed(message.arrays.items())), message.meta)
        else:
            tx.send(message[::-1], tag=message.tag + 1)


def ask(tx, rx):
    with tx, rx:
        for tag, size in enumerate([0, 1, 32, 1000, 70_000, 3_000_000]):
            data = (np.arange(size) % 251).astype(np.uint8)
            tx.send(data, tag=tag)
            reply = rx.recv()
            assert reply.tag == tag + 1 and reply == data[::-1]
        array = np.arange(1000, 1006, dtype="<u2").reshape(2, 3)
        tx.send_array(array, tag=ARRAY)
        np.testing.assert_array_equal(rx.recv_array(), 2 * array, strict=True)

        parts = [b"head", b"", b"\7" * 70_000]
        tx.send_parts(parts, tag=PARTS)
        assert rx.recv().parts == parts[::-1]

        arrays = {"rgb": np.array([[1, 2, 3]], "u1"), "depth": np.array([0.5, 1.5], "<f4")}
        tx.send_arrays(arrays, {"frame": 7}, tag=ARRAYS)
        reply = rx.recv()
        assert (list(reply.arrays), reply.meta) == (["depth", "rgb"], {"frame": 7})
        for name, array in arrays.items():
            np.testing.assert_array_equal(reply.arrays[name], array, strict=True)
    print("ok")


role, address, *command = sys.argv[1:]
if role == "answer":
    answer(*nearwire.parent())
elif role == "listen":
    answer(*nearwire.listen(address).accept())
elif role == "ask":
    ask(*nearwire.connect(address))
elif role == "spawn":
    child, tx, rx = nearwire.spawn(command, address)
    ask(tx, rx)
    assert child.wait() == 0
elif role == "give":
    with nearwire.Sender(address) as tx:
        tx.send_batch([b"o", b"k"])
        tx.send(b"\n", tag=DESCRIPTOR, fds=[sys.stdout.fileno()])
elif role == "take":
    with nearwire.Receiver(address) as rx:
        messages = [rx.recv() for _ in range(3)]
        [fd] = messages[-1].take_fds()
        assert messages[-1].tag == DESCRIPTOR
        os.write(fd, b"".join(messages))
elif role == "work":
    with nearwire.Server(address) as server:
        request = server.recv()
        request.reply(request[::-1])
else:
    print(str(nearwire.Client(address).call(b"ko"), "ascii"))
