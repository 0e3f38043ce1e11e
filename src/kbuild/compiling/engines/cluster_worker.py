"""What runs on a Dask worker: it says which toolchains it has, and compiles jobs in scratch folders."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import logging
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from kbuild.cache.evidence import StoredEvidence
from kbuild.cache.steps import StepCache
from kbuild.compiling import cache_settings
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.engines.local import MEMORY_PER_JOB, Engines, default_jobs
from kbuild.compiling.environment import VARIABLES, include_dirs
from kbuild.compiling.job import Job, Outcome
from kbuild.compiling.keys.inputs import Inputs
from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits import discover
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.project.config import Config
from kbuild.project.dependencies.known import Resolver
from kbuild.system import files
from kbuild.system import scratch as scratches
from kbuild.system.processes import Processes
from kbuild.version import VERSION

SLOT = "kbuild-slot"
_UNLIMITED = 1 << 20

_TOOLKITS = "kbuild-toolkits"  # among a worker's extensions: for each identity that it offers, the toolkit


class Order(NamedTuple):
    job: Job
    identity: str
    environment: dict[str, str]  # the client's values of the variables that are in keys
    timeout: float
    names: list[str]  # of the files that come with it, relative to the job's folder


class Reply(NamedTuple):
    outcome: Outcome
    evidence: StoredEvidence | None
    has_paths: bool


def tag(identity: str) -> str:
    """The resource that a worker with this toolchain offers."""
    return f"kbuild-{identity[:24]}"


def pickled(order: Order) -> bytes:
    """Dask would otherwise search the order's tuples and strings for the keys of other tasks."""
    return pickle.dumps(order)


def _compilers(toolkit: Toolkit, environment: Mapping[str, str]) -> Compilers:
    return Compilers(
        toolkit, {**{name: value for name, value in os.environ.items() if name not in VARIABLES}, **environment}
    )


def _has(toolkit: Toolkit, environment: Mapping[str, str], job: Job, identity: str) -> bool:
    try:
        return _compilers(toolkit, environment).identity(job) == identity
    except ToolchainError:
        return False


def _find(
    client_version: str, version: str, samples: Mapping[str, Job], environment: Mapping[str, str]
) -> dict[str, Toolkit]:
    if client_version != VERSION:
        return {}
    toolkits = [toolkit for toolkit in discover.candidates() if toolkit and toolkit.version == version]
    return {
        identity: toolkit
        for identity, job in samples.items()
        for toolkit in reversed(toolkits)
        if _has(toolkit, environment, job, identity)
    }


def slots(threads: int, memory_limit: int | None) -> int:
    """Dask's memory monitor does not see child processes, so compilers are budgeted here."""
    return max(min(threads, default_jobs(), (memory_limit or _UNLIMITED * MEMORY_PER_JOB) // MEMORY_PER_JOB), 1)


def plugin(client_version: str, version: str, samples: dict[str, Job], environment: dict[str, str]) -> Any:
    import distributed

    class Offer(distributed.WorkerPlugin):  # type: ignore[misc,unused-ignore]
        async def setup(self, worker: Any) -> None:
            found = await asyncio.to_thread(_find, client_version, version, samples, environment)
            worker.extensions.setdefault(_TOOLKITS, {}).update(found)
            offer = dict.fromkeys(map(tag, found), _UNLIMITED) | {
                SLOT: slots(worker.state.nthreads, worker.memory_manager.memory_limit)
            }
            # An operator's own `--resources kbuild-slot=N` stands.
            await worker.set_resources(
                **{name: n for name, n in offer.items() if name not in worker.state.total_resources}
            )

    return Offer()


@functools.cache
def _engines(identity: str, timeout: float, environment: frozenset[tuple[str, str]]) -> Engines:
    """They last as long as the worker, since NVRTC's processes are slow to start."""
    engines = Engines(_compilers(_toolkit(identity), dict(environment)), _UNLIMITED, Processes(timeout))
    atexit.register(engines.processes.cancel)
    return engines


def _toolkit(identity: str) -> Toolkit:
    import distributed

    offered: dict[str, Toolkit] = distributed.get_worker().extensions[_TOOLKITS]
    return offered[identity]


@contextlib.contextmanager
def _step_cache() -> Iterator[StepCache]:
    """The worker's own caches, as its environment names them."""
    store, remote = (
        cache_settings.local(Config()),
        cache_settings.remote(Config(), logging.getLogger("distributed.worker").warning),
    )
    try:
        yield StepCache(store, lambda: remote)
    finally:
        if remote:
            remote.close()
        store.trim()


def run(order_bytes: bytes, *contents: bytes) -> Reply | None:
    """Compiles one order. Returns None if this worker's toolchain has changed since it was offered."""
    order: Order = pickle.loads(order_bytes)
    compilers = _compilers(_toolkit(order.identity), order.environment)
    if compilers.identity(order.job) != order.identity:
        return None
    engines = _engines(order.identity, order.timeout, frozenset(order.environment.items()))
    with scratches.folder() as scratch:
        # Deep enough that every "../" stays inside the scratch folder.
        depth = max(
            os.path.normpath(name).split(os.sep).count("..")
            for name in (*order.names, *include_dirs(order.job, order.environment))
        )
        root = os.path.join(os.path.realpath(scratch), *["project"] * (depth + 1))
        os.makedirs(root)
        for name, content in zip(order.names, contents, strict=True):
            os.makedirs(os.path.dirname(path := os.path.normpath(os.path.join(root, name))), exist_ok=True)
            files.write_atomically(path, content, sync=False)
        resolve = Resolver()
        job = order.job._replace(
            root=root, dependencies=tuple(resolve(one.name) or one for one in order.job.dependencies)
        )
        with _step_cache() as steps:
            outcome = engines.run(job, steps)
        inputs = Inputs(compilers)
        found, _, has_paths = inputs.gather(job, outcome)
        if found is None or inputs.gap(job):
            return Reply(outcome, None, has_paths)
        stored = inputs.to_store(job, outcome.read or (), found._replace(links={}, times={}))
        return Reply(outcome._replace(read=()), stored, has_paths or bool(outcome.dated))
