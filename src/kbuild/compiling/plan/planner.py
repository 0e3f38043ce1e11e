"""Chooses the engine and the flags for each source of an entry."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from kbuild.compiling import environment as variables
from kbuild.compiling.job import Emit, Job, Refusal, Step
from kbuild.compiling.keys import search_paths
from kbuild.compiling.keys.description import closure_of
from kbuild.compiling.plan import translate
from kbuild.compiling.plan.host_code import HostCode
from kbuild.cuda import commandline, targets
from kbuild.cuda.commandline import HOST_SUFFIXES, LTO_OPTIONS, TARGET_OPTIONS, CommandLine
from kbuild.cuda.releases import Release
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.nvcc.toolkits.libraries import library_of
from kbuild.project.dependencies.dependency import Dependency, owner_of
from kbuild.project.manifest.model import Entry, Source
from kbuild.project.sources.includes import Closure, Scanner

# nvcc hands its arguments to a shell, in double quotes or none.
_SHELL_SYNTAX = re.compile(r"[`\n]|\$[({\w]")
_UNSAFE_IN_A_NAME = re.compile(r'["`$\\\n]')
_UNSAFE_WHEN_FORWARDED = re.compile(r"[;|&<>]")


def _virtual_target(entry: Entry) -> str:
    """Returns the target whose PTX the entry's target is built from. Raises Refusal if its flags do not build it."""
    if targets.parse(entry.arch) is None:
        raise Refusal(f"{entry.arch!r} is not a target")
    virtual_targets = [commandline.parse(words).virtual_target(entry.arch) for words, _ in entry.gencodes]
    if None in virtual_targets:
        raise Refusal(f"its gencode flags do not build {entry.arch}")
    return next(filter(None, virtual_targets), entry.arch)


def _refuse_shell_syntax(job: Job) -> None:
    """Raises Refusal if a flag or a file name has characters that nvcc's shell would interpret."""
    line = job.line
    suspects = [
        *filter(_SHELL_SYNTAX.search, job.flags),
        *filter(_UNSAFE_WHEN_FORWARDED.search, (*line.host_options.words, *line.ptxas_options.words)),
        *filter(_UNSAFE_IN_A_NAME.search, (job.source, *line.searched_dirs, *line.forced_includes)),
    ]
    if suspects:
        raise Refusal(f"nvcc would hand {suspects[0]!r} to a shell; rename it, or use --engine nvrtc")


def dependency_needing_newer_dialect(line: CommandLine, entry: Entry) -> Dependency | None:
    """Returns the first dependency whose headers reject the C++ dialect that the flags ask for."""
    return next((dependency for dependency in entry.dependencies if dependency.dialect > line.dialect), None)


def _with_dependency_flags(line: CommandLine, entry: Entry) -> CommandLine:
    """Adds the C++ dialect and the flags that the entry's dependencies need."""
    if not (names := entry.dependency_names):
        return line
    if not line.has("--std"):
        declared = [dependency for dependency in entry.dependencies if dependency.name in names]
        usual_dialect = max((dependency.usual_dialect for dependency in declared), default="")
        if usual_dialect > line.dialect:
            line += commandline.parse((f"-std={usual_dialect}",))
    if strict_dependency := dependency_needing_newer_dialect(line, entry):
        line = line.without("--std") + commandline.parse((f"-std={strict_dependency.dialect}",))
    if entry.has_complete_flags:
        return line
    needed_flags = dict.fromkeys(flag for dependency in entry.dependencies for flag in dependency.flags)
    return line + commandline.parse(tuple(flag for flag in needed_flags if not line.has(flag)))


class Planner:
    """Plans the jobs of entries for one CUDA release. It runs no compiler."""

    def __init__(
        self,
        release: Release,
        engine: Engine,
        scanner: Scanner,
        environment: Mapping[str, str],
        *,
        explicit: bool = False,
    ) -> None:
        """Sets up the planner. `engine` is for sources whose manifest implies none, or for all if it is `explicit`."""
        self._release = release
        self._engine = engine
        self._explicit = explicit
        self._scanner = scanner
        self._host_code = HostCode(scanner.reader)
        self._environment = variables.key_variables(Engine.NVCC, environment)
        # These caches pay off because most of a package's entries share their command lines.
        self._lines: dict[tuple[str, tuple[str, ...]], CommandLine] = {}
        self._search_paths: dict[tuple[Engine, str, tuple[str, ...]], search_paths.SearchPaths] = {}

    def _line(self, entry: Entry) -> CommandLine:
        """Returns the entry's flags, with options files expanded and without target and link-time options."""
        gencode_flags = entry.gencodes[0][0] if entry.gencodes else ()
        manifest_flags = (*gencode_flags, *entry.flags.on(self._release))
        if (key := (entry.root, manifest_flags)) not in self._lines:
            words = commandline.expanded(
                manifest_flags, lambda name: self._scanner.reader.options(entry.locate(name), None)
            )
            # An entry is compiled alone and to the end, so there is no link at which to optimise.
            self._lines[key] = commandline.parse(words).without(*TARGET_OPTIONS, *LTO_OPTIONS)
        return _with_dependency_flags(self._lines[key], entry)

    def _closure(self, job: Job) -> Closure:
        key = (job.engine, job.root, job.flags)
        if key not in self._search_paths:
            self._search_paths[key] = search_paths.from_command_line(job, self._environment)
        return closure_of(job, self._scanner, self._search_paths[key])

    def _bare_job(self, engine: Engine, emit: Emit, entry: Entry, source: Source, words: Sequence[str]) -> Job:
        """Returns a job without its dependencies. Raises Refusal if the source cannot be read."""
        if self._scanner.reader.digest(entry.locate(source.path)) is None:
            raise Refusal(entry.generation_pending_reason or f"{source.path} does not exist, or cannot be read")
        folders = () if engine is Engine.PTXAS else (f"-I{folder}" for folder in entry.include_dirs)
        return Job(engine, emit, entry.root, source.path, (*words, *folders), instances=source.instances)

    def _job(self, engine: Engine, emit: Emit, entry: Entry, source: Source, words: Sequence[str]) -> Job:
        """Returns a job with the dependencies that the entry declares or the source includes."""
        job = self._bare_job(engine, emit, entry, source, words)
        if engine is Engine.NVCC:
            _refuse_shell_syntax(job)
        outside_headers = self._closure(job).outside
        declared = {name for name, _ in entry.depends}
        used = {owner_of(name, entry.dependencies) for name in outside_headers}
        dependencies = tuple(
            dependency for dependency in entry.dependencies if dependency in used or dependency.name in declared
        )
        uses_libraries = bool(declared) or any(map(library_of, outside_headers))
        return job._replace(dependencies=dependencies, uses_libraries=uses_libraries)

    def _nvcc_job(self, emit: Emit, entry: Entry, source: Source, line: CommandLine) -> Job:
        gencode = f"-gencode=arch={_virtual_target(entry).replace('sm_', 'compute_')},code={entry.arch}"
        if emit.has_host_pass and entry.gencodes:
            # A library keeps every target that its manifest lists, and any PTX that it asks to embed.
            words = [*entry.gencodes[0][0], *line.words]
        else:
            words = [gencode, *line.words]
        if emit.has_host_pass and not any("-fPIC" in word for word in words):
            words.append("-Xcompiler=-fPIC")
        is_language_known = source.path.endswith((".cu", ".ptx", *HOST_SUFFIXES)) or line.has("--x")
        if not is_language_known:
            words += ["-x", "cu"]
        return self._job(Engine.NVCC, emit, entry, source, words)

    def job(self, emit: Emit, entry: Entry, source: Source, extra: tuple[str, ...] = ()) -> Job:
        """Returns the job that compiles one source. `extra` are more nvcc flags. Only nvcc can emit an object."""
        if entry.by_host:
            words = translate.for_host_alone(self._line(entry), is_c=source.path.endswith(".c"))
            return self._job(Engine.HOST, emit, entry, source, words)
        nvrtc_options = source.nvrtc_options
        engine = self._engine if nvrtc_options is None or self._explicit else Engine.NVRTC
        if nvrtc_options is None:
            line = self._line(entry) + commandline.parse(extra)
        else:
            line = commandline.parse(nvrtc_options + extra).without(
                "-default-device", "--device-as-default-execution-space"
            )
        nvcc_can_assemble = engine is Engine.NVCC and emit is not Emit.PTX and source.path.endswith(".ptx")
        if source.is_ptx and not nvcc_can_assemble:
            words = [f"-arch={entry.arch}", "-m64", *translate.for_ptxas(line)]
            return self._job(Engine.PTXAS, emit, entry, source, words)
        if engine is Engine.NVCC:
            return self._nvcc_job(emit, entry, source, line)
        if _virtual_target(entry) != entry.arch and nvrtc_options is None:
            raise Refusal(f"NVRTC cannot build {entry.arch} from the PTX of {entry.virtual_arch}; use --engine nvcc")
        if nvrtc_options is None:
            words = translate.for_nvrtc(line)
        else:
            words = [*nvrtc_options, *(word.replace("-Xptxas", "--ptxas-options") for word in extra)]
        return self._job(Engine.NVRTC, emit, entry, source, [f"--gpu-architecture={entry.arch}", *words])

    def _closure_of(self, entry: Entry, source: Source) -> Closure:
        return self._closure(self._bare_job(Engine.HOST, Emit.OBJECT, entry, source, self._line(entry).words))

    def _has_kernels(self, entry: Entry, source: Source) -> bool:
        is_device_code = source.is_ptx or source.nvrtc_options is not None or bool(source.instances)
        return is_device_code or self._host_code.shows_device_code(self._closure_of(entry, source))

    def is_host_only(self, entry: Entry, source: Source) -> bool:
        """Tells whether compiling the source is sure to yield no device code."""
        line = self._line(entry)
        if entry.by_host:
            return True
        if line.is_host_code(source.path) and source.nvrtc_options is None:
            return True
        if self._has_kernels(entry, source) or any("__global__" in word for word in line.words):
            return False
        closure = self._closure_of(entry, source)
        if line.keeps_visible_functions and self._host_code.has_device_functions(closure):
            return False
        # If another source has the kernels, this one counts as a host binding even if one of its headers is not found.
        has_kernel_sibling = any(self._has_kernels(entry, sibling) for sibling in entry.sources if sibling != source)
        return self._host_code.hides_no_device_code(closure, entry.dependencies, trust_unseen=has_kernel_sibling)

    def device_steps(self, emit: Emit, entry: Entry, extra: tuple[str, ...] = ()) -> list[Step]:
        """Returns a step for each of the entry's sources that may have device code."""
        sources = [source for source in entry.sources if not self.is_host_only(entry, source)]
        return [Step(self.job(emit, entry, source, extra)) for source in sources]

    def _object_step(self, entry: Entry, source: Source) -> Step:
        """Returns the step for one source of a library.

        A source with no device code goes to the host compiler where possible, with nvcc as the fallback.
        """
        if source.nvrtc_options is not None:
            return Step(self.job(Emit.CUBIN, entry, source), embedded=True)
        nvcc_job = self.job(Emit.OBJECT, entry, source)
        if entry.by_host or source.path.endswith(".c") or not self.is_host_only(entry, source):
            return Step(nvcc_job)
        prelude = self._host_code.prelude(self._closure(nvcc_job), entry.dependencies)
        words = translate.for_host(variables.as_nvcc_sees(self._line(entry).words, self._environment))
        if prelude is None or words is None:
            return Step(nvcc_job)
        host_job = self._job(Engine.HOST, Emit.OBJECT, entry, source, words)._replace(prelude=prelude)
        return Step(host_job, fallback=nvcc_job)

    def library_steps(self, entry: Entry) -> list[Step]:
        """Returns a step for every source of the entry's shared library."""
        return [self._object_step(entry, source) for source in entry.sources]
