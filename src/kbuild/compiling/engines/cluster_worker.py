"""Runs on a Dask worker: advertises the worker's toolchains, and runs jobs and steps in scratch folders."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import functools
import logging
import os
import pickle
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from kbuild.cache.evidence import StoredEvidence
from kbuild.cache.steps import StepCache
from kbuild.compiling import cache_settings
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.engines.local import Engines
from kbuild.compiling.environment import VARIABLES, include_dirs
from kbuild.compiling.job import Binding, Job, Outcome
from kbuild.compiling.keys.inputs import Inputs
from kbuild.errors import ToolchainError
from kbuild.nvcc import remote_steps
from kbuild.nvcc.remote_steps import StepOrder, StepReply
from kbuild.nvcc.toolkits import discover
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.identity import engine_identity
from kbuild.nvcc.toolkits.toolkit import Toolkit
from kbuild.project.config import Config
from kbuild.project.dependencies.known import Resolver
from kbuild.system import files
from kbuild.system import scratch as scratches
from kbuild.system.limits import usable_cores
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


def pickled(order: Order | StepOrder) -> bytes:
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


def toolkits_for_jobs(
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


def step_identity(toolkit: Toolkit) -> str:
    """Identifies a toolkit for single steps, which need no host compiler."""
    return files.digest(f"steps {VERSION} {engine_identity(toolkit, Engine.NVCC)}".encode())


def toolkits_for_steps(identity: str, version: str) -> dict[str, Toolkit]:
    """Maps the client's `step_identity` to a toolkit on this worker that has it, if one does."""
    for toolkit in discover.candidates():
        if toolkit and toolkit.version == version and step_identity(toolkit) == identity:
            return {identity: toolkit}
    return {}


def plugin(find_toolkits: Callable[[], dict[str, Toolkit]]) -> Any:
    """Returns a Dask plugin that makes each worker offer its slots, and the toolkits that it finds, as resources."""
    import distributed

    class Offer(distributed.WorkerPlugin):  # type: ignore[misc,unused-ignore]
        """Sets a worker's resources when the worker joins."""

        idempotent = False

        async def setup(self, worker: Any) -> None:
            toolkits = await asyncio.to_thread(find_toolkits)
            worker.extensions.setdefault(_TOOLKITS, {}).update(toolkits)
            offer = dict.fromkeys(map(tag, toolkits), _UNLIMITED)
            offer[SLOT] = min(worker.state.nthreads, usable_cores())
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


def run_step(order_bytes: bytes, identity: str, timeout: float) -> StepReply | None:
    """Runs one step. Returns None if this worker's toolkit has changed since it was offered."""
    toolkit = _toolkit(identity)
    if step_identity(toolkit) != identity:
        return None
    with contextlib.closing(Processes(timeout)) as processes:
        return remote_steps.carry_out(pickle.loads(order_bytes), toolkit, processes)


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
