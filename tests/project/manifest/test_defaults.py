"""Tests the keys that may stand once at the top of a manifest, and the edits that keep them right."""

import json
import subprocess

import pytest
import tomli
from samples import NEEDS_12_9, PLAIN

from kbuild.cuda import releases
from kbuild.project.manifest import edit
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.load import load, parse

TOP = 'schema = "kbuild/1"\ntargets = ["sm_100a"]\nmin_cuda = "12.8"\n'
REMOVED = "#include <texture_fetch_functions.h>\n"


def kernel(name, rest=""):
    return f'\n[[kernels]]\nname = "{name}"\nsources = ["{name}.cu"]\n{rest}'


def declared(project):
    entries = load(str(project.root / "kbuild.toml")).entries
    return {entry.name: (str(entry.floor), entry.ceiling and str(entry.ceiling)) for entry in entries}


def test_a_kernel_takes_what_it_does_not_say_itself(project):
    own = 'targets = ["sm_90"]\nmax_cuda = {}\nlinked_into = []\n'
    project.write("kbuild.toml", f'{TOP}max_cuda = "12.9"\nlinked_into = ["x"]\n{kernel("a")}{kernel("b", own)}')
    assert declared(project) == {"a_sm_100a": ("12.8", "12.9"), "b_sm_90": ("12.8", None)}
    assert [entry.linked_into for entry in load(str(project.root / "kbuild.toml")).entries] == [("x",), ()]


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ('min_cuda = "12.8"', 'kbuild.toml:4:1: "targets" is missing'),
        ('targets = ["sm_90"]\nmin_cuda = { sm_90 = "12.0", sm_91 = "12.0" }', "min_cuda names sm_91"),
        ('targets = ["sm_90", "sm_80"]\nmin_cuda = { sm_90 = "12.0" }', "kbuild.toml:3:12: min_cuda has no value"),
    ],
)
def test_a_declaration_that_is_missing_or_mistyped_is_an_error(project, top, message):
    project.write("kbuild.toml", f'schema = "kbuild/1"\n{top}\n{kernel("a")}')
    assert message in project.run("check", status=2).stderr


def test_fix_raises_the_shared_floor_only_if_every_kernel_needs_it(project):
    project.write("a.cu", NEEDS_12_9)
    for text, floor_of_b, count in ((PLAIN, "12.8", 2), (NEEDS_12_9, "12.9", 1)):
        project.write("b.cu", text)
        project.write("kbuild.toml", TOP + kernel("a") + kernel("b"))
        project.run("check", "--fix")
        assert declared(project) == {"a_sm_100a": ("12.9", None), "b_sm_100a": (floor_of_b, None)}
        assert project.read("kbuild.toml").count(b"min_cuda") == count


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("m.toml", TOP + kernel("a", '# sm_100a: max_cuda is 12.9: why\nmax_cuda = "12.9"\n'), TOP + kernel("a")),
        ("m.toml", f'{TOP}max_cuda = "12.9"\n{kernel("a")}', TOP + kernel("a")),
        ("m.toml", TOP + kernel("a", 'max_cuda.sm_100a = "12.9"\n'), TOP + kernel("a")),
        (
            "m.toml",
            TOP + 'kernels = [\n  { name = "a", sources = ["a.cu"], max_cuda = "12.9" },\n]\n',
            TOP + 'kernels = [\n  { name = "a", sources = ["a.cu"] },\n]\n',
        ),
        (
            "m.json",
            '{"schema": "kbuild/1", "targets": ["sm_100a"], "min_cuda": "12.8", "kernels": [{\n'
            '  "max_cuda": {\n    "sm_100a": "12.9"\n  },\n  "name": "a", "sources": ["a.cu"]}]}\n',
            None,
        ),
    ],
)
def test_a_ceiling_is_removed_in_any_layout_and_the_diff_applies(project, monkeypatch, newline, name, before, after):
    monkeypatch.chdir(project.root)
    path = project.write(name, before.replace("\n", newline))
    planned = edit.plan(load(str(path)), {}, ceilings={"a_sm_100a": releases.known()[-1]})
    assert parse(Document(str(path), planned.text.encode())).entries[0].ceiling is None
    assert after is None or planned.text == after.replace("\n", newline)
    subprocess.run(["git", "apply", "-"], input=planned.diff().encode(), check=True)
    assert path.read_bytes().decode() == planned.text


def test_a_ceiling_is_noted_when_its_cause_goes_and_lifted_once_a_compiler_agrees(project, toolkit):
    project.write("a.cu", REMOVED + PLAIN)
    project.write("b.cu", REMOVED + PLAIN)
    project.run("init", "--arch=sm_100a")
    project.write("a.cu", PLAIN)
    assert project.codes() == [], "b.cu shares the ceiling, and still calls for it"
    project.write("b.cu", "int broken = ;")
    project.run("verify", "--lock", f"--cuda={toolkit.release}", status=None)
    assert "unneeded-ceiling" not in project.codes(), "the compiler disagrees"
    (project.root / "kbuild.lock").unlink()
    project.write("b.cu", PLAIN)
    assert project.codes("--fix", status=0) == ["unneeded-ceiling"] * 2
    project.run("verify", "--lock", f"--cuda={toolkit.release}")
    assert project.codes("--fix", status=0) == []
    assert b"max_cuda" not in project.read("kbuild.toml")


def test_init_gives_like_sources_a_line_each_and_update_keeps_that_form(project):
    def configure(names, arch):
        commands = [
            {"directory": str(project.root), "file": f"{name}.cu", "command": f"nvcc -arch={arch} -c {name}.cu"}
            for name in names
        ]
        project.write("compile_commands.json", json.dumps(commands))
        for name in names:
            project.write(f"{name}.cu", f"__global__ void {name}() {{}}")

    configure("abcdef", "sm_80")
    assert project.run("init").stdout.endswith("kbuild.toml: builds on CUDA 11.8 and newer.\n")
    line_count = project.read("kbuild.toml").count(b"\n")
    assert line_count < 6 + 10
    project.run("init", "--check")
    configure("bcdeg", "sm_100a")
    project.run("init", "--update")
    data = tomli.loads(project.read("kbuild.toml").decode())
    assert (data["targets"], data["min_cuda"]) == (["sm_100a"], "12.8")
    assert [set(table) for table in data["kernels"]] == [{"name", "sources", "recorded"}] * 5
    assert project.read("kbuild.toml").count(b"\n") == line_count - 1
    project.run("init", "--check")
