import subprocess
import sys

import pytest
from conftest import REPOSITORY
from samples import PLAIN, WIDE

DISPATCHED = f"""#include <torch/extension.h>
template <class T> __global__ void k(unsigned* p) {{ if constexpr (sizeof(T) == SIZE) {WIDE} }}
void run(torch::Tensor t, unsigned* p) {{
  AT_DISPATCH_FLOATING_TYPES(t.scalar_type(), "run", [&] {{ k<scalar_t><<<1, 1>>>(p); }});
}}
"""
MAPPED = '[tool.kbuild.dependencies]\nvendored = "%s"'


@pytest.mark.parametrize(("size", "floor"), [(8, "12.9"), (2, "12.8")])
def test_torch_is_trusted_where_it_is_absent_and_its_dispatch_instantiates(size, floor, project):
    project.write("k.cu", DISPATCHED.replace("SIZE", str(size)))
    project.manifest(depends=["torch"])
    (entry,) = project.json("check")["entries"]
    assert (entry["floor"], entry["certain"]) == (floor, True)


@pytest.mark.parametrize(
    ("header", "before", "argument", "certain"),
    [
        ("Loops.cuh", "", "[] GPU_LAMBDA(unsigned* p) -> int { ASM return 0; }", False),
        ("Loops.cuh", "__device__ void put(unsigned* p) { ASM }", "[=] GPU_LAMBDA (unsigned* p) { put(p); }", False),
        ("Loops.cuh", "struct F { HOST_DEVICE void operator()(unsigned* p) const { ASM } };", "F()", False),
        ("Reduce.cuh", "struct Ops { __device__ void combine(unsigned* p) const { ASM } };", "Ops{}", False),
        ("Reduce.cuh", "template <int N> struct A { __device__ void f(unsigned* p) { ASM } }; using B = A<1>;", "B()", False),
        ("Reduce.cuh", "struct Unused { __device__ void combine(unsigned* p) const { ASM } };", "0", True),
        ("Resize.h", "struct Ops { __device__ void combine(unsigned* p) const { ASM } };", "Ops{}", True),
    ],
)  # fmt: skip
def test_what_torchs_own_kernels_may_call_is_a_doubt(header, before, argument, certain, project):
    source = f"#include <ATen/native/cuda/{header}>\n{before}\nvoid run() {{ at::native::launch({argument}); }}"
    project.write("k.cu", source.replace("ASM", WIDE))
    project.manifest(depends=["torch"])
    (entry,) = project.json("check")["entries"]
    assert (entry["floor"], entry["certain"]) == ("12.8", certain)


def test_a_header_of_an_undeclared_dependency_says_what_to_declare(project):
    project.write("k.cu", "#include <ATen/ATen.h>\n" + PLAIN)
    project.manifest()
    assert 'add "torch" to depends' in project.run("check").stdout
    project.manifest(depends=["troch"])
    assert "unknown-dependency" in project.codes(status=1)


def test_a_device_library_is_a_doubt_when_absent_and_is_quoted_when_present(project, tmp_path):
    project.write("k.cu", "#include <cutlass/cutlass.h>\n" + PLAIN)
    project.manifest(depends=["cutlass"])
    assert "pip install nvidia-cutlass" in project.run("check").stdout
    project.write("../cutlass/include/cutlass/cutlass.h", "#error its own words")
    assert "its own words" in project.run("check", status=1, CUTLASS_PATH=tmp_path / "cutlass").stdout


def test_a_mapped_library_is_read_and_compiled_against(project, toolkit):
    project.write("k.cu", "#include <vendored/put.cuh>\n__global__ void k(unsigned* p) { put(p); }")
    project.write("third/vendored/put.cuh", f"__device__ void put(unsigned* p) {{ {WIDE} }}")
    project.write("pyproject.toml", MAPPED % "third")
    project.manifest(depends=["vendored"])
    assert project.codes() == ["floor-too-low"]
    assert [project.build("--engine", engine)[0] for engine in ("nvcc", "nvrtc")] == ["compiled", "compiled"]


def test_pybind11_is_found_without_being_imported_and_init_names_it(project, toolkit):
    project.write("k.cu", "#include <pybind11/pybind11.h>\n" + PLAIN + 'PYBIND11_MODULE(m, m) { m.attr("a") = 1; }')
    project.run("init", "--arch=10.0a")
    manifest = project.read("kbuild.toml")
    assert (b'depends = ["pybind11"]' in manifest, b"site-packages" in manifest) == (True, False)
    assert project.build()[0] == "compiled"


def test_the_extra_resolves_beside_torchs_pins():
    """These are the requirements of torch 2.14 that touch ours. Its own wheel is too large to fetch for its metadata."""
    pins = ["cuda-toolkit[cudart,nvrtc]==13.0.3", "cuda-bindings>=13.0.3,<14"]
    command = [sys.executable, "-m", "pip", "install", "--dry-run", "--ignore-installed", f"{REPOSITORY}[cu13]", *pins]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert {"nvidia-cuda-nvcc-13.0", "nvidia-nvvm-13.0"} <= {word.rpartition(".")[0] for word in done.stdout.split()}


def test_no_hint_names_a_package_that_is_not_on_pypi():
    assert not [path for path in (REPOSITORY / "src").rglob("*.py") if "kbuild[" in path.read_text()]


@pytest.mark.parametrize(
    ("flags", "status"),
    [([], 1), (["-U__CUDA_NO_HALF_OPERATORS__"], 0), (["-U__CUDA_NO_HALF_OPERATORS__", "-std=c++17"], 1)],
    ids=["its macros", "its dialect", "the manifest's dialect"],
)
def test_torch_brings_what_cpp_extension_passes(flags, status, project, toolkit, tmp_path):
    project.write("../site/torch/include/ATen/ATen.h", "")
    project.write("../site/torch/utils/cpp_extension.py", "cflags.append('-std=c++20')")
    body = "__global__ void k(__half* p) { static_assert(__cplusplus > 201703L); p[0] = p[1] + p[2]; }"
    project.write("k.cu", f"#include <ATen/ATen.h>\n#include <cuda_fp16.h>\n{body}")
    project.manifest(depends=["torch"], flags=flags)
    project.run("compile", "--engine=nvcc", status=status, PYTHONPATH=tmp_path / "site")
