"""An audit for people: as text, and as Markdown for a pull request's summary."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kbuild.audit.changes import RESOURCES, Comparison, GpuChange, KernelChange
from kbuild.audit.coverage import Status, Verdict
from kbuild.audit.model import Kernel, Module, bytes_by_target
from kbuild.audit.names import demangled
from kbuild.audit.result import Audit
from kbuild.cuda import drivers, gpus
from kbuild.report.style import Style, plural, safe

_SAID = {
    Status.NATIVE: "runs natively",
    Status.JIT: "runs after JIT",
    Status.PARTIAL: "runs in part",
    Status.NONE: "does not run",
}
_LONGEST_NAME = 100
_MODULES, _KERNELS, _CHANGES, _LARGEST = 5, 2, 15, 10


class _Table(NamedTuple):
    rows: list[list[str]]
    right: frozenset[int] = frozenset()


class _List(NamedTuple):
    heading: str
    items: list[str]


_Block = str | _Table | _List


def _size(count: int) -> str:
    return f"{count / 1e6:,.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"


def _driver(branch: int | None) -> str:
    return "" if not branch else f"past {drivers.NEWEST}" if branch > drivers.NEWEST else str(branch)


def _gpu(number: int) -> str:
    return f"{gpus.spelled(number)} {gpus.EXAMPLES.get(number, '')}".rstrip()


class _Writer:
    def __init__(self, audit: Audit, verbose: bool) -> None:
        self._audit, self._verbose = audit, verbose

    def _name(self, name: str) -> str:
        return name if self._verbose or len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}..."

    def _some(self, items: Sequence[str], most: int) -> list[str]:
        left = 0 if self._verbose or len(items) <= most + 1 else len(items) - most
        return [*items[: len(items) - left], *[f"and {left:,} more"] * bool(left)]

    def _module(self, module: Module) -> str:
        names = self._some(module.symbols, _KERNELS)
        built = ", ".join(
            dict.fromkeys(map(str, module.codes or [code for part in module.parts for code in part.codes]))
        )
        return f"{module.file} ({built}): {'; '.join(self._name(demangled(name)) for name in names)}"

    def _row(self, verdict: Verdict) -> list[str]:
        reason, total = verdict.reason, sum(module.has_kernels for module in self._audit.modules)
        if verdict.status is Status.PARTIAL:
            reason = f"{len(verdict.lacking):,} of {plural(total, 'module')} cannot run: {reason}"
        if verdict.accepted:
            reason += f"; {plural(len(verdict.accepted), 'accepted module')} cannot run"
        return [_gpu(verdict.gpu), _SAID[verdict.status], _driver(verdict.driver), reason]

    def _lacking(self) -> Iterator[_Block]:
        """GPUs that lack the same modules share a list."""
        groups: dict[tuple[int, ...], list[Verdict]] = {}
        for verdict in self._audit.verdicts:
            if verdict.status is Status.PARTIAL or verdict in self._audit.failures:
                groups.setdefault(tuple(id(one.module) for one in verdict.lacking), []).append(verdict)
        for alike in groups.values():
            lacking = sorted((one.module for one in alike[0].lacking), key=lambda module: -len(module.symbols))
            shown = lacking if self._verbose else lacking[:_MODULES]
            items = [*map(self._module, shown), *[f"and {len(lacking) - len(shown):,} more"] * (shown != lacking)]
            kernels = plural(sum(len(module.symbols) for module in lacking), "kernel")
            yield _List(f"{kernels} cannot run on {', '.join(gpus.spelled(one.gpu) for one in alike)}:", items)

    def _coverage(self) -> Iterator[_Block]:
        audit = self._audit
        modules = [module for module in audit.modules if module.has_kernels]
        kernels, files = sum(len(module.symbols) for module in modules), len({module.file for module in modules})
        judged = f" Judged with driver {audit.question.driver}." if audit.question.driver else ""
        yield f"{plural(kernels, 'kernel')} in {plural(len(modules), 'module')} of {plural(files, 'file')}.{judged}"
        yield _Table([["GPU", "verdict", "oldest driver", "why"], *map(self._row, audit.verdicts)])
        yield from self._lacking()
        sizes = bytes_by_target(audit.modules)
        listed = ", ".join(f"{target} {_size(size)}" for target, size in sizes.items())
        yield f"Device code: {_size(sum(sizes.values()))} ({listed})."

    def _gpu_change(self, change: GpuChange) -> str:
        old, new = (
            _SAID[one.status] + (f" from driver {_driver(one.driver)}" if one.status.runs else "")
            for one in (change.old, change.new)
        )
        lead = (
            "lost: " if change.is_regression else "gained: " if change.new.status.runs > change.old.status.runs else ""
        )
        names = "; ".join(map(self._name, self._some(change.lost, _KERNELS)))
        lost = f"; it lacks {names}" if names and change.new.status is not Status.NONE else ""
        return f"{lead}{_gpu(change.new.gpu)}: {old} -> {new}{lost}"

    def _kernel_change(self, change: KernelChange) -> list[str]:
        def cell(resource: str) -> str:
            sides = (one for one in (change.old, change.new) if isinstance(one, Kernel))
            values = dict.fromkeys("?" if (value := getattr(one, resource)) is None else f"{value:,}" for one in sides)
            return " -> ".join(values)

        notes = change.regressions or ["removed"] * (not change.new) + ["added"] * (not change.old)
        if blocks := change.blocks:
            notes = [*notes, f"resident blocks of {blocks.threads} threads: {blocks.old} -> {blocks.new}"]
        return [str(change.target), *map(cell, RESOURCES), "; ".join(notes), self._name(change.name)]

    def _comparison(self, found: Comparison) -> Iterator[_Block]:
        if found.gpus:
            yield _List("GPUs:", list(map(self._gpu_change, found.gpus)))
        if shown := found.kernels if self._verbose else found.kernels[:_CHANGES]:
            yield _Table(
                [["target", *RESOURCES, "", "kernel"], *map(self._kernel_change, shown)], frozenset(range(1, 5))
            )
        left = f" The worst {len(shown)} are shown; -v shows all." if len(shown) < len(found.kernels) else ""
        grown = f" ({found.size_regression})" if found.size_regression else ""
        yield (
            f"{plural(found.regressions, 'regression')}. {plural(len(found.kernels), 'change')} of a kernel.{left} "
            f"Device code: {_size(found.old_size)} -> {_size(found.new_size)}{grown}."
        )

    def blocks(self) -> Iterator[_Block]:
        audit = self._audit
        if audit.question.gpus or audit.question.driver or not audit.comparison:
            yield from self._coverage()
        if audit.question.with_kernels:
            largest = audit.largest_kernels(_LARGEST * (10 if self._verbose else 1))
            rows = ([_size(size), self._name(name)] for name, size in largest)
            yield _Table([["unpacked", "largest kernels, over all targets"], *rows], frozenset({0}))
        if audit.comparison:
            yield from self._comparison(audit.comparison)
        for verdict in audit.failures:
            said = _SAID[verdict.status].replace("runs", "runs only")
            yield f"error: it {said} on {_gpu(verdict.gpu)}; {verdict.fix}."


def text(audit: Audit, style: Style, verbose: bool) -> str:
    def lines(block: _Block) -> list[str]:
        if isinstance(block, _Table):
            return style.table(block.rows, block.right)
        if isinstance(block, _List):
            return [*style.wrap("", block.heading), *(line for item in block.items for line in style.wrap("  ", item))]
        return style.wrap("", block)

    return "\n\n".join("\n".join(lines(block)) for block in _Writer(audit, verbose).blocks())


def _escaped(words: str) -> str:
    """As references, which no renderer takes for markup, a link or a mention."""
    return re.sub(r"[\\`*_{}\[\]<>|&#!~$@:]|(?<=www)\.", lambda mark: f"&#{ord(mark[0])};", safe(words))


def markdown(audit: Audit, verbose: bool) -> str:
    def lines(block: _Block) -> list[str]:
        if isinstance(block, _Table):
            heading, *rows = (f"| {' | '.join(map(_escaped, row))} |" for row in block.rows)
            rule = "|".join("--:" if n in block.right else "---" for n in range(len(block.rows[0])))
            return [heading, f"|{rule}|", *rows]
        if isinstance(block, _List):
            return [_escaped(block.heading), "", *(f"- {_escaped(item)}" for item in block.items)]
        return [_escaped(block)]

    return "\n\n".join(["### kbuild audit", *("\n".join(lines(block)) for block in _Writer(audit, verbose).blocks())])
