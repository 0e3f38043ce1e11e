"""Looks up GPUs by name, and says which cubins run on which GPU. A GPU is its compute capability, such as 90."""

from __future__ import annotations

import itertools
import re

from kbuild.cuda import targets
from kbuild.cuda.releases import Release
from kbuild.errors import SelectionError, did_you_mean

# A compute capability, as in a target's number, and some products that have it.
_PRODUCTS = {
    35: "K20 K40",
    37: "K80",
    60: "P100",
    61: "P4 P40",
    70: "V100 V100S GV100 TITANV",
    72: "Xavier",
    75: "T4 T4G TITANRTX",
    80: "A100 A800 A30",
    86: "A2 A10 A10G A16 A40 A6000",
    87: "Orin",
    89: "L2 L4 L20 L40 L40S",
    90: "H100 H200 H800 H20 GH200",
    100: "B100 B200 GB200",
    103: "B300 GB300",
    110: "Thor",
    121: "GB10",
}
NAMES = {name: number for number, names in _PRODUCTS.items() for name in names.split()}
# How a table names a compute capability.
EXAMPLES = {number: names.split()[0] for number, names in _PRODUCTS.items()}
EXAMPLES |= {86: "A10, RTX 30", 89: "L4, RTX 40", 90: "H100, H200", 100: "B200", 120: "RTX 50"}
# Product lines of graphics cards. The first match wins, because Ada and Turing workstation cards share their numbers.
_PRODUCT_LINES = (
    (r"rtx ?pro ?\d{3,4}", 120),
    (r"rtx ?\d{3,4}\b.*\bada\b", 89),
    (r"rtx ?2050", 86),
    (r"quadro rtx ?\d000|(?:rtx ?20|gtx ?16)[3-8]0|\bt(?:400|550|600|1000|1200|2000)\b", 75),
    (r"rtx ?(?:30[5-9]0|a\d{3,4})", 86),
    (r"rtx ?40[5-9]0", 89),
    (r"rtx ?50[5-9]0", 120),
    (r"gtx ?10[5-8]0", 61),
)
# A cubin for one of these chips runs on no other. Thor was 10.1 until CUDA 13 made it 11.0.
_TEGRA = (32, 53, 62, 72, 87, 88, 101, 110)
_THOR = (101, 110)
# From this release on, Jetson boards also run the cubins of the discrete GPUs below them.
_UNIFIED_FROM = Release(13, 2)


def capability(gpu: str) -> int:
    """Reads a name as nvidia-smi prints it, a part of that such as H100, a target, or a number such as 10.3."""
    if target := targets.parse(targets.normalise(gpu)):
        return target.number
    words = re.findall(r"[a-z0-9]+", gpu.lower())
    for pattern, number in _PRODUCT_LINES:
        if re.search(pattern, " ".join(words)):
            return number
    by_name = {name.lower(): number for name, number in NAMES.items()}
    for word in (*words, *map("".join, itertools.pairwise(words))):
        if word in by_name:
            return by_name[word]
    hint = did_you_mean(gpu.upper(), NAMES) or "; give its compute capability instead, as in 10.7"
    raise SelectionError(f"unknown GPU {gpu!r}{hint}")


def current_capability(number: int) -> int:
    """Returns the compute capability that a current driver reports for a target's number."""
    return _THOR[-1] if number in _THOR else number


def is_tegra(gpu: int) -> bool:
    return gpu in _TEGRA


def needs_arm(gpu: int) -> bool:
    """Tells whether the GPU is only sold on one chip with an Arm processor."""
    return is_tegra(gpu) or gpu == NAMES["GB10"]


def format_capability(number: int) -> str:
    """Formats a compute capability: "10.3" for 103."""
    return f"{number // 10}.{number % 10}"


def obstacle(arch: str, gpu: int, release: Release | None = None) -> str:
    """Returns the reason that a cubin for `arch` does not run on the GPU; empty if it runs.

    `release` is the release that built the cubin. The default is the newest.
    """
    target = targets.parse(arch)
    if target is None:
        return f"{arch} is not a target"
    if target.number == gpu or (target.number in _THOR and gpu in _THOR):
        return ""
    target_capability = format_capability(target.number)
    if target.suffix == "a" or target.number in _TEGRA:
        return f"{arch} runs only on compute capability {target_capability}"
    if target.number // 10 == gpu // 10 and target.number < gpu and gpu not in _THOR:
        needs_newer_release = gpu in _TEGRA and release is not None and release < _UNIFIED_FROM
        return f"{arch} runs on a Tegra chip only from CUDA {_UNIFIED_FROM} on" if needs_newer_release else ""
    family = "its family" if target.suffix else f"{target.number // 10}.x"
    return f"{arch} runs only on compute capability {target_capability} and later ones of {family}"


def preference(arch: str) -> tuple[int, int]:
    """Returns a key that ranks targets. A higher one is more specific to the chip."""
    target = targets.parse(arch)
    return (target.number, ("", "f", "a").index(target.suffix)) if target else (0, 0)
