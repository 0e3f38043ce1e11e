from samples import PLAIN, kernel


def test_scan_needs_no_manifest(project):
    project.write("k.cu", kernel("#if A && B\nWIDE\n#endif", "#include <b.h>"))
    project.write("include/b.h", "#define B 1")
    floors = project.json("scan", "k.cu", "--arch=sm_100a,sm_90a", "-Iinclude", "-DA", status=1)["entries"]
    assert [entry["floor"] for entry in floors] == ["12.9", None]
    assert "builds on CUDA 12.8 and newer" in project.run("scan", ".", "--arch=sm_100a", "-Iinclude").stdout


def test_what_is_wrong_comes_first(wrong):
    wrong.write("a.cu", PLAIN)
    assert wrong.run("scan", ".", "--arch=sm_100a", "--min-cuda=12.8", status=1).stdout.startswith(
        "error[floor-too-low]"
    )
