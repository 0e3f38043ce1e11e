"""One audit, from paths to all that is reported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.audit import changes, coverage, libraries, reading, variants
from kbuild.audit.acceptance import Accepted, Group
from kbuild.audit.changes import Comparison
from kbuild.audit.coverage import Status, Verdict
from kbuild.audit.libraries import Missing
from kbuild.audit.model import Module, Unreadable
from kbuild.audit.names import demangled, template_of_symbol
from kbuild.cuda import drivers, gpus


class Question(NamedTuple):
    paths: Sequence[str]
    against: Sequence[str] = ()
    gpus: Sequence[int] = ()  # by default, all
    driver: int | None = None
    accepted: Accepted = Accepted()
    max_growth: Mapping[str, float] = {}
    with_kernels: bool = False


class Audit(NamedTuple):
    question: Question
    modules: list[Module]
    verdicts: list[Verdict]
    comparison: Comparison | None
    missing_libraries: list[Missing]
    unreadable: list[Unreadable]

    @property
    def failures(self) -> list[Verdict]:
        """The GPUs that were asked for and do not run it; for a driver alone, those that this driver costs."""
        if self.question.gpus:
            return [one for one in self.verdicts if not one.status.runs]
        served = (one for one in self.verdicts if drivers.first_for(one.gpu) <= (self.question.driver or -1))
        return [one for one in served if any(gap.driver for gap in one.lacking)]

    def counts_to_accept(self) -> tuple[dict[Group, int], set[Group]]:
        """Returns how many of each template's kernels each GPU lacks, and every group that was judged."""
        counts: dict[Group, int] = {}
        for verdict in self.verdicts:
            for own in [own for _, own in verdict.variants] or [verdict]:
                if own.status is Status.PARTIAL:
                    for template, symbols in coverage.by_template(own.lacking).items():
                        group = (template, gpus.spelled(verdict.gpu))
                        counts[group] = max(counts.get(group, 0), len(symbols))
        templates = {template_of_symbol(symbol) for module in self.modules for symbol in module.symbols}
        return counts, {(template, gpus.spelled(verdict.gpu)) for template in templates for verdict in self.verdicts}

    def largest_kernels(self, count: int) -> list[tuple[str, int]]:
        """Ranks the kernels by their bytes of machine code, unpacked, over all targets."""
        sizes: Counter[str] = Counter()
        for kernel in (kernel for module in self.modules for image in module.images for kernel in image.kernels):
            sizes[kernel.symbol] += kernel.code
        return [(demangled(symbol), size) for symbol, size in sizes.most_common(count)]


def _verdicts(modules: list[Module], shown: Sequence[int], question: Question) -> list[Verdict]:
    split = variants.split(modules)
    return [coverage.judge(split, gpu, question.driver, question.accepted) for gpu in shown]


def audit(question: Question) -> Audit:
    new = reading.read(question.paths, with_resources=question.with_kernels or bool(question.against))
    old = reading.read(question.against, with_resources=True) if question.against else None
    shown = question.gpus or coverage.gpus_to_show([*new.modules, *(old.modules if old else ())])
    verdicts = _verdicts(new.modules, shown, question)
    found = Audit(question, new.modules, verdicts, None, libraries.missing(new), new.unreadable)
    if old is None:
        return found
    pairs = zip(_verdicts(old.modules, shown, question), verdicts, strict=True)
    comparison = changes.compare(old.modules, new.modules, pairs, question.max_growth)
    return found._replace(comparison=comparison, unreadable=new.unreadable + old.unreadable)
