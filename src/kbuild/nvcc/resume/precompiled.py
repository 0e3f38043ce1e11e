"""Gives the host compiler a precompiled header for the start of the C++ that cudafe++ wrote."""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from kbuild.nvcc.dryrun import Step
from kbuild.nvcc.resume import prefixes, shelf
from kbuild.nvcc.resume.paused import Setting
from kbuild.nvcc.resume.prefixes import History, Prefix
from kbuild.nvcc.resume.shelf import Surprise
from kbuild.system import files
from kbuild.system.processes import Finished

# Making the header costs about three times the parsing that it spares, so its prefix must be long and in demand.
_USES_BEFORE_PRECOMPILING = 2
_WORTH_ANOTHER = 2.5
_WORTH_PRECOMPILING = 700 << 10
_LEAST_SHARE = 0.3
# About this much of the time to make the header is the parsing, which it then spares. Only the statistics use it.
_PARSING_SHARE = 0.3
_LITERAL = re.compile(rb""""(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.){1,4}'""")
_DIAGNOSTIC_PRAGMA = re.compile(rb"\n#pragma GCC diagnostic [^\n]*")
# g++ forgets diagnostic pragmas in a precompiled header. That can only add messages, unless a pragma turns one on.
_ENABLES_A_DIAGNOSTIC = re.compile(rb"\n#pragma GCC diagnostic (?:error|warning)|\n#pragma (?:message|GCC warning)")
_OPENERS = (b"{", b"\n#if", b"\n#pragma GCC visibility push", b"\n#pragma GCC push_options", b"\n#pragma pack ( push")
_CLOSERS = (b"}", b"\n#endif", b"\n#pragma GCC visibility pop", b"\n#pragma GCC pop_options", b"\n#pragma pack ( pop")


def _unclosed(code: bytes) -> list[int]:
    """Counts the braces, conditionals and pragmas that the code opens and does not close."""
    code = _LITERAL.sub(b"", code)
    return [code.count(opener) - code.count(closer) for opener, closer in zip(_OPENERS, _CLOSERS, strict=True)]


def _last_at_top_level(source: bytes, candidates: Sequence[Prefix]) -> Prefix | None:
    """Returns the longest prefix that leaves nothing open."""
    end = candidates[-1].size - 1
    unclosed = _unclosed(source[:end])
    for prefix in reversed(candidates):
        dropped = _unclosed(source[prefix.size - 1 : end])
        unclosed = [total - part for total, part in zip(unclosed, dropped, strict=True)]
        end = prefix.size - 1
        if not any(unclosed):
            return prefix
    return None


class PrecompilableStep:
    """Rewrites a step of g++ so that it starts from a precompiled header."""

    def __init__(self, setting: Setting, step: Step, key: str, source: bytes) -> None:
        """Takes a `key` for the compiler and its options, and the step's source."""
        self._setting = setting
        self._step = step
        self._source = source
        self._idle = shelf.idle_seconds(setting.environment)
        self._salt = files.digest(json.dumps([key, str(setting.cache)]).encode())
        self.seconds_spared = 0.0

    def _with_files(self, source: str, output: str) -> Step:
        words = tuple(source if word == self._step.source else word for word in self._step.words)
        return self._step._replace(words=words).replaced("-o", output)

    def _precompile(self, entry: Path, prefix: Prefix, run: Callable[[Step], Finished]) -> None:
        """Makes the header. If that fails, the empty entry keeps others from trying."""
        text = self._source[: prefix.size]
        if _ENABLES_A_DIAGNOSTIC.search(text):
            return
        (entry / "prefix.h").write_bytes(text)
        finished = run(self._with_files(str(entry / "prefix.h"), str(entry / "unready")).replaced("-x", "c++-header"))
        if finished.status or not finished.is_silent:
            (entry / "unready").unlink(missing_ok=True)
            return
        (entry / "seconds").write_text(str(finished.seconds * _PARSING_SHARE))
        (entry / "unready").rename(entry / "prefix.h.gch")

    def _find_or_make(self, run: Callable[[Step], Finished]) -> Prefix | None:
        # A source that is being edited agrees with its earlier texts into its own code, which is about to change.
        candidates = [
            prefix
            for prefix in prefixes.of_generated(self._source, self._salt)
            if prefix.size >= _WORTH_PRECOMPILING and not prefix.is_in_main_file
        ]
        on_shelf = shelf.names()
        claimed = [prefix for prefix in candidates if prefix.digest in on_shelf]
        history = History(self._setting.cache, self._salt)
        shared = history.shared(candidates, texts=_USES_BEFORE_PRECOMPILING, within_seconds=self._idle)
        history.add(candidates)
        size_to_beat = max(_LEAST_SHARE * len(self._source), _WORTH_ANOTHER * claimed[-1].size if claimed else 0)
        if shared and shared[-1].size > size_to_beat:
            prefix = _last_at_top_level(self._source, candidates[: candidates.index(shared[-1]) + 1])
            if prefix and prefix.size > size_to_beat and (entry := shelf.claim(prefix.digest, self._idle)):
                self._precompile(entry, prefix, run)
                claimed.append(prefix)
        ready = (prefix for prefix in reversed(claimed) if (shelf.location() / prefix.digest / "prefix.h.gch").exists())
        return next(ready, None)

    def prepare(self, run: Callable[[Step], Finished]) -> Step | None:
        """Returns a step that makes the same object, or None if no header would pay. Raises Surprise or OSError."""
        if len(self._source) < _WORTH_PRECOMPILING:
            return None
        if self._loud_name in shelf.names():
            raise Surprise("the host compiler has messages")
        prefix = self._find_or_make(run)
        if prefix is None:
            return None
        entry = shelf.location() / prefix.digest
        shelf.touch(entry)
        self.seconds_spared = float((entry / "seconds").read_text())
        # The object records the source's name, so only its folder differs.
        rest = Path(self._setting.scratch, "kbuild-rest", os.path.basename(self._step.source))
        rest.parent.mkdir(exist_ok=True)
        pragmas = b"".join(_DIAGNOSTIC_PRAGMA.findall(self._source, 0, prefix.size))
        rest.write_bytes(b"%s\n%s" % (pragmas, self._source[prefix.size :]))
        step = self._with_files(str(rest), self._step.output)
        words = (step.words[0], "-include", str(entry / "prefix.h"), "-iquote", self._setting.scratch, *step.words[1:])
        return step._replace(words=words)

    @property
    def _loud_name(self) -> str:
        return "loud-" + files.digest(os.fsencode(self._salt + os.path.basename(self._step.source)))[:32]

    def note_messages(self) -> None:
        """Records that the source is better compiled plainly, since its messages have to come from a plain run."""
        with contextlib.suppress(OSError, Surprise):
            shelf.claim(self._loud_name, self._idle)
