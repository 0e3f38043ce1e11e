"""Compares two builds, and decides which of their differences are regressions."""

from __future__ import annotations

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
# The block size to assume for a kernel with no launch bound.
_DEFAULT_BLOCK_SIZE = 256


class ResidentBlocks(NamedTuple):
    """Says how many blocks of `threads` threads fit on one multiprocessor, in the old build and in the new."""

    threads: int
    old: int
    new: int


class KernelChange(NamedTuple):
    """Describes a kernel that was added or removed, or whose resources changed, on one target."""

    name: str
    target: Target
    old: Kernel | None
    new: Kernel | None
    blocks: ResidentBlocks | None  # only if the change in registers changed their number
    regressions: list[str]


class GpuChange(NamedTuple):
    """Describes a GPU on which the two builds differ."""

    old: Verdict
    new: Verdict
    lost: list[str]  # the kernels that have stopped running on it, or are new stubs
    is_regression: bool


class Comparison(NamedTuple):
    """Holds all the differences between two builds."""

    gpus: list[GpuChange]
    kernels: list[KernelChange]  # the worst first
    old_size: int
    new_size: int
    size_regression: str  # empty if there is none

    @property
    def regressions(self) -> int:
        """Counts the kernels and GPUs that have a regression, and that of the size."""
        kernel_count = sum(1 for change in self.kernels if change.regressions)
        gpu_count = sum(1 for change in self.gpus if change.is_regression)
        return kernel_count + gpu_count + (1 if self.size_regression else 0)


def _growth(old: int | None, new: int | None) -> float:
    """Returns the growth in percent. Growth from zero, or to an unknown value, is infinite."""
    if old == new or old is None:
        return 0.0
    if new is None or old == 0:
        return float("inf")
    return 100 * (new - old) / old


def _growth_regression(name: str, old: int | None, new: int | None, limits: Mapping[str, float]) -> str:
    """Describes growth past the quantity's limit. Returns "" if there is none."""
    if name in limits and _growth(old, new) > limits[name]:
        return f"{name} grew by more than {limits[name]:g}%"
    return ""


def _spill_regression(old: Kernel, new: Kernel) -> str:
    """Describes new or more spills. Returns "" if there are none."""
    has_more_stack = _growth(old.stack, new.stack) > 0
    # Older toolkits do not mark spills, and then only the stack's size can show one.
    if new.spills is None or (new.spills and old.spills is None):
        return "a spill, or a larger local array" if has_more_stack else ""
    if new.spills and not old.spills:
        return "a new spill"
    return "more spills" if new.spills > (old.spills or 0) and has_more_stack else ""


def _compare_kernel(name: str, target: Target, old: Kernel, new: Kernel, limits: Mapping[str, float]) -> KernelChange:
    threads = new.threads or _DEFAULT_BLOCK_SIZE
    old_blocks = occupancy.resident_blocks(target.number, old.registers, threads)
    new_blocks = occupancy.resident_blocks(target.number, new.registers, threads)
    blocks = ResidentBlocks(threads, old_blocks, new_blocks) if old_blocks != new_blocks else None
    regressions = [_spill_regression(old, new)]
    for resource in RESOURCES:
        regressions.append(_growth_regression(resource, getattr(old, resource), getattr(new, resource), limits))
    return KernelChange(name, target, old, new, blocks, list(filter(None, regressions)))


def _resources(kernel: Kernel) -> tuple[int, ...]:
    """Returns the kernel's resources as a key to compare and sort by. An unknown value is -1."""
    values = [getattr(kernel, resource) for resource in RESOURCES]
    return (*(-1 if value is None else value for value in values), kernel.spills or 0)


def _kernels_by_name_and_target(modules: Sequence[Module]) -> dict[tuple[str, Target], list[Kernel]]:
    """Groups the kernels. A group can have several, since several modules can hold a kernel of one name."""
    groups = defaultdict(list)
    for module in modules:
        for image in module.images:
            for kernel in image.kernels:
                groups[demangled(kernel.symbol), image.code.target].append(kernel)
    return groups


def _without_match(kernels: list[Kernel], counterparts: list[Kernel]) -> list[Kernel]:
    """Returns one kernel for each set of resources that none of the counterparts has, from the smallest up."""
    by_resources = {_resources(kernel): kernel for kernel in kernels}
    unmatched_resources = by_resources.keys() - map(_resources, counterparts)
    return [by_resources[resources] for resources in sorted(unmatched_resources)]


def _changed_pairs(old_kernels: list[Kernel], new_kernels: list[Kernel]) -> Iterator[tuple[Kernel, Kernel]]:
    """Pairs each changed kernel of one name with an old one, by size. If the old ones run out, the last is reused."""
    partners = _without_match(old_kernels, new_kernels) or old_kernels[-1:]
    for index, new_kernel in enumerate(_without_match(new_kernels, old_kernels)):
        yield partners[min(index, len(partners) - 1)], new_kernel


def _kernel_changes(
    old: Sequence[Module], new: Sequence[Module], limits: Mapping[str, float]
) -> Iterator[KernelChange]:
    """Yields the changes on the targets that both builds have. Other targets show up as changes of GPUs."""
    old_groups = _kernels_by_name_and_target(old)
    new_groups = _kernels_by_name_and_target(new)
    common_targets = {target for _, target in old_groups} & {target for _, target in new_groups}
    spilling_templates = set()
    for (name, target), kernels in old_groups.items():
        if any(kernel.spills for kernel in kernels):
            spilling_templates.add((qualified_name(name), target))
    for name, target in sorted(old_groups.keys() | new_groups.keys()):
        if target not in common_targets:
            continue
        old_kernels = old_groups.get((name, target), [])
        new_kernels = new_groups.get((name, target), [])
        if not new_kernels:
            yield KernelChange(name, target, old_kernels[0], None, None, [])
        elif not old_kernels:
            is_new_spill = new_kernels[0].spills and (qualified_name(name), target) not in spilling_templates
            regressions = ["a new kernel that spills"] if is_new_spill else []
            yield KernelChange(name, target, None, new_kernels[0], None, regressions)
        else:
            for old_kernel, new_kernel in _changed_pairs(old_kernels, new_kernels):
                yield _compare_kernel(name, target, old_kernel, new_kernel, limits)


def _severity(change: KernelChange) -> tuple[bool, int, float, float]:
    """Returns a sort key: whether it is a regression, the added stack, the share of blocks lost, the largest growth."""
    old, new = change.old, change.new
    is_regression = bool(change.regressions)
    if old is None or new is None:
        added_stack = 0
        if new and is_regression:
            added_stack = new.stack or 0
        return (is_regression, added_stack, 0, -1e9)  # among equals, an added or removed kernel ranks lowest
    added_stack = max((new.stack or 0) - (old.stack or 0), 0)
    lost_blocks = 0.0
    if change.blocks and change.blocks.old:
        lost_blocks = 1 - change.blocks.new / change.blocks.old
    growth = max(_growth(getattr(old, resource), getattr(new, resource)) for resource in RESOURCES)
    return (is_regression, added_stack, lost_blocks, growth)


def _names_in(gaps: Iterable[Gap]) -> set[str]:
    return {demangled(symbol) for gap in gaps for symbol in gap.symbols}


def _lost_kernels(old: Verdict, new: Verdict, old_names: set[str]) -> set[str]:
    """Returns the kernels that ran and no longer do, accepted or not, and the new ones that are absent or stubs."""
    lost: set[str] = set()
    if old.variants and new.variants:
        old_verdicts = {variant.name: verdict for variant, verdict in old.variants}
        for variant, verdict in new.variants:
            if variant.name in old_verdicts:
                lost |= _lost_kernels(old_verdicts[variant.name], verdict, old_names)
        return lost
    lost = _names_in((*new.lacking, *new.accepted)) & old_names
    if old.status is not Status.NONE:
        lost |= _names_in(gap for gap in new.lacking if gap.cause in (Cause.ABSENT, Cause.STUB))
    return lost - _names_in((*old.lacking, *old.accepted))


def _gpu_changes(old_modules: Sequence[Module], verdicts: Iterable[tuple[Verdict, Verdict]]) -> Iterator[GpuChange]:
    old_names = {demangled(symbol) for module in old_modules for symbol in module.symbols}
    for old, new in verdicts:
        lost = sorted(_lost_kernels(old, new, old_names))
        is_worse = not new.status.runs and new.status.rank > old.status.rank
        if lost or old.status != new.status or old.driver != new.driver:
            yield GpuChange(old, new, lost, bool(lost) or is_worse)


def compare(
    old: Sequence[Module],
    new: Sequence[Module],
    verdicts: Iterable[tuple[Verdict, Verdict]],
    limits: Mapping[str, float],
) -> Comparison:
    """Compares two builds. `verdicts` has the old and the new verdict for each GPU."""
    old_size = bytes_by_target(old).total()
    new_size = bytes_by_target(new).total()
    return Comparison(
        sorted(_gpu_changes(old, verdicts), key=lambda change: not change.is_regression),
        sorted(_kernel_changes(old, new, limits), key=_severity, reverse=True),
        old_size,
        new_size,
        _growth_regression("size", old_size, new_size, limits),
    )
