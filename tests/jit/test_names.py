"""Names, variants and recorded types, from real cubins and with no GPU."""

import pytest
from samples import FOR_THE_JIT

import kbuild
from kbuild.jit import module
from kbuild.jit.parameters import ParameterKind

ASKED = ["ops::tile<2 * 4, half>", "kinds"]


@pytest.fixture(params=["nvcc", "nvrtc"])
def binary(request, project, toolkit, monkeypatch):
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(project.cache))
    project.write("k.cu", FOR_THE_JIT)
    project.manifest({"targets": ["sm_90a"], "min_cuda": "12.0"}, flags=["-DVALUE=2"])
    return lambda **options: kbuild.binary(project.root, target="H100", engine=request.param, **options)


def test_names_are_matched_whole_and_types_are_known(binary):
    built = binary(instantiate=ASKED)
    index = module.index_of(built)
    for name, meant in {
        "scale": "scale",
        "hidden": "hidden(float*)",
        "twice(float *, int)": "twice(float*, int)",
        "ops::tile<7u, float>": "ops::tile<(unsigned int)7, float>(float*)",
        "tile<7>": "ops::tile<(unsigned int)7, float>(float*)",
        "ops::tile<2*4, half>": "ops::tile<(unsigned int)8, __half>(__half*)",
    }.items():
        assert str(index.signature_by_symbol[index.symbol(name)]) == meant
    for name, message in {
        "gemm": "no kernel named gemm, only add, gemm_reference",
        "twice": r"2 kernels named twice; name one of twice\(float\*\), twice",
        "tile": "2 kernels named tile",
        "tile<9>": "pass instantiate",
    }.items():
        with pytest.raises(kbuild.SelectionError, match=message):
            index.symbol(name)
    again = binary(instantiate=ASKED[::-1])
    kinds = [
        parameter.kind
        for parameter in module.parameters_of(again, module.index_of(again), "kinds", [8, 8, 1, 4, 2, 2, 8])
    ]
    assert again.cached
    assert kinds == [
        ParameterKind.POINTER,
        ParameterKind.FLOAT,
        ParameterKind.INTEGER,
        ParameterKind.INTEGER,
        ParameterKind.FLOAT,
        ParameterKind.BFLOAT,
        ParameterKind.STRUCT,
    ]
    assert [parameter.kind for parameter in module.parameters_of(again, index, "scale", [8, 4, 4])][1:] == [
        ParameterKind.FLOAT,
        ParameterKind.INTEGER,
    ]


def test_each_definition_is_a_variant_of_its_own(binary, project):
    project.write("k.cu", "__device__ int pick(int, int b) { return b; }\n__global__ void k(int* p) { *p = VALUE; }")
    plain, same, other = (binary(defines=defines) for defines in ({}, {"VALUE": "pick(1, 2)"}, {"VALUE": 3}))
    assert not (same.cached or other.cached)
    assert plain.cubin == same.cubin != other.cubin
    assert binary(defines={"VALUE": 3}).cached
    with pytest.raises(kbuild.CompileError, match="nothing"):
        binary(instantiate="nothing<1>")
    with pytest.raises(kbuild.SelectionError, match="is not a kernel"):
        binary(instantiate="k; int x")
