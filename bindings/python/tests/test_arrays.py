import gc
import pickle
import struct

import numpy as np
import pandas as pd
import pytest

import nearwire

PADDED = np.dtype(
    [("id", "u1"), ("at", "<f8", (2, 3)), ("größe", [("a", "S3"), ("b", ">i2")])], True
)
GAPS = np.dtype({"names": ["b", "a"], "formats": ["u2", "u1"], "offsets": [6, 1], "itemsize": 12})


def filled(dtype, count=5):
    return np.frombuffer(bytes(range(1, 65)) * 20, dtype, count)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(24, dtype=np.float32).reshape(2, 3, 4),
        np.arange(400_000).reshape(400, 1000)[::-2, ::3].T,
        np.asfortranarray(np.arange(6).reshape(2, 3)),
        np.broadcast_to(np.arange(3), (4, 3)),
        np.zeros((0, 3), np.int16),
        np.array(2.5),
        np.ones((1,) * 64),
        np.array([True, False]),
        np.array([1 + 2j], np.complex64),
        np.array([1, 2], ">u4"),
        np.array(["größe", ""]),
        np.array(["2026-01-02"], "M8[D]"),
        np.array([5], "m8[10ms]"),
        np.array([1.5], np.longdouble),
        filled("V3"),
        filled(PADDED)[::2],
        filled(GAPS),
        filled([(("A title", "name"), "u1")]),
        np.zeros(3, []),
        np.zeros(2, [(f"column {index}", "f4") for index in range(5000)]),
    ],
    ids=lambda array: f"{array.shape[:3]} {array.dtype.str}",
)
@pytest.mark.parametrize("scheme", ["shm", "file"])
def test_an_array_arrives_with_its_shape_and_dtype(array, scheme):
    tx, rx = nearwire.channel(scheme)
    tx.send_array(array)
    received = rx.recv_array()
    np.testing.assert_array_equal(received, array, strict=True)
    assert not received.flags.writeable


@pytest.mark.parametrize(
    "array",
    [
        np.array([{}]),
        np.zeros(1, [("a", "u1"), ("b", [("c", "O", 2)])]),
        np.array(["a"], np.dtypes.StringDType()),
        np.ma.array([1, 2], mask=[True, False]),
    ],
)
def test_an_array_that_is_more_than_its_bytes_is_refused(array):
    tx, rx = nearwire.channel()
    with pytest.raises(TypeError):
        tx.send_array(array)
    assert rx.try_recv() is None


ODD = 2**53 + 1
MASKED = np.ma.array([1, 2], mask=[True, False])


@pytest.mark.parametrize(
    "value",
    [
        [ODD, 0.5],
        [[0.5], (ODD,)],
        [2**63 + 1, -1],
        [ODD, 1j],
        [np.int64(ODD), np.uint64(1)],
        [np.array([2**63 - 1]), np.array([0.5])],
        [1, "a"],
        [0.5, "a"],
        [b"a", "a"],
        ["ends in a zero\0"],
        [np.array(["9999-01-01"], "M8[D]"), np.array([0], "M8[ns]")],
        [np.array([(ODD,)], [("a", "i8")]), np.array([(0.5,)], [("a", "f8")])],
        [[MASKED], [MASKED]],
        [1.0, np.ma.masked],
        pd.DataFrame({"id": [ODD], "price": [0.5]}),
        pd.DataFrame({"id": np.array([ODD], np.uint64), "change": [-1]}),
        [pd.DataFrame({"id": [ODD], "price": [0.5]})],
        pd.Series([1, None], dtype="Int64"),
        pd.Series([ODD, None], dtype="Int64").astype("category"),
        pd.array([1.5, None], dtype="Float64"),
        pd.Index([1, None], dtype="Int64"),
        [pd.Series([1, None], dtype="Int64")],
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_not_convert_exactly_is_refused(value):
    tx, rx = nearwire.channel()
    with pytest.raises(TypeError, match=r"dtype|mask"):
        tx.send_array(value)
    assert rx.try_recv() is None


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (7, 7),
        ([], []),
        (range(2), [0, 1]),
        ([True, 2, 2**60, 0.5, float("inf")], [1, 2, 2**60, 0.5, float("inf")]),
        ([2**64 - 1, 2**63], [2**64 - 1, 2**63]),
        (["a", "bc"], ["a", "bc"]),
        ([np.array([1], "i1"), np.array([0.5], "f4"), [np.int64(3)]], [[1], [0.5], [3]]),
        (pd.DataFrame({"a": [ODD], "b": np.array([1], "i1")}), [[ODD, 1]]),
        (pd.DataFrame({"a": [3], "b": [0.5]}), [[3, 0.5]]),
        (pd.Series([ODD], dtype="Int64"), [ODD]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_converts_exactly_is_sent(value, expected):
    tx, rx = nearwire.channel()
    tx.send_array(value)
    assert rx.recv_array().tolist() == expected


def by_hand(dtype, item_size, shape, items):
    header = struct.pack(
        f"<4sHHII{len(shape)}Q", b"NWAR", 1, len(shape), item_size, len(dtype), *shape
    )
    header += dtype
    return header + bytes(64 - len(header) % 64) + items


def test_the_header_is_as_documented():
    tx, rx = nearwire.channel()
    tx.send_array(np.array([[1, 2, 3]], "<u2"))
    assert rx.recv() == by_hand(b"<u2", 2, [1, 3], b"\1\0\2\0\3\0")


class Bomb:
    def __reduce__(self):
        return pytest.fail, ("it was unpickled",)


@pytest.mark.parametrize(
    "data",
    [
        b"",
        pickle.dumps(Bomb()),
        by_hand(b"|O", 8, [1], bytes(8)),
        by_hand(b"|O8", 8, [1], bytes(8)),
        by_hand(b'{"names":["a"],"formats":["O"],"offsets":[0],"itemsize":8}', 8, [1], bytes(8)),
        by_hand(b'{"formats":' * 5000, 1, [1], bytes(1)),
        by_hand(b'{"formats":[["<u2",[-1]]]}', 1, [1], bytes(1)),
        by_hand(
            b'{"names":["a"],"formats":["<i8"],"offsets":[2147483647],"itemsize":8}',
            8,
            [1],
            bytes(8),
        ),
        by_hand(
            b'{"names":["a","b","c"],"formats":["|V2147483647","|V2147483647","|V10"]}',
            8,
            [1],
            bytes(8),
        ),
        by_hand(b"<U1073741826", 8, [1], bytes(8)),
        by_hand(b"<f8", 1, [8], bytes(8)),
        by_hand(b"<f3", 3, [1], bytes(3)),
        by_hand(b"<f8", 8, [2], bytes(8)),
        by_hand(b"<f8", 8, [2**63, 0], b""),
    ],
    ids=lambda data: repr(data[24:60]),
)
def test_a_message_that_is_no_array_is_an_error_that_keeps_it(data):
    tx, rx = nearwire.channel()
    tx.send(data)
    with pytest.raises(nearwire.InvalidData) as caught:
        rx.recv_array()
    assert caught.value.message == data


@pytest.mark.parametrize("size", [10, 5000, 1 << 20])
@pytest.mark.parametrize("kind", ["channel", "topic"])
def test_a_kept_view_never_changes_and_cannot_be_written(kind, size):
    if kind == "channel":
        tx, rx = nearwire.channel()
    else:
        tx, rx = nearwire.Publisher("shm://camera"), nearwire.Subscriber("shm://camera?depth=1")
    tx.send_array(np.full(size, 255, np.uint8))
    view = rx.recv_array()[1:]
    gc.collect()
    for number in range(200):
        tx.send_array(np.full(size, number, np.uint8))
        assert rx.recv_array()[-1] == number
    tx.close()
    rx.close()
    assert (view == 255).all()
    with pytest.raises(ValueError, match="read-only"):
        view[0] = 1
    with pytest.raises(ValueError):
        view.base.flags.writeable = True


def test_a_loaned_frame_is_the_receivers_memory():
    tx, rx = nearwire.channel()
    loan = tx.loan_array((1080, 1920, 3), np.uint8)
    loan.array[:] = 7
    tx.send_loan(loan)
    frame = rx.recv_array()
    assert frame.shape == (1080, 1920, 3) and (frame == 7).all() and frame.ctypes.data % 64 == 0
    with open("/proc/self/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "memfd:" in line]
    assert any(int(start, 16) <= frame.ctypes.data < int(end, 16) for start, end in spans)


@pytest.mark.parametrize(
    "look",
    [
        lambda loan: loan.array,
        lambda loan: loan.array[1:].T,
        lambda loan: loan.array.base,
        memoryview,
        lambda loan: np.frombuffer(loan, np.uint8),
        lambda loan: np.ndarray(2, np.uint8, memoryview(loan)),
    ],
)
def test_a_loan_cannot_be_sent_while_a_view_of_it_lives(look):
    tx, rx = nearwire.channel()
    loan = tx.loan_array(4, ("f4", 2))
    view = look(loan)
    with pytest.raises(BufferError):
        tx.send_loan(loan)
    assert rx.try_recv() is None
    del view
    tx.send_loan(loan)
    assert rx.recv_array().shape == (4, 2)
    with pytest.raises(ValueError, match="has been sent"):
        look(loan)


def test_a_view_that_could_not_be_counted_is_refused():
    tx, _rx = nearwire.channel()
    with pytest.raises(BufferError, match="memoryview"):
        np.ndarray(4, np.uint8, buffer=tx.loan(4))


def test_a_view_outlives_its_loan_and_its_sender():
    tx, rx = nearwire.channel()
    view = tx.loan_array(1 << 20, np.uint8).array
    del tx, rx
    gc.collect()
    view[:] = 3
    assert view.sum() == 3 << 20


@pytest.mark.parametrize("shape", [2**70, (2**40, 2**40), 2**31, -1, (1,) * 65])
def test_an_impossible_shape_is_refused(shape):
    tx, _rx = nearwire.channel()
    with pytest.raises(ValueError):
        tx.loan_array(shape, np.uint8)


def test_without_numpy_messages_work_and_none_is_lost(python):
    child = python("""
        assert "numpy" not in sys.modules and "asyncio" not in sys.modules
        sys.modules["numpy"] = None
        nearwire.aio
        tx, rx = nearwire.channel()
        tx.send(b"kept")
        try:
            rx.recv_array()
        except ImportError as error:
            print(error, bytes(rx.recv(0)))
    """)
    assert child.communicate() == ("Nearwire's arrays need NumPy: pip install numpy b'kept'\n", "")
