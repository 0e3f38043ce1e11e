"""The launcher's slow way: the compile cache's keys and evidence, and then the ladder."""

from __future__ import annotations

import os
import re
import tempfile
import time
from pathlib import Path

from kbuild.build.caches import Caches
from kbuild.build.compilers import Compilers
from kbuild.build.job import Emit, Job, Outcome
from kbuild.build.keys import evidence
from kbuild.build.keys.evidence import Inputs
from kbuild.build.options import Options
from kbuild.build.results import Product
from kbuild.cache.item import Stored
from kbuild.cuda.commandline import LTO_OPTIONS
from kbuild.ladder import script
from kbuild.ladder.runner import Command, Ladder
from kbuild.ladder.script import Kind, NotUnderstood
from kbuild.launcher import delivery, jobserver, known_command, request
from kbuild.launcher.call import Bypass, Call, programs
from kbuild.system import debug, files
from kbuild.system.processes import Processes
from kbuild.toolchain import discover, identity
from kbuild.toolchain.engines import Engine
from kbuild.toolchain.toolkit import is_binary

# A build's own nvcc has no time limit.
_TIMEOUT = 1e6
_OF_NVCC_ITSELF = re.compile(rb"\A(?:nvcc .*\n)*")
_OF_MESSAGES = ("LANG", "LANGUAGE", "LC_ALL", "LC_CTYPE", "LC_MESSAGES", "GCC_COLORS")


class _Compile:
    def __init__(self, call: Call, processes: Processes) -> None:
        self._call = call
        self._request = request.of(call)
        self._processes = processes
        if not is_binary(Path(call.nvcc)) or not (toolkit := discover.of_nvcc(Path(call.nvcc), "kbuild-nvcc")):
            raise Bypass("the compiler is a script, or no nvcc")
        self._compilers = Compilers(toolkit, call.environment, picks_host=False)
        self._inputs = Inputs(self._compilers)
        options = Options(warn=debug.log, environment=call.environment)
        self.caches = Caches(self._inputs, options, keep_failures=False)
        self._job = Job(Engine.NVCC, Emit.COMMAND, call.cwd, self._request.source, self._request.flags.words)
        self._job = self._job._replace(asked=tuple(map(str, self._asked())))

    def _nvcc(self, *more: str) -> list[str]:
        return [self._call.nvcc, *self._request.words, self._request.source, *more]

    @property
    def _is_native(self) -> bool:
        return any(
            "native" in one for one in (*self._job.flags, *self._inputs.describe(self._job).environment.values())
        )

    def _asked(self) -> list[object]:
        """What the result depends on, besides the flags and the files."""
        asked, call = self._request, self._call
        found: list[object] = [
            asked.mode,
            asked.listing,
            asked.option_files,
            self._salt,
            *map(call.environment.get, _OF_MESSAGES),
        ]
        if self._is_native:
            listed = self._processes.run(self._nvcc(asked.mode, "--dryrun"), call.cwd, call.environment)
            steps = script.parse(listed.stderr)
            found += [steps.notices, *(step.value("-arch") for step in steps.of_kind(Kind.DEVICE))]
            found += [word for step in steps.of_kind(Kind.ASSEMBLE) for word in step.words if word.startswith("-arch")]
        return found

    @property
    def _salt(self) -> str:
        """Two relocatable objects of one source may be linked together, and then need module ids of their own."""
        is_relocatable = self._request.flags.is_relocatable or self._request.mode in ("-dc", "--device-c")
        return self._request.output if is_relocatable else ""

    def _listed(self, scratch: str) -> tuple[bytes, bytes]:
        """nvcc's own depfile, since its format and its choice of passes are nvcc's, and what those passes said."""
        command = self._nvcc(*self._request.listing, "-MF", path := os.path.join(scratch, "listed"))
        listed = self._processes.run(command, self._call.cwd, {**self._call.environment, "TMPDIR": scratch})
        if listed.status:
            raise Bypass("it does not compile")
        return files.read_file(path, limit=None), _OF_NVCC_ITSELF.sub(b"", listed.stderr)

    def _climb(self, scratch: str) -> Outcome:
        asked, call, output = self._request, self._call, os.path.join(scratch, "output")
        words, environment = self._nvcc(asked.mode, "-o", output), {**call.environment, "TMPDIR": scratch}
        makeflags = call.environment.get("MAKEFLAGS", "") if asked.uses_jobserver else ""
        with jobserver.slots(asked.threads, makeflags) as threads:
            command = Command(words, call.cwd, environment, scratch, threads, self._salt, is_strict=True)
            result = Ladder(self.caches.steps, self._processes).climb(command)
        if result.finished.status:
            raise Bypass("it does not compile")
        parts = [result.finished.stdout, result.finished.stderr, files.read_file(output, limit=None)]
        if asked.depfile:
            # Asked for a depfile, nvcc preprocesses as it does for the listing: in another order, and for the host too.
            (depfile, of_passes), (notices, later) = self._listed(scratch), result.other_messages
            parts = [parts[0], notices + of_passes + later, parts[2], depfile]
        host = self._compilers.host_of(self._job)
        is_accounted_for = not result.unstored and host is not None and host.identity == result.host
        # A fatbin is compressed, so paths are looked for in what went into it.
        ptx = b"".join(path.read_bytes() for path in Path(scratch).glob("*.ptx"))
        is_opaque = self._salt or asked.flags.records_paths or asked.flags.has(*LTO_OPTIONS) or b".file" in ptx
        return Outcome(
            Stored({}, parts).packed(),
            "",
            result.read if is_accounted_for else None,
            rung=result.rung,
            seconds=result.finished.seconds,
            seconds_saved=result.saved,
            holds_paths=bool(is_opaque) or self._inputs.depends_on_paths(self._job, ptx),
        )

    def _compile(self) -> Product:
        inputs, job = self._inputs, self._job
        named, started = inputs.describe(job).files, time.time_ns()
        with tempfile.TemporaryDirectory(prefix="kbuild-", ignore_cleanup_errors=True) as scratch:
            outcome = self._climb(scratch)
        are_options_alike = all(files.digest_of(name) == one for name, one in self._request.option_files.items())
        if inputs.has_moved(job, (*named, *(outcome.read or ())), started) or not are_options_alike:
            outcome = outcome._replace(read=None)
        return self.caches.keep(job, inputs, outcome)

    def product(self) -> Product:
        found = self.caches.look_up(self._job)
        if not isinstance(found, Product) and (remote := self.caches.connect()):
            found = remote.wait_for(remote.look_up(lambda: self.caches.look_up_remotely(remote, self._job))) or ""
        return found if isinstance(found, Product) else self._compile()

    def deliver(self, product: Product) -> None:
        delivery.deliver(product.output, self._request.outputs)
        self.caches.count(product)

    def remember(self, product: Product) -> None:
        job, inputs, host = self._job, self._inputs, self._compilers.host_of(self._job)
        name = self._compilers.chosen_host(job.flags) or "gcc"
        if not (product.evidence and product.key and host and host.parts) or self._is_native:
            return
        if not inputs.account(job).is_plain or host.program != next(programs(name, self._call.environment), None):
            return
        read = (
            *product.evidence.inputs,
            *inputs.read_outside(job, product.evidence.system),
            *inputs.account(job).named,
        )
        seen = {path: inputs.reader.look(files.joined(job.root, path)) for path in read}
        contents = {path: (one.stamp, one.digest) for path, one in seen.items()}
        contents |= {path: (None, digest) for path, digest in self._request.option_files.items()}
        tools = (*map(str, identity.parts_of_nvcc(self._compilers.toolkit)), host.program, *host.parts)
        contents |= {path: (files.stamp(path), None) for path in tools}
        search = evidence.search(
            job, inputs.account(job), list(product.evidence.inputs), inputs.has_computed_includes(job)
        )
        known = known_command.KnownCommand(
            product.key,
            files.digest(product.output),
            self._request.outputs,
            contents,
            name,
            host.program,
            search,
            self._compilers.system_dirs(job),
            evidence.system_names(product.evidence.system),
        )
        known_command.remember(self._call, known)


def deliver(call: Call) -> None:
    """Raises Bypass."""
    processes = Processes(_TIMEOUT)
    try:
        one = _Compile(call, processes)
        try:
            product = one.product()
            one.remember(product)
            one.deliver(product)
        finally:
            one.caches.close()
    except NotUnderstood as reason:
        raise Bypass(str(reason)) from None
    finally:
        processes.close()
