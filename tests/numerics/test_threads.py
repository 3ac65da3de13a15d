import pytest

from simstudy.numerics.threads import one_thread


def test_a_ctrl_c_that_numba_wraps_comes_out_as_itself():
    with pytest.raises(KeyboardInterrupt), one_thread():
        raise SystemError("returned a result with an exception set") from KeyboardInterrupt()


def test_any_other_system_error_stays():
    with pytest.raises(SystemError), one_thread():
        raise SystemError("a real fault")
