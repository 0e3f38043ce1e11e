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
    proposal = [{"arch": "sm_90a", "cuda": "12.4"}, {"arch": "sm_100a", "cuda": "12.8"}]
    assert json.loads(project.run("matrix", "--format=github").stdout) == {"include": proposal}
    assert len(project.json("matrix", "--cell=sm_90a:12.4")["proposal"]) == 2, (
        "the wrong floor's own cell builds nothing"
    )
    project.run("matrix", "--strict", "--cell=sm_90a:12.4,sm_100a:12.8,sm_100a:13.0")
