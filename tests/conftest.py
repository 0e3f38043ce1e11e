import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jsonschema
import pytest
from samples import NEEDS_12_9

from kbuild.checking.assess import assess_all
from kbuild.cuda import releases
from kbuild.nvcc.toolkits import discover, driver, install, installers
from kbuild.nvcc.toolkits.choose import choose
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.dependencies.known import IMPLICIT, Resolver
from kbuild.project.manifest.model import Entry, Flags, Source
from kbuild.project.manifest.validate import schema
from kbuild.system.limits import usable_cores
from kbuild.system.locks import locked

pytest.register_assert_rewrite("launching")

REPOSITORY = Path(__file__).parent.parent
# Downloads are kept here between runs.
TOOLS = Path(os.environ.get("KBUILD_TESTS_TOOLS") or REPOSITORY / ".toolchains")
GIT = ["git", "-c", "user.name=kbuild tests", "-c", "user.email=tests@example.invalid"]
KBUILD = [sys.executable, "-m", "kbuild"]


# A shell starts a background job with SIGINT ignored, and children inherit that unless there is a handler.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("KBUILD_TESTS_FORBID_SKIPS") and "no GPU" not in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"this skip is not allowed in CI: {report.longrepr}"
    return report


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since many tests wait for a download or a timeout."""
    return usable_cores() + 1


MACHINES_SETTINGS = re.compile(
    r"(AWS|CUTLASS|GIT|NVCC|PRE_COMMIT|TORCH|KBUILD(?!_TESTS))_.*|(C_|CPLUS_)INCLUDE_PATH|CUDA(_HOME|_PATH|CXX|HOSTCXX|ARCHS)"
    r"|CONDA_PREFIX|VIRTUAL_ENV|COLUMNS|(FORCE|NO)_COLOR|CPATH|COMPILER_PATH|MAKEFLAGS"
)


def without_nvcc(folder, scratch):
    """A folder of PATH, or links to all else in it."""
    if not os.path.exists(os.path.join(folder, "nvcc")):
        return folder
    links = scratch.mktemp("bin")
    for program in Path(folder).absolute().iterdir():
        if program.name != "nvcc":
            (links / program.name).symlink_to(program)
    return str(links)


@pytest.fixture(scope="session", autouse=True)
def _isolated(tmp_path_factory):
    """No test sees the machine's toolkits or settings. pip's and conda's stay, since they say where packages are."""
    git_config = tmp_path_factory.mktemp("git") / "config"
    git_config.write_text("[safe]\ndirectory = *\n")
    path = [os.path.dirname(sys.executable), *(without_nvcc(folder, tmp_path_factory) for folder in os.get_exec_path())]
    settings = {
        "KBUILD_CACHE_DIR": tmp_path_factory.mktemp("cache"),
        "KBUILD_TOOLCHAIN_DIR": TOOLS,
        "KBUILD_NO_SYSTEM_TOOLKITS": 1,
        "PATH": os.pathsep.join(path),
        "GIT_CONFIG_GLOBAL": git_config,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "KBUILD_RESUME_IDLE": 6,
        "PIP_COMPILE": "false",
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(MACHINES_SETTINGS.fullmatch, list(os.environ)):
            patch.delenv(name)
        for name, value in settings.items():
            patch.setenv(name, str(value))
        yield


@pytest.fixture(autouse=True)
def _short_prelude(request, monkeypatch):
    """Every nvcc run includes <cmath>, and spends two fifths of its time on the Bessel functions and their kin.

    g++ looks in the `include` of COMPILER_PATH first, and finds that header empty. A test marked `whole_prelude` does not,
    and neither do those of the cache, which has to be right about all that a user's compile reads.
    """
    is_of_the_cache = request.path.relative_to(REPOSITORY / "tests").parts[0] in (
        "cache",
        "compiling",
        "launcher",
        "nvcc",
    )
    if not is_of_the_cache and not request.node.get_closest_marker("whole_prelude"):
        monkeypatch.setenv("COMPILER_PATH", str(REPOSITORY / "tests/cases/short-prelude"))


@pytest.fixture(scope="session")
def toolkit():
    """The one that the `dev` extra installs."""
    if not discover.host_compiler():
        pytest.skip("nvcc needs g++")
    return choose(Engine.NVCC, None, None).toolkit


@pytest.fixture(scope="session")
def release():
    """Installs a release: its wheels, and with `nvcc=True` its nvcc too."""

    def installed(name, nvcc=False):
        if nvcc and not (installers.conda_program() and discover.host_compiler()):
            pytest.skip("nvcc 12 needs micromamba or conda, and g++")
        return install.install(releases.named(name), print, nvcc=nvcc)

    return installed


@pytest.fixture(scope="session")
def conda_package():
    def prefix(spec):
        if not (conda := installers.conda_program()):
            pytest.skip(f"{spec} comes from conda-forge, which needs micromamba or conda")
        folder = TOOLS / spec.replace("=", "-")
        with locked(TOOLS / f".{folder.name}.lock"):
            if not (folder / "complete").exists():
                shutil.rmtree(folder, ignore_errors=True)
                subprocess.run([conda, "create", "-y", "-q", "-p", folder, "-c", "conda-forge", spec], check=True)
                (folder / "complete").touch()
        return folder

    return prefix


def has_hopper():
    found = driver.probe()
    return bool(found and found.gpus and found.gpus[0].capability == 90)


class Project:
    """A folder with a cache of its own, and the real command line."""

    def __init__(self, root, cache):
        self.root, self.cache = root, cache
        self.environment = {"KBUILD_CACHE_DIR": str(cache)}
        root.mkdir(parents=True)

    def write(self, name, content):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def read(self, name):
        return (self.root / name).read_bytes()

    def manifest(self, *kernels, **common):
        default = {"name": "k", "sources": ["k.cu"], "targets": ["sm_100a"], "min_cuda": "12.8"}
        listed = [{**default, **kernel} for kernel in kernels or [{}]]
        self.write("build.json", json.dumps({"schema": "kbuild/1", **common, "kernels": listed}, indent=2))

    def script(self, name, body):
        path = self.write(name, f"#!/bin/sh\n{body}\n")
        path.chmod(0o755)
        return path

    def start(self, *arguments, command=KBUILD, **environment):
        variables = {**os.environ, **self.environment, **{name: str(value) for name, value in environment.items()}}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([*command, *map(str, arguments)], cwd=self.root, env=variables, **pipes)

    def run(self, *arguments, status=0, **options):
        process = self.start(*arguments, **options)
        out, err = process.communicate()
        assert "Traceback" not in err, err
        assert status is None or process.returncode == status, out + err
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def json(self, verb, *arguments, status=None, **options):
        result = json.loads(self.run(verb, *arguments, "--format=json", status=status, **options).stdout)
        if name := {"compile": "compile", "check": "check", "scan": "check", "verify": "check"}.get(verb):
            jsonschema.validate(result, schema(f"{name}-output"))
        return result

    def codes(self, *arguments, **options):
        return [found["code"] for found in self.json("check", *arguments, **options)["diagnostics"]]

    def build(self, *arguments, **options):
        """Compiles the one entry, and returns its status and its cubin."""
        (entry,) = self.json("compile", *arguments, status=0, **options)["entries"]
        return entry["status"], self.read(entry["outputs"][0])

    def by_hand(self, toolkit, *flags, source="k.cu", **environment):
        command = [str(toolkit.nvcc), "-cubin", "-gencode=arch=compute_100a,code=sm_100a"]
        self.run(*flags, source, "-o", "by-hand.cubin", command=command, **environment)
        return self.read("by-hand.cubin")

    def git(self, *arguments, status=0):
        return self.run(*arguments, command=GIT, status=status).stdout

    def commit(self):
        if not (self.root / ".git").exists():
            self.git("init", "-q", "--initial-branch=main")
        self.git("add", "-A")
        self.git("commit", "-qm", "change")

    def link(self, name, target):
        (self.root / name).unlink(missing_ok=True)
        (self.root / name).symlink_to(target)

    def elsewhere(self, name="elsewhere", own_cache=False):
        other = Project(
            self.root.parent / name / "project", self.root.parent / name / "cache" if own_cache else self.cache
        )
        shutil.copytree(self.root, other.root, dirs_exist_ok=True)
        other.environment = {**self.environment, **other.environment}
        if own_cache and (self.cache / "tools").is_symlink():
            other.share_digests((self.cache / "tools").readlink())
        return other

    def share_digests(self, folder):
        """Digesting a toolkit's programs takes longer than most tests' compiles."""
        self.cache.mkdir(parents=True, exist_ok=True)
        (self.cache / "tools").symlink_to(folder)


@pytest.fixture(scope="session")
def digests(tmp_path_factory):
    return tmp_path_factory.mktemp("digests")


@pytest.fixture
def project(tmp_path, digests, request):
    made = Project(tmp_path / "project", tmp_path / "cache")
    if {"toolkit", "release"} & set(request.fixturenames):
        made.share_digests(digests)
    return made


@pytest.fixture
def wrong(project):
    """Its one entry declares 12.8 and needs 12.9."""
    project.write("k.cu", NEEDS_12_9)
    project.manifest()
    return project


@pytest.fixture
def examples(project):
    for name in ("manifests", "kernels_src", "docs"):
        shutil.copytree(REPOSITORY / name, project.root / name)
    return project


@pytest.fixture
def assess(tmp_path):
    """Analyses one source in this process."""

    def assessed(text, arch="sm_100a", flags=(), name="k.cu", thorough=False):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        entry = Entry(str(tmp_path / "m.json"), "k", arch, (Source(name),), Flags().plus(flags), (), None)
        entry = entry._replace(dependencies=(Resolver()(IMPLICIT),))
        return assess_all([entry], {}, thorough=thorough)[0]

    return assessed
