"""One run of one compiler on one source, with no path of this machine but `root` and its dependencies'."""

from __future__ import annotations

from typing import NamedTuple

from kbuild.cuda import commandline
from kbuild.cuda.commandline import CommandLine
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.dependencies.dependency import Dependency
from kbuild.system.enums import Word


class Emit(Word):
    CUBIN = "cubin"
    PTX = "ptx"
    OBJECT = "object"
    PROOF = "proof"  # compiled as an object is, and kept as a `Proved`
    COMMAND = "command"  # all that a command of the launcher's writes and prints

    @property
    def suffix(self) -> str:
        return {Emit.CUBIN: ".cubin", Emit.OBJECT: ".o", Emit.COMMAND: ".o"}.get(self, ".ptx")

    @property
    def has_host_pass(self) -> bool:
        return self in (Emit.OBJECT, Emit.PROOF)


class NvccCall(NamedTuple):
    """The parts of a launcher's command that a manifest's job does not have."""

    nvcc: str  # as the build spelled it
    mode: str  # such as -c
    words: tuple[str, ...]  # as written, less the source, the mode and what is taken over
    taken_over: tuple[str, ...]  # the options that kbuild serves itself, and that this nvcc must accept all the same
    option_files: tuple[tuple[str, str | None], ...]  # with their digests
    output: str
    suffix: str  # of that kind of output
    listing: tuple[str, ...]  # the options with which nvcc lists the dependencies alone; none if there is no depfile
    threads: int
    uses_jobserver: bool

    @property
    def writes_an_object(self) -> bool:
        return self.suffix == ".o"


class Job(NamedTuple):
    engine: Engine
    emit: Emit
    root: str  # the compiler's working directory: the manifest's folder
    source: str
    flags: tuple[str, ...]  # as the engine takes them, with the target and the include folders
    dependencies: tuple[Dependency, ...] = ()  # those whose headers it needs
    prelude: tuple[str, ...] = ()  # headers worth precompiling
    uses_libraries: bool = False  # could it include a header of cuBLAS or the like?
    instances: tuple[str, ...] = ()  # kernel templates to instantiate, as in "tile<7>"
    call: NvccCall | None = None  # if it comes from the launcher

    @property
    def line(self) -> CommandLine:
        return commandline.parse(self.flags)


class Outcome(NamedTuple):
    output: bytes | None  # None if it failed
    log: str
    read: tuple[str, ...] | None  # the files, as the compiler reported them; None if it did not
    transient: bool = False  # it failed for a reason other than the source: a signal, a timeout, a full disk
    signatures: str = ""  # of a cubin's kernels
    control_error: str = ""  # what the same tools said of a source that is known to be good
    rung: Rung | None = None  # that spared compiling its device code
    seconds: float = 0.0  # that its steps take, spared or not
    seconds_saved: float = 0.0
    holds_paths: bool = False  # in a form that searching the output would not find
    device_code: bytes = b""  # as PTX, where the output holds it compressed
    gap: str = ""  # what it used that no evidence can cover
    dated: tuple[str, ...] = ()  # the sources whose time the output records


class Step(NamedTuple):
    """What one source of an entry needs."""

    job: Job
    fallback: Job | None = None  # to try if the job fails
    embedded: bool = False  # a cubin that goes into the library as data


class Refusal(Exception):
    """The entry cannot be built as asked."""


class MissingTool(Refusal):
    """It could be, with another engine or a dependency that is not here."""
