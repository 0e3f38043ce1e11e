"""What differs between two builds, and which of it is a regression."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from kbuild.audit.coverage import Cause, Gap, Status, Verdict
from kbuild.audit.model import Kernel, Module, bytes_by_target
from kbuild.audit.names import demangled
from kbuild.cuda import occupancy
from kbuild.cuda.demangling import qualified_name
from kbuild.cuda.targets import Target

RESOURCES = ("registers", "stack", "shared", "code")
# For a kernel with no launch bound.
_USUAL_BLOCK = 256


class Blocks(NamedTuple):
    """Resident on one multiprocessor."""

    threads: int
    old: int
    new: int


class KernelChange(NamedTuple):
    name: str
    target: Target
    old: Kernel | None
    new: Kernel | None
    blocks: Blocks | None  # if the registers changed them
    regressions: list[str]


class GpuChange(NamedTuple):
    old: Verdict
    new: Verdict
    lost: list[str]  # the kernels that have stopped running on it, or are new stubs
    is_regression: bool


class Comparison(NamedTuple):
    gpus: list[GpuChange]
    kernels: list[KernelChange]  # the worst first
    old_size: int
    new_size: int
    size_regression: str

    @property
    def regressions(self) -> int:
        of_kernels = sum(bool(one.regressions) for one in self.kernels)
        return of_kernels + sum(one.is_regression for one in self.gpus) + bool(self.size_regression)


def _growth(old: int | None, new: int | None) -> float:
    """In percent."""
    if old == new or old is None:
        return 0.0
    return float("inf") if new is None or not old else 100 * (new - old) / old


def _past_its_limit(name: str, old: int | None, new: int | None, limits: Mapping[str, float]) -> str:
    return f"{name} grew by more than {limits[name]:g}%" if name in limits and _growth(old, new) > limits[name] else ""


def _spill(old: Kernel, new: Kernel) -> str:
    has_more_stack = _growth(old.stack, new.stack) > 0
    if new.spills is None or (new.spills and old.spills is None):
        return "a spill, or a larger local array" if has_more_stack else ""
    if new.spills and not old.spills:
        return "a new spill"
    return "more spills" if new.spills > (old.spills or 0) and has_more_stack else ""


def _changed(name: str, target: Target, old: Kernel, new: Kernel, limits: Mapping[str, float]) -> KernelChange:
    threads = new.threads or _USUAL_BLOCK
    before, after = (occupancy.resident_blocks(target.number, one.registers, threads) for one in (old, new))
    grown = (_past_its_limit(one, getattr(old, one), getattr(new, one), limits) for one in RESOURCES)
    blocks = Blocks(threads, before, after) if before != after else None
    return KernelChange(name, target, old, new, blocks, list(filter(None, (_spill(old, new), *grown))))


def _resources(kernel: Kernel) -> tuple[int, ...]:
    return (*(-1 if (one := getattr(kernel, name)) is None else one for name in RESOURCES), kernel.spills or 0)


def _by_name(modules: Sequence[Module]) -> dict[tuple[str, Target], list[Kernel]]:
    """Several modules can hold a kernel of one name."""
    found = defaultdict(list)
    for image in (image for module in modules for image in module.images):
        for kernel in image.kernels:
            found[demangled(kernel.symbol), image.code.target].append(kernel)
    return found


def _unlike(these: list[Kernel], those: list[Kernel]) -> list[Kernel]:
    others = set(map(_resources, those))
    return sorted({_resources(one): one for one in these if _resources(one) not in others}.values(), key=_resources)


def _kernel_changes(
    old: Sequence[Module], new: Sequence[Module], limits: Mapping[str, float]
) -> Iterator[KernelChange]:
    """Only for the targets that both have. The others show among the GPUs."""
    before, after = _by_name(old), _by_name(new)
    shared = {target for _, target in before} & {target for _, target in after}
    spilled = {
        (qualified_name(name), target) for (name, target), found in before.items() if any(one.spills for one in found)
    }
    for name, target in sorted(key for key in before.keys() | after.keys() if key[1] in shared):
        olds, news = before.get((name, target), []), after.get((name, target), [])
        if not news:
            yield KernelChange(name, target, olds[0], None, None, [])
        elif not olds:
            is_new_spill = news[0].spills and (qualified_name(name), target) not in spilled
            yield KernelChange(name, target, None, news[0], None, ["a new kernel that spills"] * bool(is_new_spill))
        else:
            partners = itertools.chain(gone := _unlike(olds, news), itertools.repeat((gone or olds)[-1]))
            for one, partner in zip(_unlike(news, olds), partners, strict=False):
                yield _changed(name, target, partner, one, limits)


def _badness(change: KernelChange) -> tuple[object, ...]:
    old, new = change.old, change.new
    if not (old and new):
        return (bool(change.regressions), new.stack or 0 if new and change.regressions else 0, 0, -1e9)
    lost_blocks = 1 - change.blocks.new / change.blocks.old if change.blocks and change.blocks.old else 0
    growth = max(_growth(getattr(old, name), getattr(new, name)) for name in RESOURCES)
    return (bool(change.regressions), max((new.stack or 0) - (old.stack or 0), 0), lost_blocks, growth)


def _names_in(gaps: Iterable[Gap]) -> set[str]:
    return {demangled(symbol) for gap in gaps for symbol in gap.symbols}


def _lost(before: Verdict, after: Verdict, had: set[str]) -> set[str]:
    """Returns the kernels that ran and no longer do, accepted or not, and the new ones that are absent or stubs."""
    if before.variants and after.variants:
        earlier = {variant.name: verdict for variant, verdict in before.variants}
        pairs = ((earlier[variant.name], verdict) for variant, verdict in after.variants if variant.name in earlier)
        return set[str]().union(*(_lost(*pair, had) for pair in pairs))
    lost = _names_in((*after.lacking, *after.accepted)) & had
    if before.status is not Status.NONE:
        lost |= _names_in(gap for gap in after.lacking if gap.cause in (Cause.ABSENT, Cause.STUB))
    return lost - _names_in((*before.lacking, *before.accepted))


def _gpu_changes(old: Sequence[Module], verdicts: Iterable[tuple[Verdict, Verdict]]) -> Iterator[GpuChange]:
    had = {demangled(symbol) for module in old for symbol in module.symbols}
    for before, after in verdicts:
        lost = sorted(_lost(before, after, had))
        is_worse = not after.status.runs and after.status.rank > before.status.rank
        if lost or (before.status, before.driver) != (after.status, after.driver):
            yield GpuChange(before, after, lost, bool(lost) or is_worse)


def compare(
    old: Sequence[Module],
    new: Sequence[Module],
    verdicts: Iterable[tuple[Verdict, Verdict]],
    limits: Mapping[str, float],
) -> Comparison:
    """Compares two builds. `verdicts` has the old one's and the new one's for each GPU."""
    old_size, new_size = bytes_by_target(old).total(), bytes_by_target(new).total()
    return Comparison(
        sorted(_gpu_changes(old, verdicts), key=lambda one: not one.is_regression),
        sorted(_kernel_changes(old, new, limits), key=_badness, reverse=True),
        old_size,
        new_size,
        _past_its_limit("size", old_size, new_size, limits),
    )
