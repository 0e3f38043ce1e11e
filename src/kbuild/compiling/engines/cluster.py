"""Runs jobs on a Dask cluster whose workers share no files with this machine."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from kbuild.cache import evidence
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.engines import cluster_worker
from kbuild.compiling.environment import VARIABLES
from kbuild.compiling.job import Job, Outcome
from kbuild.compiling.keys.inputs import Inputs
from kbuild.errors import ToolchainError
from kbuild.nvcc.remote_steps import StepOrder, StepReply
from kbuild.system import files
from kbuild.system.processes import CancelledError
from kbuild.version import VERSION

_DEFAULT_WAIT = 60.0
_SMALLEST_WINDOW = 64
# A step can as well run here, so it does not wait for a worker to join.
_SECONDS_FOR_A_STEP_WORKER = 1.5


def worker_wait_seconds() -> float:
    """Returns how long to wait for a suitable worker. Workers that a batch system starts may sit in its queue."""
    with contextlib.suppress(ValueError):
        return float(os.environ.get("KBUILD_CLUSTER_WAIT", _DEFAULT_WAIT))
    return _DEFAULT_WAIT


def _connect(address: str, timeout: float) -> Any:
    try:
        import distributed
    except ImportError:
        raise ToolchainError("--cluster needs Dask; run `pip install 'dask[distributed]'`") from None
    try:
        # For a tls:// address, Dask takes the certificates from its own configuration.
        security = distributed.Security(require_encryption=True) if address.startswith("tls://") else None
        return distributed.Client(address, timeout=timeout, security=security, set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise ToolchainError(f"the Dask scheduler at {address} cannot be reached: {error}") from None


class Cluster:
    """Sends one build's jobs, or one command's steps, to Dask. `window` is the number of jobs to keep in flight."""

    def __init__(self, address: str, compilers: Compilers, timeout: float, seconds_to_connect: float = 10) -> None:
        self._compilers = compilers
        self._timeout = timeout
        self._address = address
        self._blobs: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._abandoned = False
        self._priority: dict[Job, int] = {}
        self._environment = {name: compilers.environment[name] for name in VARIABLES if name in compilers.environment}
        self._identities: list[str] = []
        self._client = _connect(address, seconds_to_connect)
        self._name = f"kbuild-{os.urandom(8).hex()}"
        self._last_seen = self._last_asked = time.monotonic()
        self.window = _SMALLEST_WINDOW

    def ask_for_job_workers(self, jobs: Sequence[Job]) -> None:
        """Has each worker, now and later, offer those of the jobs' toolchains that it has."""
        self._priority = {job: -rank for rank, job in enumerate(jobs)}
        samples = {self._compilers.identity(job): job for job in jobs}
        self._identities = list(samples)
        version = self._compilers.toolkit.version
        find = functools.partial(cluster_worker.toolkits_for_jobs, VERSION, version, samples, self._environment)
        try:
            self._client.register_plugin(cluster_worker.plugin(find), name=self._name)
        except Exception as error:
            raise ToolchainError(
                f"the scheduler at {self._address}, or a worker, cannot run kbuild {VERSION}; "
                f"install it on both ({error})"
            ) from None
        self._last_seen = time.monotonic()
        # Enough jobs in flight to keep every slot busy, within what this process may hold open.
        largest_window = min(os.sysconf("SC_OPEN_MAX") // 2, 4096)
        self.window = min(max(2 * self._slots(), _SMALLEST_WINDOW), largest_window)

    def ask_for_step_workers(self) -> None:
        """Has each worker offer the toolkit for single steps. The request stays, for the launchers that follow."""
        toolkit = self._compilers.toolkit
        identity = cluster_worker.step_identity(toolkit)
        self._identities = [identity]
        if self._slots():
            return
        # Another launcher may be asking too. Each waits for the offers, since Dask would leave an earlier task unrun.
        plugin = cluster_worker.plugin(functools.partial(cluster_worker.toolkits_for_steps, identity, toolkit.version))
        self._client.register_plugin(plugin, name=cluster_worker.tag(identity))
        self._last_seen = time.monotonic()

    def _slots(self) -> int:
        """Returns the number of job slots on offer for the build's least available toolchain."""
        workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
        offers = [worker["resources"] for worker in workers]

        def slots_for(identity: str) -> int:
            tag = cluster_worker.tag(identity)
            return sum(int(offer.get(cluster_worker.SLOT, 0)) for offer in offers if tag in offer)

        return min(map(slots_for, self._identities))

    def run_step(self, order: StepOrder) -> StepReply | None:
        """Runs a step on a worker. Returns None if the worker declined it. Raises ToolchainError if none is left."""
        (identity,) = self._identities
        future = self._client.submit(
            cluster_worker.run_step,
            cluster_worker.pickled(order),
            identity,
            self._timeout,
            key=f"kbuild-step-{os.urandom(12).hex()}",
            resources={cluster_worker.SLOT: 1, cluster_worker.tag(identity): 1},
        )
        reply: StepReply | None = self._result(future, _SECONDS_FOR_A_STEP_WORKER)
        return reply

    def _blob(self, path: str, digest: str) -> Any:
        """Uploads a file once, and returns its future. Returns None if the file no longer has this digest.

        The upload is a task, not scattered data: the scheduler keeps it, so a lost worker's inputs need not be resent.
        """
        with self._lock:
            if digest not in self._blobs:
                content = files.read_file(path)
                if files.digest(content) != digest:
                    return None
                self._blobs[digest] = self._client.submit(bytes, content, key=f"kbuild-input-{digest}", priority=1)
            return self._blobs[digest]

    def _check_for_workers(self, patience: float) -> None:
        """Raises ToolchainError if there has been no suitable worker for too long. It asks at most once a second."""
        with self._lock:
            now = time.monotonic()
            if now - self._last_asked > 1:
                self._last_asked = now
                if self._slots():
                    self._last_seen = now
            if now - self._last_seen > patience:
                raise ToolchainError(
                    f"no worker at {self._address} has the same {self._compilers.toolkit} and host compiler; "
                    "install them there, or set KBUILD_CLUSTER_WAIT to wait longer for workers"
                )

    def _result(self, future: Any, patience: float) -> Any:
        """Waits for a worker's reply. Returns None if the job killed its workers, or the worker declined it."""
        import distributed

        # Dask's own timeout is not safe to hit from many threads at once.
        done = threading.Event()
        future.add_done_callback(lambda _: done.set())
        while not done.wait(1):
            if self._abandoned:
                raise CancelledError
            self._check_for_workers(patience)
        try:
            return future.result()
        except distributed.KilledWorker:
            return None

    def run(self, job: Job, inputs: Inputs) -> Outcome | None:
        """Runs the job on a worker.

        Returns None if it has to run here: its inputs cannot all be named in advance, or the worker's differ.
        """
        uses_local_paths = os.path.isabs(job.source) or any(dependency.is_mapped for dependency in job.dependencies)
        if uses_local_paths or inputs.gap(job) or inputs.closure(job).computed:
            return None
        digests = inputs.describe(job).files
        blobs = {
            name: self._blob(os.path.join(job.root, name), digest)
            for name, digest in digests.items()
            if digest and not os.path.isabs(name)
        }
        if None in blobs.values():
            return None
        identity = self._compilers.identity(job)
        order = cluster_worker.Order(job._replace(root=""), identity, self._environment, self._timeout, list(blobs))
        try:
            future = self._client.submit(
                cluster_worker.run,
                cluster_worker.pickled(order),
                *blobs.values(),
                key=f"kbuild-{job.engine}-{os.urandom(12).hex()}",
                resources={cluster_worker.SLOT: 1, cluster_worker.tag(identity): 1},
                priority=self._priority.get(job, 0),
            )
            reply: cluster_worker.Reply | None = self._result(future, max(worker_wait_seconds(), 1.5))
        except (CancelledError, ToolchainError):
            raise
        except Exception as error:
            raise ToolchainError(f"the cluster at {self._address} failed: {type(error).__name__}: {error}") from None
        if reply is None:
            return None
        if reply.evidence is None:
            # Without a list of the files read, a failure may be due to a file that was not sent.
            # That can make the worker's control compile fail too.
            return reply.outcome if reply.outcome.transient and not reply.outcome.control_error else None
        # The worker had only the files that were sent. Here, another might have been found first.
        if inputs.stale_reason(job, reply.evidence):
            return None
        site = inputs.site(job)
        listed_files = evidence.unpacked(reply.evidence.listing).files
        outside_files = [site.locate(path) for path in listed_files if path.startswith(("<", "/"))]
        read = (*reply.evidence.inputs, *outside_files)
        # A result that contains the worker's paths is usable, but differs from a local compile's, so it is not cached.
        return reply.outcome._replace(read=None if reply.has_paths else read)

    def abandon(self) -> None:
        """Makes the threads that wait for a worker raise CancelledError."""
        self._abandoned = True

    def close(self) -> None:
        """Unregisters the plugin and disconnects.

        A plugin left behind would be set up on every worker that joins, for as long as the scheduler lives.
        """
        with contextlib.suppress(Exception):
            self._client.unregister_worker_plugin(self._name)
        self._client.close()
