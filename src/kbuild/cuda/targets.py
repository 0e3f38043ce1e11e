"""Compilation targets such as sm_100a."""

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
    number: int
    suffix: str  # "a": one chip; "f": a family; "": this chip and later ones

    def __str__(self) -> str:
        return f"sm_{self.number}{self.suffix}"


@functools.cache
def parse(name: str) -> Target | None:
    match = re.fullmatch(r"(?:sm|compute)_([0-9]{2,3})([af]?)", name)
    return Target(int(match[1]), match[2]) if match else None


def normalise(name: str) -> str:
    """sm_90a, from that or from 9.0a, 9.0a+PTX, 90a-real or compute_90a. Anything else is only put in lower case."""
    name = name.strip().lower()
    spelled = re.fullmatch(
        r"(?:sm_?|compute_)?(?:([0-9]{1,2})\.([0-9])|([0-9]{2,3}))([af]?)(?:\+ptx|-real|-virtual)?", name
    )
    return "sm_" + "".join(filter(None, spelled.groups())) if spelled else name


@functools.cache
def meant_by(word: str) -> dict[str, ReleaseSet]:
    """The targets of `-arch=all` or `-arch=all-major`, each with the releases whose nvcc builds it then."""
    found, seen = {}, releases.NONE
    for name in (name for name in known() if name[-1].isdigit()):
        # `all-major` has a release's oldest target too.
        found[name] = available(name) if word == "all" or name.endswith("0") else available(name) - seen
        seen |= available(name)
    return {name: where for name, where in found.items() if where}


@functools.lru_cache(maxsize=256)
def expand(text: str) -> tuple[str, ...]:
    """A list as TORCH_CUDA_ARCH_LIST or CMake spells one. `all` and `all-major` mean what the newest release has."""
    found: list[str] = []
    for word in re.findall(r"[^\s,;]+", text.lower()):
        if word in ALL:
            found += (name for name, where in meant_by(word).items() if releases.known()[-1] in where)
        else:
            found += map(normalise, _GENERATIONS.get(word.removesuffix("+ptx"), word).split())
    return tuple(dict.fromkeys(found)) or (text,)


def with_ptx(text: str) -> set[str]:
    """Returns the targets of such a list whose PTX is to be embedded."""
    words = re.findall(r"[^\s,;]+", text.lower())
    return {expand(word)[-1] for word in words if _GENERATIONS.get(word, word).endswith(("+ptx", "-virtual"))}


def known() -> list[str]:
    return list(table("releases")["targets"])


def measured(oldest: int = OLDEST_MEASURED) -> list[str]:
    """The targets that a table covers."""
    return [name for name in known() if (target := parse(name)) and target.number >= oldest]


@functools.cache
def is_below_range(name: str, oldest: int = OLDEST_MEASURED) -> bool:
    target = parse(name)
    return target is None or target.number < oldest


def is_known(name: str) -> bool:
    return name in table("releases")["targets"]


@functools.cache
def available(name: str) -> ReleaseSet:
    """The releases that have this target."""
    return releases.decode(table("releases")["targets"].get(name, {}).get("releases", ""))


def oldest_isa(name: str) -> Release:
    """The lowest `.version` under which `.target name` is legal."""
    return releases.named(table("releases")["targets"][name]["ptx_isa"])


def gencode(name: str) -> str:
    return f"-gencode=arch={name.replace('sm_', 'compute_')},code={name}"


def assembles_for(written: Target, wanted: Target) -> bool:
    """Can PTX whose `.target` is `written` be assembled for `wanted`?"""
    if written.suffix == "a":
        return written == wanted
    if written.suffix == "f" and written.number // 10 != wanted.number // 10:
        return False
    return written.number <= wanted.number


def decode_support(support: Mapping[str, str], name: str) -> ReleaseSet:
    """Read one target's releases from a table's {releases: targets} record; "*" is every other target."""
    return _decoded(tuple(support.items()), name)


@functools.cache
def _decoded(support: tuple[tuple[str, str], ...], name: str) -> ReleaseSet:
    """Thousands of records are alike."""
    other = ""
    for spelled, names in support:
        if names == "*":
            other = spelled
        elif name in names.split():
            return releases.decode(spelled) & available(name)
    return releases.decode(other) & available(name)
