"""Runs real S3 and Dask servers on the loopback interface, for the tests and the benchmarks."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

KEY = "kbuild-test-key"
SECRET = "kbuild-test-secret-0123456789"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, description, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {description}"
        time.sleep(0.05)


@contextlib.contextmanager
def running(command, folder, environment=None):
    """Runs a command that logs to server.log in the folder, and kills its process group when the block ends."""
    with open(folder / "server.log", "ab") as log:
        variables = {**os.environ, **(environment or {})}
        process = subprocess.Popen(
            list(map(str, command)), cwd=folder, env=variables, stdout=log, stderr=log, start_new_session=True
        )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def s3_environment(endpoint):
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }


@dataclass
class S3:
    """Holds a running S3 server."""

    process: subprocess.Popen
    endpoint: str
    bucket: str = "cache"

    @property
    def environment(self):
        return s3_environment(self.endpoint)

    def store(self, prefix=None):
        """Returns an obstore client for the bucket, which does not retry."""
        from obstore.store import S3Store

        keys = {"access_key_id": KEY, "secret_access_key": SECRET, "region": "us-east-1"}
        client = {"allow_http": True, "timeout": "2s"}
        return S3Store(
            self.bucket,
            prefix=prefix,
            endpoint=self.endpoint,
            client_options=client,
            retry_config={"max_retries": 0},
            **keys,
        )

    def is_ready(self):
        """Tells whether the server accepts several writes in a row.

        A new server accepts a write or two, and then stalls for some seconds while it adds volumes.
        """
        assert self.process.poll() is None, "SeaweedFS stopped"
        with contextlib.suppress(Exception):
            for _ in range(6):
                self.store().put(f"ready-{os.urandom(4).hex()}", os.urandom(1 << 16), mode="create")
                time.sleep(0.5)
            return True
        return False

    @contextlib.contextmanager
    def stalled(self):
        """Suspends the server inside the block, so that requests to it hang."""
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def s3(weed, folder):
    """Runs SeaweedFS, whose program is `weed`, as an S3 server that keeps its data in the folder."""
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "buckets").mkdir()
    ports = {}
    for service in ("master", "volume", "filer", "s3"):
        ports[f"{service}.port"] = free_port()
        ports[f"{service}.port.grpc"] = free_port()
    command = [
        weed,
        "server",
        "-s3",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.config=s3.json",
        "-master.telemetry=false",
        "-master.volumeSizeLimitMB=64",
        "-master.raftHashicorp",
        "-s3.port.iceberg=0",
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with running(command, folder) as process:
        server = S3(process, f"http://127.0.0.1:{ports['s3.port']}")
        wait_until(server.is_ready, "SeaweedFS")
        yield server


@dataclass
class Dask:
    """Holds a running Dask cluster."""

    address: str
    scheduler: subprocess.Popen
    workers: list

    def scheduler_seconds(self):
        """Returns the CPU time that the scheduler has used."""
        fields = Path(f"/proc/{self.scheduler.pid}/stat").read_text().rpartition(")")[2].split()
        user_ticks, system_ticks = map(int, fields[11:13])
        return (user_ticks + system_ticks) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def dask(folder, workers, environment=None, *, tls=None, worker_prefix=()):
    """Runs a Dask scheduler with that many single-threaded workers. `environment` applies only to the workers.

    `tls` is a file with a certificate and its key. `worker_prefix` is a command to run each worker under.
    """
    port = free_port()
    address = f"{'tls' if tls else 'tcp'}://127.0.0.1:{port}"
    dask_command = [sys.executable, "-m", "dask"]
    local_options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    if tls:
        local_options += ["--protocol", "tls", "--tls-ca-file", tls, "--tls-cert", tls, "--tls-key", tls]
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(running([*dask_command, "scheduler", "--port", port, *local_options], folder))
        command = [*worker_prefix, *dask_command, "worker", address, "--nthreads", 1, "--no-nanny", *local_options]
        processes = [stack.enter_context(running(command, folder, environment)) for _ in range(workers)]
        wait_until(lambda: (folder / "server.log").read_text().count("Registered to") == workers, "the workers")
        yield Dask(address, scheduler, processes)
