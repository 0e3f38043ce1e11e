"""Asks ptxas about statements, thousands of them in one run."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from kbuild.cuda import releases
from kbuild.nvcc.toolkits.toolkit import Toolkit

_PROLOGUE = """\
.func nothing() { ret; }
.func takes(.reg .b32 a) { ret; }
.func (.reg .b32 b) gives() { ret; }
.func (.reg .b32 b) maps(.reg .b32 a) { ret; }
.visible .entry k() {
.reg .b8 rb<300>; .reg .b16 rs<300>; .reg .b32 r<300>; .reg .b64 rd<300>; .reg .pred p<300>;
.reg .f32 f<300>; .reg .f64 fd<300>;
label:
labels: .branchtargets label;
prototype: .callprototype (.reg .b32 _) _ (.reg .b32 _);
procedure: .callprototype _ (.reg .b32 _);
"""
_FIRST_WITH_B128 = releases.Release(8, 3)
# An error on the last line stops ptxas before code generation, and shows that it read that far.
_SENTINEL = "no_such_instruction;"
_MESSAGE = re.compile(r"^ptxas (.*?), line (\d+); (error|fatal) *: (.*)", re.M)
_BATCH = 4000
# ptxas rewrites some statements, and reports faults in the result at line numbers of its own. These lines keep
# such reports from landing on some other statement.
_PADDING = "\n" * 2000


def header(isa: object, target: str) -> str:
    """Returns the directives that open a PTX module."""
    return f".version {isa}\n.target {target}\n.address_size 64\n"


@functools.lru_cache(maxsize=1 << 17)
def _pieces(statement: str) -> tuple[str, ...]:
    """Returns small statements that each hold one piece of this statement's syntax."""
    mnemonic, _, operands = statement[:-1].partition(" ")
    name, *modifiers = mnemonic.split(".")
    opcode = name if name == "tcgen05" else "mov"
    pieces = [f"{opcode}.{word};" for word in modifiers if ":" in word]
    for address in re.findall(r"\[[^\]]*,[^\]]*\]", operands):
        simplified = re.sub(r"\{[^}]*\}", "{r0}", re.sub(r"\br[a-z]?0\b", "r0", address))
        pieces.append(f"mov r0, {simplified};")
    return tuple(pieces)


def _is_from_a_rewrite(message: str, statement: str) -> bool:
    """Tells whether the error is in code that ptxas put in the place of a `wmma`. Its line may be another's."""
    instruction = re.search(r"nstruction '(\w+)", message)
    return statement.startswith("wmma") and instruction is not None and instruction[1] != "wmma"


class Ptxas:
    """Runs one release's ptxas on statements, which it wraps in a probe kernel."""

    def __init__(self, toolkit: Toolkit) -> None:
        self.program = str(toolkit.ptxas)
        self.release = toolkit.release
        # Whether each piece of syntax parses. One that does not stops ptxas, so remembering it saves a restart for
        # every further statement that holds it.
        self._parses: dict[str, bool] = {}

    def run(self, module: str, target: str) -> tuple[bool, str]:
        """Assembles a module. Returns whether that succeeded, and what ptxas wrote to stderr."""
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "m.ptx").write_text(module)
            command = [self.program, f"-arch={target}", "m.ptx", "-o", "m.cubin"]
            process = subprocess.run(command, cwd=scratch, capture_output=True, timeout=600)
        return process.returncode == 0, process.stderr.decode("latin-1")

    def _opening(self, target: str, isa: releases.Release | None) -> str:
        """Returns the module's text up to the first statement. `isa` defaults to the release's highest."""
        isa = isa or releases.ptx_isa(self.release)
        has_b128 = isa >= _FIRST_WITH_B128 and int(target[3:].rstrip("af")) >= 70
        wide_registers = ".reg .b128 rq<300>;\n" if has_b128 else ""
        return header(isa, target) + _PADDING + _PROLOGUE + wide_registers

    def assembles(self, statement: str, target: str) -> tuple[bool, str]:
        """Assembles one statement, code generation included. Returns what `run` does."""
        return self.run(f"{self._opening(target, None)}{statement}\nret;\n}}\n", target)

    def unlowered(self, statements: Sequence[str], target: str) -> list[str]:
        """Returns the statements that fail after ptxas's front end, which must accept them all.

        They are placed after a `ret`, so that little code is generated.
        """
        if not statements:
            return []
        opening = self._opening(target, None) + "ret;\n"
        passes, stderr = self.run(opening + "\n".join([*statements, "}\n"]), target)
        if passes:
            return []
        if len(statements) == 1:
            return list(statements)
        first_line = opening.count("\n") + 1
        indexes = {int(line) - first_line for file, line, _, _ in _MESSAGE.findall(stderr) if file == "m.ptx"}
        blamed = [text for index, text in enumerate(statements) if index in indexes]
        if blamed:
            remaining = [text for index, text in enumerate(statements) if index not in indexes]
            return [*blamed, *self.unlowered(remaining, target)]
        middle = len(statements) // 2
        return [*self.unlowered(statements[:middle], target), *self.unlowered(statements[middle:], target)]

    def _ask(self, batch: Sequence[str], target: str, isa: releases.Release | None) -> tuple[list[list[str]], bool]:
        """Returns the errors of as many statements as ptxas read, and whether the last of them stopped it.

        If ptxas crashes, or an error cannot be tied to a statement, only the first half of the batch is tried again.
        """
        opening = self._opening(target, isa)
        stderr = self.run(opening + "\n".join([*batch, _SENTINEL, "}\n"]), target)[1]
        errors: list[list[str]] = [[] for _ in range(len(batch) + 2)]
        first = opening.count("\n") + 1
        unattributed = []
        for file, line, severity, message in _MESSAGE.findall(stderr):
            index = min(int(line) - first, len(batch) + 1)
            is_elsewhere = index < 0 or file != "m.ptx"
            is_in_batch = not is_elsewhere and index < len(batch)
            if is_elsewhere or (is_in_batch and _is_from_a_rewrite(message, batch[index])):
                unattributed.append(message)
                continue
            errors[index].append(message)
            if severity == "fatal" and is_in_batch and not unattributed:
                return errors[: index + 1], True
        if not unattributed and any(_SENTINEL[:-1] in message for message in errors[len(batch)]):
            return errors[: len(batch)], False
        if len(batch) == 1:
            messages = errors[0] + unattributed
            return [messages or ["ptxas crashed"]], False
        return self._ask(batch[: len(batch) // 2], target, isa)

    def errors(self, statements: Sequence[str], target: str, isa: releases.Release | None = None) -> list[list[str]]:
        """Returns the errors that the front end of ptxas reports for each statement.

        After one error, ptxas stops checking the code that it puts in a statement's place. So those that passed are
        asked about again, until they pass together.
        """
        result: list[list[str]] = [[] for _ in statements]
        passing = list(range(len(statements)))
        while any(round_errors := self._first_errors([statements[index] for index in passing], target, isa)):
            for index, messages in zip(passing, round_errors, strict=True):
                result[index] = messages
            passing = [index for index in passing if not result[index]]
        return result

    def _first_errors(self, statements: Sequence[str], target: str, isa: releases.Release | None) -> list[list[str]]:
        """Asks about each statement once, in batches. One with a piece that is known not to parse is not sent."""
        result: list[list[str]] = [["syntax error"]] * len(statements)
        position = 0
        size = _BATCH
        while position < len(statements):
            bad_pieces = {piece for piece, parses in self._parses.items() if not parses}
            window = range(position, min(position + size, len(statements)))
            sent = [index for index in window if not bad_pieces or bad_pieces.isdisjoint(_pieces(statements[index]))]
            errors: list[list[str]] = []
            if sent:
                errors, stopped = self._ask([statements[index] for index in sent], target, isa)
                if stopped:
                    self._find_bad_piece(statements[sent[len(errors) - 1]], target)
            for index, messages in zip(sent, errors, strict=False):
                result[index] = messages
            if len(errors) == len(sent):
                position = window.stop
                size *= 2
            else:
                position = sent[len(errors)]
                size = max(2 * len(errors), 50)
            size = min(size, _BATCH * 4)
        return result

    def _find_bad_piece(self, statement: str, target: str) -> None:
        """Tries the pieces of a statement that stopped ptxas until one fails to parse, and remembers the results."""
        for piece in _pieces(statement):
            if piece not in self._parses:
                errors, stopped = self._ask([piece], target, None)
                self._parses[piece] = not (stopped and any("Parsing error" in error for error in errors[0]))
            if not self._parses[piece]:
                return
