"""Renders an audit for people: as text, and as Markdown for a pull request's summary."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from kbuild.audit.changes import RESOURCES, Comparison, GpuChange, KernelChange
from kbuild.audit.coverage import Cause, Gap, Status, Verdict
from kbuild.audit.model import bytes_by_target
from kbuild.audit.names import demangled, template_of_symbol
from kbuild.audit.result import Audit
from kbuild.audit.variants import Variant
from kbuild.cli.render.style import Style, plural, safe
from kbuild.cuda import drivers, gpus

_PHRASES = {
    Status.NATIVE: "runs natively",
    Status.JIT: "runs after JIT",
    Status.PARTIAL: "runs in part",
    Status.NONE: "does not run",
}
_LONGEST_NAME = 100
# How many items of each list are shown without -v.
_GROUPS = 8
_LIBRARIES = 12
_KERNELS = 2
_CHANGES = 15
_LARGEST = 10
_MARKS = {Status.NATIVE: "ok", Status.JIT: "JIT", Status.PARTIAL: "part", Status.NONE: "no"}
_CAUSES = {
    Cause.NO_IMAGE: "not built",
    Cause.ABSENT: "absent",
    Cause.STUB: "a stub",
    Cause.DRIVER: "refused by the driver",
    Cause.PROCESSOR: "for another processor",
}


class _Group(NamedTuple):
    """Collects the kernels of one template that fail for one cause. The dicts are ordered sets."""

    symbols: set[str]
    gpus: dict[str, None]
    files: dict[str, None]


class _Table(NamedTuple):
    rows: list[list[str]]
    right: frozenset[int] = frozenset()


class _List(NamedTuple):
    heading: str
    items: list[str]


_Block = str | _Table | _List


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _driver(branch: int | None, gpu: int) -> str:
    if not branch:
        return ""
    return f"past {drivers.NEWEST}" if branch > drivers.NEWEST else drivers.display_name(branch, gpu)


def _counts(gaps: Iterable[Gap]) -> str:
    return plural(len({symbol for gap in gaps for symbol in gap.symbols}), "kernel")


def _gpu(number: int) -> str:
    return f"{gpus.format_capability(number)} {gpus.EXAMPLES.get(number, '')}".rstrip()


class _Writer:
    """Turns an audit into paragraphs, tables and lists, which either format can draw."""

    def __init__(self, audit: Audit, verbose: bool) -> None:
        self._audit = audit
        self._verbose = verbose

    def _name(self, name: str) -> str:
        return name if self._verbose or len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."

    def _abridged(self, items: Sequence[str], most: int) -> list[str]:
        """Returns the first `most` items, and a count of the rest."""
        if self._verbose or len(items) <= most + 1:
            return list(items)
        return [*items[:most], f"and {len(items) - most:,} more"]

    def _causes(self, verdict: Verdict) -> Iterator[str]:
        for cause in Cause:
            if gaps := [gap for gap in verdict.lacking if gap.cause is cause]:
                largest = max(gaps, key=lambda gap: len(gap.symbols))
                why = {Cause.STUB: "only a stub", Cause.ABSENT: "absent"}.get(cause, largest.reason)
                yield f"{_counts(gaps)}: {why}"

    def _row(self, verdict: Verdict) -> list[str]:
        reason = verdict.reason
        if verdict.status is Status.PARTIAL:
            reason = "; ".join(self._causes(verdict))
        if verdict.accepted:
            reason += f"; {_counts(verdict.accepted)} accepted"
        return [_gpu(verdict.gpu), _PHRASES[verdict.status], _driver(verdict.driver, verdict.gpu), reason]

    def _variants(self) -> Iterator[_Block]:
        """Shows the variants' verdicts. Those that are alike share a row."""
        verdicts = self._audit.verdicts
        rows = defaultdict(list)
        for column in zip(*(verdict.variants for verdict in verdicts), strict=True):
            rows[tuple(self._mark(variant, verdict) for variant, verdict in column)].append(column[0][0].name)
        if rows:
            heading = ["library for", *(gpus.format_capability(verdict.gpu) for verdict in verdicts)]
            yield _Table([heading, *([", ".join(names), *marks] for marks, names in rows.items())])

    def _mark(self, variant: Variant, verdict: Verdict) -> str:
        is_excused = not verdict.status.runs and not variant.could_serve(verdict.gpu, self._audit.request.driver)
        return "-" if is_excused else _MARKS[verdict.status]

    def _lacking(self) -> Iterator[_Block]:
        """Lists the kernels that do not run, by template, with the largest groups first."""
        groups: dict[tuple[str, Cause], _Group] = defaultdict(lambda: _Group(set(), {}, {}))
        for verdict in self._audit.verdicts:
            if verdict.status is Status.PARTIAL or verdict in self._audit.failures:
                for gap in verdict.lacking:
                    for symbol in gap.symbols:
                        group = groups[template_of_symbol(symbol), gap.cause]
                        group.symbols.add(symbol)
                        group.gpus[gpus.format_capability(verdict.gpu)] = None
                        group.files[os.path.basename(gap.module.file)] = None
        ranked = sorted(groups.items(), key=lambda item: (-len(item[1].symbols), item[0]))
        items = []
        for (template, cause), group in ranked:
            where = f"{_CAUSES[cause]} on {', '.join(group.gpus)}, in {', '.join(self._abridged(list(group.files), 1))}"
            count = f" ({len(group.symbols):,} kernels)" if len(group.symbols) > 1 else ""
            items.append(f"{self._name(template)}{count}: {where}")
            if self._verbose:
                items += sorted(f"- {demangled(symbol)}" for symbol in group.symbols)
        if items:
            yield _List(
                "Kernels that do not run (-v names all; --write-accept accepts them):", self._abridged(items, _GROUPS)
            )

    def _libraries(self) -> Iterator[_Block]:
        if missing := self._audit.missing_libraries:
            names = [need.library for need in missing]
            yield f"It needs, and neither holds nor requires: {', '.join(self._abridged(names, _LIBRARIES))}."
        for need in missing:
            if need.required_instead:
                file = os.path.basename(need.needed_by[0])
                yield f"warning: {file} needs {need.library}, and {need.required_instead} has another release's."

    def _coverage(self) -> Iterator[_Block]:
        audit = self._audit
        modules = [module for module in audit.modules if module.has_kernels]
        kernels = sum(len(module.symbols) for module in modules)
        files = len({module.file for module in modules})
        driver = audit.request.driver
        judged = f" Judged with driver {drivers.display_name(driver, audit.verdicts[0].gpu)}." if driver else ""
        yield f"{plural(kernels, 'kernel')} in {plural(len(modules), 'module')} of {plural(files, 'file')}.{judged}"
        yield _Table([["GPU", "verdict", "oldest driver", "why"], *map(self._row, audit.verdicts)])
        yield from self._variants()
        yield from self._lacking()
        yield from self._libraries()
        sizes = bytes_by_target(audit.modules)
        listed = ", ".join(f"{target} {_size(size)}" for target, size in sizes.items())
        yield f"Device code: {_size(sum(sizes.values()))} ({listed})."

    def _gpu_change(self, change: GpuChange) -> str:
        old, new = (
            _PHRASES[verdict.status]
            + (f" from driver {_driver(verdict.driver, verdict.gpu)}" if verdict.status.runs else "")
            for verdict in (change.old, change.new)
        )
        lead = ""
        if change.is_regression:
            lead = "lost: "
        elif change.new.status.runs and not change.old.status.runs:
            lead = "gained: "
        names = "; ".join(map(self._name, self._abridged(change.lost, _KERNELS)))
        lost = f"; it lacks {names}" if names and change.new.status is not Status.NONE else ""
        return f"{lead}{_gpu(change.new.gpu)}: {old} -> {new}{lost}"

    def _kernel_change(self, change: KernelChange) -> list[str]:
        def cell(resource: str) -> str:
            values = [getattr(kernel, resource) for kernel in (change.old, change.new) if kernel is not None]
            return " -> ".join(dict.fromkeys("?" if value is None else f"{value:,}" for value in values))

        notes = list(change.regressions)
        if not notes and not change.new:
            notes.append("removed")
        if not notes and not change.old:
            notes.append("added")
        if blocks := change.blocks:
            notes.append(f"resident blocks of {blocks.threads} threads: {blocks.old} -> {blocks.new}")
        return [str(change.target), *map(cell, RESOURCES), "; ".join(notes), self._name(change.name)]

    def _comparison(self, comparison: Comparison) -> Iterator[_Block]:
        if comparison.gpus:
            yield _List("GPUs:", list(map(self._gpu_change, comparison.gpus)))
        shown = comparison.kernels if self._verbose else comparison.kernels[:_CHANGES]
        if shown:
            yield _Table(
                [["target", *RESOURCES, "", "kernel"], *map(self._kernel_change, shown)], frozenset(range(1, 5))
            )
        left = f" The worst {len(shown)} are shown; -v shows all." if len(shown) < len(comparison.kernels) else ""
        grown = f" ({comparison.size_regression})" if comparison.size_regression else ""
        changes = plural(len(comparison.kernels), "change")
        yield (
            f"{plural(comparison.regressions, 'regression')}. {changes} of a kernel.{left} "
            f"Device code: {_size(comparison.old_size)} -> {_size(comparison.new_size)}{grown}."
        )

    def blocks(self) -> Iterator[_Block]:
        audit = self._audit
        if audit.request.gpus or audit.request.driver or not audit.comparison:
            yield from self._coverage()
        if audit.request.with_kernels:
            largest = audit.largest_kernels(_LARGEST * (10 if self._verbose else 1))
            rows = ([_size(size), self._name(name)] for name, size in largest)
            yield _Table([["unpacked", "largest kernels, over all targets"], *rows], frozenset({0}))
        if audit.comparison:
            yield from self._comparison(audit.comparison)
        for verdict in audit.failures:
            phrase = _PHRASES[verdict.status].replace("runs", "runs only")
            yield f"error: it {phrase} on {_gpu(verdict.gpu)}; {verdict.fix}."
        if audit.unreadable:
            yield _List(
                "These were not read, and are in no verdict:", self._abridged(list(map(str, audit.unreadable)), _GROUPS)
            )


def text(audit: Audit, style: Style, verbose: bool) -> str:
    def lines(block: _Block) -> list[str]:
        if isinstance(block, _Table):
            return style.table(block.rows, block.right)
        if isinstance(block, _List):
            return [*style.wrap("", block.heading), *(line for item in block.items for line in style.wrap("  ", item))]
        return style.wrap("", block)

    return "\n\n".join("\n".join(lines(block)) for block in _Writer(audit, verbose).blocks())


def _escaped(words: str) -> str:
    """Writes punctuation as character references, which no renderer takes for markup, a link or a mention."""
    return re.sub(r"[\\`*_{}\[\]<>|&#!~$@:]|(?<=www)\.", lambda mark: f"&#{ord(mark[0])};", safe(words))


def markdown(audit: Audit, verbose: bool) -> str:
    def lines(block: _Block) -> list[str]:
        if isinstance(block, _Table):
            heading, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in block.rows)
            rule = "|".join("--:" if index in block.right else "---" for index in range(len(block.rows[0])))
            return [heading, f"|{rule}|", *rows]
        if isinstance(block, _List):
            return [_escaped(block.heading), "", *(f"- {_escaped(item)}" for item in block.items)]
        return [_escaped(block)]

    return "\n\n".join(["### kbuild audit", *("\n".join(lines(block)) for block in _Writer(audit, verbose).blocks())])
