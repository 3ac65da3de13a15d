"""Arrow's arrays. `pa.array` would import pandas, which takes longer than a small study."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa


def _bitmap(valid: np.ndarray) -> pa.Buffer | None:
    return None if valid.all() else pa.py_buffer(np.packbits(valid, bitorder="little"))


def number_array(values: np.ndarray, valid: np.ndarray) -> pa.Array:
    kind = pa.from_numpy_dtype(values.dtype)
    return pa.Array.from_buffers(kind, len(values), [_bitmap(valid), pa.py_buffer(values)])


def text_array(texts: Sequence[str | None]) -> pa.Array:
    encoded = [(text or "").encode() for text in texts]
    ends = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    valid = _bitmap(np.array([text is not None for text in texts]))
    buffers = [valid, pa.py_buffer(ends), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def array_of(values: Sequence[Any]) -> pa.Array:
    """Return what `pa.array` would."""
    kinds = {type(value) for value in values if value is not None}
    if kinds == {str}:
        return text_array(values)
    if not (kinds and kinds <= {int, float}):
        return pa.array(values)
    numbers = np.array([0 if value is None else value for value in values])
    return number_array(numbers, np.array([value is not None for value in values]))
