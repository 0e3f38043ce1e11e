"""The shared cache on a real S3 server, archives, and a real Dask cluster."""

import http.server
import json
import os
import shutil
import ssl
import sys
import threading
from typing import ClassVar

import pytest
import servers
from samples import PLAIN


@pytest.fixture
def project(project, toolkit):
    project.write("k.cu", '#include "../shared/value.h"\n__global__ void k(int* p) { *p = VALUE; }')
    project.write("../shared/value.h", "#define VALUE 1")
    project.manifest()
    return project


def second_machine(project, name="second"):
    other = project.elsewhere(name, own_cache=True)
    shutil.copytree(project.root.parent / "shared", other.root.parent / "shared")
    return other


@pytest.fixture(scope="module")
def s3(conda_package, tmp_path_factory):
    with servers.s3(conda_package("seaweedfs") / "bin/weed", tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3, project):
    prefix = os.urandom(8).hex()
    project.environment |= {**s3.environment, "KBUILD_REMOTE_CACHE": f"s3://{s3.bucket}/{prefix}"}
    return s3.store(prefix)


def objects(bucket):
    return [item["path"] for batch in bucket.list() for item in batch]


def test_a_second_machine_compiles_nothing(project, bucket):
    cubin = project.build()[1]
    assert second_machine(project).build() == ("cached", cubin)
    script = "import kbuild; print(kbuild.binary('build.json', target='B200').cached)"
    assert second_machine(project, "jit").run("-c", script, command=[sys.executable]).stdout == "True\n"
    verify = ("verify", "--cuda", project.json("compile")["entries"][0]["cuda"])
    machines = (project, second_machine(project, "verify"))
    assert [machine.json(*verify)["entries"][0]["trials"][0]["cached"] for machine in machines] == [False, True]


def test_read_only_mode_uploads_nothing(project, bucket):
    project.build(KBUILD_REMOTE_CACHE_READ_ONLY=1)
    assert objects(bucket) == []


def test_a_damaged_object_is_a_miss_is_not_overwritten_and_blocks_nothing(project, bucket):
    cubin = project.build()[1]
    damaged = {path: bytes(bucket.get(path).bytes())[:-20] for path in objects(bucket) if path.endswith(".0")}
    assert len(damaged) == 3, "the result, cicc's and ptxas's"
    for path, content in damaged.items():
        bucket.put(path, content)
    assert second_machine(project).build() == ("compiled", cubin)
    assert {path: bytes(bucket.get(path).bytes()) for path in damaged} == damaged
    assert second_machine(project, "third").build() == ("cached", cubin)


def test_with_a_secret_only_what_it_signed_is_a_hit(project, bucket):
    project.build()
    outcomes = [second_machine(project, f"m{n}").build(KBUILD_CACHE_SECRET=secret)[0] for n, secret in enumerate("aba")]
    assert outcomes == ["compiled", "compiled", "cached"]


KEYS = f"aws_access_key_id = {servers.KEY}\naws_secret_access_key = {servers.SECRET}\n"
BY_A_PROCESS = json.dumps({"Version": 1, "AccessKeyId": servers.KEY, "SecretAccessKey": servers.SECRET})
AWS_CONFIGS = {
    "a named profile": ("[profile team]\nendpoint_url = URL\n" + KEYS, {"AWS_PROFILE": "team"}),
    "the default profile, spelled out": ("[profile default]\nendpoint_url = URL\n" + KEYS, {}),
    "the older variable": ("[profile team]\nendpoint_url = URL\n" + KEYS, {"AWS_DEFAULT_PROFILE": "team"}),
    "a services section": (f"[default]\nservices = own\n{KEYS}[services own]\ns3 =\n  endpoint_url = URL\n", {}),
    "a process": (f"[default]\nendpoint_url = URL\ncredential_process = echo '{BY_A_PROCESS}'\n", {}),
}


@pytest.mark.parametrize("how", AWS_CONFIGS)
def test_the_endpoint_and_the_keys_come_from_the_aws_files(how, project, bucket):
    project.build()
    other, (config, variables) = second_machine(project), AWS_CONFIGS[how]
    del other.environment["AWS_ACCESS_KEY_ID"], other.environment["AWS_SECRET_ACCESS_KEY"]
    path = other.write("aws-config", config.replace("URL", other.environment.pop("AWS_ENDPOINT_URL")))
    # Should the endpoint be dropped, the request ends on this machine.
    nowhere = {"https_proxy": f"http://127.0.0.1:{servers.free_port()}", "no_proxy": "127.0.0.1"}
    assert other.build(AWS_CONFIG_FILE=path, **variables, **nowhere)[0] == "cached"


def test_a_profile_that_does_not_exist_is_named(project, bucket):
    assert "(nobody) could not be found" in project.run("compile", AWS_PROFILE="nobody").stderr


@pytest.mark.parametrize("fault", ["stalled", "stopped", "refusing"])
def test_a_store_in_trouble_costs_one_warning_and_shows_no_credentials(fault, project, bucket, s3):
    project.manifest({}, {"name": "other", "flags": ["-DX"]})
    if fault == "stalled":
        with s3.stalled():
            done = project.run("compile")
    elif fault == "stopped":
        done = project.run("compile", AWS_ENDPOINT_URL=f"http://127.0.0.1:{servers.free_port()}")
    else:
        done = project.run("compile", AWS_SECRET_ACCESS_KEY=servers.SECRET + "x")
    assert (done.stderr.count("warning:"), done.stdout.splitlines()[-1].partition(" Took")[0]) == (1, "2 compiled.")
    assert servers.SECRET not in done.stderr
    assert servers.KEY not in done.stderr


WITHOUT_COMPILERS = "from kbuild.nvcc.toolkits import discover; discover.discover = lambda: iter(()); from kbuild.cli import main; main()"


def test_a_machine_with_no_compiler_uses_an_archive_or_a_shared_folder(project, tmp_path):
    bare = {"command": [sys.executable, "-c", WITHOUT_COMPILERS]}
    shared = {"KBUILD_REMOTE_CACHE": (tmp_path / "folder").as_uri()}
    cubin = project.build(**shared)[1]
    assert second_machine(project, "sharing").build(**bare, **shared) == ("cached", cubin)

    project.run("cache", "export", tmp_path / "all.tar")
    other = second_machine(project)
    other.run("compile", status=2, **bare)
    other.run("cache", "import", tmp_path / "all.tar", status=1, KBUILD_CACHE_SECRET="it was not signed")
    other.run("cache", "import", "k.cu", status=2)
    other.run("cache", "import", tmp_path / "all.tar")
    assert other.build(**bare) == other.build() == ("cached", cubin)
    other.write("../shared/value.h", "#define VALUE 2")
    other.run("compile", status=2, **bare)


def test_nothing_remote_is_imported_unless_it_is_configured(project):
    script = "import kbuild, sys; kbuild.compile(); print({'obstore', 'distributed', 'asyncio'} & sys.modules.keys())"
    assert project.run("-c", script, command=[sys.executable]).stdout == "set()\n"


def test_a_cluster_gives_the_local_result_though_a_worker_is_killed(project, toolkit, tmp_path):
    project.write("broken.cu", "__global__ void k() { undeclared(); }")
    kernels = [{"name": f"k{n}", "flags": [f"-DX={n}"]} for n in range(6)]
    project.manifest(*kernels, {"name": "broken", "sources": ["broken.cu"]})
    log = tmp_path / "folders"
    spy = project.script("bin/nvcc", f'case "$*" in *-cubin*) echo "$PWD $*" >> {log};; esac\nexec {toolkit.nvcc} "$@"')
    local = second_machine(project)
    expected = local.json("compile", "--out=out", status=1)
    (tmp_path / "dask").mkdir()
    with servers.dask(tmp_path / "dask", 2, {"PATH": f"{spy.parent}:{os.environ['PATH']}"}) as cluster:
        build = project.start("compile", "--out=out", "--format=json", "--nvcc", spy, "--cluster", cluster.address)
        servers.wait_until(lambda: log.exists() and len(log.read_text().splitlines()) >= 4, "some compiles")
        cluster.workers[0].kill()
        out, err = build.communicate()
        assert build.returncode == 1, err
        lines = log.read_text().splitlines()
        assert not any(line.startswith(str(project.root)) for line in lines), "nothing was compiled in the checkout"
        project.run("compile", "--nvcc", spy, "--cluster", cluster.address, status=1)
        assert len(log.read_text().splitlines()) == len(lines) + 1, "a failure is a result, and is not retried"

        project.write("k.cu", PLAIN)
        odd = project.script("odd/nvcc", f'exec {toolkit.nvcc} "$@"')
        refused = project.run("compile", "--nvcc", odd, "--cluster", cluster.address, status=2, KBUILD_CLUSTER_WAIT=1)
        assert "no worker" in refused.stderr
        result = project.json("verify", ".#k0", "--cuda", toolkit.release, "--cluster", cluster.address, status=0)
        assert result["entries"][0]["trials"][0]["status"] == "builds"
        for comment in ("// one", "// two"):
            project.write("k.cu", f"{comment}\n{PLAIN}")
            (entry,) = project.json("compile", ".#k0", "--cluster", cluster.address, status=0)["entries"]
        assert entry["rung"] == "tokens", "a worker has the ladder"
    for entry in expected["entries"]:
        entry.pop("rung", None)  # a script's steps are not cached
    assert json.loads(out) == expected
    assert all(project.read(path) == local.read(path) for entry in expected["entries"] for path in entry["outputs"])


class _Forbidding(http.server.BaseHTTPRequestHandler):
    """As S3 answers someone who may get and put objects, and may not list them."""

    objects: ClassVar = {}

    def answer(self, status, body=b""):
        self.send_response(status)
        for name, value in (("Content-Length", len(body)), ("ETag", '"1"'), ("Last-Modified", self.date_time_string())):
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        found = self.objects.get(self.path)
        self.answer(200, found) if found else self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")

    def do_PUT(self):
        self.objects[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self.answer(200)


def test_a_forbidden_miss_is_a_miss(project):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Forbidding) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = servers.s3_environment(f"http://127.0.0.1:{server.server_port}")
        project.environment |= {**endpoint, "KBUILD_REMOTE_CACHE": "s3://cache"}
        assert "warning" not in project.run("compile").stderr
        assert second_machine(project).build()[0] == "cached"
        server.shutdown()


def test_a_forked_child_builds_without_the_shared_cache(project, tmp_path):
    project.environment["KBUILD_REMOTE_CACHE"] = (tmp_path / "folder").as_uri()
    script = """import os, kbuild
kbuild.compile()
if not os.fork():
    open("k.cu", "a").write("// more")
    print(kbuild.compile()[0].status, flush=True)
    os._exit(0)
os.wait()"""
    done = project.run("-c", script, command=[sys.executable])
    assert (done.stdout, "forked" in done.stderr) == ("compiled\n", True)


class _Elsewhere(_Forbidding):
    """A bucket in another region than the configured one, on a server that has no conditional writes."""

    protocol_version = "HTTP/1.1"
    objects: ClassVar = {}

    def answer(self, status, body=b""):
        if "/eu-west-1/s3/" in self.headers["Authorization"]:
            return super().answer(status, body)
        self.send_response(301)
        self.send_header("x-amz-bucket-region", "eu-west-1")
        self.send_header("Content-Length", "0")
        return self.end_headers()

    def do_PUT(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        if "If-None-Match" in self.headers:
            return self.answer(501, b"<Error><Code>NotImplemented</Code></Error>")
        self.objects[self.path] = content
        return self.answer(200)


def test_a_bucket_in_another_region_behind_a_private_authority(project, tmp_path):
    key, certificate = tmp_path / "key", tmp_path / "certificate"
    request = [
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        "-subj",
        "/CN=store",
        "-keyout",
        key,
        "-out",
        certificate,
    ]
    project.run(*request, "-addext", "subjectAltName=IP:127.0.0.1", command=["openssl"])
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(certificate, key)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Elsewhere) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        project.environment |= servers.s3_environment(f"https://127.0.0.1:{server.server_port}")
        project.environment |= {"KBUILD_REMOTE_CACHE": "s3://cache", "AWS_CA_BUNDLE": str(certificate)}
        project.environment["AWS_REQUEST_CHECKSUM_CALCULATION"] = "when_required"
        assert "warning" not in project.run("compile").stderr
        assert second_machine(project).build()[0] == "cached"
        server.shutdown()
