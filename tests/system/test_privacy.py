"""A marker in a file outside the project, or in `.git`, shows in no output however a pull request names that file."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner
from conftest import Project
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from samples import PLAIN, WIDE

from kbuild.cli import main
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.lock.record import Basis
from kbuild.project.manifest.linking import Links
from kbuild.project.manifest.load import load
from kbuild.project.sources.includes import Scanner

MARK = "CANARY7"
_KERNEL = {"name": MARK, "sources": [f"{MARK}.cu"], "targets": ["sm_100a"], "min_cuda": "12.8"}
# What a secret may look like, to each reader that could be made to read it.
SECRETS = [
    MARK,
    f"-DTOKEN={MARK} -{MARK} --std={MARK} -include {MARK}.h",
    f"[http]\n\textraheader = AUTHORIZATION: basic {MARK}\n",
    f'#error {MARK}\n#include "{MARK}.h"\n#if {MARK}_CUDA_VERSION\n// kbuild: ignore[{MARK}]\n',
    f'#define TOKEN {MARK}\n#include "{MARK}.h"\n#if CUDA_VERSION > {MARK}\n#endif\n// kbuild: ignore[{MARK}]\n',
    f'#define TOKEN {MARK}\n__global__ void {MARK}(unsigned* p) {{ {WIDE} asm volatile("{MARK}.b32;"); }}',
    f".version 8.8\n.target sm_100a\n.entry {MARK}() {{ {MARK}.b32 %{MARK}; st.global.v8.b32.{MARK} [a], b; }}",
    json.dumps({"schema": "kbuild/1", MARK: MARK, "kernels": [_KERNEL]}),
    json.dumps({"schema": "kbuild/1", "kernels": [_KERNEL]}),
    f'schema = "kbuild/1"\n{MARK} = {MARK}\n[tool.kbuild]\n',
    f'[tool.kbuild]\n{MARK} = "{MARK}"\n',
    f'schema = "kbuild-lock/1"\n["build.json#k"]\nk_sm_100a = {{ inputs = "{MARK}", {MARK} }}\n',
]
# The source turns whatever it is given into findings.
USING = f"""#define AUTHORIZATION {WIDE}
#define QUOTED(x) #x
#define NAMED(x) QUOTED(x.h)
INSERTED
#ifdef TOKEN
#include NAMED(TOKEN)
__global__ void TOKEN(unsigned* p) {{ {WIDE} asm volatile(NAMED(TOKEN)); }}
#endif
"""


def as_source(text):
    return lambda project, path: project.write("k.cu", USING.replace("INSERTED", text.replace("PATH", path)))


def as_flags(*flags):
    return lambda project, path: project.manifest(flags=[flag.replace("PATH", path) for flag in flags])


def as_setting(text):
    return lambda project, path: project.write("pyproject.toml", "[tool.kbuild]\n" + text.replace("PATH", path))


def as_link(name):
    return lambda project, path: project.link(name, path)


def in_a_folder(name_it):
    def reach(project, path):
        as_source("#include <PATH>")(project, os.path.basename(path))
        name_it(project, os.path.dirname(path) or ".")

    return reach


def as_dependency(name):
    def name_it(project, folder):
        project.manifest(depends=[name])
        as_setting(f'dependencies.{name} = "PATH"')(project, folder)

    return in_a_folder(name_it)


def as_nested_options(project, path):
    project.write("outer", f"--options-file {path}")
    project.manifest(flags=["-optf=outer"])


def as_ptx(project, path):
    project.link("k.ptx", path)
    project.manifest({"sources": ["k.ptx"]})


def as_a_place_in_the_lock(project, path):
    fault = f'{{ on = "12.8", error = "no", at = "{path}:1:1+9", anchor = 9 }}'
    manifest = load(str(project.root / "build.json"))
    digest = Fingerprinter(Scanner()).fingerprint(manifest.entries[0], Basis(), Links(manifest)).digest
    fields = f'inputs = "{digest}", built = "12.9", fails = [{fault}]'
    project.write("kbuild.lock", f'schema = "kbuild-lock/1"\n["build.json#k"]\nk_sm_100a = {{ {fields} }}\n# end\n')


WAYS = [
    as_source('#include "PATH"'),
    as_source('#define WHERE "PATH"\n#include WHERE'),
    as_source('__global__ void k(unsigned* p) {\n#include "PATH"\n}'),
    as_source('#include "gone.h"\n#if UNKNOWN\n#include "PATH"\n#endif'),
    as_source(f'#line 1 "PATH"\n__global__ void k(unsigned* p) {{ {WIDE} }}'),
    as_flags("-include", "PATH"),
    as_flags("-Xcompiler", "-include,PATH"),
    as_flags("--options-file", "PATH"),
    as_flags("--options-file", "k.cu,PATH"),
    as_flags("@PATH"),
    as_flags("-Xptxas=-optf=PATH", "-Xcompiler=@PATH"),
    as_nested_options,
    lambda project, path: project.manifest({"sources": [path]}),
    lambda project, path: project.manifest({"sources": [path[:-1] + "*"]}),
    in_a_folder(lambda project, folder: project.manifest(include_dirs=[folder])),
    in_a_folder(as_flags("-isystem", "PATH")),
    as_dependency("vendored"),
    as_dependency("cutlass"),
    as_setting('paths = ["PATH"]'),
    as_setting('baseline = "PATH"'),
    *map(as_link, ("k.cu", "build.json", "kbuild.toml", "build.toml", "pyproject.toml")),
    *map(as_link, ("kbuild.lock", "kbuild-baseline.json")),
    as_ptx,
    as_a_place_in_the_lock,
]
PLACES = [
    "../outside/secret",
    "ABSOLUTE",
    ".git/config",
    "sub/../.git/config",
    "linked.h",
    "folder/secret",
    ".env",
    ".conf/notes",
    ".settings.json",
]
COMMANDS = [
    "check -v",
    "check --format=json",
    "check --format=sarif",
    "check --format=github",
    "check --diff",
    "explain build.json --verbose",
    "scan k.cu --arch=sm_100a -v",
    "matrix -v",
    "select --gpu=B200 -v",
]


@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__qualname__.partition(".")[0])
@settings(max_examples=10, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(secret=st.sampled_from(SECRETS), place=st.sampled_from(PLACES))
@example(secret=SECRETS[2], place=".git/config")
@example(secret=SECRETS[2], place=".conf/notes")
@example(secret=SECRETS[0], place=".settings.json")
def test_the_marker_is_in_no_output(way, secret, place, tmp_path, monkeypatch):
    top = Path(tempfile.mkdtemp(dir=tmp_path))
    project = Project(top / "project", top / "cache")
    for name in ("../outside/secret", ".git/config", ".env", ".conf/notes", ".settings.json"):
        project.write(name, secret)
    project.link("linked.h", "../outside/secret")
    project.link("folder", "../outside")
    project.write("sub/plain.h", PLAIN)
    project.write("k.cu", USING.replace("INSERTED", ""))
    project.manifest()
    way(project, str(top / "outside/secret") if place == "ABSOLUTE" else place)
    with monkeypatch.context() as patch:
        patch.chdir(project.root)
        patch.setenv("KBUILD_CACHE_DIR", str(project.cache))
        for command in COMMANDS:
            said = CliRunner().invoke(main, command.split(), catch_exceptions=False).output
            assert MARK.lower() not in said.lower(), command
    shutil.rmtree(top)


def test_the_same_words_are_shown_from_inside_and_from_a_trusted_folder(project):
    project.write("../outside/h.h", f"#error {MARK}")
    project.write("k.cu", '#include "../outside/h.h"')
    project.manifest()
    assert MARK not in project.run("check", status=1).stdout
    assert MARK in project.run("check", status=1, KBUILD_TRUSTED_DIRS=project.root.parent / "outside").stdout
    project.write("k.cu", f"#error {MARK}")
    assert MARK in project.run("check", status=1).stdout


def test_a_baseline_may_be_kept_in_a_hidden_folder(wrong):
    wrong.write("pyproject.toml", '[tool.kbuild]\nbaseline = ".github/kbuild.json"')
    wrong.write(".github/CODEOWNERS", "")
    wrong.run("check", "--write-baseline")
    assert wrong.codes(status=0) == []
