import json

from samples import NEEDS_12_9, PLAIN


def test_matrix_finds_both_gaps_and_the_fewest_cells(project):
    project.write("k.cu", NEEDS_12_9)
    project.write("plain.cu", PLAIN)
    project.manifest({}, {"name": "p", "sources": ["plain.cu"], "targets": ["sm_90a"], "min_cuda": "12.4"})
    project.write("pyproject.toml", '[tool.kbuild.matrix]\n"13.0" = ["sm_100a"]')
    result = project.json("matrix", "--strict", status=1)
    assert [entry["name"] for entry in result["unbuilt"]] == ["p_sm_90a"]
    assert {"arch": "sm_100a", "cuda": "12.8", "entries": 0, "in_ci": False} in result["cells"]
    proposal = [{"arch": "sm_90a", "cuda": "12.4"}, {"arch": "sm_100a", "cuda": "12.9"}]
    assert json.loads(project.run("matrix", "--format=github").stdout) == {"include": proposal}
    assert project.json("matrix", "--cell=sm_90a:12.4")["proposal"] == proposal[1:]
    project.run("matrix", "--strict", "--cell=sm_90a:12.4,sm_100a:12.9,sm_100a:13.0")


def test_matrix_proposes_only_cells_on_which_the_whole_library_builds(project):
    project.write("old.cu", "#include <texture_fetch_functions.h>\n" + PLAIN)
    project.write("k.cu", PLAIN)
    project.manifest({}, {"name": "old", "sources": ["old.cu"], "max_cuda": "12.9"})
    cells = json.loads(project.run("matrix", "--format=github", "--all-cells").stdout)["include"]
    assert [cell["cuda"] for cell in cells] == ["12.8", "12.9"]
