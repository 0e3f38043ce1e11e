"""Runs one audit: reads the binaries, judges them on each GPU, and compares them with an older build."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.audit import changes, coverage, libraries, reading, variants
from kbuild.audit.acceptance import Accepted, TemplateOnGpu
from kbuild.audit.changes import Comparison
from kbuild.audit.coverage import Status, Verdict
from kbuild.audit.libraries import MissingLibrary
from kbuild.audit.model import Module, Unreadable
from kbuild.audit.names import demangled, template_of_symbol
from kbuild.cuda import drivers, gpus


class AuditRequest(NamedTuple):
    """Holds the arguments of an audit."""

    paths: Sequence[str]
    against: Sequence[str] = ()  # the paths of an older build
    gpus: Sequence[int] = ()  # by default, all
    driver: int | None = None
    accepted: Accepted = Accepted()
    max_growth: Mapping[str, float] = {}
    with_kernels: bool = False


class Audit(NamedTuple):
    """Holds everything that an audit reports."""

    request: AuditRequest
    modules: list[Module]
    verdicts: list[Verdict]
    comparison: Comparison | None
    missing_libraries: list[MissingLibrary]
    unreadable: list[Unreadable]

    @property
    def failures(self) -> list[Verdict]:
        """Returns the verdicts that fail the audit.

        If GPUs were named, these are the ones that do not run every kernel. If only a driver was, they are the GPUs
        that it knows, and on which it is too old for some of the code.
        """
        if self.request.gpus:
            return [verdict for verdict in self.verdicts if not verdict.status.runs]
        driver = self.request.driver
        if not driver:
            return []
        known_to_driver = (verdict for verdict in self.verdicts if drivers.first_for(verdict.gpu) <= driver)
        return [verdict for verdict in known_to_driver if any(gap.driver for gap in verdict.lacking)]

    def counts_to_accept(self) -> tuple[dict[TemplateOnGpu, int], set[TemplateOnGpu]]:
        """Returns how many of each template's kernels each GPU lacks, and every template and GPU that was judged."""
        counts: dict[TemplateOnGpu, int] = {}
        for verdict in self.verdicts:
            variant_verdicts = [variant_verdict for _, variant_verdict in verdict.variants] or [verdict]
            for variant_verdict in variant_verdicts:
                if variant_verdict.status is Status.PARTIAL:
                    for template, symbols in coverage.by_template(variant_verdict.lacking).items():
                        key = (template, gpus.format_capability(verdict.gpu))
                        counts[key] = max(counts.get(key, 0), len(symbols))
        templates = {template_of_symbol(symbol) for module in self.modules for symbol in module.symbols}
        return counts, {
            (template, gpus.format_capability(verdict.gpu)) for template in templates for verdict in self.verdicts
        }

    def largest_kernels(self, count: int) -> list[tuple[str, int]]:
        """Ranks the kernels by their bytes of machine code, unpacked, over all targets."""
        sizes: Counter[str] = Counter()
        for module in self.modules:
            for image in module.images:
                for kernel in image.kernels:
                    sizes[kernel.symbol] += kernel.code
        return [(demangled(symbol), size) for symbol, size in sizes.most_common(count)]


def _verdicts(modules: list[Module], gpu_numbers: Sequence[int], question: AuditRequest) -> list[Verdict]:
    package_variants = variants.split(modules)
    return [coverage.judge(package_variants, gpu, question.driver, question.accepted) for gpu in gpu_numbers]


def audit(question: AuditRequest) -> Audit:
    """Reads and judges the binaries. Raises KbuildError if they hold no kernel."""
    new = reading.read(question.paths, with_resources=question.with_kernels or bool(question.against))
    old = reading.read(question.against, with_resources=True) if question.against else None
    all_modules = new.modules + old.modules if old else new.modules
    gpu_numbers = question.gpus or coverage.gpus_to_show(all_modules)
    verdicts = _verdicts(new.modules, gpu_numbers, question)
    result = Audit(question, new.modules, verdicts, None, libraries.missing(new), new.unreadable)
    if old is None:
        return result
    verdict_pairs = zip(_verdicts(old.modules, gpu_numbers, question), verdicts, strict=True)
    comparison = changes.compare(old.modules, new.modules, verdict_pairs, question.max_growth)
    return result._replace(comparison=comparison, unreadable=new.unreadable + old.unreadable)
