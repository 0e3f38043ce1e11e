"""GPUs by name, and which cubins run on which."""

from __future__ import annotations

import re

from kbuild.cuda import targets
from kbuild.errors import SelectionError, did_you_mean

# A compute capability, as in a target's number, and the products that have it.
_PRODUCTS = {
    70: "V100",
    75: "T4 RTX2080",
    80: "A100 A800 A30",
    86: "A10 A10G A16 A40 A6000 RTX3080 RTX3090",
    87: "Orin",
    89: "L4 L20 L40 L40S RTX4080 RTX4090",
    90: "H100 H200 H800 H20 GH200",
    100: "B100 B200 GB200",
    103: "B300 GB300",
    110: "Thor",
    120: "RTX5080 RTX5090 RTXPRO6000",
    121: "GB10",
}
NAMES = {name: number for number, names in _PRODUCTS.items() for name in names.split()}
# Thor under its first name: it is in no family with the chips whose numbers it lies among.
_SET_APART = 101


def capability(gpu: str) -> int:
    """From a product's name, a target or a compute capability such as "10.3"."""
    text = re.sub(r"[\s-]|nvidia|geforce", "", gpu.lower())
    if target := targets.parse(text):
        return target.number
    if number := re.fullmatch(r"([0-9]{1,2})\.([0-9])", text):
        return int(number[1] + number[2])
    for name, found in NAMES.items():
        if name.lower() == text:
            return found
    hint = did_you_mean(gpu.upper(), NAMES) or "; give its compute capability instead, as in 10.7"
    raise SelectionError(f"unknown GPU {gpu!r}{hint}")


def spelled(number: int) -> str:
    return f"{number // 10}.{number % 10}"


def obstacle(arch: str, gpu: int) -> str:
    """Why a cubin for `arch` does not run on this compute capability; empty if it does."""
    target = targets.parse(arch)
    if target is None:
        return f"{arch} is not a target"
    if target.number == gpu:
        return ""
    own = spelled(target.number)
    if target.suffix == "a" or target.number == _SET_APART:
        return f"{arch} runs only on compute capability {own}"
    if target.number // 10 == gpu // 10 and target.number < gpu and gpu != _SET_APART:
        return ""
    kin = "its family" if target.suffix else f"{target.number // 10}.x"
    return f"{arch} runs only on compute capability {own} and later ones of {kin}"


def preference(arch: str) -> tuple[int, int]:
    """Higher is closer to the chip."""
    target = targets.parse(arch)
    return (target.number, ("", "f", "a").index(target.suffix)) if target else (0, 0)
