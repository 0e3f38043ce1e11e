import contextlib
import ctypes
import struct
import types

import numpy as np
import pytest

from kbuild.cuda import signatures
from kbuild.jit import arrays
from kbuild.jit.packing import Frame, Plan
from kbuild.jit.parameters import Parameter

FLOAT, INT, ADDRESS = (
    Parameter.from_types(4, "f32"),
    Parameter.from_types(4, "u32"),
    Parameter.from_types(8, "u64", "float*"),
)
SIGNED, UNSIGNED, BOOL = (
    Parameter.from_types(4, "u32", "int"),
    Parameter.from_types(4, "u32", "unsigned int"),
    Parameter.from_types(1, "u8", "bool"),
)
HALF, BFLOAT, PAIR = (
    Parameter.from_types(2, "bytes", "__half"),
    Parameter.from_types(2, "bytes", "__nv_bfloat16"),
    Parameter.from_types(8, "bytes"),
)


@pytest.mark.parametrize(
    ("parameter", "values", "expected"),
    [
        (FLOAT, [2, 2.0, np.int32(2), np.float64(2), ctypes.c_double(2)], struct.pack("f", 2)),
        (INT, [-1, -1.0, np.int64(-1), ctypes.c_int(-1), b"\xff" * 4], b"\xff" * 4),
        (ADDRESS, [None, 0, ctypes.c_void_p()], bytes(8)),
        (HALF, [3, 3.0, np.float16(3)], np.float16(3).tobytes()),
        (BFLOAT, [1, 1.00390625], b"\x80\x3f"),
        (BFLOAT, [1.004], b"\x81\x3f"),
        (PAIR, [np.array((1, 2), "f4,f4"), (ctypes.c_float * 2)(1, 2)], struct.pack("ff", 1, 2)),
        (UNSIGNED, [2**32 - 1, np.uint32(2**32 - 1)], b"\xff" * 4),
        (BOOL, [True, 1], b"\1"),
        (Parameter.from_types(4), [np.float32(1.5)], struct.pack("f", 1.5)),
    ],
)
def test_numbers_become_the_parameters_type_on_both_paths(parameter, values, expected):
    for value in values:
        assert parameter.packed(value) == expected
        plan, frame = Plan([parameter], [value]), Frame([parameter])
        if not plan.converters:
            plan.pack_into(frame.memory, 0, *[0] * 10, value)
            assert ctypes.string_at(frame.pointers[0], parameter.size) == expected


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        (INT, 2.5),
        (INT, 1 << 32),
        (INT, 3_000_000_000),
        (SIGNED, 3_000_000_000),
        (SIGNED, np.uint32(3_000_000_000)),
        (UNSIGNED, -1),
        (BOOL, 2),
        (Parameter.from_types(4), 1),
        (Parameter.from_types(4), 1.5),
        (INT, "2"),
        (INT, None),
        (FLOAT, 1e60),
        (ADDRESS, 2.0),
        (ADDRESS, np.zeros(2)),
        (PAIR, 2),
        (PAIR, b"1"),
    ],
)
def test_what_cannot_be_converted_is_refused(parameter, value):
    with pytest.raises(TypeError):
        parameter.packed(value)
    if not (plan := Plan([parameter], [value])).converters:
        with pytest.raises((struct.error, OverflowError)):
            plan.pack_into(Frame([parameter]).memory, 0, *[0] * 10, value)


@pytest.mark.parametrize(
    ("cpp", "typestr", "is_taken"),
    [
        ("float const*", "<f4", True),
        ("float volatile* restrict", "<f8", False),
        ("long*", "<i4", False),
        ("unsigned int*", "<i4", False),
        ("__nv_bfloat16*", "<f2", False),
        ("unsigned char*", "|b1", True),
        ("void*", "<f8", True),
        ("uint4 const*", "<f4", True),
        ("float**", "<u8", True),
        (None, "<f8", True),
    ],
)
def test_an_array_must_hold_what_a_plain_pointer_points_to(cpp, typestr, is_taken):
    array = types.SimpleNamespace(__cuda_array_interface__={"data": (0, False), "shape": (0,), "typestr": typestr})
    ((_, convert),) = Plan([Parameter.from_types(8, "u64", cpp)], [array]).converters
    with contextlib.nullcontext() if is_taken else pytest.raises(TypeError, match="pass its address"):
        assert convert(array, 0, 0) == 0


def test_signatures_of_hand_written_ptx():
    module = b"// .entry no(.param .f32 a)\n.entry k(\n.param .u64 .ptr .align 4 p, /* a, b */ .param .f32 x,\n.param .align 8 .b8 s[16]) {}\n.entry bare {}"
    assert signatures.parse(signatures.from_ptx(module)) == {"k": ["u64", "f32", "bytes"], "bare": []}


def test_a_view_with_gaps_or_a_transposed_one_is_refused():
    array = np.zeros((4, 1, 6), "f4")
    for view in (array, array[1:3], array[:0, :, ::2]):
        arrays.check_layout(view.shape, view.strides, 4)
    with pytest.raises(TypeError, match="transposed"):
        arrays.check_layout(array.T.shape, array.T.strides, 4)
    for view in (array[..., ::2], array[..., :3], array[::-1], np.broadcast_to(array[0], array.shape)):
        with pytest.raises(TypeError, match="not contiguous"):
            arrays.check_layout(view.shape, view.strides, 4)
