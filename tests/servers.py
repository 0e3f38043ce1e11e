"""Real servers on loopback, for the tests and the benchmarks."""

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

KEY, SECRET = "kbuild-test-key", "kbuild-test-secret-0123456789"


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)


@contextlib.contextmanager
def running(command, folder, environment=None):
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
    process: subprocess.Popen
    endpoint: str
    bucket: str = "cache"

    @property
    def environment(self):
        return s3_environment(self.endpoint)

    def store(self, prefix=None):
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
        """A new server takes a write or two, and then stalls for some seconds while it adds volumes."""
        assert self.process.poll() is None, "SeaweedFS stopped"
        with contextlib.suppress(Exception):
            for _ in range(6):
                self.store().put(f"ready-{os.urandom(4).hex()}", os.urandom(1 << 16), mode="create")
                time.sleep(0.5)
            return True
        return False

    @contextlib.contextmanager
    def stalled(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


@contextlib.contextmanager
def s3(weed, folder):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    (folder / "buckets").mkdir()
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = [
        weed,
        "server",
        "-s3",
        "-dir=.",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3.config=s3.json",
        "-master.telemetry=false",
    ]
    command += [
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
    address: str
    scheduler: subprocess.Popen
    workers: list

    def scheduler_seconds(self):
        fields = Path(f"/proc/{self.scheduler.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def dask(folder, workers, environment=None):
    port = free_port()
    address, dask_command = f"tcp://127.0.0.1:{port}", [sys.executable, "-m", "dask"]
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        scheduler = stack.enter_context(running([*dask_command, "scheduler", "--port", port, *quiet], folder))
        command = [*dask_command, "worker", address, "--nthreads", 1, "--no-nanny", *quiet]
        started = [stack.enter_context(running(command, folder, environment)) for _ in range(workers)]
        wait_until(lambda: (folder / "server.log").read_text().count("Registered to") == workers, "the workers")
        yield Dask(address, scheduler, started)
