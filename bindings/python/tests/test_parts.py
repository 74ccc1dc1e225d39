"""Parts, and the named arrays that are built on them."""

import numpy as np
import pytest

import nearwire


@pytest.fixture
def ends():
    tx, rx = nearwire.channel()
    with rx, tx:
        yield tx, rx
        assert rx.try_recv() is None


def address_of(buffer):
    return np.frombuffer(buffer, np.uint8).ctypes.data


@pytest.mark.parametrize("size", [1, 100, 3000, 1 << 20])
def test_parts_are_aligned_read_only_views_of_their_message(ends, size):
    tx, rx = ends
    strided = np.arange(12, dtype=np.int32).reshape(3, 4)[:, ::2]
    tx.send_parts(part for part in (b"x", bytearray(size), strided))
    message = rx.recv()
    parts = message.parts
    assert parts == [b"x", bytes(size), strided.tobytes()]
    for part in parts:
        assert part.readonly and address_of(part) % 64 == 0
        assert 0 < address_of(part) - address_of(message) < len(message)


def test_what_is_no_list_of_buffers_is_refused(ends):
    tx, _ = ends
    for parts in [b"bytes", b"", "text", [b"one", "text"], [np.array([object()])], 7]:
        with pytest.raises(TypeError):
            tx.send_parts(parts)
    with pytest.raises(nearwire.TooLarge, match="65,536 parts"):
        tx.send_parts(iter(bytes, None))


def test_named_arrays_keep_their_order_types_and_shapes(ends):
    tx, rx = ends
    sent = {
        "rgb": np.arange(24, dtype=np.uint8).reshape(2, 4, 3),
        "глубина": np.arange(12.0).reshape(3, 4).T,
        "": np.zeros((0, 5), np.float16),
        "when": np.array(["2026-01-01"], "M8[D]"),
        "points": np.array([(1, 2.5)], [("id", "<u4"), ("x", "<f8")]),
        "scalar": np.float32(7),
    }
    tx.send_arrays(sent)
    message = rx.recv()
    assert list(message.arrays) == list(sent) and message.meta is None
    for name, array in message.arrays.items():
        assert array.dtype == sent[name].dtype and np.array_equal(array, sent[name])
        assert not array.flags.writeable and array.base is message and array.ctypes.data % 64 == 0


@pytest.mark.parametrize(
    "meta", [0, False, "", "é\0\n", [1, None], {"a": {"b": [2**80, -0.0, 1e-320]}}, {}]
)
def test_meta_is_anything_that_json_holds(ends, meta):
    tx, rx = ends
    tx.send_arrays({}, meta=meta)
    assert repr(rx.recv().meta) == repr(meta)


def test_numpy_numbers_in_meta_arrive_as_plain_ones(ends):
    tx, rx = ends
    tx.send_arrays({}, meta=(np.int64(2**62 + 1), np.float32(0.5), np.bool_(True)))
    assert repr(rx.recv().meta) == repr([2**62 + 1, 0.5, True])


def test_what_cannot_be_sent_exactly_raises_first(ends):
    tx, _ = ends
    loop = []
    loop.append(loop)
    for meta in [{1: "one"}, {"a": [({None: 0},)]}, b"bytes", {1.5}, np.datetime64(1, "ns")]:
        with pytest.raises(TypeError):
            tx.send_arrays({}, meta=meta)
    for meta in [float("nan"), [float("inf")], "\ud800", loop]:
        with pytest.raises(ValueError):
            tx.send_arrays({}, meta=meta)
    with pytest.raises(nearwire.TooLarge, match="16 MiB"):
        tx.send_arrays({}, meta="x" * (16 << 20))
    for arrays in [{1: np.zeros(1)}, {"a": np.zeros(1), "b": np.array([None])}, [np.zeros(1)]]:
        with pytest.raises(TypeError):
            tx.send_arrays(arrays)
    with pytest.raises(nearwire.InvalidData, match="NUL"):
        tx.send_arrays({"a\0": np.zeros(1)})


def test_loaned_arrays_are_filled_in_place(ends):
    tx, rx = ends
    loan = tx.loan_arrays({"rgb": ((4, 6, 3), np.uint8), "depth": (5, "<f4")}, meta={"frame": 7})
    loan.arrays["rgb"][:] = 7
    depth = loan.arrays["depth"]
    depth[:] = 0.5
    with pytest.raises(BufferError):
        tx.send_loan(loan)
    del depth
    tx.send_loan(loan)
    message = rx.recv()
    assert message.arrays["rgb"].tolist() == np.full((4, 6, 3), 7).tolist()
    assert (message.arrays["depth"].tolist(), message.meta) == ([0.5] * 5, {"frame": 7})
    with pytest.raises(TypeError, match="shape, dtype"):
        tx.loan_arrays({"rgb": (4, 6, 3)})
