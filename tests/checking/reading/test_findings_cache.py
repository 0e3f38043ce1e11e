"""Every command reuses a unit's findings, and none uses them once they are stale."""

import pytest
from click.testing import CliRunner
from samples import PLAIN, WIDE, kernel

from kbuild.checking.reading import workers
from kbuild.cli import main


@pytest.fixture
def analysed(project, monkeypatch):
    """Runs a command in this process, and returns the targets that it analysed."""
    project.write("k.cu", '#include "k.cuh"\n' + f"// {'padding ' * 60_000}\n")
    project.write("k.cuh", kernel("wide(p);"))
    project.manifest({"targets": ["sm_100a", "sm_103a"], "min_cuda": "12.9"})
    monkeypatch.chdir(project.root)
    monkeypatch.setenv("KBUILD_CACHE_DIR", str(project.cache))
    seen, analyse = [], workers.analyse
    monkeypatch.setattr(
        workers, "analyse", lambda unit, *rest, **options: seen.append(unit.target) or analyse(unit, *rest, **options)
    )

    def run(*arguments, status=0):
        seen.clear()
        done = CliRunner().invoke(main, arguments, catch_exceptions=False)
        assert done.exit_code == status, done.output
        return sorted(seen)

    return run


def test_any_selector_and_any_command_reuses_a_unit(analysed):
    assert analysed("check", "--arch", "sm_100a") == ["sm_100a"]
    assert analysed("check", "build.json#k_sm_103a") == ["sm_103a"]
    for command in (
        "check --arch sm_100a",
        "check",
        "check k.cuh",
        "explain build.json#k_sm_100a",
        "scan k.cu --arch sm_103a",
    ):
        assert analysed(*command.split()) == [], command


def test_an_edit_seen_through_one_unit_is_not_lost_to_the_others(analysed, project):
    analysed("check")
    project.write("k.cuh", PLAIN)
    assert analysed("check", "--arch", "sm_100a") == ["sm_100a"]
    assert analysed("check", "--arch", "sm_103a") == ["sm_103a"]


def test_fix_acts_only_on_a_witness(project):
    project.write("k.cu", kernel("auto put = [&](bool w) { if (w) wide(p); }; put(n);"))
    project.manifest()
    before = project.read("build.json")
    assert project.codes("--fix", status=0) == ["possibly-fails"]
    assert project.read("build.json") == before


SHARED = f"""#ifdef USE_HIP
int hip;
#endif
#if __CUDA_ARCH__ == 1030
#define BODY
#else
#define BODY
#endif
__device__ inline void put(unsigned* p) {{ BODY {WIDE} }}
"""


@pytest.mark.parametrize(
    ("old", "new", "is_read_again"),
    [
        ("#ifdef", "// A comment.\n\n/* And\nanother. */\n#ifdef", False),
        ("int hip;", "int hip;\n#if 1\n#error no\n#endif", False),
        ("#ifdef USE_HIP", "#ifndef USE_HIP", True),
        ("1030\n#define BODY", "1030\n#define BODY return;", True),
        ("int hip;", "#else\n#error no", True),
        ("int hip;", "#if 1", True),
        ("__device__", "// kbuild: ignore\n__device__", True),
        ("__device__", "  __device__", True),
    ],
)
def test_findings_outlive_only_an_edit_that_no_unit_sees(analysed, project, old, new, is_read_again):
    project.write("k.cuh", SHARED)
    for name in "abc":
        project.write(f"{name}.cu", '#include "k.cuh"\n__global__ void k(unsigned* p) { put(p); }')
    project.manifest(*({"name": name, "sources": [f"{name}.cu"], "targets": ["sm_100a", "sm_103a"]} for name in "abc"))
    # One target after the other, so that the branches which each enters add up.
    for arch in ("sm_100a", "sm_103a"):
        analysed("check", "--arch", arch, status=1)
    project.write("k.cuh", SHARED.replace(old, new))
    assert bool(analysed("check", status=1)) == is_read_again
    project.write("a.cu", project.read("a.cu") + b"\n")
    assert project.json("check") == project.json("check", KBUILD_CACHE_DIR=project.root.parent / "another")
