"""The Python peer. test_languages.py says what each role does."""

import sys

import numpy as np

import nearwire

ARRAY = 100


def answer(tx, rx):
    for message in rx:
        if message.tag == ARRAY:
            tx.send_array(2 * message.array, tag=ARRAY)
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
elif role == "work":
    with nearwire.Server(address) as server:
        request = server.recv()
        request.reply(request[::-1])
else:
    print(str(nearwire.Client(address).call(b"ko"), "ascii"))
