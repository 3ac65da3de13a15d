"""Views of arrays in kernels."""

import numpy as np
from numpy.testing import assert_array_equal

from simstudy.numerics.compiled import kernel
from simstudy.numerics.simd.views import room, view


@kernel
def _views(rows, columns):
    whole = room(2, rows, columns)
    flat = view(whole, 0, (whole.size,))
    for place in range(len(flat)):
        flat[place] = place
    return whole, view(whole, 4, (columns, rows))


def test_a_view_is_a_stretch_of_its_array_in_another_shape():
    whole, part = _views(3, 5)
    assert whole.ctypes.data % 64 == 0
    assert_array_equal(whole, np.arange(30).reshape(2, 3, 5))
    assert_array_equal(part, np.arange(4, 19).reshape(5, 3))
    assert np.shares_memory(whole, part)
