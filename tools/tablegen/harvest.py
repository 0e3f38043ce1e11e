"""Collects candidate statements from real code, and makes new ones by mutating accepted ones."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Iterator, Sequence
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
    """Rewrites the statement to use the probe kernel's registers; None if it names anything else."""

    def rename(match: re.Match[str]) -> str:
        name = match[0]
        if name == "_":
            return "_"
        stem = name.rstrip("0123456789") if name[1:2].isalpha() else ""
        width = widths.get(name) or widths.get(stem)
        if width == "imm":
            return "1"
        return REGISTER_OF_WIDTH.get(width or "", "?")

    operands = [" ".join(_OPERAND_NAME.sub(rename, operand).split()) for operand in statement.operands]
    probe = str(statement._replace(operands=tuple(operands)))
    return probe if re.fullmatch(r"[a-z][\w.:]*(?: [\w\s,.|!+\-\[\]{}]*)?;", probe) else None


def _sources_with_asm(folders: Iterable[Path]) -> Iterator[str]:
    """Yields the cleaned text of each source under the folders that has the word `asm`."""
    for folder in folders:
        for path in sorted(folder.rglob("*")):
            if path.suffix in _SUFFIXES and path.is_file():
                content = path.read_bytes()
                if b"asm" in content:
                    yield text.clean(content.decode("latin-1"))


def from_folders(folders: Iterable[Path]) -> list[str]:
    """Returns the statements in the inline `asm` of every source under these folders."""
    probes = set()
    seen_blocks = set()
    for code in _sources_with_asm(folders):
        for block in asm.find(code):
            if not block.complete or block.literals in seen_blocks:
                continue
            seen_blocks.add(block.literals)
            widths = asm.widths(asm.operands(code, block))
            for statement in ptx.statements(asm.template(block.literals)):
                if statement.is_directive:
                    widths.update(ptx.declared_registers(statement.mnemonic))
                elif probe := _probe(statement, widths):
                    probes.add(probe)
    return sorted(probes)


def modifiers_named_in(program: Path) -> set[str]:
    """Returns the strings in a ptxas binary that look like modifiers. This is how undocumented ones are found."""
    words = re.findall(rb"(?<=[\0 '])\.([a-zA-Z0-9][\w:]{1,40})(?=[\0 '])", program.read_bytes())
    return {word.decode() for word in words}


def mutate(
    statement: str, known_modifiers: Sequence[str], vocabulary: Sequence[str], name: str, rng: random.Random
) -> str:
    """Returns the statement with a random change to a modifier or an operand.

    `name` is the instruction's name. A new modifier usually comes from `known_modifiers`, which the instruction is
    known to take, and otherwise from `vocabulary`.
    """
    mnemonic, _, rest = statement[:-1].partition(" ")
    modifiers = mnemonic[len(name) :].split(".")[1:]
    operands = list(ptx.split_operands(rest))
    use_known = known_modifiers and rng.random() < 0.7
    word = rng.choice(known_modifiers if use_known else vocabulary)
    word_class = ptx.modifier_class(word)
    same_class = [index for index, modifier in enumerate(modifiers) if ptx.modifier_class(modifier) == word_class]
    roll = rng.random()
    if roll < 0.15 and modifiers:
        del modifiers[rng.randrange(len(modifiers))]
        if rng.random() < 0.2:
            operands = operands[:-1]
    elif roll < 0.4 and same_class:
        index = rng.choice(same_class)
        if word_class == "type":
            old = register_for(modifiers[index])
            new = register_for(word)
            operands = [operand if "[" in operand else re.sub(rf"\b{old}\b", new, operand) for operand in operands]
        modifiers[index] = word
    elif roll < 0.7 or not operands:
        modifiers.insert(rng.randint(0, len(modifiers)), word)
        if rng.random() < 0.15:
            operands.append(rng.choice(_SCALARS[:4]))
    elif roll < 0.75:
        if rng.random() < 0.5:
            operands.pop()
        else:
            operands.append(rng.choice([operands[-1], "r0"]))
    else:
        index = rng.randrange(len(operands))
        if operands[index].isdigit() and rng.random() < 0.5:
            operands[index] = str(rng.randrange(20))
        elif operands[index].startswith("["):
            operands[index] = _REGISTER.sub(rng.choice(["r0", "rd0"]), operands[index], count=1)
        else:
            operands[index] = _REGISTER.sub(rng.choice(_SCALARS), operands[index])
    return str(ptx.PtxStatement(0, ".".join([name, *modifiers]), tuple(operands)))
