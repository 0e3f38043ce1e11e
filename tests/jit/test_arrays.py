import types

import numpy
import pytest
import tvm_ffi

from kbuild.jit import arrays

ON_THE_HOST = numpy.zeros((4, 4), "f4")
WITH_DLPACK = types.SimpleNamespace(
    data_ptr=lambda: ON_THE_HOST.ctypes.data,
    __dlpack__=ON_THE_HOST.__dlpack__,
    __dlpack_device__=ON_THE_HOST.__dlpack_device__,
)


@pytest.mark.parametrize("array", [tvm_ffi.from_dlpack(ON_THE_HOST), WITH_DLPACK], ids=["tvm-ffi", "another"])
def test_data_ptr_does_not_let_a_host_array_through(array):
    with pytest.raises(TypeError, match="on the host"):
        arrays.framework_of(array).address(array, 0, 0)
