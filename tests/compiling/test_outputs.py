import pytest
from samples import PLAIN

pytestmark = pytest.mark.usefixtures("toolkit")
TUNED = b"// tuned\n.version 8.7\n.target sm_100a\n.address_size 64\n.visible .entry t() { ret; }\n"


@pytest.mark.parametrize("source", [PLAIN, PLAIN + "broken"])
def test_a_source_is_neither_replaced_nor_removed(source, project):
    project.write("k.cu", source)
    project.write("k_sm_100a.ptx", TUNED)
    project.manifest({}, {"name": "tuned", "sources": ["k_sm_100a.ptx"]})
    assert "which is a source" in project.run("compile", "build.json#k", "--emit=ptx", "--out=.", status=1).stdout
    assert project.read("k_sm_100a.ptx") == TUNED


@pytest.mark.parametrize(("emit", "name"), [("cubin", "out/k_sm_100a.cubin"), ("so", "out/aot/k_sm_100a.so")])
def test_a_refusal_leaves_no_older_result(emit, name, project):
    project.write("k.cu", PLAIN)
    project.manifest()
    project.run("compile", "--out=out", "--emit", emit)
    assert (project.root / name).exists()
    project.manifest(flags=["-DA=$(refused)"])
    project.run("compile", "--out=out", "--emit", emit, status=1)
    assert not (project.root / name).exists()


@pytest.mark.parametrize(("first", "second"), [("a.json", "b.json"), ("a/build.json", "b/build.json")])
def test_the_libraries_of_another_manifest_stay(first, second, project):
    for path in (first, second):
        project.write(path.replace("build.json", "k.cu") if "/" in path else "k.cu", 'extern "C" int f() { return 1; }')
        project.manifest({"name": path[0]})
        (project.root / "build.json").rename(project.root / path)
        project.run("compile", path, "--emit=so", "--out=out")
    assert sorted(path.name for path in project.root.glob("out/**/*.so")) == ["a_sm_100a.so", "b_sm_100a.so"]
