"""One audit, from paths to all that is reported."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.audit import changes, coverage, reading
from kbuild.audit.changes import Comparison
from kbuild.audit.coverage import Verdict
from kbuild.audit.model import Module
from kbuild.audit.names import demangled
from kbuild.cuda import drivers


class Question(NamedTuple):
    paths: Sequence[str]
    against: Sequence[str] = ()
    gpus: Sequence[int] = ()  # by default, all
    driver: int | None = None
    accept: Sequence[str] = ()
    max_growth: Mapping[str, float] = {}
    with_kernels: bool = False


class Audit(NamedTuple):
    question: Question
    modules: list[Module]
    verdicts: list[Verdict]
    comparison: Comparison | None

    @property
    def failures(self) -> list[Verdict]:
        """The GPUs that were asked for and do not run it; for a driver alone, those that this driver costs."""
        if self.question.gpus:
            return [one for one in self.verdicts if not one.status.runs]
        served = (one for one in self.verdicts if drivers.first_for(one.gpu) <= (self.question.driver or -1))
        return [one for one in served if any(fit.code for fit in one.lacking)]

    def largest_kernels(self, count: int) -> list[tuple[str, int]]:
        """Ranks the kernels by their bytes of machine code, unpacked, over all targets."""
        sizes: Counter[str] = Counter()
        for kernel in (kernel for module in self.modules for image in module.images for kernel in image.kernels):
            sizes[kernel.symbol] += kernel.code
        return [(demangled(symbol), size) for symbol, size in sizes.most_common(count)]


def audit(question: Question) -> Audit:
    paths, against, gpus, driver, accept, max_growth, with_kernels = question
    modules = reading.modules_in(paths, with_resources=with_kernels or bool(against))
    old = reading.modules_in(against, with_resources=True) if against else []
    shown = gpus or coverage.gpus_to_show([*modules, *old])
    verdicts = [coverage.judge(modules, gpu, driver, accept) for gpu in shown]
    comparison = changes.compare(old, modules, shown, driver, accept, max_growth) if old else None
    return Audit(question, modules, verdicts, comparison)
