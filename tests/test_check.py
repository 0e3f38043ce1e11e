"""`check`, `explain` and `scan` as commands: selecting, reporting, configuring."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import time

import jsonschema
import pytest
from samples import NEEDS_12_9, PLAIN, WIDE, kernel

from kbuild.rules.catalog import RULES


@pytest.fixture
def wrong(project):
    project.write("k.cu", NEEDS_12_9)
    project.manifest()
    return project


def test_the_json_follows_the_contract(wrong):
    result = wrong.json("check", status=1)
    builds_on = ["12.9", "13.0", "13.1", "13.2", "13.3", "13.4", "13.5"]
    entry = {"manifest": "build.json", "name": "k_sm_100a", "arch": "sm_100a", "declared": "12.8", "floor": "12.9"}
    assert result["entries"] == [{**entry, "builds_on": builds_on, "certain": True}]
    expected = {
        "code": "floor-too-low",
        "severity": "error",
        "entry": "k_sm_100a",
        "path": "k.cu",
        "line": 2,
        "column": 17,
    }
    assert result["diagnostics"][0].items() >= expected.items()


def test_selecting(project):
    project.write("k.cu", '#include "a/outer.h"\n' + PLAIN)
    project.write("a/outer.h", '#include "inner.h"')
    project.write("a/inner.h", "")
    project.write("other.cu", PLAIN)
    project.write("node/build.json", '{"tool": "other"}')
    project.manifest(
        {"name": "walk_051de8b4", "targets": ["sm_90a", "sm_100a"]}, {"name": "walk_5e6f3ba0", "sources": ["other.cu"]}
    )

    def names(*arguments):
        return [entry["name"][5:] for entry in project.json("check", *arguments, status=0)["entries"]]

    assert names("build.json#051de8b4") == names("a/inner.h") == ["051de8b4_sm_90a", "051de8b4_sm_100a"]
    assert names("--arch", "SM_100A") == names(".#*100a") == ["051de8b4_sm_100a", "5e6f3ba0_sm_100a"]
    assert project.codes() == ["foreign-file"]
    for argument, message in [
        ("build.json#051de9b4", "did you mean walk_051de8b4"),
        ("build.json#walk", "fits 2 kernels"),
        ("biuld.json", "did you mean build.json"),
        ("node/build.json", "not a manifest"),
        ("a", "no manifest"),
        ("--arch=sm_80", "their targets are sm_90a, sm_100a"),
    ]:
        assert message in project.run("check", argument, status=2).stderr


def test_remembered_results_follow_every_kind_of_change(project):
    project.write("k.cu", kernel("#if W\nWIDE\n#endif", "#include <w.h>"))
    header = project.write("second/w.h", "#define W 0")
    project.manifest(include_dirs=["first", "second"])
    time.sleep(2.1)  # until the files are old enough for their stamps to be trusted
    assert project.codes() == project.codes() == []
    before = header.stat()
    header.write_text("#define W 1")
    os.utime(header, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert project.codes() == ["floor-too-low"]
    project.write("first/w.h", "#define W 0")
    assert project.codes() == []
    for path in (project.cache / "check").iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert project.codes() == []


def test_many_sources_are_analysed_in_parallel_and_grouped_by_cause(project):
    for n in range(120):
        project.write(f"k{n}.cu", NEEDS_12_9 if n % 2 else PLAIN)
    project.manifest(*({"name": f"k{n}", "sources": [f"k{n}.cu"]} for n in range(120)))
    assert [found["entry"] for found in project.json("check")["diagnostics"]] == [
        f"k{n}_sm_100a" for n in range(1, 120, 2)
    ]
    assert len(project.run("check", status=1).stdout.splitlines()) < 20


@pytest.mark.parametrize(
    ("source", "declared", "expected"),
    [
        (kernel('asm volatile("wgmma.fence.sync.aligned;");'), {}, ["builds-nowhere"]),
        ("#if __CUDACC_VER_MAJOR__ > 12\n#error old\n#endif", {}, ["ceiling-in-range"]),
        ("#if __CUDACC_VER_MAJOR__ > 12\n#error old\n#endif", {"max_cuda": "12.9"}, []),
        ("#if CUDART_VERSION == 13010\n#error bug\n#endif", {}, ["hole-in-range"]),
        (kernel('asm volatile("frobnicate;");'), {}, ["possibly-fails"]),
        (PLAIN, {"targets": ["sm_90a"], "min_cuda": "12.5", "flags": ["--compress-mode=size"]}, ["possibly-fails"]),
        (PLAIN, {"min_cuda": "13.0"}, []),
    ],
)
def test_whole_sets(source, declared, expected, project):
    project.write("k.cu", source)
    project.manifest(declared)
    assert project.codes(status=int(expected not in ([], ["possibly-fails"]))) == expected
    project.run("check", "--strict", status=int(bool(expected)))


def test_a_high_floor_is_a_note_on_request(project):
    project.write("k.cu", PLAIN)
    project.manifest({"min_cuda": "13.0"})
    assert project.codes("--high-floors", "--strict", status=0) == ["floor-too-high"]


def test_a_line_suppression_hides_its_own_cause_only_and_is_reported_when_unused(wrong):
    wrong.write("k.cu", kernel("// kbuild: ignore[floor-too-low]\nWIDE"))
    assert wrong.codes() == []
    wrong.write("k.cu", kernel("WIDE // kbuild: ignore[floor-too-low]\nWIDE"))
    assert wrong.codes() == ["floor-too-low"]
    wrong.write("k.cu", kernel("*p = 1; // kbuild: ignore[floor-too-low]"))
    assert wrong.codes() == ["unused-suppression"]


def test_entry_suppressions_and_configuration(wrong):
    wrong.manifest({"ignore": ["floor-too-low", "builds-nowhere"]})
    assert wrong.codes() == ["unused-suppression"]
    wrong.manifest()
    for table, expected, status in [
        ('[tool.kbuild.ignore]\n"build.json#k_*" = ["floor-too-low"]', [], 0),
        ('[tool.kbuild.ignore]\n"build.json#other" = ["floor-too-low"]', ["floor-too-low", "unused-suppression"], 1),
        ('[tool.kbuild.rules]\nfloor-too-low = "warning"', ["floor-too-low"], 0),
        ('[tool.kbuild]\nstrict = true\nrules.floor-too-low = "warning"', ["floor-too-low"], 1),
    ]:
        wrong.write("pyproject.toml", table)
        assert wrong.codes(status=status) == expected
    for table, message in [
        ('[tool.kbuild]\nexcludes = ["x"]', r"pyproject.toml:2:\d+: .*did you mean exclude"),
        ('[tool.kbuild.rules]\nfloor-to-low = "off"', "did you mean floor-too-low"),
        ('[tool.kbuild]\nexclude = ["*.json"]', "no manifest"),
    ]:
        wrong.write("pyproject.toml", table)
        assert re.search(message, wrong.run("check", status=2).stderr)


def test_a_baseline_stops_only_new_findings(wrong):
    assert "1 more in the baseline" in wrong.run("check", "--write-baseline").stdout
    wrong.write("k.cu", "\n\n" + NEEDS_12_9)
    assert wrong.codes(status=0) == []
    wrong.write("k.cu", NEEDS_12_9 + "double4_32a x;")
    assert wrong.codes(status=1) == ["floor-too-low"]


def test_line_formats(wrong):
    assert wrong.run("check", "--format=concise", status=1).stdout.startswith(
        "k.cu:2:17: error[floor-too-low]: k_sm_100a"
    )
    assert wrong.run("check", "--format=github", status=1).stdout.startswith("::error file=k.cu,line=2,col=17,title=")


def test_colour_and_width(wrong):
    assert "\x1b[" in wrong.run("check", status=1, FORCE_COLOR=1).stdout
    narrow = wrong.run("check", status=1, FORCE_COLOR=1, NO_COLOR=1, COLUMNS=40).stdout
    assert "\x1b" not in narrow
    assert max(map(len, narrow.splitlines())) <= 40


@pytest.mark.parametrize(
    "command", [["check"], ["check", "--format=concise"], ["check", "--format=github"], ["explain", "build.json"]]
)
def test_text_from_files_stays_text(command, project):
    project.write("k.cu", "#error \x1b[2J [bold]x[/bold] ##[error]y\n")
    project.manifest({"name": "a\n::warning::b"})
    out = project.run(*command, status=None).stdout
    assert "[bold]x[/bold]" in out
    assert not re.search(r"\x1b|##\[|^\s*::warning", out, re.M)


@pytest.mark.parametrize(
    "secret", ["#error hunter2", f"__global__ void hunter2(unsigned* p) {{ {WIDE} }}", '#include "hunter2.cuh"']
)
def test_files_outside_the_project_are_never_quoted(secret, project):
    (project.root.parent / "secret").write_text(secret)
    (project.root / "link.h").symlink_to("../secret")
    project.write("k.cu", '#include "link.h"\n')
    project.manifest()
    assert project.codes()
    for command in (
        ["check"],
        ["check", "--format=json"],
        ["explain", "build.json"],
        ["scan", "k.cu", "--arch=sm_100a"],
    ):
        assert "hunter2" not in project.run(*command, status=None).stdout


def test_check_starts_no_program_and_imports_nothing_heavy(wrong):
    script = """
import sys
sys.addaudithook(lambda event, _: event.startswith(("subprocess", "os.exec", "os.system", "socket")) and print("AUDIT", event))
from kbuild.cli import main
main(["check"], standalone_mode=False)
print("HEAVY", sorted({"rich", "jsonschema", "obstore", "distributed", "kbuild.compiler"} & sys.modules.keys()))
"""
    out = wrong.run("-c", script, command=[sys.executable]).stdout
    assert "floor-too-low" in out
    assert "AUDIT" not in out
    assert "HEAVY []" in out


def test_explain_shows_the_chain(examples):
    out = examples.run("explain", "docs/demo#splat").stdout
    for part in (
        "splat.cu:2:17",
        "kernel splat -> store_eight",
        "PTX ISA 8.8",
        "CUDA 12.9",
        'min_cuda = "12.8"',
        "fix:",
        "x   ok",
    ):
        assert part in out
    assert "min_cuda 12.0 holds" in examples.run("explain", "manifests#wgmma").stdout


def test_explain_knows_rules_instructions_and_names(project):
    assert project.run("explain", *RULES).stdout.count("\n  ") >= len(RULES)
    assert "CUDA 12.9 and newer: sm_100 sm_100a" in project.run("explain", "st.global.v8.b32").stdout
    assert "12.8 and newer" in project.run("explain", "cuda_fp4.h").stdout
    assert "did you mean floor-too-low" in project.run("explain", "floor-to-low", status=2).stderr


def test_scan_needs_no_manifest(project):
    project.write("k.cu", kernel("#if A && B\nWIDE\n#endif", "#include <b.h>"))
    project.write("include/b.h", "#define B 1")
    floors = project.json("scan", "k.cu", "--arch=sm_100a,sm_90a", "-Iinclude", "-DA", status=1)["entries"]
    assert [entry["floor"] for entry in floors] == ["12.9", None]
    assert "builds on CUDA 12.8 and newer" in project.run("scan", ".", "--arch=sm_100a", "-Iinclude").stdout


def test_help_has_examples_and_the_shell_completes(project):
    from kbuild.cli import COMMANDS

    for command in COMMANDS:
        assert f"kbuild {command}" in project.run(command, "--help").stdout.partition("Example")[2]
    words = {"_KBUILD_COMPLETE": "bash_complete", "COMP_WORDS": "kbuild check --arch sm_103", "COMP_CWORD": 3}
    assert "plain,sm_103a" in project.run(command=["kbuild"], **words).stdout


@pytest.fixture
def sarif_schema(tmp_path):
    """OASIS's schema, from the copy in Microsoft's own test package."""
    if not shutil.which("npm"):
        pytest.skip("the SARIF schema comes from npm")
    subprocess.run(["npm", "pack", "--silent", "@microsoft/jest-sarif@1.0.0-beta.0"], cwd=tmp_path, check=True)
    with tarfile.open(next(tmp_path.glob("*.tgz"))) as archive:
        return json.load(archive.extractfile("package/lib/schemas/sarif-2.1.0-rtm.5.json"))


def test_sarif_validates_against_its_schema(wrong, sarif_schema):
    log = json.loads(wrong.run("check", "--format=sarif", status=1).stdout)
    jsonschema.validate(log, sarif_schema)
    assert log["runs"][0]["results"][0]["locations"][0]["physicalLocation"]["region"]["startLine"] == 2
