"""Builds the instruction table: propose statements, let every ptxas judge them, learn rules, repeat."""

from __future__ import annotations

import functools
import itertools
import operator
import random
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

from kbuild.cuda import instructions, ptx, releases, tables, targets
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common, downloads, grammar, harvest, late_errors, learn, ptx_modules
from tablegen.learn import Conditions, Features
from tablegen.oracle import Ptxas

PER_LINE = 20_000
_MEASURED_PER_NAME = 1500
_HOPELESS = re.compile("syntax error|^Unknown modifier|crashed")
# Forms that only an assembler's leniency lets by, and that fail to lower in many ways.
_ODD = re.compile(r"[ {]_|^wmma|\.(?:tex|sampler|surf)ref\b")
_UNRELATED = ("brev.b32", "not.b32")
_ABOUT_THE_TARGET = re.compile(r"target|architecture|for arch ")
_NEEDS_ISA = re.compile(r"(?:Feature|Instruction|Modifier) '(.+)' requires PTX ISA \.version (\d+\.\d+)")


def form_of(statement: str, names: Container[str]) -> ptx.Form:
    mnemonic, _, operands = statement[:-1].partition(" ")
    widths = grammar.WIDTHS_WITH_FLOATS
    return ptx.form_of(ptx.PtxStatement(0, mnemonic, ptx.split_operands(operands)), names, widths)


def _plausible_on(job: tuple[Toolkit, str, Sequence[str]]) -> str:
    toolkit, target, statements = job

    def ask() -> str:
        errors = Ptxas(toolkit).errors(statements, target)
        return "".join("01"[all(map(_ABOUT_THE_TARGET.search, messages))] for messages in errors)

    return common.saved(toolkit, [_ABOUT_THE_TARGET.pattern, target, statements], ask)


def plausible(statements: Sequence[str], toolkits: Sequence[Toolkit]) -> list[str]:
    """The statements that some release faults for nothing but the target: only these are worth measuring."""
    found: set[str] = set()
    for toolkit in toolkits:
        target = [name for name, release in common.cells() if release == toolkit.release and "f" not in name][-1]
        left = [statement for statement in statements if statement not in found]
        parts = [left[start : start + 100_000] for start in range(0, len(left), 100_000)]
        verdicts = "".join(common.in_parallel(_plausible_on, [(toolkit, target, part) for part in parts]))
        found.update(statement for statement, verdict in zip(left, verdicts, strict=True) if verdict == "1")
    return sorted(found)


def _masks_on(job: tuple[Toolkit, Sequence[str]]) -> list[int]:
    toolkit, statements = job
    grid = [(bit, target) for bit, (target, release) in enumerate(common.cells()) if release == toolkit.release]

    def ask() -> list[int]:
        ptxas, masks = Ptxas(toolkit), [0] * len(statements)
        parsed = list(range(len(statements)))
        for bit, target in reversed(grid):
            errors = ptxas.errors([statements[index] for index in parsed], target)
            for index, messages in zip(parsed, errors, strict=True):
                masks[index] |= 0 if messages else 1 << bit
            # A word or a construct that this release does not know is unknown on its other targets too.
            hopeless = [any(map(_HOPELESS.search, found)) for found in errors]
            parsed = [index for index, drop in zip(parsed, hopeless, strict=True) if not drop]
        return masks

    return common.saved(toolkit, ["masks", grid, statements], ask)


def measure(statements: Sequence[str], toolkits: Sequence[Toolkit]) -> dict[str, int]:
    """Maps each statement to the mask of the cells that accept it."""
    by_release = common.in_parallel(_masks_on, [(toolkit, statements) for toolkit in reversed(toolkits)])
    return dict(zip(statements, map(sum, zip(*by_release, strict=True)), strict=True))


class Measurements:
    """Everything seen of one instruction name."""

    def __init__(self) -> None:
        self.masks: dict[Features, int] = {}
        self.examples: dict[Features, str] = {}
        self.well_formed: set[Features] = set()
        self.rejected: set[Features] = set()
        self._pairs_measured: set[tuple[str, str]] = set()

    def worth_measuring(self, found: dict[Features, str], dice: random.Random) -> list[str]:
        """The forms that pair two features for the first time, and a sample of the rest."""
        fresh = sorted((text, features) for features, text in found.items() if features not in self.masks)
        dice.shuffle(fresh)
        chosen = []
        for rank, (text, features) in enumerate(fresh):
            pairs = set(itertools.combinations_with_replacement(sorted(features), 2))
            if rank < _MEASURED_PER_NAME or not pairs <= self._pairs_measured:
                self._pairs_measured |= pairs
                chosen.append(text)
        return chosen


def _learned(evidence: Measurements) -> tuple[list[tuple[Conditions, int]], list[Conditions], dict[str, int]]:
    good = evidence.well_formed
    return learn.rules(evidence.masks), learn.malformed(good, evidence.rejected), learn.pairs(good)


def _predicted(rules: list[tuple[Conditions, int]], form: ptx.Form) -> int:
    return functools.reduce(operator.and_, (mask for when, mask in rules if instructions.applies(when, form)))


class Generator:
    def __init__(self, toolkits: Sequence[Toolkit], real_code: Sequence[Path], prefix: str) -> None:
        """It measures the instructions whose names start with `prefix`."""
        self.prefix = prefix
        self.toolkits = toolkits
        self.real_code = real_code
        self.patterns = grammar.load()
        self.names = grammar.instruction_names(self.patterns)
        self.evidence: dict[str, Measurements] = defaultdict(Measurements)
        self.dice = random.Random(0)

    def _study(self, candidates: Iterable[str], judges: Sequence[Toolkit]) -> dict[str, int]:
        statements = sorted({text for text in candidates if text.startswith(self.prefix)})
        good = plausible(statements, judges)
        found: dict[str, dict[Features, str]] = defaultdict(dict)
        for statement in good:
            form = form_of(statement, self.names)
            found[form.name].setdefault(form.features, statement)
            self.evidence[form.name].well_formed.add(learn.structure(form.features))
        bad = sorted(set(statements).difference(good))
        for statement in self.dice.sample(bad, min(len(bad), 150_000)):
            form = form_of(statement, self.names)
            if form.name in self.evidence:
                self.evidence[form.name].rejected.add(learn.structure(form.features))
        chosen = sorted(text for name in found for text in self.evidence[name].worth_measuring(found[name], self.dice))
        common.log(f"{len(statements)} candidates, {len(good)} plausible, measuring {len(chosen)}")
        masks = measure(chosen, self.toolkits)
        for statement, mask in masks.items():
            form = form_of(statement, self.names)
            self.evidence[form.name].masks[form.features] = mask
            self.evidence[form.name].examples[form.features] = statement
        return masks

    def _mutants(self, vocabulary: Sequence[str]) -> list[str]:
        mutants = []
        for name, evidence in sorted(self.evidence.items()):
            parents = sorted(text for features, text in evidence.examples.items() if evidence.masks[features])
            own = sorted({word for text in parents for word in text[len(name) : -1].split(" ")[0].split(".")[1:]})
            for _ in range(min(1000 + 4 * len(parents), 12_000) if parents else 0):
                mutants.append(
                    harvest.mutate(self.dice.choice(parents), own, vocabulary or own or ["b32"], name, self.dice)
                )
        return mutants

    def _vocabulary(self, candidates: Iterable[str]) -> list[str]:
        """Every word that the newest ptxas takes for a modifier, less those that it lets by on any instruction."""
        newest = self.toolkits[-1]
        words = {word for text in candidates for word in text[:-1].split(" ")[0].split(".")[1:]}
        known = sorted(words | harvest.modifiers_named_in(Path(str(newest.ptxas))))
        probes = [f"mov.{word} r0, r0;" for word in known]
        errors = common.saved(newest, probes, lambda: Ptxas(newest).errors(probes, targets.measured()[-1]))
        unknown = re.compile("syntax error|Unknown modifier|known instruction")
        real = [word for word, found in zip(known, errors, strict=True) if not any(map(unknown.search, found))]
        strays = set(plausible([f"{name}.{word} r0, r0;" for word in real for name in _UNRELATED], [newest]))
        return [word for word in real if not any(f"{name}.{word} r0, r0;" in strays for name in _UNRELATED)]

    def explore(self) -> None:
        seeds = harvest.from_folders([*(d for t in self.toolkits for d in t.include_dirs), *self.real_code])
        common.log(f"{len(seeds)} statements from real code")
        candidates = [text for pattern in self.patterns for text in grammar.expand(pattern, PER_LINE, self.dice)]
        # Older releases are judges too, or a form that has since been removed would never be measured.
        self._study([*seeds, *candidates], [*self.toolkits[::-5], self.toolkits[0]][:4])
        vocabulary = self._vocabulary([*seeds, *candidates])
        # First with any modifier that ptxas knows, and then with each instruction's own.
        for words in (vocabulary, []):
            names = [name for name, evidence in self.evidence.items() if evidence.masks]
            rules = dict(
                zip(names, common.in_parallel(learn.rules, [self.evidence[n].masks for n in names]), strict=True)
            )
            again = [text for pattern in self.patterns for text in grammar.sample(pattern, 1500, self.dice)]
            masks = self._study([*self._mutants(words), *again], self.toolkits[-1:])
            forms = {statement: form_of(statement, self.names) for statement in masks}
            wrong = [
                s for s, form in forms.items() if form.name in rules and _predicted(rules[form.name], form) != masks[s]
            ]
            common.log(
                f"the rules so far were wrong about {len(wrong)} of these, such as {wrong[:: len(wrong) // 5 + 1]}"
            )

    def lower(self) -> None:
        measured = {
            name: [
                (text, f, seen.masks[f]) for f, text in seen.examples.items() if seen.masks[f] and not _ODD.search(text)
            ]
            for name, seen in self.evidence.items()
        }
        for statement, cells in late_errors.find(measured, self.toolkits).items():
            form = form_of(statement, self.names)
            self.evidence[form.name].masks[form.features] &= ~cells

    def _explanations(self, rules: dict[str, list[tuple[Conditions, int]]]) -> dict[tuple[str, Conditions], Any]:
        """ptxas names a feature, and the ISA it needs, when it is given a `.version` that is too low."""
        ptxas, grid = Ptxas(self.toolkits[-1]), common.cells()
        asked: dict[str, list[tuple[str, Conditions, list[str]]]] = defaultdict(list)
        for name, found in rules.items():
            for when, mask in found:
                examples = self.evidence[name].examples
                meeting = [s for f, s in examples.items() if instructions.applies(when, ptx.Form(name, f, frozenset()))]
                first = min((release for bit, (_, release) in enumerate(grid) if mask >> bit & 1), default=None)
                if first and first != releases.known()[0]:
                    witnesses = sorted(meeting, key=lambda text: (len(text), text))[:: len(meeting) // 8 + 1]
                    asked[str(releases.ptx_isa(first))].append((name, when, witnesses))
        explanations = {}
        for isa, items in asked.items():
            texts = [text for _, _, witnesses in items for text in witnesses]
            lowest = targets.oldest_isa("sm_90")
            errors = dict(zip(texts, ptxas.errors(texts, "sm_90", lowest), strict=True))
            before = max(v for v in map(releases.ptx_isa, releases.known()) if v < releases.named(isa))
            for name, when, witnesses in items:
                needs = [
                    {match.groups() for m in errors[text] if (match := _NEEDS_ISA.search(m))} for text in witnesses
                ]
                for feature, version in sorted(set.intersection(*needs)):
                    if before < releases.named(version) <= releases.named(isa):
                        explanations[name, when] = {"feature": feature, "isa": version}
        return explanations

    def table(self) -> dict[str, Any]:
        names = sorted(name for name, evidence in self.evidence.items() if evidence.masks)
        learned = dict(zip(names, common.in_parallel(_learned, [self.evidence[name] for name in names]), strict=True))
        explanations = self._explanations({name: rules for name, (rules, _, _) in learned.items()})
        result: dict[str, Any] = {}
        for name, (rules, malformed, pairs) in learned.items():
            result[name] = {
                "rules": [
                    {"when": " ".join(when), "on": common.support_of_mask(mask), **explanations.get((name, when), {})}
                    for when, mask in sorted(rules, key=lambda rule: (len(rule[0]), rule[0]))
                ],
                "malformed": [" ".join(conditions) for conditions in malformed],
                "pairs": {feature: f"{partners:x}" for feature, partners in pairs.items()},
            }
        registers = ptx_modules.special_registers()
        reads = measure([read for found in registers.values() for read in found], self.toolkits)
        plain = {
            name: functools.reduce(operator.or_, (reads[read] for read in found)) for name, found in registers.items()
        }
        for name, mask in {**plain, **ptx_modules.directive_masks(self.toolkits)}.items():
            if mask:
                result[name] = {"rules": [{"when": "", "on": common.support_of_mask(mask)}]}
            else:
                common.log(f"no release accepts the probe for {name}; it stays unknown")
        return result


def generate(toolkits: Sequence[Toolkit], prefix: str = "") -> None:
    """Writes the table. With a `prefix`, the other instructions stay as they are."""
    generator = Generator(toolkits, downloads.real_code(), prefix)
    generator.explore()
    generator.lower()
    measured = {name: record for name, record in generator.table().items() if name.startswith(prefix)}
    common.write_table("ptx", {**tables.table("ptx"), **measured} if prefix else measured)
