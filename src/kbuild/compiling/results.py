"""Defines a build's results: for a job, for all of an entry's jobs, and for the entry."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.cache.evidence import StoredEvidence
from kbuild.compiling.job import Job
from kbuild.compiling.keys.description import Description
from kbuild.compiling.logs import Resources
from kbuild.cuda.releases import Release
from kbuild.nvcc.rungs import Rung, costliest
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.manifest.model import Entry
from kbuild.system.enums import StrEnum


class Product(NamedTuple):
    """Holds the result of one job, whether it was compiled or came from a cache."""

    job: Job
    ok: bool
    output: bytes
    log: str
    cached: bool
    description: Description
    path: str | None = None  # in the cache, unless that cannot be written
    evidence: StoredEvidence | None = None
    uncacheable: str = ""  # why it will never be a hit
    miss: str = ""  # why a stored result was stale
    transient: bool = False
    read: tuple[str, ...] = ()  # the project's files, as the compiler named them
    signatures: str = ""
    control_error: str = ""
    read_outside: tuple[str, ...] = ()  # the files read outside the project, if no evidence lists them
    rung: Rung | None = None  # the stage at which cached device code was reused, though the files had changed
    never_started: bool = False  # the job never started, because the deadline had passed
    key: str = ""  # the key under which it is stored
    seconds_saved: float = 0.0
    seconds_spent: float = 0.0  # by the compilers, in this run


class EntryProducts(NamedTuple):
    """Holds the products of all of an entry's steps."""

    products: list[Product]  # one for each step

    @property
    def failure(self) -> Product | None:
        """Returns the first product that failed, if any did."""
        return next((product for product in self.products if not product.ok), None)

    @property
    def cached(self) -> bool:
        return all(product.cached for product in self.products)

    @property
    def log(self) -> str:
        return "\n".join(product.log for product in self.products if product.log.strip())

    @property
    def rung(self) -> Rung | None:
        """Returns the costliest rung that any step reached, or None if a step was compiled in full."""
        return costliest(Rung.FILES if product.cached else product.rung for product in self.products)

    def engine(self, default: Engine) -> Engine:
        """Returns the engine to report. ptxas and the host compiler do not count, since they work for either."""
        used = {product.job.engine for product in self.products}
        return next((engine for engine in (Engine.NVRTC, Engine.NVCC) if engine in used), default)


class Status(StrEnum):
    """Says how an entry's build ended."""

    COMPILED = "compiled"
    CACHED = "cached"
    SKIPPED = "skipped"
    FAILED = "failed"


class BuildResult(NamedTuple):
    """Holds the result of one entry, as it is reported to the user."""

    entry: Entry
    status: Status
    engine: Engine | None  # None if there is no compiler, and none was asked for
    cuda: Release | None
    outputs: tuple[str, ...] = ()
    reason: str = ""
    log: str = ""
    why: str = ""  # what changed since it was last built
    kernels: tuple[Resources, ...] | None = None
    rung: Rung | None = None
