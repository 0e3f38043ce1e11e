"""The one way in which anything gets built: `compile`, libraries, `verify` and the JIT all plan and make here."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from kbuild.compiling import logs, scheduler
from kbuild.compiling.caches import Caches
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Job, MissingTool, Step
from kbuild.compiling.keys.inputs import Inputs
from kbuild.compiling.options import Options
from kbuild.compiling.plan.planner import Planner, newer_dialect
from kbuild.compiling.results import Made, Product
from kbuild.cuda import commandline
from kbuild.nvcc.toolkits import engines
from kbuild.nvcc.toolkits.choose import Choice
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.includes import Scanner

K = TypeVar("K")


def without_output(product: Product) -> Product:
    return product._replace(output=b"")


class Builder:
    """One build with one toolkit. Use it in a `with` block."""

    def __init__(
        self,
        choice: Choice,
        options: Options,
        scanner: Scanner | None = None,
        *,
        explicit: bool = False,
        keep_failures: bool = False,
    ) -> None:
        """If the engine is `explicit`, it overrides what a manifest implies."""
        self.toolkit, self.engine = choice
        self.release = self.toolkit.release
        self.options = options
        self.usable = engines.usable(self.toolkit)
        self.compilers = Compilers(self.toolkit, options.environment)
        self.inputs = Inputs(self.compilers, scanner)
        self.caches = Caches(self.inputs, options, keep_failures=keep_failures)
        self.planner = Planner(
            self.release, self.engine, self.inputs.scanner, self.compilers.environment, explicit=explicit
        )

    def __enter__(self) -> Builder:
        return self

    def __exit__(self, *_: object) -> None:
        self.caches.close()

    def runnable(self, steps: list[Step]) -> list[Step]:
        """The steps, if this toolkit can run them."""
        for engine in {step.job.engine for step in steps} - self.usable:
            need = "NVRTC and cuda-python" if engine is Engine.NVRTC else engine
            raise MissingTool(f"it needs {need} for {self.toolkit}")
        for dependency in (one for step in steps for one in step.job.dependencies if not one.include_dirs):
            raise MissingTool(dependency.how_to_get)
        return steps

    def warn_of_dialects(self, entries: Iterable[Entry]) -> None:
        lines = ((commandline.parse(entry.flags.on(self.release)), entry) for entry in entries if entry.depends)
        raised = {
            one: line.dialect for line, entry in lines if line.has("--std") and (one := newer_dialect(line, entry))
        }
        for one, asked in raised.items():
            self.options.warn(f"{one.name} {one.version} needs {one.dialect.upper()}, so that replaces -std={asked}")

    def _run(self, jobs: Iterable[Job], deliver: Callable[[Product], None]) -> None:
        scheduler.make(jobs, self.compilers, self.inputs, self.caches, self.options, deliver)

    def make(
        self, plans: Mapping[K, Sequence[Step]], take: Callable[[Product], Product] = lambda product: product
    ) -> dict[K, Made]:
        """Equal jobs run once. `take` gets each product as soon as it is there, and returns what is to be kept."""
        products: dict[Job, Product] = {}

        def deliver(product: Product) -> None:
            self.caches.count(product)
            products[product.job] = take(product)

        steps = [step for listed in plans.values() for step in listed]
        self._run((step.job for step in steps), deliver)
        retries = {step: step.fallback for step in steps if step.fallback and not products[step.job].ok}
        self._run(retries.values(), deliver)
        return {key: Made([products[retries.get(step, step.job)] for step in listed]) for key, listed in plans.items()}

    def reason(self, entry: Entry, failed: Product) -> str:
        """The compiler's first error, and its cause if that is known."""
        failure = logs.failure(failed.log)
        if failed.control_error:
            cause = self.machine_fault(failed)
        else:
            cause = self.options.cause_of(entry, self.release) or logs.hint(failed.log)
        return f"{failure.line} ({cause})" if cause else failure.line

    def machine_fault(self, failed: Product) -> str:
        return (
            f"CUDA {self.release} fails here even on a source that is known to be good: {failed.control_error}; "
            "if the host compiler is too new, set NVCC_CCBIN to an older g++"
        )
