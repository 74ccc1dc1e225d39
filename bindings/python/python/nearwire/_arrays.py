"""NumPy's side of an array's header: dtypes to and from their text."""

import functools
import json
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

from ._errors import InvalidData

try:
    import numpy as np
except ImportError as error:
    raise ImportError("Nearwire's arrays need NumPy: pip install numpy", name="numpy") from error

from ._exact_array import exact_array

# Only text of this form reaches NumPy's parser, so no peer can ask for an array of Python objects.
_PLAIN = re.compile(r"[<>|][biufcmMSUV][0-9]{1,9}(\[\w+\])?", re.ASCII)
_RECORD = ("names", "offsets", "titles", "itemsize")


# Only plain dtypes are cached, since a record's dtype can be changed in place.
@functools.lru_cache(maxsize=256)
def _plain_text(dtype: np.dtype[Any]) -> str:
    if not _PLAIN.fullmatch(dtype.str) or np.dtype(dtype.str) != dtype:
        raise TypeError(f"an array of {dtype!r} cannot be sent: its items are not plain bytes")
    return dtype.str


@functools.lru_cache(maxsize=256)
def _plain_dtype(text: str) -> np.dtype[Any]:
    if not _PLAIN.fullmatch(text):
        raise ValueError(text)
    dtype: np.dtype[Any] = np.dtype(text)
    if dtype.itemsize < 0 or dtype.str[1:] != text[1:]:
        raise ValueError(text)
    return dtype


def _encode(dtype: np.dtype[Any]) -> Any:
    if dtype.subdtype is not None:
        return [_encode(dtype.subdtype[0]), dtype.subdtype[1]]
    if dtype.names is None or dtype.fields is None:
        return _plain_text(dtype)
    fields: list[tuple[Any, ...]] = [dtype.fields[name] for name in dtype.names]
    record = {
        "names": dtype.names,
        "formats": [_encode(field[0]) for field in fields],
        "offsets": [field[1] for field in fields],
        "itemsize": dtype.itemsize,
    }
    if any(len(field) > 2 for field in fields):
        record["titles"] = [field[2] if len(field) > 2 else None for field in fields]
    return record


def _decode(value: Any) -> np.dtype[Any]:
    if isinstance(value, str):
        return _plain_dtype(value)
    # NumPy's own checks of sizes can overflow, so they are made here, on Python's integers.
    if isinstance(value, list):
        base = _decode(value[0])
        shape = tuple(map(operator.index, value[1]))
        size = base.itemsize * math.prod(shape)
        dtype: np.dtype[Any] = np.dtype((base, shape))
    else:
        formats = [_decode(field) for field in value["formats"]]
        size = value["itemsize"]
        fields = zip(value["offsets"], formats, strict=True)
        if not all(0 <= offset <= size - field.itemsize for offset, field in fields):
            raise ValueError("a field lies outside its record")
        record: Any = {key: value[key] for key in _RECORD if key in value} | {"formats": formats}
        dtype = np.dtype(record)
    if dtype.itemsize != size:
        raise ValueError("an item is too large")
    return dtype


def examine(array: Any) -> tuple[np.ndarray[Any, Any], bool, tuple[str, int, Sequence[int]]]:
    """The value as an `ndarray`, whether its buffer can be copied as it is, and its description."""
    if type(array) is not np.ndarray:
        array = exact_array(array)
    dtype = array.dtype
    if dtype.char in "?bBhHiIlLqQefdFD" and array.flags.c_contiguous:
        return array, True, (_plain_text(dtype), dtype.itemsize, array.shape)
    return array, False, describe(array.shape, dtype)


def describe(
    shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any
) -> tuple[str, int, list[int]]:
    """The text of a dtype, the size of its items, and the shape."""
    items: np.dtype[Any] = np.dtype(dtype)
    dimensions = shape if isinstance(shape, tuple | Iterable) else [shape]
    lengths = [*map(operator.index, dimensions)]
    if lengths and min(lengths) < 0:
        raise ValueError(f"an array cannot have the shape {tuple(lengths)}")
    # A dtype such as "3f4" is itself an array, whose dimensions are added to the shape.
    while items.shape:
        items, lengths = items.base, [*lengths, *items.shape]
    value = _encode(items)
    text = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    return text, items.itemsize, lengths


def view(
    buffer: Any, offset: int, text: str, item_size: int, shape: list[int]
) -> np.ndarray[Any, Any]:
    try:
        dtype = _decode(json.loads(text) if text.startswith("{") else text)
        if dtype.itemsize != item_size or dtype.hasobject:
            raise ValueError(f"its items do not have {item_size} plain bytes")
        return np.ndarray(shape, dtype, buffer, offset)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise InvalidData(f"NumPy has no array of {shape} and {text[:200]!r}") from error


def view_bytes(buffer: Any) -> np.ndarray[Any, Any]:
    return np.ndarray(len(memoryview(buffer)), np.uint8, buffer)
