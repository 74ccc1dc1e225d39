"""Tables in the Arrow IPC stream format."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import nearwire


@pytest.fixture
def ends():
    tx, rx = nearwire.channel()
    with rx, tx:
        yield tx, rx
        assert rx.try_recv() is None


FRAME = pd.DataFrame(
    {
        "large": [2**63 - 1, 0, -1],
        "nullable": pd.array([1, None, 3], "Int16"),
        "float": np.array([0.5, np.nan, np.inf], np.float32),
        "text": ["é", None, ""],
        "kind": pd.Categorical(["b", None, "a"], ["b", "a"], ordered=True),
        "when": pd.to_datetime([1, None, 3], utc=True).tz_convert("Europe/Paris"),
    }
)
INDEXES = {
    "range": pd.RangeIndex(10, 40, 10, name="row"),
    "text": pd.Index(["x", "y", "x"]),
    "levels": pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)], names=["key", None]),
}


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_a_data_frames_types_nulls_and_index_survive(ends, index):
    tx, rx = ends
    for frame in [FRAME.set_axis(index), FRAME.set_axis(index).set_axis(range(6), axis=1)]:
        tx.send_table(frame)
        pd.testing.assert_frame_equal(rx.recv().table.to_pandas(), frame, check_index_type=True)


def test_polars_frames_survive(ends):
    tx, rx = ends
    frame = pl.DataFrame(
        {
            "text": ["a long string that is not inlined", None],
            "list": [[1, None], None],
            "float": [float("nan"), None],
            "struct": [{"a": 1}, None],
            "price": [decimal.Decimal("1.10"), None],
            "day": [datetime.date(2026, 1, 1), None],
            "kind": pl.Series(["a", None], dtype=pl.Enum(["a", "b"])),
        }
    )
    tx.send_table(frame)
    message = rx.recv()
    for received in [pl.from_arrow(message.table), pl.read_ipc_stream(bytes(message))]:
        assert received.schema == frame.schema and received.equals(frame)


def test_a_table_is_a_bare_stream_that_is_read_in_place(ends):
    tx, rx = ends
    batch = pa.record_batch({"number": pa.array(range(100_000))}, metadata={"unit": "m"})
    table = pa.Table.from_batches([batch, batch.slice(5, 10)])
    for sent in [table, table.to_reader(), table.slice(0, 0), pa.table({})]:
        expected = sent if isinstance(sent, pa.Table) else table
        tx.send_table(sent)
        message = rx.recv()
        assert message.table.equals(expected, check_metadata=True)
        assert pa.ipc.open_stream(message).read_all().equals(expected)
    tx.send_table(batch)
    message = rx.recv()
    numbers = message.table["number"].chunk(0).to_numpy()
    assert np.shares_memory(numbers, np.frombuffer(message, np.uint8))


def test_what_is_no_table_or_would_change_is_refused(ends):
    tx, _ = ends
    mixed = [pd.DataFrame({"mixed": [1, "one"]}), pd.DataFrame({1: [1], "one": [1]})]
    for values in [
        [1, 2.5],
        ["a", b"b"],
        [[1], [2.5]],
        [{"a": 1}, {"b": 1}],
        [{"a": 1}, {"a": 0.5}],
    ]:
        mixed.append(pd.DataFrame({"converted": pd.Series(values, dtype=object)}))
    mixed.append(pd.DataFrame({"a": [1, 2]}, index=pd.Index([1, 2.5], dtype=object)))
    for value in [{"a": [1]}, np.zeros((2, 2)), pa.chunked_array([[1]]), *mixed]:
        with pytest.raises(TypeError):
            tx.send_table(value)


def test_a_wrong_offset_from_the_network_is_invalid(ends):
    tx, rx = ends
    tx.send_table(pa.table({"text": ["abc", "de", "f"]}))
    offsets = np.array([0, 3, 5, 6], "<i4").tobytes()
    damaged = bytes(rx.recv()).replace(offsets, np.array([0, 1 << 30, 5, 6], "<i4").tobytes())
    far_tx, far_rx = nearwire.channel("tcp")
    with far_rx, far_tx, pytest.raises(nearwire.InvalidData, match="damaged"):
        far_tx.send(damaged)
        _ = far_rx.recv(timeout=60).table


def test_only_tables_need_pyarrow(python):
    program = python(
        """
        sys.modules["pyarrow"] = sys.modules["numpy"] = None
        tx, rx = nearwire.channel()
        tx.send_object([1])
        tx.send_parts([b"part"])
        print(rx.recv_object(), bytes(rx.recv().parts[0]))
        tx.send_table(None)
        """
    )
    output, errors = program.communicate()
    assert output == "[1] b'part'\n" and "pip install pyarrow" in errors
