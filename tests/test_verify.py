import pytest
from samples import NEEDS_12_9, PLAIN, kernel

OPAQUE = "#include <type_traits>\nstruct Big { int x[8]; };"


def trials(result):
    return {trial["cuda"]: trial["status"] for trial in result["entries"][0]["trials"]}


def codes(result):
    return [(found["code"], found["severity"]) for found in result["diagnostics"]]


@pytest.fixture
def project(project, toolkit):
    project.write("k.cu", NEEDS_12_9)
    project.manifest()
    return project


@pytest.fixture
def old_releases(release):
    return [release(name, nvcc=True) for name in ("12.8", "12.9")]


@pytest.mark.usefixtures("old_releases")
def test_a_wrong_floor_is_proved_found_fixed_and_remembered(project, toolkit):
    result = project.json("verify", status=1)
    assert trials(result) == {"12.8": "fails", str(toolkit.release): "builds"}
    assert codes(result) == [("floor-too-low", "error")]
    assert all(trial["cached"] for trial in project.json("verify")["entries"][0]["trials"])
    assert project.json("verify", "--find")["entries"][0]["proved_floor"] == "12.9"
    project.run("verify", "--fix")
    assert b'"min_cuda": "12.9"' in project.read("build.json")


@pytest.mark.usefixtures("old_releases")
def test_a_disagreement_with_the_static_verdict_is_reported(project):
    project.write("k.cu", "__global__ void k() { undeclared(); }")
    assert codes(project.json("verify", status=1)) == [("fails-to-build", "error"), ("static-disagreement", "warning")]


def test_a_missing_toolkit_is_never_a_pass(project, tmp_path):
    project.write("k.cu", PLAIN)
    result = project.json("verify", status=2, KBUILD_TOOLCHAIN_DIR=tmp_path / "none")
    assert (trials(result)["12.8"], codes(result)) == ("unproved", [("unproved", "warning")])
    project.run("verify", "--allow-unproved", KBUILD_TOOLCHAIN_DIR=tmp_path / "none")


def test_a_host_compiler_that_is_too_new_is_no_wrong_floor(project, old_releases):
    project.write("k.cu", PLAIN)
    new = project.script("bin/g++", 'exec g++ -U__GNUC__ -D__GNUC__=40 -w "$@"')
    result = project.json("verify", "--cuda=12.8", NVCC_CCBIN=new)
    assert trials(result)["12.8"] in ("builds", "unproved")
    assert "error" not in dict(codes(result)).values()
    assert "too new" in project.run("compile", "--cuda=12.8", status=1, NVCC_CCBIN=new).stdout


@pytest.mark.parametrize(
    ("trait", "code", "status"),
    [("is_class_v", ("floor-too-low", "error"), 1), ("is_union_v", ("possibly-fails", "note"), 2)],
)
def test_one_new_toolkit_settles_a_doubt(trait, code, status, project, toolkit):
    project.write("k.cu", kernel(f"if constexpr (std::{trait}<Big>) wide(p);", OPAQUE))
    assert project.codes() == ["possibly-fails"]
    assert code in codes(project.json("verify", "--nvcc", toolkit.nvcc, status=status))


def test_a_release_without_nvcc_proves_only_the_ptx(project, release):
    if release("12.3").nvcc:
        pytest.fail("this test needs 12.3 without nvcc; remove it from the tests' toolchain folder")
    project.manifest({"targets": ["sm_90a"], "min_cuda": "12.3"})
    project.write("k.cu", PLAIN)
    assert trials(project.json("verify", "--cuda=12.3", status=0)) == {"12.3": "partial"}
    project.write(
        "k.cu",
        kernel('asm volatile("mbarrier.arrive.relaxed.cluster.shared::cta.b64 _, [%0];" :: "r"(n));' + "wide(p);"),
    )
    assert trials(project.json("verify", "--cuda=12.3", status=1)) == {"12.3": "fails"}


def test_installs_are_atomic_shared_and_removable(project, tmp_path):
    home = {"KBUILD_TOOLCHAIN_DIR": tmp_path / "toolchains"}

    def installed():
        return [
            one["cuda"] for one in project.json("toolchain", "list", **home)["toolkits"] if one["origin"] == "kbuild"
        ]

    assert (
        "pip could not install"
        in project.run("toolchain", "install", "11.8", status=2, PIP_NO_INDEX=1, PIP_FIND_LINKS="", **home).stderr
    )
    (tmp_path / "toolchains/.11.8.partial/left/by/a/killed/run").mkdir(parents=True)
    assert installed() == []
    both = [project.start("toolchain", "install", "11.8", **home) for _ in "12"]
    assert sum(process.communicate()[1].count("installing CUDA") for process in both) == 1
    assert (installed(), [process.returncode for process in both]) == (["11.8"], [0, 0])
    project.run("toolchain", "remove", "11.8", **home)
    assert list((tmp_path / "toolchains").iterdir()) == []
    assert "there is no CUDA 12.7" in project.run("toolchain", "install", "12.7", status=2).stderr
