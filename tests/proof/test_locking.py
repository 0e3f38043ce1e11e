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

    project.write("k.cu", "int an_edit();\n" + DOUBTFUL)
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
        project.write(name, f"int on_{branch}();\n{PLAIN}")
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
    assert "'tried, " in project.run(6, 1, toolkit.nvcc, command=script).stdout


def test_the_examples_ship_with_a_fresh_lock(examples):
    assert bare(examples, "manifests", "--locked", "--strict", status=0)["diagnostics"] == []


@pytest.fixture
def newest(project):
    """Its one entry needs one compile."""
    project.manifest({"min_cuda": NEWEST})
    return lambda *options, **how: project.run("verify", "--lock", f"--cuda={NEWEST}", *options, **how)


def is_fresh(project):
    return bool(project.json("check")["entries"][0]["proved"])


@pytest.mark.whole_prelude
def test_a_proof_rests_on_what_the_compiler_read_and_on_what_could_shadow_it(project, newest, tmp_path):
    (system := tmp_path / "system/boost").mkdir(parents=True)
    (system / "config.hpp").write_text("")
    host = project.script("g++", f'exec g++ -isystem {system.parent} "$@"')
    project.write("pyproject.toml", '[tool.kbuild.dependencies]\nlib = "vendor"\nbase = "base"')
    project.write(
        "vendor/lib/lib.h", "#include <user.h>\n#include <base/base.h>\n#define NAME <base/named.h>\n#include NAME"
    )
    for name in ("include/user.h", "base/base/base.h", "base/base/named.h"):
        project.write(name, f"// {name}")
    project.write("k.cu", f"#include <lib/lib.h>\n#include <boost/config.hpp>\n{PLAIN}")
    project.manifest({"min_cuda": NEWEST}, depends=["lib", "base"], include_dirs=["include"])
    newest(NVCC_CCBIN=host)
    for name in ("include/unrelated.h", "include/debug/mine.h", "base/base/unused.h"):
        project.write(name, "")
    assert bare(project, "--locked", status=0)["diagnostics"] == []
    shadows = (
        "include/debug/debug.h",
        "include/boost/config.hpp",
        "include/base/named.h",
        "cuda_runtime.h",
        "vendor/limits.h",
    )
    for name in ("include/user.h", "base/base/base.h", "base/base/named.h", *shadows):
        other = project.elsewhere(name.replace("/", "-"))
        other.write(name, "int other();")
        assert not is_fresh(other), name


def test_an_absolute_folder_is_like_a_dependency(project, newest, tmp_path):
    (header := tmp_path / "opt/v.h").parent.mkdir()
    header.write_text("")
    project.write("k.cu", f"#include <v.h>\n{PLAIN}")
    project.manifest({"min_cuda": NEWEST}, include_dirs=[str(header.parent)])
    newest()
    assert is_fresh(project.elsewhere("at/another/depth"))
    header.write_text("// an upgrade")
    assert not is_fresh(project)
    shutil.rmtree(header.parent)
    assert is_fresh(project)


def test_a_recorded_failure_stays_in_view_until_a_compiler_clears_it(project, newest):
    project.write("k.cu", DOUBTFUL.replace("is_union_v", "is_class_v"))
    project.manifest()
    project.run("verify", "--lock", status=1)
    project.write("k.cu", PLAIN)
    for _ in range(2):
        (warning, *_) = project.json("check", "--strict", status=1)["diagnostics"]
        assert ("may fail on CUDA 12.8" in warning["message"], "Illegal vector size" in warning["message"]) == (
            True,
            True,
        )
        newest()
    project.run("verify", "--lock")
    assert project.codes("--strict", "--locked", status=0) == []


def test_code_that_only_a_release_without_nvcc_sees_is_unsure(project, release):
    release("12.1", nvcc=True)
    project.manifest({"targets": ["sm_80"], "min_cuda": "11.8"})
    assert "the floor of k_sm_80 is inferred" in project.run("verify", "--lock", status=None).stdout
    assert project.codes("--locked", "--strict", status=0) == []
    project.write("k.cu", f"#if !defined(__CUDA_ARCH__) && CUDART_VERSION < 12000\nint a = renamed;\n#endif\n{PLAIN}")
    project.run("verify", "--lock", status=None)
    assert project.codes("--locked", status=1) == ["possibly-fails", "not-locked"]


def test_what_a_newer_kbuild_wrote_is_left_as_it_is(project, newest):
    project.manifest({"min_cuda": NEWEST}, {"name": "other", "min_cuda": NEWEST})
    newest()
    later = project.read("kbuild.lock").replace(b'built = "', b'host = "gcc", built = "99.0,')
    project.write("kbuild.lock", later)
    newest(".#k")
    assert project.read("kbuild.lock") == later
    project.write("kbuild.lock", later := later.replace(b"lock/1", b"lock/2"))
    assert "upgrade kbuild" in newest(status=2).stderr
    assert (project.read("kbuild.lock"), project.codes(status=0)) == (later, ["damaged-lock"])


def test_of_a_conflict_the_side_that_holds_is_kept(project, newest):
    project.manifest({"min_cuda": NEWEST}, {"name": "other", "min_cuda": NEWEST})
    newest()
    whole = project.read("kbuild.lock")
    theirs = b'=======\nother_sm_100a = { inputs = "00", built = "12.8-13.5" }\n>>>>>>> topic\n\n# end'
    project.write("kbuild.lock", whole.replace(b"other_sm", b"<<<<<<< HEAD\nother_sm").replace(b"\n# end", theirs))
    newest(".#k")
    assert project.read("kbuild.lock") == whole


@pytest.mark.parametrize("options", [["--lock"], []])
def test_a_source_that_is_saved_during_the_run_is_reported(options, project):
    editor = project.script("g++", 'case "$*" in *k.cu*) mkdir once && echo "// saved" >> k.cu; esac\nexec g++ "$@"')
    said = project.run("verify", *options, f"--cuda={NEWEST}", NVCC_CCBIN=editor, status=2).stdout
    assert "k.cu was saved while it was being proved" in said
    assert not is_fresh(project)


@pytest.mark.parametrize("options", [["--cuda=12.0"], ["--locked", "--cuda=12.0"]])
def test_a_run_that_compiles_nothing_does_not_pass(options, project):
    project.run("verify", "--lock")
    project.run("verify", *options, status=2)
    project.run("verify", *options, "--allow-unproved")


def test_conda_is_asked_for_every_release(project, release, tmp_path):
    (home := tmp_path / "toolchains").mkdir()
    conda = project.script("mamba", f'echo "$@" >> {tmp_path}/asked; exit 1')
    release("12.3")
    (home / "12.3").symlink_to(TOOLS / "12.3")
    project.manifest({"targets": ["sm_80"], "min_cuda": "12.3"})
    project.run("verify", "--install", "--cuda=12.3", KBUILD_TOOLCHAIN_DIR=home, MAMBA_EXE=conda)
    assert "cuda-version=12.3" in (tmp_path / "asked").read_text()


@pytest.mark.parametrize(
    ("name", "stays_fresh", "is_certain"),
    [
        ("plain", True, True),
        ("two_sources", True, True),
        ("computed", True, True),
        ("guarded_on_the_host", True, False),
        ("behind_a_dependency", False, None),
        ("never_linked", False, None),
    ],
)
def test_a_lock_of_the_first_method_stays_fresh_unless_it_rested_on_a_fault(name, stays_fresh, is_certain, project):
    shutil.copytree(REPOSITORY / "tests/cases/first-lock", project.root, dirs_exist_ok=True)
    (entry,) = project.json("check", f"kbuild.toml#{name}")["entries"]
    assert (bool(entry["proved"]), entry["certain"] if stays_fresh else None) == (stays_fresh, is_certain)
