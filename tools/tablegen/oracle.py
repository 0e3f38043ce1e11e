"""Asks ptxas about statements, thousands to a run."""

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
    return f".version {isa}\n.target {target}\n.address_size 64\n"


@functools.lru_cache(maxsize=1 << 17)
def _pieces(statement: str) -> tuple[str, ...]:
    """Small statements that each hold one piece of this one's syntax."""
    mnemonic, _, operands = statement[:-1].partition(" ")
    name, *modifiers = mnemonic.split(".")
    opcode = name if name == "tcgen05" else "mov"
    pieces = [f"{opcode}.{word};" for word in modifiers if ":" in word]
    for address in re.findall(r"\[[^\]]*,[^\]]*\]", operands):
        plain = re.sub(r"\{[^}]*\}", "{r0}", re.sub(r"\br[a-z]?0\b", "r0", address))
        pieces.append(f"mov r0, {plain};")
    return tuple(pieces)


def _is_of_a_rewrite(message: str, statement: str) -> bool:
    """Tells whether the error is in code that ptxas put in the place of a `wmma`. Its line may be another's."""
    named = re.search(r"nstruction '(\w+)", message)
    return statement.startswith("wmma") and named is not None and named[1] != "wmma"


class Ptxas:
    def __init__(self, toolkit: Toolkit) -> None:
        self.program = str(toolkit.ptxas)
        self.release = toolkit.release
        # Pieces of syntax that end this release's parse, so that each costs one restart and not one a use.
        self._parses: dict[str, bool] = {}

    def run(self, module: str, target: str) -> tuple[bool, str]:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "m.ptx").write_text(module)
            command = [self.program, f"-arch={target}", "m.ptx", "-o", "m.cubin"]
            done = subprocess.run(command, cwd=scratch, capture_output=True, timeout=600)
        return done.returncode == 0, done.stderr.decode("latin-1")

    def _opening(self, target: str, isa: releases.Release | None) -> str:
        isa = isa or releases.ptx_isa(self.release)
        wide = ".reg .b128 rq<300>;\n" if isa >= _FIRST_WITH_B128 and int(target[3:].rstrip("af")) >= 70 else ""
        return header(isa, target) + _PADDING + _PROLOGUE + wide

    def assembles(self, statement: str, target: str) -> tuple[bool, str]:
        """The full verdict on one statement, code generation included."""
        return self.run(f"{self._opening(target, None)}{statement}\nret;\n}}\n", target)

    def unlowered(self, statements: Sequence[str], target: str) -> list[str]:
        """Which of these, all accepted by the front end, fail later. They follow a `ret`, so little code is made."""
        opening = self._opening(target, None) + "ret;\n"
        passes, said = self.run(opening + "\n".join([*statements, "}\n"]), target) if statements else (True, "")
        if passes or len(statements) == 1:
            return [] if passes else list(statements)
        lines = {int(line) - opening.count("\n") - 1 for file, line, _, _ in _MESSAGE.findall(said) if file == "m.ptx"}
        blamed = [text for index, text in enumerate(statements) if index in lines]
        if blamed:
            return [
                *blamed,
                *self.unlowered([text for index, text in enumerate(statements) if index not in lines], target),
            ]
        middle = len(statements) // 2
        return [*self.unlowered(statements[:middle], target), *self.unlowered(statements[middle:], target)]

    def _ask(self, batch: Sequence[str], target: str, isa: releases.Release | None) -> tuple[list[list[str]], bool]:
        """The errors of as many statements as ptxas read, and whether the last of them stopped it."""
        opening = self._opening(target, isa)
        said = self.run(opening + "\n".join([*batch, _SENTINEL, "}\n"]), target)[1]
        errors: list[list[str]] = [[] for _ in range(len(batch) + 2)]
        first = opening.count("\n") + 1
        unattributed = []
        for file, line, severity, message in _MESSAGE.findall(said):
            index = min(int(line) - first, len(batch) + 1)
            if index < 0 or file != "m.ptx" or (index < len(batch) and _is_of_a_rewrite(message, batch[index])):
                unattributed.append(message)
                continue
            errors[index].append(message)
            if severity == "fatal" and index < len(batch) and not unattributed:
                return errors[: index + 1], True
        if not unattributed and any(_SENTINEL[:-1] in message for message in errors[len(batch)]):
            return errors[: len(batch)], False
        if len(batch) == 1:
            return [errors[0] + unattributed or ["ptxas crashed"]], False
        return self._ask(batch[: len(batch) // 2], target, isa)

    def errors(self, statements: Sequence[str], target: str, isa: releases.Release | None = None) -> list[list[str]]:
        """Returns what the front end of ptxas has against each statement.

        After one error, ptxas stops checking the code that it puts in a statement's place. So those that passed are
        asked about again, until they pass together.
        """
        result: list[list[str]] = [[] for _ in statements]
        passing = list(range(len(statements)))
        while any(found := self._first_errors([statements[index] for index in passing], target, isa)):
            for index, messages in zip(passing, found, strict=True):
                result[index] = messages
            passing = [index for index in passing if not result[index]]
        return result

    def _first_errors(self, statements: Sequence[str], target: str, isa: releases.Release | None) -> list[list[str]]:
        result: list[list[str]] = [["syntax error"]] * len(statements)
        position, size = 0, _BATCH
        while position < len(statements):
            bad = {piece for piece, parses in self._parses.items() if not parses}
            window = range(position, min(position + size, len(statements)))
            chosen = [i for i in window if not bad or bad.isdisjoint(_pieces(statements[i]))]
            errors, stopped = self._ask([statements[i] for i in chosen], target, isa) if chosen else ([], False)
            for index, messages in zip(chosen, errors, strict=False):
                result[index] = messages
            if stopped:
                self._blame(statements[chosen[len(errors) - 1]], target)
            position = window.stop if len(errors) == len(chosen) else chosen[len(errors)]
            size = min(max(2 * len(errors), 50) if len(errors) < len(chosen) else 2 * size, _BATCH * 4)
        return result

    def _blame(self, statement: str, target: str) -> None:
        for piece in _pieces(statement):
            if piece not in self._parses:
                errors, stopped = self._ask([piece], target, None)
                self._parses[piece] = not (stopped and any("Parsing error" in error for error in errors[0]))
            if not self._parses[piece]:
                return
