"""Defines a job, which is one run of one compiler on one source, and the types that go with it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.dependencies.dependency import Dependency
from kbuild.system.enums import StrEnum


class Emit(StrEnum):
    """Names the kind of output that a job produces."""

    CUBIN = "cubin"
    PTX = "ptx"
    OBJECT = "object"
    PROOF = "proof"  # for `verify`: compiled like an object, and stored as a `Proved`
    COMMAND = "command"  # everything that one launcher command writes and prints

    @property
    def suffix(self) -> str:
        return {Emit.CUBIN: ".cubin", Emit.OBJECT: ".o", Emit.COMMAND: ".o"}.get(self, ".ptx")

    @property
    def has_host_pass(self) -> bool:
        return self in (Emit.OBJECT, Emit.PROOF)


class NvccCall(NamedTuple):
    """Holds the parts of a launcher's command that a manifest's job does not have."""

    nvcc: str  # as the build spelled it
    mode: str  # such as -c
    words: tuple[str, ...]  # as written, without the source, the mode and the options in `taken_over`
    taken_over: tuple[str, ...]  # the options that kbuild serves itself, and that this nvcc must accept all the same
    option_files: tuple[tuple[str, str | None], ...]  # with their digests
    output: str
    suffix: str  # the suffix for the mode's kind of output
    listing: tuple[str, ...]  # the options that make nvcc write only the depfile; empty if none is wanted
    threads: int
    uses_jobserver: bool

    @property
    def writes_an_object(self) -> bool:
        return self.suffix == ".o"


class Job(NamedTuple):
    """Describes one compile. Only `root` and `dependencies` hold paths that are specific to this machine."""

    engine: Engine
    emit: Emit
    root: str  # the compiler's working directory: the manifest's folder
    source: str
    flags: tuple[str, ...]  # as the engine takes them, with the target and the include folders
    dependencies: tuple[Dependency, ...] = ()  # the dependencies whose headers the source needs
    prelude: tuple[str, ...] = ()  # headers worth precompiling
    uses_libraries: bool = False  # could it include a header of cuBLAS or the like?
    instances: tuple[str, ...] = ()  # kernel templates to instantiate, as in "tile<7>"
    call: NvccCall | None = None  # if it comes from the launcher

    @property
    def line(self) -> CommandLine:
        return commandline.parse(self.flags)


class Outcome(NamedTuple):
    """Holds what an engine reports after it has run a job."""

    output: bytes | None  # None if it failed
    log: str
    read: tuple[str, ...] | None  # the files read, as the compiler reported them; None if it reported none
    transient: bool = False  # it failed for a reason other than the source: a signal, a timeout, a full disk
    signatures: str = ""  # of a cubin's kernels
    control_error: str = ""  # the error from the control compile, which is of a source that is known to be good
    rung: Rung | None = None  # the stage at which cached device code was reused
    seconds: float = 0.0  # the cost of all its steps, including those that the cache saved
    seconds_saved: float = 0.0
    holds_paths: bool = False  # the output depends on paths in a way that searching it would not reveal
    device_code: bytes = b""  # as PTX, where the output holds it compressed
    gap: str = ""  # why the compile's inputs cannot all be tracked
    dated: tuple[str, ...] = ()  # the sources whose modification time the output records


class Step(NamedTuple):
    """Holds the job that builds one source of an entry."""

    job: Job
    fallback: Job | None = None  # to try if the job fails
    embedded: bool = False  # a cubin that goes into the library as data


def missing_dependency(steps: Iterable[Step]) -> Dependency | None:
    """Returns the first dependency of the steps whose headers were not found on this machine."""
    for step in steps:
        for dependency in step.job.dependencies:
            if not dependency.include_dirs:
                return dependency
    return None


class Refusal(Exception):
    """The entry cannot be built as asked."""


class MissingTool(Refusal):
    """The entry needs an engine or a dependency that is not installed."""
