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
        entry["arch"] for entry in project.json("select", "--gpu", gpu, "--cuda", cuda)["entries"] if entry["selected"]
    ] == [expected]


@pytest.mark.parametrize(
    "flags",
    [
        "-arch=sm_80",
        "-arch=sm_90a",
        "-arch=all-major",
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_80,code=compute_80",
        "-gencode=arch=compute_80,code=[sm_86,compute_80]",
        "-gencode=arch=compute_80,code=sm_80 --compress-mode=size",
    ],
)
def test_it_foretells_the_audit_of_the_real_build(flags, project, release):
    project.write("k.cu", PLAIN)
    command = [release("12.8", nvcc=True).nvcc, *flags.split(), "-c", "k.cu"]
    project.run("init", "--", *command)
    project.run(command=command)
    for gpu, driver in (("8.0", 535), ("8.0", 570), ("9.0", 560), ("9.0", 570), ("12.0", 570)):
        where = [f"--gpu={gpu}", f"--driver={driver}"]
        (built,) = project.json("audit", "k.o", *where)["gpus"]
        used = [entry for entry in project.json("select", "--cuda=12.8", *where)["entries"] if entry["selected"]]
        foretold = [("jit" if "compute" in entry["image"] else "native", entry["oldest_driver"]) for entry in used]
        assert foretold == [(built["status"], built["oldest_driver"])] * (built["status"] != "none"), where


def test_a_target_that_asks_for_ptx(project):
    project.write("k.cu", PLAIN)
    project.manifest({"targets": ["7.5;8.0+PTX", "8.6"], "min_cuda": "12.1"})
    assert "used k_sm_80, once the driver" in project.run("select", "--gpu=H100", "--cuda=12.9").stdout
    assert "needs driver 575" in project.run("select", "--gpu=H100", "--cuda=12.9", "--driver=570").stdout
    assert "    used k_sm_86\n" in project.run("select", "--gpu=L4", "--cuda=12.9").stdout


def test_host_code_needs_no_image(project):
    project.write("k.cu", PLAIN)
    project.write("h.cpp", "int h;")
    host = {"sources": ["h.cpp"], "targets": ["sm_86"]}
    project.manifest({"targets": ["sm_90"]}, {"name": "by_nvcc", **host}, {"name": "by_host", "host": True, **host})
    assert [entry["name"] for entry in project.json("select", "--gpu=H100")["entries"]] == ["k_sm_90"]
