"""Candidate statements from real code, and new ones made by changing accepted ones."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from kbuild.checking.analysis.detect import asm
from kbuild.cuda import ptx
from kbuild.project.sources import text
from tablegen.grammar import REGISTER_OF_WIDTH, register_for

_SUFFIXES = {".h", ".hpp", ".cuh", ".cu", ".inl", ".inc", ""}
_OPERAND_NAME = re.compile(r"(?<![\w.])[%A-Za-z_$][\w$%]*")
_REGISTER = re.compile(r"\b(?:rb|rs|r|rd|rq|p)0\b")
_SCALARS = [*REGISTER_OF_WIDTH.values(), "0", "1", "_"]


def _probe(statement: ptx.PtxStatement, widths: dict[str, str]) -> str | None:
    """The statement on the probe's own registers; None if it names anything else."""

    def renamed(match: re.Match[str]) -> str:
        width = widths.get(match[0]) or widths.get(match[0].rstrip("0123456789") if match[0][1:2].isalpha() else "")
        return "_" if match[0] == "_" else "1" if width == "imm" else REGISTER_OF_WIDTH.get(width or "", "?")

    operands = [" ".join(_OPERAND_NAME.sub(renamed, operand).split()) for operand in statement.operands]
    text = str(statement._replace(operands=tuple(operands)))
    return text if re.fullmatch(r"[a-z][\w.:]*(?: [\w\s,.|!+\-\[\]{}]*)?;", text) else None


def from_folders(folders: Iterable[Path]) -> list[str]:
    """The statements in the inline `asm` of every source under these folders."""
    found: set[str | None] = set()
    seen = set()
    for path in (path for folder in folders for path in sorted(folder.rglob("*"))):
        if path.suffix not in _SUFFIXES or not path.is_file() or b"asm" not in (content := path.read_bytes()):
            continue
        code = text.clean(content.decode("latin-1"))
        for block in asm.find(code):
            if not block.complete or block.literals in seen:
                continue
            seen.add(block.literals)
            widths = asm.widths(asm.operands(code, block))
            for statement in ptx.statements(asm.template(block.literals)):
                if statement.is_directive:
                    widths.update(ptx.declared_registers(statement.mnemonic))
                else:
                    found.add(_probe(statement, widths))
    return sorted(filter(None, found))


def modifiers_named_in(program: Path) -> set[str]:
    """Words that look like modifiers among a ptxas binary's strings: how undocumented ones are found."""
    found = re.findall(rb"(?<=[\0 '])\.([a-zA-Z0-9][\w:]{1,40})(?=[\0 '])", program.read_bytes())
    return {word.decode() for word in found}


def mutate(statement: str, own: Sequence[str], foreign: Sequence[str], name: str, dice: random.Random) -> str:
    """Change a modifier or an operand. `own` are the modifiers that this instruction is known to take."""
    mnemonic, _, rest = statement[:-1].partition(" ")
    modifiers = mnemonic[len(name) :].split(".")[1:]
    operands = list(ptx.split_operands(rest))
    word = dice.choice(own if own and dice.random() < 0.7 else foreign)
    alike = [i for i, old in enumerate(modifiers) if ptx.modifier_class(old) == ptx.modifier_class(word)]
    roll = dice.random()
    if roll < 0.15 and modifiers:
        del modifiers[dice.randrange(len(modifiers))]
        operands = operands[: -1 if dice.random() < 0.2 else None]
    elif roll < 0.4 and alike:
        index = dice.choice(alike)
        if ptx.modifier_class(word) == "type":
            old, new = register_for(modifiers[index]), register_for(word)
            operands = [text if "[" in text else re.sub(rf"\b{old}\b", new, text) for text in operands]
        modifiers[index] = word
    elif roll < 0.7 or not operands:
        modifiers.insert(dice.randint(0, len(modifiers)), word)
        if dice.random() < 0.15:
            operands.append(dice.choice(_SCALARS[:4]))
    elif roll < 0.75:
        operands = operands[:-1] if dice.random() < 0.5 else [*operands, dice.choice([operands[-1], "r0"])]
    else:
        index = dice.randrange(len(operands))
        if operands[index].isdigit() and dice.random() < 0.5:
            operands[index] = str(dice.randrange(20))
        elif operands[index].startswith("["):
            operands[index] = _REGISTER.sub(dice.choice(["r0", "rd0"]), operands[index], count=1)
        else:
            operands[index] = _REGISTER.sub(dice.choice(_SCALARS), operands[index])
    return str(ptx.PtxStatement(0, ".".join([name, *modifiers]), tuple(operands)))
