"""Plans and runs jobs with one toolkit. `compile`, libraries, `verify` and the JIT all build through this module."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

from kbuild.compiling import logs, scheduler
from kbuild.compiling.caches import Caches
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Job, MissingTool, Step, missing_dependency
from kbuild.compiling.keys.inputs import Inputs
from kbuild.compiling.options import Options
from kbuild.compiling.plan.planner import Planner, dependency_needing_newer_dialect
from kbuild.compiling.results import EntryProducts, Product
from kbuild.cuda import commandline
from kbuild.nvcc.toolkits import engines
from kbuild.nvcc.toolkits.choose import Choice
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.manifest.model import Entry
from kbuild.project.sources.includes import Scanner

K = TypeVar("K")


def without_output(product: Product) -> Product:
    """Returns the product without its output bytes, to save memory."""
    return product._replace(output=b"")


class Builder:
    """Runs one build with one toolkit. Use it in a `with` block."""

    def __init__(
        self,
        choice: Choice,
        options: Options,
        scanner: Scanner | None = None,
        *,
        explicit: bool = False,
        keep_failures: bool = False,
    ) -> None:
        """Sets up the build. If `explicit` is true, the chosen engine overrides the one that a manifest implies."""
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

    def require_runnable(self, steps: list[Step]) -> list[Step]:
        """Returns the steps unchanged. Raises MissingTool if they need an engine or a dependency that is missing."""
        if missing_engines := {step.job.engine for step in steps} - self.usable:
            engine = next(iter(missing_engines))
            need = "NVRTC and cuda-python" if engine is Engine.NVRTC else engine
            raise MissingTool(f"it needs {need} for {self.toolkit}")
        if dependency := missing_dependency(steps):
            raise MissingTool(dependency.how_to_get)
        return steps

    def warn_of_dialects(self, entries: Iterable[Entry]) -> None:
        """Warns once for each dependency that needs a newer C++ dialect than an entry's `-std` flag asks for."""
        replaced_dialects = {}
        for entry in entries:
            if not entry.depends:
                continue
            line = commandline.parse(entry.flags.on(self.release))
            if line.has("--std") and (dependency := dependency_needing_newer_dialect(line, entry)):
                replaced_dialects[dependency] = line.dialect
        for dependency, dialect in replaced_dialects.items():
            self.options.warn(
                f"{dependency.name} {dependency.version} needs {dependency.dialect.upper()}, "
                f"so that replaces -std={dialect}"
            )

    def _run(self, jobs: Iterable[Job], deliver: Callable[[Product], None]) -> None:
        scheduler.make(jobs, self.compilers, self.inputs, self.caches, self.options, deliver)

    def make(
        self, plans: Mapping[K, Sequence[Step]], take: Callable[[Product], Product] = lambda product: product
    ) -> dict[K, EntryProducts]:
        """Runs the steps of each plan, then the fallbacks of those that failed, and returns each plan's products.

        Equal jobs run once. `take` gets each product as soon as it is ready, and returns the product to keep.
        """
        products: dict[Job, Product] = {}

        def deliver(product: Product) -> None:
            self.caches.count(product)
            products[product.job] = take(product)

        steps = [step for plan in plans.values() for step in plan]
        self._run((step.job for step in steps), deliver)
        retries = {step: step.fallback for step in steps if step.fallback and not products[step.job].ok}
        self._run(retries.values(), deliver)
        results = {}
        for key, plan in plans.items():
            results[key] = EntryProducts([products[retries.get(step, step.job)] for step in plan])
        return results

    def failure_reason(self, entry: Entry, failed: Product) -> str:
        """Returns the compiler's first error, followed by its cause if that is known."""
        failure = logs.failure(failed.log)
        if failed.control_error:
            cause = self.machine_fault(failed)
        else:
            cause = self.options.cause_of(entry, self.release) or logs.hint(failed.log)
        return f"{failure.line} ({cause})" if cause else failure.line

    def machine_fault(self, failed: Product) -> str:
        """Returns the message for a failure that this machine caused, as its control compile failed too."""
        return (
            f"CUDA {self.release} fails here even on a source that is known to be good: {failed.control_error}; "
            "if the host compiler is too new, set NVCC_CCBIN to an older g++"
        )
