import hashlib
import json
import re

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from samples import NEEDS_12_9, PLAIN, cake

from kbuild.cuda import releases
from kbuild.project.manifest import edit, toml, validate
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.load import load, parse

LENIENT = '[tool.kbuild.rules]\nloader-rejects = "off"'
TOML = 'schema = "kbuild/1"\n\n[[kernels]]\nname = "k"\nsources = ["k.cu"]\ntargets = ["sm_100a"]\nmin_cuda = "12.8"  # why\n'


@pytest.mark.parametrize(
    ("manifest", "code"),
    [
        (cake({"name": "a"}, {"name": "a"}), "duplicate-name"),
        (cake().replace('"arch":', '"arch": "sm_90a", "arch":'), "duplicate-key"),
        (cake({"sources": ["k.cu", "gone.cu"]}), "missing-source"),
        (cake({"sources": ["a.cu"]}, {"sources": ["b.cu"]}, {"sources": ["c.cu"]}), "missing-source"),
        (cake({"sha256": {"k.cu": "0" * 64}}), "digest-mismatch"),
        (cake({"gencode": "-gencode=arch=compute_90a,code=sm_90a"}), "gencode-mismatch"),
        (cake({"arch": "sm_99"}), "unknown-target"),
        (cake({"min_cuda": "12.7"}), "unknown-release"),
        (cake().replace('"12.8"', "12.10"), "unknown-release"),
        (cake({"min_cuda": "14.0"}), "release-beyond-tables"),
        (cake(requires={"cuda_toolkit": {"min": "12.1"}}), "toolkit-min-mismatch"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_structural_findings(manifest, code, project):
    project.write("k.cu", PLAIN)
    project.write("build.json", manifest)
    project.write("pyproject.toml", LENIENT)
    assert project.codes(status=int(code != "release-beyond-tables")) == [code]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("build.json", cake()[:-40], r"build.json:\d+:\d+: not valid JSON"),
        ("build.json", cake({"sources": "k.cu"}), r"build.json:\d+:\d+: libraries\[0\].sources must be a list"),
        ("build.json", cake().replace("build/1", "build/2"), "upgrade kbuild"),
        ("build.json", '{"min_cuda": ' + "[" * 100_000, "nested deeper|not valid JSON"),
        (
            "kbuild.toml",
            TOML.replace("targets", "target"),
            r"kbuild.toml:6:\d+: unknown key 'target'.*did you mean targets",
        ),
        ("kbuild.toml", TOML.replace('"12.8"', '{ sm_90a = "12.8" }'), "kbuild.toml:7:.*not among the targets"),
        ("kbuild.toml", TOML.replace('"k"', "k"), "kbuild.toml:4:8: not valid TOML"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_an_unreadable_manifest_gets_a_line_and_a_cause(name, content, message, project):
    project.write(name, content)
    assert re.search(message, project.run("check", status=2).stderr)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("build.json", cake().encode("utf-8-sig")),
        ("build.json", cake().replace("\n", "\r\n").replace("  ", "\t").encode("utf-16")),
        ("build.json", cake().encode("utf-16-be")),
        ("build.json", ("// caf\xe9\n" + cake().replace('"k.cu"', '"k.cu", /* , ] */')).encode("latin-1")),
        ("build.json", cake({"arch": "SM_100A"}).encode()),
        ("kbuild.toml", TOML.replace("why", "caf\xe9").replace("\n", "\r\n").encode("latin-1")),
        ("kbuild.toml", TOML.replace('"', "'").encode("utf-8-sig")),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_files_as_people_save_them_are_read_and_fixed_in_place(name, content, project):
    project.write("caf\xe9 dir/real.cu", ("// caf\xe9\r\n" + NEEDS_12_9.replace("\n", "\r\n")).encode("latin-1"))
    (project.root / "caf\xe9 dir/k.cu").symlink_to("real.cu")
    path = project.write(f"caf\xe9 dir/{name}", content)
    project.write("pyproject.toml", LENIENT)
    (found,) = project.json("check", status=1)["diagnostics"]
    assert (found["code"], found["path"], found["line"]) == ("floor-too-low", "caf\xe9 dir/k.cu", 3)
    project.run("check", "--fix")
    assert [(a, b) for a, b in zip(content, path.read_bytes(), strict=True) if a != b] == [(ord("8"), ord("9"))]


@pytest.mark.parametrize("value", ['"12.9.1"', "12.9", "13"])
def test_other_spellings_of_a_release(value, project):
    project.write("k.cu", NEEDS_12_9)
    project.write("build.json", cake().replace('"12.8"', value))
    assert project.json("check", status=0)["entries"][0]["declared"] == ("13.0" if value == "13" else "12.9")


def test_fix_raises_floors_and_the_toolkit_minimum_and_never_lowers(project):
    project.write("k.cu", NEEDS_12_9)
    before = cake({}, {"min_cuda": "13.2"}, requires={"cuda_toolkit": {"min": "12.8"}})
    project.write("build.json", before)
    assert project.run("check", "--diff", status=1).stdout.count("+  ") == 2
    assert project.read("build.json").decode() == before
    assert "the next export undoes the fix" in project.run("check", "--fix").stderr
    assert project.read("build.json").decode() == before.replace("12.8", "12.9")


def test_a_floor_that_targets_share_is_raised_only_for_those_that_need_it(project):
    project.write("k.cu", PLAIN)
    project.write("kbuild.toml", TOML.replace('["sm_100a"]', '["sm_100a", "sm_103a"]'))
    project.run("check", "--fix")
    assert b'min_cuda = { sm_100a = "12.8", sm_103a = "12.9" }  # why' in project.read("kbuild.toml")


def test_digests_are_refreshed_only_on_request_and_move_the_closure(project):
    project.write("k.cu", PLAIN)
    project.write("build.json", cake({"sha256": {"k.cu": "0" * 64}, "closure_sha256": "1" * 64}))
    assert project.codes("--fix", status=1) == ["digest-mismatch"]
    project.run("check", "--fix", "--update-digests")
    (library,) = json.loads(project.read("build.json"))["libraries"]
    assert library["sha256"]["k.cu"] == hashlib.sha256(PLAIN.encode()).hexdigest()
    assert library["closure_sha256"] != "1" * 64


KNOWN = st.sampled_from(releases.known())


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(KNOWN, KNOWN, st.text(max_size=12)), min_size=1, max_size=4),
    st.sampled_from([None, 1, "\t", "toml"]),
)
def test_fix_is_idempotent_and_touches_nothing_else(items, layout):
    def written(choose):
        decoy = {"flags": ['"min_cuda": "12.0"', "min_cuda = '12.0' # ]}"]}
        kernels = [
            {
                "name": f"k{n}",
                **decoy,
                "min_cuda": str(choose(old, new)),
                "sources": ["x" + noise.replace("\0", "")],
                "targets": ["sm_90"],
            }
            for n, (old, new, noise) in enumerate(items)
        ]
        manifest = {"schema": "kbuild/1", "kernels": kernels}
        return (
            "\n".join(['schema = "kbuild/1"', *(f"[[kernels]]\n{toml.table(kernel, {})}" for kernel in kernels)])
            if layout == "toml"
            else json.dumps(manifest, indent=layout, ensure_ascii=False)
        )

    def fixed(text):
        manifest = parse(Document("/m.toml" if layout == "toml" else "/m.json", text.encode()))
        return edit.plan(manifest, {f"k{n}_sm_90": new for n, (_, new, _) in enumerate(items)})

    once = fixed(written(lambda old, _: old))
    assert once.text == written(max)
    assert fixed(once.text).changes == 0


JSON = st.recursive(
    st.sampled_from([None, True, 1, 1.5, "", "x", ">=12.8"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["cuda", "flags", "source", "a"]), inner, max_size=2)
    ),
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(["name", "sources", "min_cuda", "nvcc_flags_if", "nvrtc", "sha256", "new"]), JSON)
def test_the_quick_validator_agrees_with_jsonschema(key, value):
    data = json.loads(cake({key: value}))
    assert validate.quick_test("cake-build-1")(data) == jsonschema.Draft202012Validator(
        validate.schema("cake-build-1")
    ).is_valid(data)


DIGEST = {"sha256": {"k.cu": hashlib.sha256(PLAIN.encode()).hexdigest()}}


@pytest.mark.parametrize(
    "content",
    [cake(DIGEST).encode("utf-8-sig"), "// note\n" + cake(DIGEST), cake({**DIGEST, "arch": "SM_100A"}), cake()],
    ids=["a byte-order mark", "a comment", "capitals", "no digest"],
)
def test_what_a_packages_own_loader_cannot_read(content, project):
    project.write("k.cu", PLAIN)
    project.write("build.json", content)
    assert project.codes(status=0) == ["loader-rejects"]


def test_line_endings_are_named_as_the_cause_of_a_mismatch(project):
    project.write("k.cu", PLAIN.replace("\n", "\r\n"))
    project.write("build.json", cake(DIGEST))
    assert "CRLF" in project.run("check", status=1).stdout


def test_a_glob_follows_the_folder(project):
    project.write("src/a.cu", PLAIN)
    project.manifest({"sources": ["src/**/*.cu"]})
    assert project.codes(status=0) == []
    project.write("src/deep/b.cu", NEEDS_12_9)
    assert project.codes(status=1) == ["floor-too-low"]
    project.manifest({"sources": ["none/*.cu"]})
    assert "matches no file" in project.run("check", status=1).stdout


@pytest.mark.parametrize("word", ["all", "all-major"])
def test_all_means_each_releases_own_targets(project, toolkit, word):
    project.write("k.cu", "__global__ void k() {}")
    project.manifest({"targets": [word], "min_cuda": "12.1"})
    assert project.codes("--strict", status=0) == []
    steps = project.run("--dryrun", "-c", f"-arch={word}", "k.cu", command=[str(toolkit.nvcc)]).stderr
    entries = load(str(project.root / "build.json")).entries
    assert {entry.arch for entry in entries if toolkit.release in entry.declared_range} == set(
        re.findall(r"ptxas.* -arch=(\w+)", steps)
    )
    assert str(next(entry for entry in entries if entry.arch == "sm_60").declared_range) == "12.1 to 12.9"
