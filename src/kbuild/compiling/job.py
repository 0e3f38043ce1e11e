"""Defines a job, which is one run of one compiler on one source, and the types that go with it."""

from __future__ import annotations

import enum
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


class Binding(enum.IntEnum):
    """Says how far a result depends on where things lie. Each member includes the ones before it."""

    NONE = 0
    SOURCE = 1  # it is valid in any build folder, while the source and the toolkit stay where they are
    FOLDER = 2  # it is valid only in this working directory


class NvccCall(NamedTuple):
    """Holds the parts of a launcher's command that a manifest's job does not have."""

    nvcc: str  # as the build spelled it
    mode: str  # such as -c
    source: str  # as nvcc gets it. The job's own source and flags are those of the cache key
    words: tuple[str, ...]  # as nvcc gets them, without the source, the mode and the options that kbuild serves itself
    taken_over: tuple[str, ...]  # those of kbuild's options that this nvcc must accept all the same
    option_files: tuple[tuple[str, str | None], ...]  # with their digests
    spelling: str  # what tells the job from others with the same source and flags
    output: str
    suffix: str  # the suffix for the mode's kind of output; empty if it only lists dependencies
    depfile_mode: str  # such as -MD; empty if the compile writes no depfile
    omits_system_headers: bool
    keep_prefix: str | None  # for --keep, what stands before the name of each intermediate file
    notices: str | None  # nvcc's own warnings, if `words` do not cause all of them
    is_spelled_from_cwd: bool  # the job has a relative path where nvcc gets an absolute one
    has_base_dir: bool
    threads: int | None  # None without --threads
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
    binding: Binding = Binding.NONE  # how it depends on paths, besides those that a search of the output finds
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
