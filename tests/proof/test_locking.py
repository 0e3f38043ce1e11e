"""`verify --lock` with real compilers, and what `check` makes of the file without any."""

import shutil
import sys

import pytest
from conftest import REPOSITORY, TOOLS
from samples import NEEDS_12_9, PLAIN, kernel

from kbuild.cuda import releases

NEWEST = str(releases.known()[-1])
FROM_12_9 = [str(release) for release in releases.known() if release >= (12, 9)]
# Reading cannot evaluate the trait.
DOUBTFUL = kernel("if constexpr (std::is_union_v<Big>) wide(p);", "#include <type_traits>\nstruct Big { int x[8]; };")
OVERFLOWS = "__global__ void k(int* p) { __shared__ int s[200000]; s[*p] = 1; __syncthreads(); *p = s[3]; }\n"


@pytest.fixture
def project(project, toolkit, release):
    for name in ("12.8", "12.9", NEWEST):
        release(name, nvcc=True)
    project.write("k.cu", PLAIN)
    project.manifest()
    return project


def compiles(result):
    return sum(not trial["cached"] for entry in result["entries"] for trial in entry["trials"])


def bare(project, *arguments, **options):
    """`check`, where there is no toolkit and no cache."""
    shutil.rmtree(project.root.parent / "bare", ignore_errors=True)
    return project.elsewhere("bare", own_cache=True).json("check", *arguments, PATH="", **options)


def test_a_settled_doubt_stays_settled_and_a_stale_proof_is_one_note(project):
    project.write("k.cu", DOUBTFUL)
    assert project.codes("--strict", status=1) == ["possibly-fails"]
    assert compiles(project.json("verify", "--lock", status=0)) <= 3
    result = bare(project, "--strict", "--locked", status=0)
    (entry,) = result["entries"]
    assert (entry["floor"], entry["certain"], result["diagnostics"]) == ("12.8", True, [])
    assert {"12.8", NEWEST} <= set(entry["proved"]) < set(entry["builds_on"])
    assert "OK" in project.run("explain", "build.json#k").stdout

    project.write("k.cu", "// an edit\n" + DOUBTFUL)
    assert project.codes("--strict", status=0) == ["stale-proof"]
    assert project.codes("--locked", status=1) == ["not-locked"]
    assert project.json("check")["entries"][0]["proved"] == []


def test_a_failure_is_recorded_with_its_place_and_fix_leaves_the_proof_fresh(project):
    project.write("k.cu", NEEDS_12_9)
    project.run("verify", "--lock", status=1)
    written = project.read("kbuild.lock")
    assert b"Illegal vector size" in written
    assert str(project.root).encode() not in written
    (found,) = bare(project, status=1)["diagnostics"]
    assert (found["code"], found["path"], found["line"]) == ("floor-too-low", "k.cu", 2)
    project.run("check", "--fix")
    assert bare(project, "--locked", status=0)["entries"][0]["builds_on"] == FROM_12_9
    assert compiles(project.json("verify", "--lock", status=0)) == 0
    assert project.read("kbuild.lock") == written


def test_what_only_a_compiler_can_see_is_tried_everywhere_and_becomes_an_error(project, release):
    project.write("k.cu", OVERFLOWS)
    project.manifest({"targets": ["sm_107a"], "min_cuda": "13.4"})
    assert project.codes(status=0) == []
    project.run("verify", "--lock", "--install", status=1)
    result = bare(project, status=1)
    assert (result["entries"][0]["builds_on"], result["entries"][0]["proved"]) == ([], ["13.4", "13.5"])
    assert "too much shared data" in result["diagnostics"][0]["message"]


@pytest.mark.parametrize(
    ("name", "is_in_the_tables"), [("cudaLaunchAttributePreferredClusterDimension", True), ("no_such_name", False)]
)
def test_a_name_that_the_host_pass_misses_on_both_sides_is_inferred_from_the_tables(
    project, release, name, is_in_the_tables
):
    for around in ("12.4", "12.6"):
        release(around, nvcc=True)
    project.write("k.cu", f"{PLAIN}\n#ifndef __CUDA_ARCH__\nint attribute() {{ return {name}; }}\n#endif\n")
    project.manifest({"targets": ["sm_90a"], "min_cuda": "12.4"})
    project.run("verify", "--lock", "--cuda=12.4", "--cuda=12.6", "--cuda=12.8", status=1)
    assert ("12.5" in bare(project, status=1)["entries"][0]["builds_on"]) != is_in_the_tables
    if is_in_the_tables:
        project.run("check", "--fix")
        assert bare(project, status=0)["entries"][0]["declared"] == "12.8"


def test_line_endings_do_not_make_a_proof_stale(project):
    project.run("verify", "--lock")
    for name in ("k.cu", "build.json", "kbuild.lock"):
        project.write(name, project.read(name).replace(b"\n", b"\r\n"))
    assert bare(project, "--locked", status=0)["diagnostics"] == []


def test_branches_merge_and_a_conflict_is_mended(project):
    project.write("other.cu", PLAIN)
    project.manifest({}, {"name": "other", "sources": ["other.cu"]})
    project.run("verify", "--lock")
    project.commit()
    project.git("branch", "side")
    for branch, name in (("side", "other.cu"), ("main", "k.cu")):
        project.git("checkout", "-q", branch)
        project.write(name, f"// {branch}\n{PLAIN}")
        assert compiles(project.json("verify", "--lock")) == 2, "only the stale entry"
        project.commit()
    project.git("merge", "--no-edit", "side")
    assert project.codes("--locked", status=0) == []

    whole = project.read("kbuild.lock")
    for damaged in (whole.replace(b"k_sm", b"<<<<<<< ours\nk_sm"), whole[: -len(b"# end\n")]):
        project.write("kbuild.lock", damaged)
        assert project.codes(status=0) == ["damaged-lock"]
        assert compiles(project.json("verify", "--lock", status=0)) == 0
        assert project.read("kbuild.lock") == whole


def test_shards_merge_and_entries_that_are_gone_are_dropped(project):
    project.manifest({}, {"name": "twin"})
    other = project.elsewhere()
    project.run("verify", "--lock", "--shard=1/2")
    other.run("verify", "--lock", "--shard=2/2")
    assert project.codes(status=0) == ["stale-proof"]
    project.run("verify", "--lock", "--merge", other.root / "kbuild.lock", KBUILD_TOOLCHAIN_DIR=project.root / "none")
    assert project.codes("--locked", status=0) == []
    project.run("verify", "--lock", "build.json#twin")
    assert project.read("kbuild.lock").count(b"inputs") == 2
    project.manifest()
    project.run("verify", "--lock")
    assert project.read("kbuild.lock").count(b"inputs") == 1


def test_a_forged_lock_passes_check_and_fails_the_audit(project):
    project.write("k.cu", NEEDS_12_9)
    project.run("verify", "--lock", status=1)
    honest = project.read("kbuild.lock").decode()
    forged = honest[: honest.index(", built")] + f', built = "12.8-{NEWEST}" }}\n\n# end\n'
    project.write("kbuild.lock", forged)
    assert project.codes("--locked", status=0) == []
    result = project.json("verify", "--locked", "--cuda=12.8", status=1)
    assert "lock-disagreement" in [found["code"] for found in result["diagnostics"]]
    assert project.read("kbuild.lock").decode() == forged


def test_a_library_header_is_unproved_until_it_is_installed(project, toolkit, tmp_path):
    (home := tmp_path / "toolchains").mkdir()
    (home / "12.9").symlink_to(TOOLS / "12.9")
    project.write("k.cu", "#include <nvtx3/nvToolsExt.h>\n" + PLAIN)
    result = project.json("verify", "--cuda=12.9", status=2, KBUILD_TOOLCHAIN_DIR=home)
    assert "lacks the headers of nvtx" in result["diagnostics"][0]["message"]
    project.run("verify", "--cuda=12.9", "--install", KBUILD_TOOLCHAIN_DIR=home, PIP_USER=1)


def test_random_edits_and_merges_never_leave_a_wrong_proof_fresh(project, toolkit):
    script = [sys.executable, str(REPOSITORY / "benchmarks/stress_lock.py")]
    assert "'fresh, " in project.run(14, 1, toolkit.nvcc, command=script).stdout


def test_the_examples_ship_with_a_fresh_lock(examples):
    assert bare(examples, "manifests", "--locked", "--strict", status=0)["diagnostics"] == []
