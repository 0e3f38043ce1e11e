import pytest
from conftest import TOOLS
from samples import NEEDS_12_9, PLAIN, kernel

from kbuild.cuda import targets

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
    assert trials(result) == {"12.8": "fails", "12.9": "builds", str(toolkit.release): "builds"}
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
    result = project.json("verify", "--cuda=12.8", status=2, NVCC_CCBIN=new)
    assert (trials(result), codes(result)) == ({"12.8": "unproved"}, [("unproved", "warning")])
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


@pytest.mark.parametrize(
    ("files", "place"),
    [
        ({"k.cu": PLAIN, "host.cpp": "int fine;\nint broken = undeclared;"}, ("host.cpp", 2)),
        ({"k.cu": PLAIN + "#ifndef __CUDA_ARCH__\nint broken = undeclared;\n#endif"}, ("k.cu", 3)),
    ],
    ids=["a host source", "the host pass"],
)
def test_what_a_library_would_fail_on_fails_the_proof_at_the_line_blamed(files, place, project, toolkit):
    for name, text in files.items():
        project.write(name, text)
    project.manifest({"sources": list(files)})
    project.run("compile", "--emit=so", status=1)
    result = project.json("verify", "--cuda", toolkit.release, status=1)
    found = result["diagnostics"][0]
    assert (trials(result), found["code"], (found["path"], found["line"])) == (
        {str(toolkit.release): "fails"},
        "fails-to-build",
        place,
    )


def test_a_host_source_is_proved_and_leaving_it_out_is_partial(project, toolkit):
    project.write("host.cpp", "int fine;")
    project.manifest({"sources": ["k.cu", "host.cpp"]})
    assert trials(project.json("verify", "--cuda", toolkit.release, status=0)) == {str(toolkit.release): "builds"}
    project.write("host.cpp", "broken")
    result = project.json("verify", "--cuda", toolkit.release, "--device-only", status=0)
    assert (trials(result), codes(result)) == ({str(toolkit.release): "partial"}, [("unproved", "note")])


def test_all_releases_tries_each_that_has_the_target_and_names_the_missing_once(project, toolkit):
    project.write("k.cu", PLAIN)
    project.manifest({}, {"name": "later", "min_cuda": "13.0"})
    only = ("verify", "--all-releases", "--nvcc", toolkit.nvcc)
    expected = dict.fromkeys(map(str, targets.available("sm_100a")), "unproved") | {str(toolkit.release): "builds"}
    assert trials(project.json(*only, status=2)) == expected
    out = project.run(*only, status=2).stdout
    assert (out.count("warning[unproved]"), out.count("not installed")) == (1, 1)


def test_the_floor_that_reading_knows_is_named_though_its_toolkit_is_missing(project, old_releases, tmp_path):
    (tmp_path / "few").mkdir()
    (tmp_path / "few/12.8").symlink_to(TOOLS / "12.8")
    result = project.json("verify", status=1, KBUILD_TOOLCHAIN_DIR=tmp_path / "few")
    assert "declares CUDA 12.8 but needs 12.9" in result["diagnostics"][0]["message"]
