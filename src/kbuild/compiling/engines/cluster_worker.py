"""Runs on a Dask worker: advertises the worker's toolchains, and compiles jobs in scratch folders."""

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
from kbuild.compiling.job import Binding, Job, Outcome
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

_TOOLKITS = "kbuild-toolkits"  # the key in `worker.extensions` of a map from toolchain identity to toolkit


class Order(NamedTuple):
    """Holds a job that the client sends to a worker, with the settings to run it under."""

    job: Job
    identity: str
    environment: dict[str, str]  # the client's values of the variables that are in keys
    timeout: float
    names: list[str]  # the paths of the files sent with it, relative to the job's folder


class Reply(NamedTuple):
    """Holds the result that a worker sends back."""

    outcome: Outcome
    evidence: StoredEvidence | None
    has_paths: bool  # the output contains the worker's paths or file times


def tag(identity: str) -> str:
    """Returns the name of the Dask resource that a worker with this toolchain offers."""
    return f"kbuild-{identity[:24]}"


def pickled(order: Order) -> bytes:
    """Pickles an order, because Dask would otherwise search its tuples and strings for the keys of other tasks."""
    return pickle.dumps(order)


def _compilers(toolkit: Toolkit, environment: Mapping[str, str]) -> Compilers:
    """Returns the worker's compilers, with the client's values for every variable that is in a key."""
    worker_environment = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    return Compilers(toolkit, {**worker_environment, **environment})


def _has_identity(toolkit: Toolkit, environment: Mapping[str, str], job: Job, identity: str) -> bool:
    try:
        return _compilers(toolkit, environment).identity(job) == identity
    except ToolchainError:
        return False


def _matching_toolkits(
    client_version: str, version: str, samples: Mapping[str, Job], environment: Mapping[str, str]
) -> dict[str, Toolkit]:
    """Maps each of the client's toolchain identities to the first toolkit on this worker that has it.

    `client_version` is kbuild's version and `version` is the toolkit's. `samples` has one job for each identity.
    """
    if client_version != VERSION:
        return {}
    toolkits = [toolkit for toolkit in discover.candidates() if toolkit and toolkit.version == version]
    matches = {}
    for identity, job in samples.items():
        for toolkit in reversed(toolkits):
            if _has_identity(toolkit, environment, job, identity):
                matches[identity] = toolkit
    return matches


def slots(threads: int, memory_limit: int | None) -> int:
    """Returns how many compilers a worker may run at once. Dask's memory monitor does not see child processes."""
    jobs_in_memory = memory_limit // MEMORY_PER_JOB if memory_limit else _UNLIMITED
    return max(min(threads, default_jobs(), jobs_in_memory), 1)


def plugin(client_version: str, version: str, samples: dict[str, Job], environment: dict[str, str]) -> Any:
    """Returns a Dask plugin that makes each worker offer its slots and its matching toolchains as resources."""
    import distributed

    class Offer(distributed.WorkerPlugin):  # type: ignore[misc,unused-ignore]
        """Sets a worker's resources when the worker joins."""

        async def setup(self, worker: Any) -> None:
            toolkits = await asyncio.to_thread(_matching_toolkits, client_version, version, samples, environment)
            worker.extensions.setdefault(_TOOLKITS, {}).update(toolkits)
            offer = dict.fromkeys(map(tag, toolkits), _UNLIMITED)
            offer[SLOT] = slots(worker.state.nthreads, worker.memory_manager.memory_limit)
            # An operator's own `--resources kbuild-slot=N` takes precedence.
            await worker.set_resources(
                **{name: amount for name, amount in offer.items() if name not in worker.state.total_resources}
            )

    return Offer()


@functools.cache
def _engines(identity: str, timeout: float, environment: frozenset[tuple[str, str]]) -> Engines:
    """Returns the engines for a toolchain. They live as long as the worker, since NVRTC's processes start slowly."""
    engines = Engines(_compilers(_toolkit(identity), dict(environment)), _UNLIMITED, Processes(timeout))
    atexit.register(engines.processes.cancel)
    return engines


def _toolkit(identity: str) -> Toolkit:
    import distributed

    offered: dict[str, Toolkit] = distributed.get_worker().extensions[_TOOLKITS]
    return offered[identity]


@contextlib.contextmanager
def _step_cache() -> Iterator[StepCache]:
    """Opens the worker's own caches, as its environment configures them."""
    store = cache_settings.local(Config())
    remote = cache_settings.remote(Config(), logging.getLogger("distributed.worker").warning)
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
            path = os.path.normpath(os.path.join(root, name))
            os.makedirs(os.path.dirname(path), exist_ok=True)
            files.write_atomically(path, content, sync=False)
        resolve = Resolver()
        dependencies = tuple(resolve(dependency.name) or dependency for dependency in order.job.dependencies)
        job = order.job._replace(root=root, dependencies=dependencies)
        with _step_cache() as steps:
            outcome = engines.run(job, steps)
        inputs = Inputs(compilers)
        evidence, _, binding = inputs.gather(job, outcome)
        has_paths = binding is not Binding.NONE
        if evidence is None or inputs.gap(job):
            return Reply(outcome, None, has_paths)
        stored = inputs.to_store(job, outcome.read or (), evidence._replace(links={}, times={}))
        return Reply(outcome._replace(read=()), stored, has_paths or bool(outcome.dated))
