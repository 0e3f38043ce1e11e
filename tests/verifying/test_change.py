"""What an edit costs: a proof outlives layout, and `--since` proves what a change can have affected."""

import pytest

HEADER = "#pragma once\ntemplate <class T> __device__ T twice(T x) { return x + x; }\n"
USER = '#include "shared.h"\n__global__ void user(int* p) { *p = twice(*p); }\n'


def kernels(project, *names, **common):
    listed = ({"name": name, "sources": [f"{name}.cu"], "targets": ["sm_90"], "min_cuda": "13.5"} for name in names)
    project.manifest(*({**kernel, **common} for kernel in listed))


@pytest.fixture
def three(project, toolkit):
    project.write("shared.h", HEADER)
    project.write("idle.cu", '#include "shared.h"\n')
    project.write("user.cu", USER)
    project.write("apart.cu", "__global__ void apart() {}\n")
    kernels(project, "idle", "user", "apart")
    project.commit()
    return project


def since(project, *options, status=0):
    """For each entry that it took, its trials and what was left."""
    entries = project.json("verify", "--since=HEAD", *options, status=status)["entries"]
    return {
        entry["name"].removesuffix("_sm_90"): {
            **{trial["cuda"]: trial["status"] for trial in entry["trials"]},
            **dict.fromkeys(entry["left"], "left"),
        }
        for entry in entries
    }


def test_layout_leaves_a_proof_fresh_and_its_failure_on_todays_line(project, toolkit):
    project.write("shared.h", HEADER)
    project.write("user.cu", USER)
    project.write("bad.cu", '#include "shared.h"\nint x = nope;\n')
    kernels(project, "user", "bad")
    project.run("verify", "--lock", "--cuda=13.5", status=1)
    lock = project.read("kbuild.lock")
    project.write("shared.h", "// why\n\n" + HEADER.replace("template", "    template").replace("}", "} /* done */"))
    project.write("bad.cu", '/* two\nlines */\n#include "shared.h"\n\n  int x = nope;  // here\n')
    project.run("check", "--locked", ".#user")
    assert [(finding["path"], finding["line"]) for finding in project.json("check", status=1)["diagnostics"]] == [
        ("bad.cu", 5)
    ]
    assert "trying" not in project.run("verify", "--lock", "--cuda=13.5", ".#user").stderr
    assert project.read("kbuild.lock") == lock
    project.write("shared.h", HEADER + "// kbuild: ignore\n")
    project.run("check", "--locked", ".#user", status=1)


@pytest.mark.parametrize(
    ("flags", "code", "comment"),
    [(["-Xcompiler=-Wall,-Werror"], "", "/* /* */"), ([], "static_assert(__LINE__ < 3);", "// one\n// two")],
)
def test_layout_counts_where_it_can_break_the_build(project, toolkit, flags, code, comment):
    project.write("k.cu", f"{code}\n__global__ void k() {{}}")
    kernels(project, "k", flags=flags)
    project.run("verify", "--lock", "--cuda=13.5")
    project.commit()
    project.write("k.cu", f"{comment}\n{code}\n__global__ void k() {{}}")
    assert "not-locked" in project.codes("--locked", status=1)
    assert since(project, status=1) == {"k": {"13.5": "fails"}}


def test_it_takes_the_entries_whose_inputs_differ(three):
    three.write("notes.txt", "unrelated")
    three.write("shared.h", f"// only a comment\n{HEADER}")
    assert since(three) == {}
    three.write("shared.h", HEADER.replace("x + x", "x.nope"))
    assert since(three, status=1) == {"idle": {"13.5": "builds"}, "user": {"13.5": "fails"}}
    assert not (three.root / "kbuild.lock").exists()
    (three.root / "shared.h").unlink()
    assert set(since(three, status=1)) == {"idle", "user"}


def test_a_change_of_the_manifest_takes_the_entries_that_it_changes(three):
    three.write("new.cu", "__global__ void added() {}")
    kernels(three, "idle", "user", "apart", "new")
    assert set(since(three)) == {"new"}
    three.write(
        "build.json", three.read("build.json").replace(b'"name": "apart",', b'"name": "apart", "flags": ["-DX"],')
    )
    assert set(since(three)) == {"new", "apart"}


def test_a_new_header_that_shadows_the_toolkits_counts(three):
    kernels(three, "apart", include_dirs=["include"])
    three.commit()
    three.write("include/limits.h", "#error shadowed")
    assert since(three, status=1) == {"apart": {"13.5": "fails"}}


def test_an_unchanged_entry_that_no_longer_links_is_found(three):
    three.write("idle.cu", "__global__ void apart();\nvoid go() { apart<<<1, 1>>>(); }")
    three.commit()
    three.write("apart.cu", "__global__ void renamed() {}\n")
    assert since(three, status=1) == {"apart": {"13.5": "builds"}, "idle": {"13.5": "fails"}}


def test_the_first_trial_is_the_most_telling_and_the_rest_is_named(three, release):
    release("12.8", nvcc=True)
    release("12.9", nvcc=True)
    kernels(three, "idle", "user", "apart", min_cuda="12.8")
    three.commit()
    three.write("shared.h", HEADER.replace("{ return", "{\n#if CUDART_VERSION == 12090\nx.nope();\n#endif\nreturn"))
    found = since(three, "--budget=0", "--jobs=1", status=1)
    assert (found["user"].pop("12.9"), {*found["user"].values(), *found["idle"].values()}) == ("fails", {"left"})
    three.write("apart.cu", "__global__ void apart(int) {}\n")
    text = three.run("verify", "--since=HEAD", "--budget=0", "--jobs=1")
    assert "apart_sm_90 on CUDA 12.8: builds" in text.stderr
    assert "the budget did not reach 4 of the trials" in text.stdout


def test_a_lock_goes_on_where_the_budget_ended(three):
    for count in (1, 2):
        three.run("verify", "--lock", "--cuda=13.5", "--budget=0", "--strict", status=1)
        assert three.read("kbuild.lock").count(b"inputs") == count
    three.run("verify", "--lock", "--cuda=13.5", "--budget=0", "--strict")
    three.run("check", "--locked")


@pytest.mark.parametrize("options", [["--since=HEAD"], ["--lock"], []])
def test_each_edited_file_is_compiled_whatever_the_budget(three, options):
    three.write("idle.cu", '#include "shared.h"\nint fine;\n')
    three.write("apart.cu", "__global__ void apart() { /* a comment makes this the costliest source */ nope(); }\n" * 9)
    entries = three.json("verify", *options, "--budget=0", "--jobs=1", status=1)["entries"]
    statuses = {entry["name"]: trial["status"] for entry in entries for trial in entry["trials"]}
    assert (statuses["idle_sm_90"], statuses["apart_sm_90"]) == ("builds", "fails")


@pytest.mark.parametrize("folder", ["gen", "../outside"])
def test_what_git_cannot_see_is_not_taken_to_be_unchanged(three, folder):
    three.write(".gitignore", "gen\n")
    three.write("apart.cu", '#include "tile.h"\n')
    listed = (
        {"name": name, "sources": [f"{name}.cu"], "targets": ["sm_90"], "min_cuda": "13.5"}
        for name in ("apart", "user")
    )
    three.manifest(*listed, include_dirs=[folder], generated=[folder])
    three.commit()
    assert since(three, status=2)["apart"] == {"13.5": "unproved"}
    three.write(f"{folder}/tile.h", "int broken = nope;\n")
    assert since(three, status=1) == {"apart": {"13.5": "fails"}}


def test_an_unknown_revision_is_an_error(three):
    assert "fetch it first" in three.run("verify", "--since=no-such", status=2).stderr
