import json
import zipfile

import pytest
from binaries import gencodes, kernel, nvcc, statuses, verdicts
from conftest import REPOSITORY, has_hopper
from elftools.elf.elffile import ELFFile

SEEN = json.loads((REPOSITORY / "tests/cases/binaries.json").read_text())


@pytest.mark.parametrize("name", SEEN["cases"])
def test_it_agrees_with_a_real_driver(name, project, release):
    case = SEEN["cases"][name]
    flags = [*gencodes(*case["codes"]), *case["flags"]]
    nvcc(project, release(case["release"], nvcc=True), "k.fatbin", SEEN["source"], *flags)
    gate = ["--gpu", SEEN["gpu"], "--driver", SEEN["driver"]]
    reason = verdicts(project, "k.fatbin", *gate, status=int(not case["runs"]))["9.0"]["reason"]
    assert ("needs driver" in reason) == (case["result"] == "CUDA_ERROR_UNSUPPORTED_PTX_VERSION")


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("sm_86", {"8.6": "native", "8.9": "native"}),
        ("sm_100a", {"10.0": "native"}),
        ("sm_103f", {"10.3": "native", "10.7": "native"}),
        ("compute_100a", {"10.0": "jit"}),
        ("compute_103f", {"10.3": "jit", "10.7": "jit"}),
        ("compute_103", dict.fromkeys(("10.3", "10.7", "12.0", "12.1"), "jit")),
    ],
)
def test_each_kind_of_target(code, expected, project, toolkit):
    nvcc(project, toolkit, "k.fatbin", kernel("k"), *gencodes(code))
    assert statuses(project, "k.fatbin") == expected


def test_no_ptx_on_a_later_gpu(project, release):
    """As FBGEMM's wheel was on a B300."""
    nvcc(project, release("12.9", nvcc=True), "k.so", kernel("k"), *gencodes("sm_80", "sm_90a", "sm_100a"))
    said = " ".join(project.run("audit", "k.so", "--gpu=B300", status=1).stdout.split())
    assert "sm_100a runs only on compute capability 10.0, and there is no PTX" in said
    assert "build for sm_103 too" in said


def test_ptx_that_is_newer_than_the_driver(project, release):
    """As vLLM's wheel was on an H200."""
    nvcc(project, release("12.9", nvcc=True), "k.so", kernel("k"), "-arch=sm_80")
    found = verdicts(project, "k.so", "--gpu=H200", "--driver=570.133.20", status=1)["9.0"]
    assert found["reason"] == "compute_80 needs driver 575, for PTX 8.8, of CUDA 12.9"
    assert found["fix"] == "update the driver to 575, or build for sm_90 too, or build with CUDA 12.8"
    project.run("audit", "k.so", "--driver=12.8", status=1)
    project.run("audit", "k.so", "--driver=12.9")
    project.run("audit", "k.so", "--gpu=A100", "--driver=570")


@pytest.mark.parametrize(
    ("flags", "driver"), [([], 525), (["--compress-mode=speed"], 525), (["--compress-mode=size"], 550)]
)
def test_the_driver_that_compression_needs(flags, driver, project, release):
    nvcc(project, release("12.8", nvcc=True), "k.fatbin", kernel("k"), *gencodes("sm_80"), *flags)
    assert verdicts(project, "k.fatbin")["8.0"]["oldest_driver"] == driver


def test_the_driver_that_the_runtime_needs(project, toolkit, release):
    nvcc(project, release("12.8", nvcc=True), "k.o", kernel("k"), *gencodes("sm_80"))
    runtime = next(path for folder in toolkit.library_dirs for path in folder.glob("libcudart.so.13"))
    project.run("-shared", "k.o", runtime, "-o", "k.so", command=["g++"])
    assert [verdicts(project, name)["8.0"]["oldest_driver"] for name in ("k.o", "k.so")] == [525, 580]


def test_one_narrow_module_in_a_wheel(project, toolkit):
    nvcc(project, toolkit, "narrow.o", kernel("only_hopper"), *gencodes("sm_90a"))
    nvcc(project, toolkit, "k.so", kernel("wide"), *gencodes("sm_80", "sm_90"), "narrow.o")
    with zipfile.ZipFile(project.root / "k.whl", "w", zipfile.ZIP_DEFLATED) as wheel:
        wheel.write(project.root / "k.so", "k/_C.so")
        wheel.writestr("k/__init__.py", "")
    found = verdicts(project, "k.whl", "--gpu=A100", "--gpu=H100", status=1)
    assert [found[gpu]["status"] for gpu in found] == ["partial", "native"]
    assert [(gap["file"], gap["kernels"]) for gap in found["8.0"]["lacking"]] == [
        ("k.whl/k/_C.so", ["only_hopper(int*)"])
    ]
    project.run("audit", "k.whl", "--gpu=A100", "--accept=other*", status=1)
    project.write("pyproject.toml", '[tool.kbuild.audit]\naccept = ["only_*"]')
    project.run("audit", "k.whl", "--gpu=A100")
    project.run("audit", "k.whl", "--gpu=B200", "--accept=*", status=1)


def test_a_folder_of_cubins(project, toolkit):
    project.write("k.cu", kernel("k"))
    project.manifest({"targets": ["sm_90a", "sm_100a"]})
    project.run("compile", "--out=out")
    assert statuses(project, "out") == {"9.0": "native", "10.0": "native"}
    found = project.json("audit", "out", "--kernels")
    assert found["bytes"] == {target: len(project.read(f"out/k_{target}.cubin")) for target in ("sm_90a", "sm_100a")}
    assert "k(int*)" in project.run("audit", "out", "--kernels").stdout


def test_a_device_linked_library_keeps_its_parts_and_they_count(project, toolkit):
    nvcc(project, toolkit, "k.so", kernel("k"), "-rdc=true", *gencodes("sm_90", "compute_90"))
    sizes = project.json("audit", "k.so")["bytes"]
    with open(project.root / "k.so", "rb") as stream:
        stored = ELFFile(stream).get_section_by_name("__nv_relfatbin").data_size
    assert stored - 32 <= sizes["relocatable"] <= stored


def test_a_device_link_of_ptx_alone_is_left_to_the_driver(project, toolkit):
    nvcc(project, toolkit, "k.so", kernel("k"), "-rdc=true", *gencodes("compute_90"))
    found = verdicts(project, "k.so")
    assert (found["9.0"]["status"], found["8.0"]["reason"]) == ("jit", "the oldest target is compute_90")


def test_code_for_the_linker_alone_does_not_run(project, toolkit):
    nvcc(project, toolkit, "k.o", kernel("k"), "-rdc=true", *gencodes("lto_90"))
    assert "yet to be linked" in verdicts(project, "k.o", "--gpu=H100", status=1)["9.0"]["reason"]


def test_this_machine(project, toolkit):
    nvcc(project, toolkit, "k.fatbin", kernel("k"), *gencodes("sm_90"))
    for arguments in (["k.fatbin", "--gpu"], ["--gpu", "k.fatbin"]):
        result = project.run("audit", *arguments, status=None, **({} if has_hopper() else {"CUDA_VISIBLE_DEVICES": ""}))
        assert "runs natively" in result.stdout if has_hopper() else "no NVIDIA GPU" in result.stderr


def wheel(project, name, members, requires=""):
    with zipfile.ZipFile(project.root / name, "w") as made:
        for member in members:
            made.write(project.root / member, f"k/{member}")
        made.writestr("k-1.dist-info/METADATA", f"Name: k\nRequires-Dist: {requires or 'numpy'}\n")


@pytest.mark.parametrize(
    ("requires", "missing"),
    [
        ("", [""]),
        ("nvidia-cuda-runtime-cu12", ["nvidia-cuda-runtime-cu12"]),
        ("nvidia-cuda-runtime>=13", []),
        ("cuda-toolkit[cublas,cudart]==13.0.3; sys_platform == 'linux'", []),
        ("cuda-toolkit[cublas]==13.0.3", [""]),
    ],
)
def test_a_library_that_the_wheel_neither_holds_nor_requires(requires, missing, project, toolkit):
    nvcc(project, toolkit, "k.o", kernel("k"), *gencodes("sm_80"))
    runtime = next(path for folder in toolkit.library_dirs for path in folder.glob("libcudart.so.13"))
    project.run("-shared", "k.o", runtime, "-o", "k.so", command=["g++"])
    wheel(project, "k.whl", ["k.so"], requires)
    assert [
        missing_library["required_instead"] for missing_library in project.json("audit", "k.whl")["missing_libraries"]
    ] == missing
    project.write("libcudart.so.13", runtime.read_bytes())
    wheel(project, "k.whl", ["k.so", "libcudart.so.13"], requires)
    assert project.json("audit", "k.whl")["missing_libraries"] == []


def test_a_library_for_each_release_is_judged_where_it_could_be_loaded(project, toolkit, release):
    nvcc(project, release("12.8", nvcc=True), "k_cuda128.so", kernel("k"), *gencodes("sm_70", "sm_90"))
    nvcc(project, toolkit, "k_cuda135.so", kernel("k"), *gencodes("sm_90", "sm_103", "sm_120"))
    wheel(project, "k.whl", ["k_cuda128.so", "k_cuda135.so"])
    project.run("audit", "k.whl", "--gpu=V100", "--gpu=H100", "--gpu=B300")
    project.run("audit", "k.whl", "--gpu=H100", "--driver=570")
    found = verdicts(project, "k.whl", "--gpu=12.0", status=1)["12.0"]
    assert {name: one["status"] for name, one in found["variants"].items()} == {"cuda128": "none", "cuda135": "native"}


def test_gpus_that_the_processor_rules_out(project, toolkit):
    nvcc(project, toolkit, "k.fatbin", kernel("k"), "-arch=sm_80")
    wheel(project, name := "k-1-py3-none-linux_x86_64.whl", ["k.fatbin"])
    assert "12.1" in verdicts(project, "k.fatbin").keys() - verdicts(project, name).keys()
    assert "Arm" in project.run("audit", name, "--gpu=GB10", status=1).stdout


@pytest.mark.parametrize(
    ("target", "gpu", "good", "bad"), [("sm_87", "Orin", "540.4.0", "540.2.0"), ("sm_37", "K80", "475.14", "535")]
)
def test_the_drivers_of_jetson_and_kepler(target, gpu, good, bad, project):
    version = "8.5" if gpu == "Orin" else "7.4"
    project.write("k.ptx", f".version {version}\n.target {target}\n.visible .entry k() {{ ret; }}\n")
    project.run("audit", "k.ptx", "--gpu", gpu, "--driver", good)
    project.run("audit", "k.ptx", "--gpu", gpu, "--driver", bad, status=1)
