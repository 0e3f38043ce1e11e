"""Every command reuses a unit's findings, and none uses them once they are stale."""

import pytest
from click.testing import CliRunner
from samples import PLAIN, kernel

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
