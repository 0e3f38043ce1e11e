"""Tests that a link's proof stands apart from its sources', so that branches merge and nothing is taken on trust."""

import subprocess

import pytest
import tomli

CALLEE = "__device__ int f() { return 1; }\n"
OLD_INPUTS = {"a": "91b35ae58ea2fc17b4e37c94", "b": "a3a840ef9e7f9fadf93db4ea", "c": "87fd677d583444e14160008e"}


def git(project, *arguments):
    subprocess.run(
        ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments], cwd=project.root, check=True
    )


def proved(project):
    return {entry["name"][0] for entry in project.json("check")["entries"] if entry["proved"]}


@pytest.fixture
def lock(project, toolkit):
    """Sets up three sources that are linked under -rdc, and returns the function that renews their lock."""
    for name in "abc":
        project.write(f"{name}.cu", f"__global__ void {name}() {{}}\n" + CALLEE * (name == "a"))
    kernels = ({"name": name, "sources": [f"{name}.cu"]} for name in "abc")
    project.manifest(*kernels, flags=["-rdc=true"], linked_into=["x"], links={"x": []})
    return lambda *options, status=0: project.run(
        "verify", "--lock", f"--cuda={toolkit.release}", *options, status=status
    )


def test_two_edits_merge_and_their_link_is_unproved_until_it_is_tried(project, lock, toolkit):
    lock()
    project.commit()
    git(project, "branch", "other")
    project.write("a.cu", "__global__ void a() {}\n")
    lock()
    project.commit()
    git(project, "checkout", "other")
    project.write("c.cu", "__device__ int f();\n__global__ void c(int* p) { *p = f(); }\n")
    lock()
    assert proved(project) == set("abc")
    project.commit()
    git(project, "merge", "--no-edit", "-")
    assert proved(project) == set()
    assert "Undefined reference" in lock(status=1).stdout
    project.write("b.cu", CALLEE)
    lock()
    assert proved(project) == set("abc")
    project.run("verify", "--locked", f"--cuda={toolkit.release}")
    before = project.read("kbuild.lock")
    lock()
    assert project.read("kbuild.lock") == before


def test_a_link_line_vouches_only_for_the_entries_that_were_linked(project, lock):
    lock()
    project.write("a.cu", "__global__ void a() {}\n")
    lock("a.cu")
    assert proved(project) == {"a"}


def test_a_lock_whose_lines_each_cover_the_link_is_migrated_without_a_compile(project, lock, toolkit):
    # As 63a6a94 wrote it. It holds for whichever release the tests have.
    lines = (
        f'["build.json#{name}"]\n{name}_sm_100a = {{ inputs = "{inputs}", built = "{toolkit.release}", needs = ["*"] }}\n\n'
        for name, inputs in OLD_INPUTS.items()
    )
    project.write("kbuild.lock", f'schema = "kbuild-lock/1"\n\n{"".join(lines)}# end\n')
    assert proved(project) == set("abc")
    assert "up to" not in lock().stderr
    assert tomli.loads(project.read("kbuild.lock").decode())["build.json#b"]["b_sm_100a"]["unlinked"]
    assert proved(project) == set("abc")
