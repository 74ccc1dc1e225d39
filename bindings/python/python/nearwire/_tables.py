"""Tables to and from the Arrow IPC stream format."""

import sys
from typing import Any

from ._errors import InvalidData

try:
    import pyarrow as pa
except ImportError as error:
    message = "Nearwire's tables need pyarrow: pip install pyarrow"
    raise ImportError(message, name="pyarrow") from error

# Earlier releases unpickle a type that a stream names, and cannot read every library's stream.
if int(pa.__version__.split(".")[0]) < 15:
    message = f"Nearwire's tables need pyarrow 15 or later, not {pa.__version__}"
    raise ImportError(message, name="pyarrow")


def prepare(frame: Any) -> tuple[pa.Table, int]:
    """The value as a `pyarrow.Table`, and the bytes that its stream takes."""
    if not hasattr(frame, "__arrow_c_stream__"):
        kind = type(frame).__name__
        raise TypeError(f"a {kind} is no table: it has no __arrow_c_stream__; try pyarrow.table()")
    pandas = sys.modules.get("pandas")
    if pandas is not None and isinstance(frame, pandas.DataFrame):
        _check_column_names(frame)
        _check_objects(frame)
    try:
        is_table = isinstance(frame, pa.Table)
        table = frame if is_table else pa.RecordBatchReader.from_stream(frame).read_all()
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise TypeError(f"this {type(frame).__name__} has no form in Arrow: {error}") from error
    counter = pa.MockOutputStream()
    _write_to(counter, table)
    return table, counter.size()


def _check_column_names(frame: Any) -> None:
    """Arrow restores pandas' column names only if they have one type, and otherwise just warns."""
    levels = getattr(frame.columns, "levels", [frame.columns])
    if any(level.inferred_type.startswith("mixed") for level in levels):
        raise TypeError("column names of several types would all arrive as text: make them so")


def _check_objects(frame: Any) -> None:
    """Arrow gives a column one type, and converts values to it in silence: 1 to 1.0, for one."""
    levels = getattr(frame.index, "levels", [frame.index])
    for column in [*(column for _, column in frame.items()), *levels]:
        if column.dtype == object and not _are_alike(column.dropna().tolist()):
            raise TypeError(
                f"the values of {column.name!r} differ in type or in their keys, and would arrive "
                "changed: make them alike, or use send_object"
            )


def _are_alike(values: list[Any]) -> bool:
    kinds = set(map(type, values)) - {type(None)}
    if len(kinds) > 1:
        # NumPy's own floats and strings are subclasses, and hold the same values.
        return any(all(issubclass(kind, base) for kind in kinds) for base in (float, str))
    if kinds and kinds <= {list, tuple}:
        return _are_alike([item for value in values for item in value or ()])
    if kinds == {dict}:
        rows = [value for value in values if value is not None]
        has_same_keys = all(row.keys() == rows[0].keys() for row in rows)
        return has_same_keys and all(_are_alike([row[key] for row in rows]) for key in rows[0])
    return True


def _write_to(sink: pa.NativeFile, table: pa.Table) -> None:
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)


def write(table: pa.Table, buffer: Any) -> None:
    _write_to(pa.FixedSizeBufferWriter(pa.py_buffer(buffer)), table)


def read(buffer: Any, is_trusted: bool) -> pa.Table:
    try:
        table = pa.ipc.open_stream(pa.py_buffer(buffer)).read_all()
        # A wrong offset inside a column would crash its reader. Finding one takes a pass over the
        # column, which is spared only where the sender could run code here anyway.
        table.validate(full=not is_trusted)
    except MemoryError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        raise InvalidData(f"the table is damaged: {error}") from error
    return table
