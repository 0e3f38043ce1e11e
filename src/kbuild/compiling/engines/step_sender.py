"""Sends the launcher's heavy steps to the cluster that KBUILD_CLUSTER names. Any trouble makes a step run here."""

from __future__ import annotations

import logging
import threading
import time
import warnings
from concurrent.futures import Future, wait
from typing import TYPE_CHECKING

from kbuild.compiling.compilers import Compilers
from kbuild.nvcc.remote_steps import StepOrder, StepReply
from kbuild.system import debug
from kbuild.system.checksummed import Notes
from kbuild.system.folders import cache_dir
from kbuild.system.processes import CancelledError, Processes

if TYPE_CHECKING:
    from kbuild.compiling.engines.cluster import Cluster

_SECONDS_TO_CONNECT = 3.0
_SECONDS_TO_START = 30.0  # to connect, and for the workers to find their toolkits
# A step may take this many times as long as it did before, besides the time in the queue.
_SLOWEST_WORKER = 4
_SECONDS_FOR_AN_UNKNOWN_STEP = 150.0
# After trouble, the launchers of a build leave the cluster alone for this long, so that not each of them waits.
_SECONDS_OF_REST = 60.0


class StepSender:
    """Connects to the cluster when the first step is worth sending."""

    def __init__(self, address: str, compilers: Compilers, processes: Processes) -> None:
        self._address = address
        self._compilers = compilers
        self._processes = processes
        self._cluster: Cluster | None = None
        self._lock = threading.Lock()
        self._notes = Notes(cache_dir(), "tools")

    def _connect(self) -> Cluster:
        from kbuild.compiling.engines.cluster import Cluster

        with self._lock:
            if self._cluster is None:
                # The launcher prints only what nvcc would.
                logging.disable()
                warnings.simplefilter("ignore")
                cluster = Cluster(self._address, self._compilers, self._processes.timeout, _SECONDS_TO_CONNECT)
                cluster.ask_for_step_workers()
                self._cluster = cluster
            return self._cluster

    def _send(self, order: StepOrder, reply: Future[StepReply | None]) -> None:
        try:
            reply.set_result(self._connect().run_step(order))
        except Exception as error:
            reply.set_exception(error)

    def _wait(self, reply: Future[StepReply | None], order: StepOrder) -> StepReply | None:
        """Waits for a reply, but not for ever: a scheduler or a worker that has stopped would never give one."""
        from kbuild.compiling.engines.cluster import worker_wait_seconds

        allowance = _SLOWEST_WORKER * (order.expected.seconds or _SECONDS_FOR_AN_UNKNOWN_STEP)
        started_at = time.monotonic()
        while not wait([reply], 0.2).done:
            if self._processes.cancelled:
                raise CancelledError
            waited = time.monotonic() - started_at
            if waited > (worker_wait_seconds() + allowance if self._cluster else _SECONDS_TO_START):
                raise TimeoutError("it is too slow")
        return reply.result()

    def __call__(self, order: StepOrder) -> StepReply | None:
        subject = f"cluster in trouble {self._address}"
        if abs(time.time() - (self._notes.recall(subject) or 0)) < _SECONDS_OF_REST:
            return None
        reply: Future[StepReply | None] = Future()
        threading.Thread(target=self._send, args=(order, reply), daemon=True).start()
        try:
            return self._wait(reply, order)
        except CancelledError:
            raise
        except Exception as error:
            debug.log(f"the cluster is not used: {error}")
            self._notes.remember(subject, time.time())
            return None
