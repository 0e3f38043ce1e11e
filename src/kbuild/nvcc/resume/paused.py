"""Runs cudafe++ or cicc as a fork of one that was paused after the same headers. `pause.c` is the other half."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kbuild.cuda import module_id, releases
from kbuild.nvcc.dryrun import Script, Step, StepKind
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.resume import prefixes, shelf
from kbuild.nvcc.resume.prefixes import History, Prefix
from kbuild.nvcc.resume.shelf import Surprise
from kbuild.nvcc.toolkits import variables
from kbuild.system import debug, files
from kbuild.system.limits import has_size_limit
from kbuild.system.processes import CancelledError, Finished, Processes

# These agree with pause.c.
_FOLDER = "/proc/self/fd/200"
_SLOT_BYTES = 512
_TOO_LATE = "too-late"  # this file is in the entry of a prefix in which the tool made its module id
_SLOT = re.compile(rb"kbuild(?:-slot-|_slot_)")
# The tools hold these options' values as plain strings, which a job overwrites. Slot 0 is the main file's name.
_NAME_OPTIONS = ("--orig_src_file_name", "--orig_src_path_name", "--include_file_name", "--stub_file_name")
# A shorter prefix is parsed in less time than a fork takes.
_WORTH_PAUSING = 400 << 10
# A prefix that no other text has had yet must be this long to be kept on the chance that one will.
_WORTH_A_GUESS = 1500 << 10
# That guess leaves out the last of the headers, which are likely to be the source's own.
_GUESSED_SHARE = 0.97
# A second compiler is paused only if it would have this much more behind it.
_WORTH_ANOTHER = 1.25
# After a pause that came too late, one more is tried, within this share of its prefix.
_SHARE_AFTER_A_LATE_PAUSE = 0.95
_BYTES_PER_PREFIX_BYTE = 150
_SECONDS_TO_APPEAR = 2.0


class Setting(NamedTuple):
    """Holds what the steps of one command have in common."""

    script: Script
    environment: Mapping[str, str]
    scratch: str
    cache: Path
    processes: Processes


def _slot(index: int) -> str:
    return f"kbuild-slot-{index}".ljust(_SLOT_BYTES, "x")


def _refuse_if_unsuited(setting: Setting) -> None:
    """Raises Surprise where a fork of another process would not behave as a new process does."""
    macros = dict(re.findall(r"-D__CUDACC_VER_(MAJOR|MINOR)__=(\d+)", " ".join(setting.script.steps[0].words)))
    if releases.parse(f"{macros.get('MAJOR')}.{macros.get('MINOR')}") not in releases.known():
        raise Surprise("the release is not known")
    if setting.environment.get("LD_PRELOAD"):
        raise Surprise("LD_PRELOAD is set")
    if has_size_limit():
        raise Surprise("ulimit sets a size")
    # A tracer would wait for the paused compiler to end.
    if "\nTracerPid:\t0\n" not in Path("/proc/self/status").read_text():
        raise Surprise("the build is being traced")


def _is_too_late(entry_name: str) -> bool:
    return (shelf.location() / entry_name / _TOO_LATE).exists()


def _early_enough(candidates: Sequence[Prefix], on_shelf: Container[str]) -> Sequence[Prefix]:
    """Drops the prefixes in which the tool is known or likely to make its module id."""
    late = [prefix for prefix in candidates if prefix.digest in on_shelf and _is_too_late(prefix.digest)]
    if not late:
        return candidates
    earlier = [prefix for prefix in candidates if prefix.size < late[0].size]
    working = [prefix for prefix in earlier if prefix.digest in on_shelf]
    if working or len(late) > 1:
        return working
    return [prefix for prefix in earlier if prefix.size <= _SHARE_AFTER_A_LATE_PAUSE * late[0].size]


def _library(setting: Setting, idle: int) -> Path:
    """Returns pause.c as a library, which the command's own host compiler builds on first use."""
    source = Path(__file__).with_name("pause.c")
    name = f"library-{files.digest(source.read_bytes())[:16]}"
    shelf.claim(name, idle)
    library = shelf.location() / name / "pause.so"
    if not library.exists():
        compiler = setting.script.of_kind(StepKind.PREPROCESS)[0].words[0]
        built = library.with_suffix(f".{os.urandom(4).hex()}")
        command = [compiler, "-x", "c", "-shared", "-fPIC", str(source), "-ldl", "-o", str(built)]
        if setting.processes.run(command, setting.scratch, setting.environment).status:
            raise Surprise("the host compiler cannot build pause.c")
        built.replace(library)
    shelf.touch(library.parent)
    return library


class PausableStep:
    """Holds a front end's command in a form that is the same for every source, and runs it as a job."""

    def __init__(self, setting: Setting, step: Step, tool: str, text: PreprocessedText, cwd: str) -> None:
        """Takes the identity of the step's `tool`, and the step's input."""
        self._setting = setting
        self._step = step
        self._text = text
        self._cwd = cwd
        self._idle = shelf.idle_seconds(setting.environment)
        self._slots = [os.fsdecode(text.paths[0]) if text.paths else ""]
        self._paths: dict[str, str] = {}  # the real path of each file that the tool knows by a name in _FOLDER
        self._words = [
            self._general_word(before, word) for before, word in zip(step.words, step.words[1:], strict=False)
        ]
        names = (*variables.SHAPING, *variables.FOR_MESSAGES, "LD_LIBRARY_PATH", "CICC_PATH", "NVVMIR_LIBRARY_DIR")
        self._environment = variables.values_of(names, setting.environment)
        control_group = Path("/proc/self/cgroup").read_text()
        self._salt = files.digest(
            json.dumps([tool, self._words, self._environment, control_group, str(setting.cache)]).encode()
        )

    def _general_word(self, before: str, word: str) -> str:
        if word.startswith(self._setting.scratch + os.sep):
            name = "input.ii" if word.endswith(".ii") else f"file{len(self._paths)}"
            self._paths[name] = word
            return f"{_FOLDER}/{name}"
        if before in _NAME_OPTIONS:
            self._slots.append(word)
            return _slot(len(self._slots) - 1)
        return word

    def _choose(self, candidates: Sequence[Prefix]) -> Prefix | None:
        """Returns the prefix to resume after, whether or not a compiler is paused there yet."""
        history = History(self._setting.cache, self._salt)
        on_shelf = shelf.names()
        usable = _early_enough(candidates, on_shelf)
        shared = history.shared(usable)
        history.add(candidates)
        paused = [prefix for prefix in usable if prefix.digest in on_shelf]
        end_of_headers = max((prefix.size for prefix in candidates if prefix.is_in_main_file), default=0)
        guess = next((prefix for prefix in usable if prefix.size >= _GUESSED_SHARE * end_of_headers), None)
        wanted = shared[-1] if shared else None
        if guess and wanted and wanted.size > guess.size:
            wanted = guess
        # A guess gives way to a prefix that is known to be shared, unless that is only a small part of it.
        if guess and guess.size >= _WORTH_A_GUESS and not paused and (not wanted or wanted.size < guess.size / 2):
            wanted = guess
        if paused and (not wanted or wanted.size < _WORTH_ANOTHER * paused[-1].size):
            return paused[-1]
        return wanted

    def _prefix_text(self, prefix: Prefix) -> bytes:
        """Returns the prefix with a slot for the main file's name, in each marker that has no code after it."""
        name = re.escape(os.fsencode(self._slots[0]))
        marker = re.compile(prefixes.START_OF_A_MARKER + rb'(\d+ ")%s(?="[ \d]*\n\s*(?:# \d|\Z))' % name)
        return marker.sub(rb"# \1" + _slot(0).encode(), self._text.content[: prefix.size])

    def _start(self, entry: Path, prefix: Prefix) -> None:
        """Starts a compiler that parses the prefix and then waits. Jobs can queue at its socket at once."""
        program = shutil.which(self._step.words[0], path=self._setting.environment.get("PATH")) or ""
        (entry / "input.ii").touch()
        with contextlib.ExitStack() as stack:
            library = stack.enter_context(open(_library(self._setting, self._idle), "rb")).fileno()
            folder = os.open(entry, os.O_RDONLY)
            stack.callback(os.close, folder)
            stdin = stack.enter_context(tempfile.TemporaryFile(dir=entry))
            stdin.write(self._prefix_text(prefix))
            stdin.seek(0)
            stdout, stderr = (stack.enter_context(open(entry / name, "wb")) for name in ("stdout", "stderr"))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            listener.bind(f"/proc/self/fd/{folder}/unready")
            listener.listen(socket.SOMAXCONN)
            (entry / "unready").rename(entry / "socket")
            environment = {
                **self._environment,
                "TMPDIR": _FOLDER,
                "LD_PRELOAD": f"/proc/self/fd/{library}",
                "_KBUILD_PAUSE": f"{folder} {listener.fileno()}",
                "_KBUILD_PAUSE_SECONDS": str(self._idle + 5),
            }
            subprocess.run(
                [os.path.join(self._cwd, program), *self._words],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                cwd=entry,
                env=environment,
                pass_fds=(library, folder, listener.fileno()),
                start_new_session=True,
                check=False,
            )

    def _connect(self, entry: Path) -> socket.socket:
        """Connects to a compiler, which another process may be just about to start."""
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while entry.exists() and not (entry / "socket").exists() and time.monotonic() < deadline:
            time.sleep(0.02)
        shelf.touch(entry)
        return shelf.connect(entry)

    def _receive(self, connection: socket.socket, deadline: float) -> bytes:
        processes = self._setting.processes
        connection.settimeout(0.2)
        while time.monotonic() < deadline:
            if processes.cancelled:
                raise CancelledError
            with contextlib.suppress(TimeoutError):
                if reply := connection.recv(256):
                    return reply
                raise ConnectionResetError
        raise TimeoutError

    def _request(self, connection: socket.socket, prefix: Prefix, job_folder: str) -> None:
        for name, path in self._paths.items():
            if name == "input.ii" or (path == self._step.value(module_id.FILE) and not self._generates_id):
                os.symlink(path, os.path.join(job_folder, name))
        strings = [str(prefix.size), self._setting.environment.get("PWD", ""), *self._slots]
        with contextlib.ExitStack() as stack:
            folders = [os.open(path, os.O_RDONLY) for path in (job_folder, self._cwd)]
            for folder in folders:
                stack.callback(os.close, folder)
            socket.send_fds(connection, [b"".join(os.fsencode(string) + b"\0" for string in strings)], folders)

    @property
    def _generates_id(self) -> bool:
        return module_id.GENERATE in self._step.words

    def _with_real_paths(self, content: bytes) -> bytes:
        """Puts the real paths in what the job wrote. Raises Surprise if that shows anything of the paused compiler."""
        if _FOLDER.encode() in content:
            for name, path in sorted(self._paths.items(), reverse=True):
                content = content.replace(f"{_FOLDER}/{name}".encode(), os.fsencode(path))
        if _FOLDER.encode() in content or _SLOT.search(content) or shelf.location().name.encode() in content:
            raise Surprise("a stand-in name reached the output")
        return content

    def _collect_outputs(self, job_folder: str) -> None:
        outputs = {}
        for name, path in self._paths.items():
            written = Path(job_folder, name)
            if written.exists() and not written.is_symlink():
                outputs[path] = self._with_real_paths(written.read_bytes())
        new_id = outputs.get(self._step.value(module_id.FILE) or "")
        if new_id and not new_id.startswith(module_id.path_hash(self._step.value("--orig_src_path_name") or "")):
            raise Surprise("the module id is not of this source")
        for path, content in outputs.items():
            Path(path).write_bytes(content)

    def _run_job(self, entry: Path, prefix: Prefix, on_start: Callable[[int], None]) -> tuple[Finished, float]:
        """Returns how the fork ended, and the time that the prefix took."""
        processes = self._setting.processes
        deadline = time.monotonic() + processes.timeout
        with contextlib.ExitStack() as stack:
            connection = stack.enter_context(self._connect(entry))
            # What the compiler printed before the pause belongs to every job.
            logs = {name: stack.enter_context(open(entry / name, "rb")) for name in ("stdout", "stderr")}
            job_folder = stack.enter_context(tempfile.TemporaryDirectory(dir=self._setting.scratch))
            self._request(connection, prefix, job_folder)
            try:
                on_start(int(self._receive(connection, deadline)))
                wait_status, prefix_seconds, seconds, peak_kib = self._receive(connection, deadline).split()
            except TimeoutError:
                return Finished(-1, stderr=processes.timeout_message().encode(), hit_timeout=True), 0.0
            status = os.waitstatus_to_exitcode(int(wait_status))
            if status == -signal.SIGKILL:
                return Finished(status), 0.0
            stdout, stderr = (
                self._with_real_paths(log.read() + Path(job_folder, name).read_bytes()) for name, log in logs.items()
            )
            # The front ends end with 1 or 2 for an error in the source.
            if status not in (0, 1, 2) or (status and not stderr):
                raise Surprise("the fork ended oddly")
            self._collect_outputs(job_folder)
            total_seconds = float(prefix_seconds) + float(seconds)
            return Finished(status, stdout, stderr, total_seconds, peak_bytes=int(peak_kib) << 10), float(
                prefix_seconds
            )

    def run(self, on_start: Callable[[int], None]) -> Finished | None:
        """Runs the step after a pause, or returns None if that would not pay. Raises Surprise or OSError.

        `on_start` hears the fork's id. The result's time includes the prefix, as a plain run's would.
        """
        if len(self._text.content) < _WORTH_PAUSING or not self._text.paths:
            return None
        candidates = prefixes.of_preprocessed(self._text.content, self._text.paths[0], self._salt)
        prefix = self._choose([candidate for candidate in candidates if candidate.size >= _WORTH_PAUSING])
        if prefix is None:
            return None
        _refuse_if_unsuited(self._setting)
        if prefix.size * _BYTES_PER_PREFIX_BYTE > shelf.capacity():
            raise Surprise("the memory budget has no room for a paused compiler")
        if any(len(os.fsencode(value)) >= _SLOT_BYTES for value in self._slots) or "\\" in self._slots[0]:
            raise Surprise("the source's name does not fit")
        refusal = f"refused-{self._salt[:32]}"
        if refusal in shelf.names():
            raise Surprise("the tool cannot be paused")
        new_entry = shelf.claim(prefix.digest, self._idle)
        entry = shelf.location() / prefix.digest
        try:
            if new_entry:
                self._start(entry, prefix)
            finished, prefix_seconds = self._run_job(entry, prefix, on_start)
        except (Surprise, OSError, ValueError) as error:
            if _is_too_late(prefix.digest):
                raise Surprise("the module id is made within the headers") from None
            shelf.remove(entry)
            if new_entry:
                shelf.claim(refusal, min(self._idle, 60))
            if isinstance(error, Surprise):
                raise
            raise Surprise("the paused compiler is gone") from None
        debug.log(
            f"{prefix.size:,} bytes took {prefix_seconds:.2f} s, the rest {finished.seconds - prefix_seconds:.2f} s"
        )
        return finished if new_entry else finished._replace(seconds_spared=prefix_seconds)
