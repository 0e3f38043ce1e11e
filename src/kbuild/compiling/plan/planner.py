"""From an entry and a release to jobs."""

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
    if targets.parse(entry.arch) is None:
        raise Refusal(f"{entry.arch!r} is not a target")
    found = [commandline.parse(words).virtual_target(entry.arch) for words, _ in entry.gencodes]
    if None in found:
        raise Refusal(f"its gencode flags do not build {entry.arch}")
    return next(filter(None, found), entry.arch)


def _refuse_shell_syntax(job: Job) -> None:
    line = job.line
    suspects = [
        *filter(_SHELL_SYNTAX.search, job.flags),
        *filter(_UNSAFE_WHEN_FORWARDED.search, (*line.of_host.words, *line.of_ptxas.words)),
        *filter(_UNSAFE_IN_A_NAME.search, (job.source, *line.searched_dirs, *line.forced_includes)),
    ]
    if suspects:
        raise Refusal(f"nvcc would hand {suspects[0]!r} to a shell; rename it, or use --engine nvrtc")


def newer_dialect(line: CommandLine, entry: Entry) -> Dependency | None:
    """A dependency whose headers refuse the dialect that the flags ask for."""
    return next((one for one in entry.dependencies if one.dialect > line.dialect), None)


def _for_dependencies(line: CommandLine, entry: Entry) -> CommandLine:
    if not (names := entry.dependency_names):
        return line
    declared = [one for one in entry.dependencies if one.name in names]
    if not line.has("--std") and (usual := max((one.usual_dialect for one in declared), default="")) > line.dialect:
        line += commandline.parse((f"-std={usual}",))
    if demanding := newer_dialect(line, entry):
        line = line.without("--std") + commandline.parse((f"-std={demanding.dialect}",))
    if entry.has_its_builds_flags:
        return line
    needed = dict.fromkeys(flag for one in entry.dependencies for flag in one.flags if not line.has(flag))
    return line + commandline.parse(tuple(needed))


class Planner:
    def __init__(
        self,
        release: Release,
        engine: Engine,
        scanner: Scanner,
        environment: Mapping[str, str],
        *,
        explicit: bool = False,
    ) -> None:
        """`engine` is for sources whose manifest implies none, or for all of them if it is `explicit`."""
        self._release = release
        self._engine = engine
        self._explicit = explicit
        self._scanner = scanner
        self._host_code = HostCode(scanner.reader)
        self._environment = variables.seen_by(Engine.NVCC, environment)
        # A package's entries have few command lines between them.
        self._lines: dict[tuple[str, tuple[str, ...]], CommandLine] = {}
        self._accounts: dict[tuple[Engine, str, tuple[str, ...]], search_paths.Account] = {}

    def _line(self, entry: Entry) -> CommandLine:
        of_target = entry.gencodes[0][0] if entry.gencodes else ()
        written = (*of_target, *entry.flags.on(self._release))
        if (key := (entry.root, written)) not in self._lines:
            words = commandline.expanded(written, lambda name: self._scanner.reader.options(entry.locate(name), None))
            # An entry is compiled alone and to the end, so there is no link at which to optimise.
            self._lines[key] = commandline.parse(words).without(*TARGET_OPTIONS, *LTO_OPTIONS)
        return _for_dependencies(self._lines[key], entry)

    def _closure(self, job: Job) -> Closure:
        if (key := (job.engine, job.root, job.flags)) not in self._accounts:
            self._accounts[key] = search_paths.by_parsing(job, self._environment)
        return closure_of(job, self._scanner, self._accounts[key])

    def _bare_job(self, engine: Engine, emit: Emit, entry: Entry, source: Source, words: Sequence[str]) -> Job:
        """Without its dependencies."""
        if self._scanner.reader.digest(entry.locate(source.path)) is None:
            raise Refusal(entry.awaited or f"{source.path} does not exist, or cannot be read")
        folders = () if engine is Engine.PTXAS else (f"-I{folder}" for folder in entry.include_dirs)
        return Job(engine, emit, entry.root, source.path, (*words, *folders), instances=source.instances)

    def _job(self, engine: Engine, emit: Emit, entry: Entry, source: Source, words: Sequence[str]) -> Job:
        job = self._bare_job(engine, emit, entry, source, words)
        if engine is Engine.NVCC:
            _refuse_shell_syntax(job)
        outside = self._closure(job).outside
        declared = {name for name, _ in entry.depends}
        used = {owner_of(name, entry.dependencies) for name in outside}
        dependencies = tuple(one for one in entry.dependencies if one in used or one.name in declared)
        return job._replace(dependencies=dependencies, uses_libraries=bool(declared) or any(map(library_of, outside)))

    def _nvcc(self, emit: Emit, entry: Entry, source: Source, line: CommandLine) -> Job:
        gencode = f"-gencode=arch={_virtual_target(entry).replace('sm_', 'compute_')},code={entry.arch}"
        words = [gencode, *line.words]
        if emit.has_host_pass:
            # A library keeps every target that its manifest lists, and any PTX that it asks to embed.
            words[:1] = entry.gencodes[0][0] if entry.gencodes else [gencode]
            if not any("-fPIC" in word for word in words):
                words.append("-Xcompiler=-fPIC")
        is_known = source.path.endswith((".cu", ".ptx", *HOST_SUFFIXES)) or line.has("--x")
        language = [] if is_known else ["-x", "cu"]
        return self._job(Engine.NVCC, emit, entry, source, [*words, *language])

    def job(self, emit: Emit, entry: Entry, source: Source, extra: tuple[str, ...] = ()) -> Job:
        """`extra` are nvcc flags. Only nvcc can emit an object."""
        if entry.by_host:
            words = translate.for_host_alone(self._line(entry), is_c=source.path.endswith(".c"))
            return self._job(Engine.HOST, emit, entry, source, words)
        options = source.nvrtc_options
        engine = self._engine if options is None or self._explicit else Engine.NVRTC
        if options is None:
            line = self._line(entry) + commandline.parse(extra)
        else:
            line = commandline.parse(options + extra).without("-default-device", "--device-as-default-execution-space")
        if source.is_ptx and (engine is not Engine.NVCC or emit is Emit.PTX or not source.path.endswith(".ptx")):
            words = [f"-arch={entry.arch}", "-m64", *translate.for_ptxas(line)]
            return self._job(Engine.PTXAS, emit, entry, source, words)
        if engine is Engine.NVCC:
            return self._nvcc(emit, entry, source, line)
        if _virtual_target(entry) != entry.arch and options is None:
            raise Refusal(f"NVRTC cannot build {entry.arch} from the PTX of {entry.virtual_arch}; use --engine nvcc")
        if options is None:
            words = translate.for_nvrtc(line)
        else:
            words = [*options, *(word.replace("-Xptxas", "--ptxas-options") for word in extra)]
        return self._job(Engine.NVRTC, emit, entry, source, [f"--gpu-architecture={entry.arch}", *words])

    def _closure_of(self, entry: Entry, source: Source) -> Closure:
        return self._closure(self._bare_job(Engine.HOST, Emit.OBJECT, entry, source, self._line(entry).words))

    def _has_kernels(self, entry: Entry, source: Source) -> bool:
        is_device_code = source.is_ptx or source.nvrtc_options is not None or bool(source.instances)
        return is_device_code or self._host_code.shows_device_code(self._closure_of(entry, source))

    def is_host_only(self, entry: Entry, source: Source) -> bool:
        """Sure that compiling it yields no device code."""
        line = self._line(entry)
        if entry.by_host or (line.is_host_code(source.path) and source.nvrtc_options is None):
            return True
        if self._has_kernels(entry, source) or any("__global__" in word for word in line.words):
            return False
        closure = self._closure_of(entry, source)
        if line.keeps_visible_functions and self._host_code.has_device_functions(closure):
            return False
        # Beside a source that holds the kernels, a binding stays one even if it names a header that we cannot find.
        is_companion = any(self._has_kernels(entry, other) for other in entry.sources if other != source)
        return self._host_code.hides_no_device_code(closure, entry.dependencies, trust_unseen=is_companion)

    def device_steps(self, emit: Emit, entry: Entry, extra: tuple[str, ...] = ()) -> list[Step]:
        sources = [source for source in entry.sources if not self.is_host_only(entry, source)]
        return [Step(self.job(emit, entry, source, extra)) for source in sources]

    def _object_step(self, entry: Entry, source: Source) -> Step:
        if source.nvrtc_options is not None:
            return Step(self.job(Emit.CUBIN, entry, source), embedded=True)
        by_nvcc = self.job(Emit.OBJECT, entry, source)
        if entry.by_host or source.path.endswith(".c") or not self.is_host_only(entry, source):
            return Step(by_nvcc)
        prelude = self._host_code.prelude(self._closure(by_nvcc), entry.dependencies)
        words = translate.for_host(variables.as_nvcc_sees(self._line(entry).words, self._environment))
        if prelude is None or words is None:
            return Step(by_nvcc)
        return Step(self._job(Engine.HOST, Emit.OBJECT, entry, source, words)._replace(prelude=prelude), by_nvcc)

    def library_steps(self, entry: Entry) -> list[Step]:
        return [self._object_step(entry, source) for source in entry.sources]
