"""Parses compilation targets such as sm_100a, and says which releases have them."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.cuda.tables import table

# The compute capabilities at which the instruction table, and the tables of names, start.
OLDEST_MEASURED = 70
OLDEST_NAMED = 50
ALL = ("all", "all-major")
# The names that TORCH_CUDA_ARCH_LIST takes, and what PyTorch builds for each.
_GENERATIONS = {
    "kepler": "3.5+ptx",
    "kepler+tesla": "3.7",
    "maxwell": "5.0 5.2+ptx",
    "maxwell+tegra": "5.3",
    "pascal": "6.0 6.1+ptx",
    "volta": "7.0+ptx",
    "volta+tegra": "7.2",
    "turing": "7.5+ptx",
    "ampere": "8.0 8.6+ptx",
    "ampere+tegra": "8.7",
    "ada": "8.9+ptx",
    "hopper": "9.0+ptx",
    "blackwell": "10.0 10.3 12.0 12.1+ptx",
    "blackwell+tegra": "11.0",
    "rubin": "10.7+ptx",
}


class Target(NamedTuple):
    """Holds a target's compute capability and its suffix."""

    number: int
    suffix: str  # "a": one chip; "f": a family; "": this chip and later ones

    def __str__(self) -> str:
        return f"sm_{self.number}{self.suffix}"


@functools.cache
def parse(name: str) -> Target | None:
    match = re.fullmatch(r"(?:sm|compute)_([0-9]{2,3})([af]?)", name)
    return Target(int(match[1]), match[2]) if match else None


def normalise(name: str) -> str:
    """Returns sm_90a for any of 9.0a, 9.0a+PTX, 90a-real and compute_90a. Other text is only put in lower case."""
    name = name.strip().lower()
    match = re.fullmatch(
        r"(?:sm_?|compute_)?(?:([0-9]{1,2})\.([0-9])|([0-9]{2,3}))([af]?)(?:\+ptx|-real|-virtual)?", name
    )
    return "sm_" + "".join(filter(None, match.groups())) if match else name


@functools.cache
def meant_by(word: str) -> dict[str, ReleaseSet]:
    """Returns the targets of `-arch=all` or `-arch=all-major`, each with the releases whose nvcc builds it then."""
    built_on = {}
    with_older_target = releases.NONE
    for name in known():
        if not name[-1].isdigit():
            continue
        if word == "all" or name.endswith("0"):
            built_on[name] = available(name)
        else:
            # `all-major` has a release's oldest target too.
            built_on[name] = available(name) - with_older_target
        with_older_target |= available(name)
    return {name: building for name, building in built_on.items() if building}


@functools.lru_cache(maxsize=256)
def expand(text: str) -> tuple[str, ...]:
    """Returns the targets of a list as TORCH_CUDA_ARCH_LIST or CMake spells it.

    `all` and `all-major` mean the targets that the newest release builds for them.
    """
    names: list[str] = []
    for word in re.findall(r"[^\s,;]+", text.lower()):
        if word in ALL:
            names += (name for name, built_on in meant_by(word).items() if releases.known()[-1] in built_on)
        else:
            names += map(normalise, _GENERATIONS.get(word.removesuffix("+ptx"), word).split())
    return tuple(dict.fromkeys(names)) or (text,)


def with_ptx(text: str) -> set[str]:
    """Returns the targets whose PTX is to be embedded, given a list as `expand` takes it."""
    words = re.findall(r"[^\s,;]+", text.lower())
    return {expand(word)[-1] for word in words if _GENERATIONS.get(word, word).endswith(("+ptx", "-virtual"))}


def known() -> list[str]:
    return list(table("releases")["targets"])


def measured(oldest: int = OLDEST_MEASURED) -> list[str]:
    """Returns the known targets from the compute capability `oldest` on, which are those that a table covers."""
    return [name for name in known() if (target := parse(name)) and target.number >= oldest]


@functools.cache
def is_below_range(name: str, oldest: int = OLDEST_MEASURED) -> bool:
    """Tells whether the target is older than a table that starts at `oldest`, or is not a target at all."""
    target = parse(name)
    return target is None or target.number < oldest


def is_known(name: str) -> bool:
    return name in table("releases")["targets"]


@functools.cache
def available(name: str) -> ReleaseSet:
    """Returns the releases that have this target."""
    return releases.decode(table("releases")["targets"].get(name, {}).get("releases", ""))


def oldest_isa(name: str) -> Release:
    """Returns the lowest `.version` under which `.target name` is legal."""
    return releases.named(table("releases")["targets"][name]["ptx_isa"])


def gencode(name: str) -> str:
    """Returns the flag that builds a cubin for the target from its own PTX."""
    return f"-gencode=arch={name.replace('sm_', 'compute_')},code={name}"


def assembles_for(written: Target, wanted: Target) -> bool:
    """Tells whether PTX whose `.target` is `written` can be assembled for `wanted`."""
    if written.suffix == "a":
        return written == wanted
    if written.suffix == "f" and written.number // 10 != wanted.number // 10:
        return False
    return written.number <= wanted.number


def decode_support(support: Mapping[str, str], name: str) -> ReleaseSet:
    """Returns one target's releases from a table's {releases: targets} record, where "*" is every other target."""
    return _decode_support(tuple(support.items()), name)


@functools.cache
def _decode_support(support: tuple[tuple[str, str], ...], name: str) -> ReleaseSet:
    """Does the work of `decode_support`. It is cached, because thousands of records are alike."""
    default = ""
    for encoded, names in support:
        if names == "*":
            default = encoded
        elif name in names.split():
            return releases.decode(encoded) & available(name)
    return releases.decode(default) & available(name)
