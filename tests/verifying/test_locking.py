"""`verify --lock` with real compilers, and what `check` makes of the file without any."""

import re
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


@pytest.fixture
def few_releases(project):
    project.write("pyproject.toml", f'[tool.kbuild]\nreleases = ["{NEWEST}"]')


def compiles(result):
    return sum(not trial["cached"] for entry in result["entries"] for trial in entry["trials"])


def bare(project, *arguments, **options):
    """`check`, where there is no toolkit and no cache."""
    shutil.rmtree(project.root.parent / "bare", ignore_errors=True)
    return project.elsewhere("bare", own_cache=True).json("check", *arguments, PATH="", **options)


def test_a_settled_doubt_stays_settled_and_a_stale_proof_is_one_note(project):
    project.write("k.cu", DOUBTFUL)
    assert project.codes("--strict", status=1) == ["possibly-fails"]
    project.run("verify", "--lock")
    result = bare(project, "--strict", "--locked", status=0)
    (entry,) = result["entries"]
    assert (entry["floor"], entry["certain"], result["diagnostics"]) == ("12.8", True, [])
    assert entry["proved"] == entry["builds_on"]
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


def test_a_failure_that_reading_cannot_explain_puts_the_untried_releases_beside_it_in_doubt(project, release):
    for around in ("12.4", "12.6"):
        release(around, nvcc=True)
    project.write("k.cu", f"{PLAIN}\n#if !defined(__CUDA_ARCH__) && CUDART_VERSION < 12080\nint a = nope;\n#endif\n")
    project.manifest({"targets": ["sm_90a"], "min_cuda": "12.4"})
    project.run("verify", "--lock", "--cuda=12.4", "--cuda=12.6", "--cuda=12.8", status=1)
    (entry,) = bare(project, status=1)["entries"]
    assert ("12.5" in entry["builds_on"], entry["certain"], entry["proved"]) == (True, False, ["12.4", "12.6", "12.8"])
    project.run("check", "--fix")
    assert bare(project, "--strict", status=0)["entries"][0]["declared"] == "12.8"


@pytest.mark.whole_prelude
def test_every_declared_release_is_tried_and_none_below_the_floor(project, release):
    """Of these releases, only 12.9 has a <cooperative_groups.h> that does not bring in <errno.h>."""
    for name in ("12.6", "13.0"):
        release(name, nvcc=True)
    project.write("k.cu", f"#include <cooperative_groups.h>\n{PLAIN}\nint refused() {{ return EINVAL; }}\n")
    project.manifest({"targets": ["sm_90"], "min_cuda": "12.8", "max_cuda": "13.0", "ignore": ["unneeded-ceiling"]})
    said = project.run("verify", "--lock", status=1).stderr
    assert said.startswith("up to 3 compiles")
    assert re.findall(r"trying 1 on CUDA (\d+\.\d+)", said) == ["12.8", "13.0", "12.9"]
    result = bare(project, status=1)
    assert result["entries"][0]["proved"] == ["12.8", "12.9", "13.0"]
    assert [found["code"] for found in result["diagnostics"]] == ["hole-in-range"]


def test_releases_that_are_not_installed_are_named_unless_fewer_were_asked_for(project, tmp_path):
    (home := tmp_path / "toolchains").mkdir()
    for name in ("12.8", "12.9"):
        (home / name).symlink_to(TOOLS / name)
    said = project.run("verify", "--lock", "--strict", KBUILD_TOOLCHAIN_DIR=home, status=1).stdout
    assert "is untried on CUDA 13.0" in said
    project.write("pyproject.toml", '[tool.kbuild]\nreleases = ["12.9"]')
    (project.root / "kbuild.lock").unlink()
    project.run("verify", "--lock", "--strict")
    assert bare(project, "--locked", status=0)["entries"][0]["proved"] == ["12.8", "12.9"]


def test_a_doubt_that_every_nvcc_has_settled_is_no_warning_and_still_not_certain(project, release):
    for name in ("12.4", "12.6"):
        release(name, nvcc=True)
    project.write("k.cu", DOUBTFUL)
    project.manifest({"targets": ["sm_90"], "min_cuda": "12.4", "max_cuda": "12.6"})
    project.run("verify", "--lock", "--cuda=12.4", status=0)
    assert "may fail on CUDA 12.6:" in bare(project, "--strict", status=1)["diagnostics"][0]["message"]
    project.run("verify", "--lock", "--strict", status=0)
    assert not bare(project, "--strict", status=0)["entries"][0]["certain"]


def test_what_a_stored_lock_inferred_is_untried(project):
    project.run("verify", "--lock", "--cuda=12.8")
    stored = project.read("kbuild.lock").replace(b'"12.8"', b'"12.8", inferred = "12.9", partly = "13.0"')
    project.write("kbuild.lock", stored)
    assert bare(project, "--locked", status=0)["entries"][0]["proved"] == ["12.8"]
    assert compiles(project.json("verify", "--lock", "--cuda=12.9", status=0)) == 1
    assert b"inferred" not in project.read("kbuild.lock")


def test_a_header_that_the_build_has_yet_to_generate_is_unproved(project):
    project.write("k.cu", f'#include "config.h"\n{PLAIN}')
    project.manifest({"min_cuda": NEWEST}, include_dirs=["build"], generated=["build"])
    for _ in range(2):
        assert "configure the build" in project.json("check")["diagnostics"][0]["fix"]
        assert "configure the build" in project.json("verify", "--lock", status=2)["diagnostics"][-1]["message"]
        assert b"inputs" not in project.read("kbuild.lock")
        project.write("build/another.h", "")
    project.write("build/config.h", "")
    project.run("verify", "--lock")


@pytest.mark.usefixtures("few_releases")
def test_line_endings_do_not_make_a_proof_stale(project):
    project.run("verify", "--lock")
    for name in ("k.cu", "build.json", "kbuild.lock"):
        project.write(name, project.read(name).replace(b"\n", b"\r\n"))
    assert bare(project, "--locked", status=0)["diagnostics"] == []


@pytest.mark.usefixtures("few_releases")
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


@pytest.mark.usefixtures("few_releases")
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


@pytest.mark.usefixtures("few_releases")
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


@pytest.mark.usefixtures("few_releases")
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


def test_a_floor_without_nvcc_is_untried_and_the_oldest_nvcc_stands_for_it(project, release):
    for name in ("12.1", "12.2"):
        release(name, nvcc=True)
    project.manifest({"targets": ["sm_80"], "min_cuda": "11.8", "max_cuda": "12.2", "ignore": ["unneeded-ceiling"]})
    project.run("verify", "--lock", "--cuda=12.2")
    assert "CUDA 12.1, the oldest release" in project.json("check", "--locked", status=1)["diagnostics"][0]["message"]
    assert "the floor of k_sm_80 is untried" in project.run("verify", "--lock").stdout
    result = project.json("check", "--locked", "--strict", status=0)
    assert (result["entries"][0]["proved"], result["diagnostics"]) == (["12.1", "12.2"], [])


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
@pytest.mark.usefixtures("few_releases")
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


def test_a_line_with_a_short_digest_opens_and_is_renewed(project, newest):
    line = f'k_sm_100a = {{ inputs = "cb0aa071e7122fa63b44", built = "12.8,{NEWEST}", inferred = "12.9-13.4" }}'
    project.write("kbuild.lock", f'schema = "kbuild-lock/1"\n\n["build.json#k"]\n{line}\n\n# end\n')
    assert project.codes(status=0) == ["stale-proof"]
    newest()
    assert project.codes("--locked", status=0) == []
