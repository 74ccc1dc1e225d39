"""The metadata of named arrays, to and from JSON."""

import json
import sys
from typing import Any

from ._errors import InvalidData


def _plain(value: Any) -> Any:
    """One of NumPy's numbers or booleans as Python's own, which has the same value."""
    numpy = sys.modules.get("numpy")
    is_scalar = numpy is not None and isinstance(value, numpy.generic)
    if is_scalar and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return value.item()
    raise TypeError(f"meta cannot hold a {type(value).__name__}, since JSON has none")


_encode = json.JSONEncoder(
    ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_plain
).encode


def encode(meta: Any) -> str:
    # This comes first because it refuses a value that holds itself, which the search would not.
    text = _encode(meta)
    # The encoder turns a key such as 1 or None into text, so it would arrive as another key.
    unchecked = [meta]
    while unchecked:
        value = unchecked.pop()
        if isinstance(value, dict):
            for key in value:
                if not isinstance(key, str):
                    raise TypeError(f"a key in meta must be a str, and {key!r} is not")
            unchecked.extend(value.values())
        elif isinstance(value, list | tuple):
            unchecked.extend(value)
    return text


def decode(text: str) -> Any:
    try:
        return json.loads(text)
    except (RecursionError, ValueError) as error:
        raise InvalidData(f"the arrays' metadata cannot be read as JSON: {error}") from error
