import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from histo_platform.store.arrays import to_arrow, to_numpy


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float16, np.float32])
@pytest.mark.parametrize("length", [0, 1, 21])
def test_arrays_convert_as_pyarrow_converts_them(dtype, length):
    values = np.arange(2 * length).astype(dtype)[::2]
    assert to_arrow(values).equals(pa.array(values))
    assert to_arrow(values, values % 3 == 0).equals(pa.array(values, mask=values % 3 == 0))
    assert np.array_equal(to_numpy(pa.array(values)[1:]), values[1:])


def test_nulls_are_filled_without_importing_pandas():
    script = """
import sys, numpy as np
from histo_platform.store.arrays import to_arrow, to_numpy
values = np.array([5, 6, 7], np.int32)
print(to_numpy(to_arrow(values, values == 6), -1).tolist(), 'pandas' in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"[5, -1, 7] False"
