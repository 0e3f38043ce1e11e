import pytest

from kbuild.cuda import gpus, targets
from kbuild.cuda.releases import Release

NAMES = {
    "NVIDIA H100 80GB HBM3": 90,
    "NVIDIA GH200 480GB": 90,
    "NVIDIA A100-SXM4-80GB": 80,
    "Tesla V100-PCIE-16GB": 70,
    "Tesla T4": 75,
    "NVIDIA TITAN RTX": 75,
    "NVIDIA L40S": 89,
    "NVIDIA B300 SXM6 AC": 103,
    "NVIDIA GeForce RTX 4090 D": 89,
    "NVIDIA GeForce RTX 3060 Laptop GPU": 86,
    "NVIDIA GeForce RTX 2050": 86,
    "NVIDIA GeForce RTX 2060": 75,
    "NVIDIA RTX A2000 12GB": 86,
    "Quadro RTX 4000": 75,
    "NVIDIA RTX 4000 Ada Generation": 89,
    "NVIDIA RTX PRO 6000 Blackwell Server Edition": 120,
    "Orin (nvgpu)": 87,
    "NVIDIA Thor": 110,
    "RTX4090": 89,
    "RTXPRO6000": 120,
    "10.3": 103,
}


def test_names_as_nvidia_smi_prints_them():
    assert {name: gpus.capability(name) for name in NAMES} == NAMES


def test_pytorchs_names_of_generations():
    listed = "Pascal;Ampere+Tegra Rubin"
    assert targets.expand(listed) == ("sm_60", "sm_61", "sm_87", "sm_107")
    assert targets.with_ptx(listed) == {"sm_61", "sm_107"}


@pytest.mark.parametrize(
    ("arch", "gpu", "release", "runs"),
    [
        ("sm_87", 89, (13, 4), False),
        ("sm_72", 75, (12, 9), False),
        ("sm_80", 89, (12, 9), True),
        ("sm_80", 87, (13, 1), False),
        ("sm_80", 87, (13, 2), True),
        ("sm_101a", 110, (12, 9), True),
        ("sm_110a", 101, (13, 0), True),
        ("sm_100f", 101, (12, 9), False),
        ("sm_101", 103, (12, 9), False),
    ],
)
def test_tegra_chips_stand_apart(arch, gpu, release, runs):
    assert (not gpus.obstacle(arch, gpu, Release(*release))) == runs
