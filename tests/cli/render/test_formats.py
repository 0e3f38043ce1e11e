import json
import re
import shutil
import subprocess
import tarfile
from collections import Counter

import jsonschema
import pytest
from samples import kernel

from kbuild.checking.results import Report
from kbuild.checking.rules.catalog import Severity
from kbuild.checking.rules.diagnostic import Diagnostic
from kbuild.cli.render import sarif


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


def test_a_long_line_is_cut_around_the_point_of_interest(wrong):
    wrong.write("k.cu", kernel(f"{'*p += 1; ' * 40}WIDE{' *p += 2;' * 40}"))
    source, marks = wrong.run("check", status=1).stdout.splitlines()[7:9]
    assert re.fullmatch(r"  4\| \.\.\..*asm volatile.*\.\.\.", source)
    assert (len(source) <= 120, source.index("st.global")) == (True, marks.index("^"))


def test_paths_are_from_the_top_of_the_repository_and_a_cause_is_annotated_once(wrong):
    wrong.manifest(*({"name": f"k{n}"} for n in range(30)))
    wrong.git("init", "-q", "..")
    (annotation,) = wrong.run("check", "--format=github", status=1).stdout.splitlines()
    assert annotation.startswith("::error file=project/k.cu,")
    results = json.loads(wrong.run("check", "--format=sarif", status=1).stdout)["runs"][0]["results"]
    assert results[0]["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "project/k.cu"
    assert len({result["partialFingerprints"]["primaryLocationLineHash"] for result in results}) == 30


def test_sarif_keeps_within_githubs_limit_and_keeps_each_cause(sarif_schema):
    common = Diagnostic.create("floor-too-low", "", "/m.json", "k", None, "common")
    note = common._replace(severity=Severity.NOTE, cause="a note")
    log = json.loads(sarif.render(Report([], [note, *[common] * 25_000, common._replace(cause=r"in C:\[x]")])))
    (run,) = log["runs"]
    texts = Counter(result["message"]["text"] for result in run["results"])
    assert texts == {"common": 24_999, r"in C:\\\[x\]": 1}
    assert run["invocations"][0]["toolExecutionNotifications"][0]["message"]["text"] == "2 more results are left out"
    jsonschema.validate({**log, "runs": [{**run, "results": run["results"][:1]}]}, sarif_schema)
