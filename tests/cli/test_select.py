import pytest
from samples import PLAIN


@pytest.mark.parametrize(
    ("gpu", "cuda", "expected"),
    [
        ("B200", "13.0", "sm_100a"),
        ("B300", "13.0", "sm_100f"),
        ("B300", "12.8", "sm_100"),
        ("RTX 4090", "13.0", "sm_86"),
        ("A100", "13.0", "sm_80"),
        ("H100", "13.0", None),
    ],
)
def test_select(gpu, cuda, expected, project):
    project.write("k.cu", PLAIN)
    floors = {"sm_80": "11.8", "sm_86": "11.8", "sm_100": "12.8", "sm_100f": "12.9", "sm_100a": "12.8"}
    project.manifest({"targets": list(floors), "min_cuda": floors})
    entries = project.json("select", "--gpu", gpu, "--cuda", cuda, status=0)["entries"]
    assert [entry["arch"] for entry in entries if not entry["reason"]] == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("gpu", "cuda", "expected"),
    [
        ("NVIDIA GeForce RTX 4090", "13.0", "sm_80"),
        ("Thor", "12.9", "sm_101a"),
        ("Thor", "13.0", "sm_110a"),
        ("10.1", "13.0", "sm_110a"),
    ],
)
def test_tegra(gpu, cuda, expected, project):
    project.write("k.cu", PLAIN)
    floors = {"sm_80": "11.8", "sm_87": "11.8", "sm_101a": "12.8", "sm_110a": "13.0"}
    project.manifest({"targets": list(floors), "min_cuda": floors})
    assert [
        one["arch"] for one in project.json("select", "--gpu", gpu, "--cuda", cuda)["entries"] if one["selected"]
    ] == [expected]
