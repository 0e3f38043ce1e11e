"""Builds the instruction table. It proposes statements, has every ptxas judge them, learns rules, and repeats."""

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
from kbuild.cuda.releases import Release
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common, downloads, grammar, harvest, late_errors, learn, ptx_modules
from tablegen.learn import Conditions, Features
from tablegen.oracle import Ptxas

PER_LINE = 20_000
_MEASURED_PER_NAME = 1500
_UNPARSED = re.compile("syntax error|^Unknown modifier|crashed")
# Forms that only an assembler's leniency lets by, and that fail to lower in many ways.
_ODD = re.compile(r"[ {]_|^wmma|\.(?:tex|sampler|surf)ref\b")
# Instructions that take no modifier but their type. They reveal the modifiers that ptxas allows anywhere.
_UNRELATED = ("brev.b32", "not.b32")
_ABOUT_THE_TARGET = re.compile(r"target|architecture|for arch ")
_NEEDS_ISA = re.compile(r"(?:Feature|Instruction|Modifier) '(.+)' requires PTX ISA \.version (\d+\.\d+)")


def form_of(statement: str, names: Container[str]) -> ptx.Form:
    """Returns the form of a statement that uses the probe kernel's registers."""
    mnemonic, _, operands = statement[:-1].partition(" ")
    widths = grammar.WIDTHS_WITH_FLOATS
    return ptx.form_of(ptx.PtxStatement(0, mnemonic, ptx.split_operands(operands)), names, widths)


def _plausible_on(job: tuple[Toolkit, str, Sequence[str]]) -> str:
    """Returns a character for each statement: "1" if every error in it is about the target, and else "0"."""
    toolkit, target, statements = job

    def ask() -> str:
        errors = Ptxas(toolkit).errors(statements, target)
        return "".join("1" if all(map(_ABOUT_THE_TARGET.search, messages)) else "0" for messages in errors)

    return common.saved(toolkit, [_ABOUT_THE_TARGET.pattern, target, statements], ask)


def plausible(statements: Sequence[str], toolkits: Sequence[Toolkit]) -> list[str]:
    """Returns the statements worth measuring: some release accepts them, or rejects them only for the target."""
    passed: set[str] = set()
    for toolkit in toolkits:
        target = [name for name, release in common.cells() if release == toolkit.release and "f" not in name][-1]
        remaining = [statement for statement in statements if statement not in passed]
        chunks = [remaining[start : start + 100_000] for start in range(0, len(remaining), 100_000)]
        verdicts = "".join(common.in_parallel(_plausible_on, [(toolkit, target, chunk) for chunk in chunks]))
        passed.update(statement for statement, verdict in zip(remaining, verdicts, strict=True) if verdict == "1")
    return sorted(passed)


def _masks_on(job: tuple[Toolkit, Sequence[str]]) -> list[int]:
    """Returns, for each statement, the mask of this release's cells that accept it."""
    toolkit, statements = job
    grid = [(bit, target) for bit, (target, release) in enumerate(common.cells()) if release == toolkit.release]

    def ask() -> list[int]:
        ptxas = Ptxas(toolkit)
        masks = [0] * len(statements)
        parsed = list(range(len(statements)))
        for bit, target in reversed(grid):
            errors = ptxas.errors([statements[index] for index in parsed], target)
            still_parsed = []
            for index, messages in zip(parsed, errors, strict=True):
                if not messages:
                    masks[index] |= 1 << bit
                # A word or a construct that this release does not know is unknown on its other targets too.
                if not any(map(_UNPARSED.search, messages)):
                    still_parsed.append(index)
            parsed = still_parsed
        return masks

    return common.saved(toolkit, ["masks", grid, statements], ask)


def measure(statements: Sequence[str], toolkits: Sequence[Toolkit]) -> dict[str, int]:
    """Maps each statement to the mask of the cells that accept it."""
    by_release = common.in_parallel(_masks_on, [(toolkit, statements) for toolkit in reversed(toolkits)])
    return dict(zip(statements, map(sum, zip(*by_release, strict=True)), strict=True))


class Measurements:
    """Collects everything that was measured about one instruction name."""

    def __init__(self) -> None:
        self.masks: dict[Features, int] = {}
        self.examples: dict[Features, str] = {}
        self.well_formed: set[Features] = set()
        self.rejected: set[Features] = set()
        self._pairs_measured: set[tuple[str, str]] = set()

    def worth_measuring(self, candidates: dict[Features, str], rng: random.Random) -> list[str]:
        """Returns the statements that pair two features for the first time, and a sample of the other new ones."""
        unmeasured = sorted((text, features) for features, text in candidates.items() if features not in self.masks)
        rng.shuffle(unmeasured)
        chosen = []
        for rank, (text, features) in enumerate(unmeasured):
            pairs = set(itertools.combinations_with_replacement(sorted(features), 2))
            if rank < _MEASURED_PER_NAME or not pairs <= self._pairs_measured:
                self._pairs_measured |= pairs
                chosen.append(text)
        return chosen


def _learn(measurements: Measurements) -> tuple[list[tuple[Conditions, int]], list[Conditions], dict[str, int]]:
    """Returns an instruction's rules, its malformed conditions and its pairs of features."""
    well_formed = measurements.well_formed
    rules = learn.rules(measurements.masks)
    return rules, learn.malformed(well_formed, measurements.rejected), learn.pairs(well_formed)


def _predicted_mask(rules: list[tuple[Conditions, int]], form: ptx.Form) -> int:
    return functools.reduce(operator.and_, (mask for when, mask in rules if instructions.applies(when, form)))


def _modifiers_in(text: str) -> list[str]:
    """Returns the words that follow a dot in a statement's mnemonic."""
    return text[:-1].split(" ")[0].split(".")[1:]


def _isa_needs(messages: Iterable[str]) -> set[tuple[str, ...]]:
    """Returns (feature, ISA version) for each of ptxas's messages that asks for a higher `.version`."""
    return {match.groups() for message in messages if (match := _NEEDS_ISA.search(message))}


class Generator:
    """Measures the instructions whose names start with `prefix`. Call `explore`, then `lower`, then `table`."""

    def __init__(self, toolkits: Sequence[Toolkit], real_code: Sequence[Path], prefix: str) -> None:
        self.prefix = prefix
        self.toolkits = toolkits
        self.real_code = real_code
        self.patterns = grammar.load()
        self.names = grammar.instruction_names(self.patterns)
        self.measurements: dict[str, Measurements] = defaultdict(Measurements)
        self.rng = random.Random(0)

    def _measure_candidates(self, candidates: Iterable[str], judges: Sequence[Toolkit]) -> dict[str, int]:
        """Filters the candidates through `judges`, measures a selection on every release, and returns its masks."""
        statements = sorted({text for text in candidates if text.startswith(self.prefix)})
        well_formed = plausible(statements, judges)
        examples: dict[str, dict[Features, str]] = defaultdict(dict)
        for statement in well_formed:
            form = form_of(statement, self.names)
            examples[form.name].setdefault(form.features, statement)
            self.measurements[form.name].well_formed.add(learn.structure(form.features))
        rejected = sorted(set(statements).difference(well_formed))
        for statement in self.rng.sample(rejected, min(len(rejected), 150_000)):
            form = form_of(statement, self.names)
            if form.name in self.measurements:
                self.measurements[form.name].rejected.add(learn.structure(form.features))
        chosen = []
        for name, by_features in examples.items():
            chosen += self.measurements[name].worth_measuring(by_features, self.rng)
        chosen.sort()
        common.log(f"{len(statements)} candidates, {len(well_formed)} plausible, measuring {len(chosen)}")
        masks = measure(chosen, self.toolkits)
        for statement, mask in masks.items():
            form = form_of(statement, self.names)
            self.measurements[form.name].masks[form.features] = mask
            self.measurements[form.name].examples[form.features] = statement
        return masks

    def _mutants(self, vocabulary: Sequence[str]) -> list[str]:
        """Returns mutations of the accepted statements. With no `vocabulary`, each instruction uses its modifiers."""
        mutants = []
        for name, measurements in sorted(self.measurements.items()):
            parents = sorted(text for features, text in measurements.examples.items() if measurements.masks[features])
            if not parents:
                continue
            known_modifiers = sorted({word for text in parents for word in _modifiers_in(text[len(name) :])})
            words = vocabulary or known_modifiers or ["b32"]
            for _ in range(min(1000 + 4 * len(parents), 12_000)):
                mutants.append(harvest.mutate(self.rng.choice(parents), known_modifiers, words, name, self.rng))
        return mutants

    def _vocabulary(self, candidates: Iterable[str]) -> list[str]:
        """Returns the words that the newest ptxas knows as modifiers, except those it allows on any instruction."""
        newest = self.toolkits[-1]
        in_candidates = {word for text in candidates for word in _modifiers_in(text)}
        words = sorted(in_candidates | harvest.modifiers_named_in(Path(str(newest.ptxas))))
        probes = [f"mov.{word} r0, r0;" for word in words]
        errors = common.saved(newest, probes, lambda: Ptxas(newest).errors(probes, targets.measured()[-1]))
        unknown = re.compile("syntax error|Unknown modifier|known instruction")
        modifiers = [
            word for word, messages in zip(words, errors, strict=True) if not any(map(unknown.search, messages))
        ]
        tolerated = set(plausible([f"{name}.{word} r0, r0;" for word in modifiers for name in _UNRELATED], [newest]))
        return [word for word in modifiers if not any(f"{name}.{word} r0, r0;" in tolerated for name in _UNRELATED)]

    def explore(self) -> None:
        """Measures statements from real code and from the grammar, and then two rounds of mutations."""
        include_dirs = [folder for toolkit in self.toolkits for folder in toolkit.include_dirs]
        seeds = harvest.from_folders([*include_dirs, *self.real_code])
        common.log(f"{len(seeds)} statements from real code")
        candidates = [text for pattern in self.patterns for text in grammar.expand(pattern, PER_LINE, self.rng)]
        # Older releases are judges too, or a form that has since been removed would never be measured.
        judges = [*self.toolkits[::-5], self.toolkits[0]][:4]
        self._measure_candidates([*seeds, *candidates], judges)
        # First with any modifier that ptxas knows, and then with each instruction's own.
        self._measure_mutants(self._vocabulary([*seeds, *candidates]))
        self._measure_mutants([])

    def _measure_mutants(self, vocabulary: Sequence[str]) -> None:
        """Measures mutations and new samples of the grammar, and logs how well the rules so far predicted them."""
        names = [name for name, measurements in self.measurements.items() if measurements.masks]
        learned = common.in_parallel(learn.rules, [self.measurements[name].masks for name in names])
        rules = dict(zip(names, learned, strict=True))
        samples = [text for pattern in self.patterns for text in grammar.sample(pattern, 1500, self.rng)]
        masks = self._measure_candidates([*self._mutants(vocabulary), *samples], self.toolkits[-1:])
        mispredicted = []
        for statement, mask in masks.items():
            form = form_of(statement, self.names)
            if form.name in rules and _predicted_mask(rules[form.name], form) != mask:
                mispredicted.append(statement)
        examples = mispredicted[:: len(mispredicted) // 5 + 1]
        common.log(f"the rules so far were wrong about {len(mispredicted)} of these, such as {examples}")

    def lower(self) -> None:
        """Removes from each mask the cells whose ptxas accepts the statement and then fails to lower it."""
        accepted = {}
        for name, measurements in self.measurements.items():
            accepted[name] = [
                (text, features, measurements.masks[features])
                for features, text in measurements.examples.items()
                if measurements.masks[features] and not _ODD.search(text)
            ]
        for statement, cells in late_errors.find(accepted, self.toolkits).items():
            form = form_of(statement, self.names)
            self.measurements[form.name].masks[form.features] &= ~cells

    def _examples_meeting(self, name: str, conditions: Conditions) -> list[str]:
        """Returns a few of the instruction's measured statements that meet the conditions, from short to long."""
        meeting = [
            text
            for features, text in self.measurements[name].examples.items()
            if instructions.applies(conditions, ptx.Form(name, features, frozenset()))
        ]
        meeting.sort(key=lambda text: (len(text), text))
        return meeting[:: len(meeting) // 8 + 1]

    def _explanations(self, rules: dict[str, list[tuple[Conditions, int]]]) -> dict[tuple[str, Conditions], Any]:
        """Returns ptxas's name for the feature behind each rule, and the ISA version that the feature needs.

        ptxas gives both when the module's `.version` is too low.
        """
        ptxas = Ptxas(self.toolkits[-1])
        grid = common.cells()
        questions_by_isa: dict[Release, list[tuple[str, Conditions, list[str]]]] = defaultdict(list)
        for name, instruction_rules in rules.items():
            for when, mask in instruction_rules:
                first = min((release for bit, (_, release) in enumerate(grid) if mask >> bit & 1), default=None)
                if first and first != releases.known()[0]:
                    questions_by_isa[releases.ptx_isa(first)].append((name, when, self._examples_meeting(name, when)))
        explanations = {}
        for isa, questions in questions_by_isa.items():
            texts = [text for _, _, examples in questions for text in examples]
            lowest = targets.oldest_isa("sm_90")
            errors = dict(zip(texts, ptxas.errors(texts, "sm_90", lowest), strict=True))
            previous_isa = max(version for version in map(releases.ptx_isa, releases.known()) if version < isa)
            for name, when, examples in questions:
                shared_needs = set.intersection(*(_isa_needs(errors[text]) for text in examples))
                for feature, version in sorted(shared_needs):
                    if previous_isa < releases.named(version) <= isa:
                        explanations[name, when] = {"feature": feature, "isa": version}
        return explanations

    def table(self) -> dict[str, Any]:
        """Learns the final rules, and returns them with the records of the special registers and the directives."""
        names = sorted(name for name, measurements in self.measurements.items() if measurements.masks)
        learned = dict(zip(names, common.in_parallel(_learn, [self.measurements[name] for name in names]), strict=True))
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
        read_masks = measure([read for reads in registers.values() for read in reads], self.toolkits)
        register_masks = {
            name: functools.reduce(operator.or_, (read_masks[read] for read in reads))
            for name, reads in registers.items()
        }
        for name, mask in {**register_masks, **ptx_modules.directive_masks(self.toolkits)}.items():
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
