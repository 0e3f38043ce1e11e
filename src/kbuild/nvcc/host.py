"""Runs the host compiler on the source that cudafe++ wrote, unless the object is in the cache."""

from __future__ import annotations

import os
import re
from pathlib import Path

from kbuild.nvcc import host_reads, stub
from kbuild.nvcc.dryrun import NotUnderstood, Step, StepKind
from kbuild.nvcc.host_reads import Reads
from kbuild.nvcc.preprocessed import PreprocessedText
from kbuild.nvcc.rungs import Rung
from kbuild.nvcc.step_context import StepContext, StepResult
from kbuild.nvcc.step_options import records_lines
from kbuild.system import files
from kbuild.system.processes import Finished

# The directives that cudafe++ adds, other than line markers and pragmas.
_DIRECTIVE = re.compile(rb"\n#(?:if|el|endif|def|undef|inc)(?:\\\n|[^\n])*")
_ANONYMOUS_NAMESPACE_MACRO = re.compile(rb"\n#define _NV_ANON_NAMESPACE \w+")
_LINE_NUMBER = re.compile(rb'\n# \d+(?: "[^\n]*")?')
_MACRO_OPTION = re.compile(r"-[DU](\w*)")
# clang puts a lambda's place into `__PRETTY_FUNCTION__`.
_PLACE_IN_A_NAME = re.compile(rb" at [^\0]*:\d+:\d+\)")


def needs_lines(context: StepContext, step: Step, result: StepResult) -> bool:
    """Tells whether a compile's messages or its object turned out to name lines."""
    return not result.finished.is_silent or bool(_PLACE_IN_A_NAME.search(context.read(step.output)))


class HostStep:
    """Runs one step of the host compiler, or restores its object from the cache."""

    def __init__(self, context: StepContext, step: Step, *, follows_lines: bool) -> None:
        """Takes whether cudafe++ runs again whenever a line moves, as it does if it has warnings."""
        self._follows_lines = follows_lines
        self._context = context
        self._step = step
        self._headers: list[str | None] = []  # the digests of the headers that the source includes
        self._source = PreprocessedText(context.read(step.source))

    def _preprocess_additions(self) -> tuple[PreprocessedText | None, Reads]:
        """Preprocesses what the source adds to the text of the first pass: the launch stubs, the fatbin, some headers.

        Returns that text, or None if it cannot serve as a key, and the files that were read.
        """
        context = self._context
        step = self._step
        additions = os.path.join(context.scratch, "kbuild-additions.cpp")
        output = os.path.join(context.scratch, "kbuild-additions.i")
        # A line inside a string may look like a directive.
        if self._source.has_multiline_string:
            Path(additions).write_bytes(self._source.content)
        else:
            Path(additions).write_bytes(b"".join(_DIRECTIVE.findall(self._source.content)) + b"\n")
        on_additions = step._replace(words=tuple(additions if word == step.source else word for word in step.words))
        finished, reads = host_reads.preprocess(context.run, host_reads.as_preprocessing(on_additions, output))
        if finished.status:
            return None, Reads(None)
        # Their macros act on the source too.
        headers = (path for path in reads.paths or () if not path.startswith(context.scratch))
        self._headers = [files.digest_of(os.path.join(context.cwd, path)) for path in headers]
        text = PreprocessedText(context.read(output).replace(os.fsencode(context.scratch), b""), with_names=False)
        if not context.has_gnu_assembler(step) and host_reads.may_embed_a_file(self._source.content + text.content):
            return None, reads._replace(gap=host_reads.UNLISTED_READ_REASON)
        return (text if finished.is_silent else None), reads

    def _macro_options(self) -> list[str]:
        """Returns the -D and -U options that could act on the source, although it has been preprocessed once."""
        words = self._step.words
        options = []
        for word, next_word in zip(words, (*words[1:], ""), strict=True):
            option = word + next_word if word in ("-D", "-U") else word
            if (match := _MACRO_OPTION.match(option)) and os.fsencode(match[1]) in self._source.content:
                options.append(option)
        return options

    def _key(self, additions: PreprocessedText) -> str:
        context = self._context
        step = self._step
        # The additions show the macro's effect, if it has any.
        source = _ANONYMOUS_NAMESPACE_MACRO.sub(b"", self._source.content)
        common = [os.path.basename(step.source), self._macro_options(), self._headers]
        if records_lines(step) or not additions.can_move:
            return context.key(step, common, files.digest(source), additions.digest, context.source_location(step))
        # A result of cudafe++ that ignores lines is the same text after they move. Any other needs them removed.
        can_move = self._source.can_move and not self._source.has_placed_asserts
        if self._follows_lines and can_move and not self._source.has_multiline_string:
            source = _LINE_NUMBER.sub(b"", source)
        return context.key(step, common, files.digest(source), additions.tokens)

    def _compile(self) -> tuple[Finished, Reads]:
        """Runs the compiler. Returns how it ended, and the files that its assembler read."""
        context = self._context
        step = self._step
        if not context.has_gnu_assembler(step):
            return context.run(step), Reads(())
        is_clang = "--clang" in context.script.of_kind(StepKind.SPLIT)[0].words
        if is_clang or records_lines(step) or not context.is_cached(step) or self._source.has_multiline_string:
            return host_reads.assemble(context.run, step, context.cwd)
        macros = [word for word in step.words if _MACRO_OPTION.match(word)]

        def run(with_listing: Step) -> Finished:
            key = context.key(step, macros, self._macro_options(), self._headers)
            return context.executor.compile_host(step, with_listing, key, self._source.content, context.cwd)

        return host_reads.assemble(run, step, context.cwd)

    def run_cached(self, *, may_have_old_lines: bool) -> StepResult:
        """Makes the object. Raises NotUnderstood if it would name the outdated lines of a restored input."""
        context = self._context
        step = self._step
        additions, reads = self._preprocess_additions()
        key = self._key(additions) if additions and context.is_cached(step) else None
        if key and (restored := context.restore([key], step, [step.output])):
            return StepResult(restored.finished, Rung.TOKENS, reads=reads)
        finished, embedded = self._compile()
        result = StepResult(finished, None, context.why_not_stored(step), host_reads.joined(reads, embedded))
        if finished.status:
            return result
        if stub.UNPLACED_FILE_NAME in finished.stdout + finished.stderr:
            raise NotUnderstood("the host compiler has something to say of a launch stub")
        # Diagnostics quote the source files with their comments, which the key does not cover.
        if needs_lines(context, step, result):
            if may_have_old_lines:
                raise NotUnderstood("the host compiler names lines that may have moved")
        elif key and not embedded.paths:
            context.store(key, step, finished, [step.output])
        return result
