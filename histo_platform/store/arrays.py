"""Numbers between NumPy and Arrow. PyArrow's own conversions import pandas, which takes 0.2 s."""

import numpy as np
import pyarrow as pa


def to_arrow(values: np.ndarray, is_null: np.ndarray | None = None) -> pa.Array:
    """Make an Arrow array of (n,) numbers."""
    valid = None if is_null is None else pa.py_buffer(np.packbits(~is_null, bitorder="little"))
    buffers = [valid, pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), buffers)


def to_numpy(values: pa.Array, null: int = 0) -> np.ndarray:
    """View an Arrow array of numbers as a read-only NumPy one, with `null` in the gaps."""
    if values.null_count:
        values = values.fill_null(to_arrow(np.array([null]))[0].cast(values.type))
    return np.from_dlpack(values)
