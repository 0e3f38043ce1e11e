"""From an entry and a release to jobs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from kbuild import files
from kbuild.analysis import includes, settings
from kbuild.analysis.includes import Closure, Scanner
from kbuild.compiler import translate
from kbuild.compiler.inputs import closure_of
from kbuild.compiler.job import Job
from kbuild.compiler.kit import environment_of, with_injected
from kbuild.compiler.translate import UntranslatableError
from kbuild.cuda import flags, releases, targets
from kbuild.cuda.flags import Option
from kbuild.cuda.releases import Release
from kbuild.manifest.model import Entry, Source

_HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
# nvcc hands its arguments to a shell, in double quotes or none.
_SHELL_SYNTAX = re.compile(r"[`\n]|\$[({\w]")
_UNSAFE_IN_A_NAME = re.compile(r'["`$\\\n]')
_UNSAFE_WHEN_FORWARDED = re.compile(r"[;|&<>]")


class Refusal(Exception):
    """The entry cannot be built as asked."""


class Step(NamedTuple):
    job: Job
    fallback: Job | None = None  # to try if the job fails
    embedded: bool = False  # a cubin that goes into the library as data


def lacks_target(entry: Entry, release: Release) -> bool:
    is_measured = releases.known()[0] <= release <= releases.known()[-1]
    return is_measured and targets.is_known(entry.arch) and not targets.available(entry.arch) & releases.only(release)


def _virtual_target(entry: Entry) -> str:
    if targets.parse(entry.arch) is None:
        raise Refusal(f"{entry.arch!r} is not a target")
    found = [flags.virtual_target(words, entry.arch) for words, _ in entry.gencodes]
    if None in found:
        raise Refusal(f"its gencode flags do not build {entry.arch}")
    return next(filter(None, found), entry.arch)


def _refuse_shell_syntax(job: Job) -> None:
    forwarded = flags.forwarded(flags.parse(job.flags), "--compiler-options") + flags.forwarded(
        flags.parse(job.flags), "--ptxas-options"
    )
    suspects = [word for word in job.flags if _SHELL_SYNTAX.search(word)]
    suspects += [word for word in forwarded if _UNSAFE_WHEN_FORWARDED.search(word)]
    suspects += [
        name for name in (job.source, *job.include_dirs, *job.forced_includes) if _UNSAFE_IN_A_NAME.search(name)
    ]
    if suspects:
        raise Refusal(f"nvcc would hand {suspects[0]!r} to a shell; rename it, or use --engine nvrtc")


class Planner:
    def __init__(
        self, release: Release, engine: str, scanner: Scanner, environment: Mapping[str, str], *, explicit: bool = False
    ) -> None:
        """`engine` is for sources whose manifest implies none, or for all of them if it is `explicit`."""
        self._release = release
        self._engine = engine
        self._explicit = explicit
        self._scanner = scanner
        self._environment = environment

    def _options(self, entry: Entry) -> list[Option]:
        def read(name: str) -> str | None:
            try:
                return os.fsdecode(files.read_file(entry.locate(name)))
            except OSError:
                return None

        of_target = entry.gencodes[0][0] if entry.gencodes else ()
        words = flags.expanded((*of_target, *entry.flags.on(self._release)), read)
        return [option for option in flags.parse(words) if option.name not in flags.TARGET_OPTIONS]

    def _job(self, engine: str, emit: str, entry: Entry, source: Source, words: list[str]) -> Job:
        words += [] if engine == "ptxas" else [f"-I{folder}" for folder in entry.include_dirs]
        seen = flags.parse(with_injected(tuple(words), self._environment) if engine == "nvcc" else tuple(words))
        seen += flags.parse(flags.forwarded(seen, "--compiler-options"))
        folders = [i for o in seen if o.name in ("--include-path", "--system-include") for i in o.items]
        forced = [item for option in seen if option.name == "--pre-include" for item in option.items]
        job = Job(engine, emit, entry.root, source.path, tuple(words), tuple(dict.fromkeys(folders)), tuple(forced))
        if engine == "nvcc":
            _refuse_shell_syntax(job)
        return job._replace(
            tvm_ffi=any(name.startswith(includes.TVM_FFI_HEADERS) for name in self.closure(job).outside)
        )

    def closure(self, job: Job) -> Closure:
        return closure_of(job, self._scanner, environment_of(job.engine, self._environment))

    def _nvcc(self, emit: str, entry: Entry, source: Source, options: list[Option]) -> Job:
        gencode = f"-gencode=arch={_virtual_target(entry).replace('sm_', 'compute_')},code={entry.arch}"
        words = [gencode, *(word for option in options for word in option.words)]
        if emit == "object":
            # A library keeps every target that its manifest lists, and any PTX that it asks to embed.
            words[:1] = entry.gencodes[0][0] if entry.gencodes else [gencode]
            words += ["-Xcompiler=-fPIC"] * (not any("-fPIC" in word for word in words))
        is_cuda = source.path.endswith((".cu", ".ptx", *_HOST_SUFFIXES)) or flags.has(options, "--x")
        return self._job("nvcc", emit, entry, source, words if is_cuda else [*words, "-x", "cu"])

    def device_job(self, emit: str, entry: Entry, source: Source, extra: tuple[str, ...] = ()) -> Job:
        """`extra` are nvcc flags."""
        if self._scanner.digest(entry.locate(source.path)) is None:
            raise Refusal(f"{source.path} does not exist, or cannot be read")
        implied = "nvrtc" if source.nvrtc_options is not None and not self._explicit else self._engine
        options = [*self._options(entry), *flags.parse(extra)]
        if source.nvrtc_options is not None:
            options = [
                option for option in flags.parse(source.nvrtc_options + extra) if "default-device" not in option.name
            ]
        if source.path.endswith(".ptx") and (implied != "nvcc" or emit == "ptx"):
            return self._job(
                "ptxas", emit, entry, source, [f"-arch={entry.arch}", "-m64", *translate.for_ptxas(options)]
            )
        if implied == "nvcc":
            return self._nvcc(emit, entry, source, options)
        _virtual_target(entry)
        try:
            words = (
                translate.for_nvrtc(options)
                if source.nvrtc_options is None
                else [*source.nvrtc_options, *(word.replace("-Xptxas", "--ptxas-options") for word in extra)]
            )
        except UntranslatableError as error:
            raise Refusal(str(error)) from None
        return self._job("nvrtc", emit, entry, source, [f"--gpu-architecture={entry.arch}", *words])

    def is_host_only(self, entry: Entry, source: Source) -> bool:
        if source.path.endswith(".ptx") or source.nvrtc_options is not None:
            return False
        job = self._nvcc_probe(entry, source)
        if self._scanner.digest(entry.locate(source.path)) is None:
            return False
        if source.path.endswith(_HOST_SUFFIXES) and flags.last_value(flags.parse(job.flags), "--x") != "cu":
            return True
        # Beside the source that holds the kernels, a binding stays one even if it names a header that we cannot find.
        is_companion = len(entry.sources) > 1 and source != entry.sources[0]
        is_host_only = self._scanner.is_host_only(self.closure(job), trust_unseen=is_companion)
        if is_host_only and settings.of_flags(job.flags, job.root, ()).keeps_visible_functions:
            return not any("__device__" in includes.code_of(path) for path in self.closure(job).files)
        return is_host_only and not any("__global__" in word for word in job.flags)

    def _nvcc_probe(self, entry: Entry, source: Source) -> Job:
        return self._job(
            "host", "object", entry, source, [word for option in self._options(entry) for word in option.words]
        )

    def device_steps(self, emit: str, entry: Entry, extra: tuple[str, ...] = ()) -> list[Step]:
        sources = [source for source in entry.sources if not self.is_host_only(entry, source)]
        return [Step(self.device_job(emit, entry, source, extra)) for source in sources]

    def _prelude(self, closure: Closure) -> tuple[str, ...] | None:
        """The headers to precompile; None if the unit needs nvcc, because it asks whether that is what compiles it."""
        texts = list(map(includes.code_of, closure.files))
        if any(re.search("__CUDACC|__NVCC|__CUDA_ARCH", text) for text in texts):
            return None
        heavy = sorted(name for name in closure.outside if name.startswith(includes.TVM_FFI_HEADERS))
        # A macro of the library's own, or a reserved one, may be meant to configure those headers.
        configures = any(re.search(r"#\s*(?:define|undef)\s+(?:TVM|DLPACK|NDEBUG|CUDA_|_)", text) for text in texts)
        return ("cuda_runtime.h", *heavy) if heavy and not configures else ()

    def _object_step(self, entry: Entry, source: Source) -> Step:
        if source.nvrtc_options is not None:
            return Step(self.device_job("cubin", entry, source), embedded=True)
        if self._scanner.digest(entry.locate(source.path)) is None:
            raise Refusal(f"{source.path} does not exist, or cannot be read")
        options = self._options(entry)
        by_nvcc = self._nvcc("object", entry, source, options)
        prelude = self._prelude(self.closure(by_nvcc)) if self.is_host_only(entry, source) else None
        if prelude is None or source.path.endswith(".c"):
            return Step(by_nvcc)
        try:
            words = translate.for_host(
                flags.parse(with_injected(tuple(w for o in options for w in o.words), self._environment))
            )
        except UntranslatableError:
            return Step(by_nvcc)
        return Step(self._job("host", "object", entry, source, words)._replace(prelude=prelude), fallback=by_nvcc)

    def library_steps(self, entry: Entry) -> list[Step]:
        return [self._object_step(entry, source) for source in entry.sources]
