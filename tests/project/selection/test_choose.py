from samples import PLAIN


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


def test_every_command_selects_alike(project):
    project.write("k.cu", '#if 0\n#include "dead.h"\n#endif\n#define NAME "live.h"\n#include NAME\n' + PLAIN)
    for name in ("dead.h", "live.h"):
        project.write(name, "")
    project.write("other.cu", PLAIN)
    project.manifest({}, {"name": "other", "sources": ["other.cu"]})
    for _ in ("cold", "with a remembered summary"):
        for command in (["select", "--gpu=B200"], ["check"]):
            assert [entry["name"] for entry in project.json(*command, "live.h")["entries"]] == ["k_sm_100a"]
            assert "no entry uses" in project.run(*command, "dead.h", status=2).stderr
        project.run("check")
