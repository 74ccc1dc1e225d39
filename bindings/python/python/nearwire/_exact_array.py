"""Makes one NumPy array of lists, tables and the like, and refuses if that would change a value."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]
_Scalar = int | float | complex | str | bytes
_NUMBERS = "biufc"
# NumPy's own limit, which also ends the search of a list that holds itself.
_MAX_DIMENSIONS = 64


def exact_array(value: Any) -> _Array:
    """Like `numpy.asarray`, but with a `TypeError` in place of any loss."""
    if not _is_sequence(value) and _columns(value) is None:
        return _without_gaps(value)
    parts = [*_parts(value, 0)]
    array = np.asarray(value)
    # An array of objects is refused later, for its dtype.
    if not array.dtype.hasobject and not all(_fits(part, array.dtype) for part in parts):
        raise TypeError(
            f"this {type(value).__name__} would become an array of dtype {array.dtype}, which "
            "changes some of its values: give them one dtype, or send a structured array"
        )
    return array


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, _Scalar | bytearray | memoryview)


def _columns(value: Any) -> Iterable[Any] | None:
    """The columns of a table from Polars, Arrow or pandas. `None` for anything else."""
    if hasattr(type(value), "iter_columns"):
        return list(value.iter_columns())
    if hasattr(type(value), "column_names"):
        return list(value.columns)
    if hasattr(type(value), "columns") and hasattr(type(value), "items"):
        return [column for _, column in value.items()]
    return None


def _without_gaps(value: Any) -> _Array:
    """The array of something with one type, unless it has gaps that an array cannot show."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError("a masked array would lose its mask: send its data and its mask apart")
    if _has_nulls(value):
        raise TypeError(
            f"this {type(value).__name__} has missing values, which no NumPy dtype can hold: "
            "fill them in, or send its data and a mask apart"
        )
    return np.asarray(value)


def _has_nulls(value: Any) -> bool:
    if hasattr(type(value), "null_count"):
        return bool(value.null_count() if callable(value.null_count) else value.null_count)
    # In one of NumPy's own dtypes, pandas marks a gap with NaN or NaT, and those are sent.
    is_nullable = hasattr(type(value), "isna") and not isinstance(value.dtype, np.dtype)
    return is_nullable and bool(np.any(value.isna()))


def _parts(value: Any, depth: int) -> Iterator[_Array | list[_Scalar]]:
    """The pieces of `value` that have one type each: arrays, and lists of like scalars."""
    if depth > _MAX_DIMENSIONS:
        raise ValueError(f"an array cannot have more than {_MAX_DIMENSIONS} dimensions")
    items = value if _is_sequence(value) else _columns(value)
    if items is None:
        yield _without_gaps(value)
        return
    kinds: set[Any] = set(map(type, items))
    for kind in kinds:
        like = list(items) if len(kinds) == 1 else [item for item in items if type(item) is kind]
        if issubclass(kind, _Scalar):
            yield like
        # A time span counts as a number, but each can have its own unit.
        elif issubclass(kind, np.number | np.bool_) and not issubclass(kind, np.timedelta64):
            yield np.asarray(like)
        else:
            for item in like:
                yield from _parts(item, depth + 1)


def _fits(part: _Array | list[_Scalar], dtype: np.dtype[Any]) -> bool:
    """Whether every value of `part` is the same in `dtype`."""
    if isinstance(part, list):
        if isinstance(part[0], float | complex):
            return dtype.kind in "fc"
        # Python compares an integer with a float exactly, and a number with a string as unequal.
        is_plain = isinstance(part[0], int) and dtype.kind in "iu"
        return is_plain or bool(np.array(part, dtype).tolist() == part)
    if part.dtype == dtype or part.size == 0:
        return True
    if part.dtype.names is not None and dtype.names is not None:
        return all(_fits(part[name], dtype[name].base) for name in part.dtype.names)
    if part.dtype.kind in _NUMBERS and dtype.kind in _NUMBERS:
        return _numbers_fit(part, dtype)
    if part.dtype.kind != dtype.kind:
        return False
    return part.astype(dtype).astype(part.dtype).tobytes() == part.tobytes()


def _numbers_fit(part: _Array, dtype: np.dtype[Any]) -> bool:
    # NumPy calls the cast of any integer to float64 safe, though only 53 bits are.
    if part.dtype.kind not in "iu" or dtype.kind not in "fc":
        return np.can_cast(part.dtype, dtype)
    cast = part.astype(dtype).real
    is_in_range = int(cast.max()) <= np.iinfo(part.dtype).max
    return is_in_range and np.array_equal(cast.astype(part.dtype), part)
