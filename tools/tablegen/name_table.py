"""Measures what each part of the toolkit declares: on which releases and targets, in which files, and how."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kbuild.checking.analysis.detect import ptx_needs
from kbuild.cuda import releases, targets, types
from kbuild.cuda.catalog import Part
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common, probes, survey, umbrella
from tablegen.frontend import FrontEnd

# The declarations change at these values of __CUDA_ARCH__. Each stands for the targets up to the next.
_TIERS = {
    Part.CORE: ("sm_50", "sm_53", "sm_60", "sm_61", "sm_70", "sm_72", "sm_75", "sm_80", "sm_90", "sm_100"),
    Part.CCCL: ("sm_90",),
    Part.LIBRARIES: ("sm_90",),
}
_OLDEST = f"sm_{targets.OLDEST_NAMED}"
_OLD_DIALECTS = ("03", "11", "14")
_support = functools.partial(common.support_of_mask, oldest=targets.OLDEST_NAMED)


class _Job(NamedTuple):
    front: FrontEnd
    part: Part
    tier: str
    stands_for: ReleaseSet

    @property
    def cells(self) -> dict[int, tuple[str, Release]]:
        return _cells(self.part, self.tier, self.stands_for)


@functools.cache
def _cells(part: Part, tier: str, where: ReleaseSet) -> dict[int, tuple[str, Release]]:
    """The cells that a measurement stands for, by their bits."""
    numbers = [int(name[3:]) for name in _TIERS[part]]

    def tier_of(target: str) -> str:
        return f"sm_{max((n for n in numbers if n <= int(target[3:].rstrip('af'))), default=numbers[0])}"

    cells = enumerate(common.cells(targets.OLDEST_NAMED))
    return {1 << bit: cell for bit, cell in cells if cell[1] in where and tier_of(cell[0]) == tier}


def _jobs(fronts: Sequence[FrontEnd], part: Part) -> list[_Job]:
    stands_for = {front: releases.only(front.release) for front in fronts}
    for before, front, after in zip(fronts, fronts[1:], fronts[2:], strict=False):
        # A release that cannot be measured gets whatever either of its neighbours has.
        if part is Part.CCCL and not front.has_whole_cccl:
            stands_for[before] |= stands_for[front]
            stands_for[after] |= stands_for.pop(front)
    tiers = _TIERS[part]
    return [_Job(front, part, t, where) for front, where in stands_for.items() for t in tiers if front.has_target(t)]


def _survey(job: _Job) -> dict[str, Any]:
    found = survey.survey(job.front, job.part, job.tier, "17")
    if job.part is Part.CCCL:
        # A name or an include that only C++20 has is not missing.
        newer = survey.survey(job.front, job.part, job.tier, "20")
        for key in ("includes", "standard", "names"):
            found[key] |= {name: sorted({*listed, *found[key].get(name, ())}) for name, listed in newer[key].items()}
        found["wrappers"] = survey.ptx_wrappers(job.front)
    # cuCtxCreate is a macro for whichever of cuCtxCreate_v2 and its kin is current.
    for name, macro in found["macros"].items():
        if job.part is not Part.CCCL:
            for key in ("calls", "types"):
                if macro["alias"] in found[key]:
                    found[key][name] = found[key][macro["alias"]] if key == "calls" else macro["alias"]
    if job.tier == "sm_90":
        ask = functools.partial(survey.refusing, job.front, job.part)
        found["refusing"] = {f"c++{dialect}": ask("sm_90", dialect) for dialect in _OLD_DIALECTS}
        found["refusing"][_OLDEST] = ask(_OLDEST, "17") if job.front.has_target(_OLDEST) else []
    return found


def _judge(questions: Mapping[str, str], calls: Mapping[str, tuple[str, str]], job: _Job) -> set[str]:
    """The keys that the compiler accepts. A call that device code may make has a second, "device KEY"."""
    ask = functools.partial(probes.accepted, job.front, job.part, job.tier)
    on_host = {key: probes.of_call(*call, "") for key, call in calls.items()}
    passed = ask([*questions.values(), *on_host.values()])
    found = {key for key, probe in {**questions, **on_host}.items() if probe in passed}
    on_device = {key: probes.of_call(*calls[key], "__device__") for key in calls if key in found}
    passed = ask(on_device.values(), calls=True)
    return found | {f"device {key}" for key, probe in on_device.items() if probe in passed}


def _unassembled(names: set[str], job: _Job) -> set[tuple[str, int]]:
    declared = survey.survey(job.front, job.part, job.tier, "17").get("calls", {}) if names else {}
    calls = [(name, signature) for name in sorted(names) for signature in list(declared.get(name, ()))[:1]]
    failing = probes.unassembled(job.front, job.tier, calls)
    return {(name, len(signature.split(","))) for name, signature in failing}


def _grouped(found: Mapping[str, ReleaseSet]) -> dict[str, str]:
    groups = defaultdict(list)
    for name, where in sorted(found.items()):
        groups[where].append(name)
    latest_first = sorted(filter(None, groups), key=lambda where: where.lateness, reverse=True)
    return {releases.encode(where): " ".join(groups[where]) for where in latest_first}


def _by_support(masks: Mapping[str, int]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for name, mask in sorted(masks.items()):
        groups[mask].append(name)
    return [{"names": " ".join(names), "on": _support(mask)} for mask, names in groups.items()]


class _Measurement:
    def __init__(self, fronts: Sequence[FrontEnd], part: Part) -> None:
        self.fronts, self.part = fronts, part
        self.jobs = _jobs(fronts, part)
        self.mask, self.where = functools.cache(self._mask), functools.cache(self._releases)
        common.in_parallel(functools.partial(umbrella.headers_of, part=part), {job.front for job in self.jobs})
        self.surveys = common.in_parallel(_survey, self.jobs)
        common.log(f"surveyed {part.value}")
        # From here on, a set of jobs is the bits of an int.
        self.seen = self._sets(lambda found: (*found["names"], *found["macros"]))
        self.parts_seen = self._sets(lambda found: (*found.get("members", ()), *found.get("specialisations", ())))
        self.calls = self._varying_calls()
        everywhere = (1 << len(self.jobs)) - 1
        varying = [name for name, jobs in self.seen.items() if jobs != everywhere]
        seen = self.seen | self.parts_seen
        varying += [name for name, jobs in self.parts_seen.items() if jobs != seen.get(_whole_of(name), 0)]
        questions = {name: probes.of_name(name) for name in varying}
        questions |= {key: probe for name in varying for key, probe in probes.of_specifier(name).items()}
        questions |= probes.FEATURES if part is Part.CORE else {}
        verdicts = common.in_parallel(functools.partial(_judge, questions, self.calls), self.jobs)
        self.unassembled = common.in_parallel(functools.partial(_unassembled, self._deprecated_on_device()), self.jobs)
        self.accepted: dict[str, int] = defaultdict(int, {key: seen[key] for key in seen if key not in questions})
        for index, found in enumerate(verdicts):
            for key in found:
                self.accepted[key.partition(" as ")[0]] |= 1 << index
        # The probes are in C++17, and cannot see a name that only C++20 has.
        if part is Part.CCCL:
            for name in self.seen:
                self.accepted[name] |= self.seen[name] if self.accepted[name] else 0

    def _sets(self, keys_of: Callable[[dict[str, Any]], Iterable[str]]) -> dict[str, int]:
        result: dict[str, int] = defaultdict(int)
        for index, found in enumerate(self.surveys):
            for key in keys_of(found):
                result[key] |= 1 << index
        return dict(result)

    def _varying_calls(self) -> dict[str, tuple[str, str]]:
        shapes = defaultdict(list)
        for found in self.surveys:
            for name, forms in found.get("calls", {}).items():
                shapes[name].append(forms)
        return {
            f"{name}({signature})": (name, signature)
            for name, versions in sorted(shapes.items())
            if any(forms != versions[0] for forms in versions)
            for signature in sorted(set().union(*versions))
            if re.fullmatch(r"[\w ,*?]*", signature)
        }

    def _deprecated_on_device(self) -> set[str]:
        """Such a function may stand for an instruction that ptxas has dropped, and hold no `asm` that tells."""
        core = self.surveys if self.part is Part.CORE else ()
        forms = ((name, found["calls"].get(name, {})) for found in core for name in found["deprecated"])
        return {name for name, listed in forms if any(one["device"] and not one["host"] for one in listed.values())}

    def _chosen(self, jobs: int) -> list[_Job]:
        return [job for index, job in enumerate(self.jobs) if jobs >> index & 1]

    def _mask(self, jobs: int) -> int:
        return sum({bit for job in self._chosen(jobs) for bit in job.cells})

    def _releases(self, jobs: int) -> ReleaseSet:
        return releases.union(job.stands_for for job in self._chosen(jobs))

    def _of_files(self, keys_of: Callable[[int, dict[str, Any]], Iterable[tuple[str, str]]]) -> dict[str, Any]:
        where: dict[str, dict[str, ReleaseSet]] = defaultdict(lambda: defaultdict(lambda: releases.NONE))
        for index, (job, found) in enumerate(zip(self.jobs, self.surveys, strict=True)):
            for file, key in keys_of(index, found):
                where[file][key] |= job.stands_for
        return {file: _grouped(found) for file, found in where.items()}

    def files(self) -> dict[str, Any]:
        """What the compiler accepts and no file was seen to declare belongs to the file "", always in sight."""
        values = defaultdict(set)
        for job, found in zip(self.jobs, self.surveys, strict=True):
            for name, macro in found["macros"].items():
                values[name, job.front.release].add(macro["value"])

        def names(index: int, found: dict[str, Any]) -> Iterable[tuple[str, str]]:
            for name in self.seen:
                if self.accepted[name] >> index & 1 and name not in found["macros"]:
                    yield from ((home, name) for home in found["names"].get(name) or [""])

        def macros(index: int, found: dict[str, Any]) -> Iterable[tuple[str, str]]:
            for name, macro in found["macros"].items():
                value, *others = values[name, self.jobs[index].front.release]
                yield from ((home, name if others or value is None else f"{name}={value}") for home in macro["homes"])

        def listed(key: str) -> dict[str, Any]:
            return self._of_files(lambda _, found: ((file, one) for file, many in found[key].items() for one in many))

        shipped: dict[str, ReleaseSet] = defaultdict(lambda: releases.NONE)
        for job in self.jobs:
            for name in (name for name in job.front.shipped if umbrella.part_in(job.front, name) is self.part):
                shipped[name] |= job.stands_for
        read = self._sets(lambda found: found["includes"])
        columns = {key: listed(key) for key in ("includes", "standard", "may_include", "switches", "forwards")}
        columns |= {"names": self._of_files(names), "macros": self._of_files(macros)}
        result = {}
        for file in sorted({"", *shipped, *read}):
            record = {"in": releases.encode(shipped[file])}
            if unread := shipped[file] - self.where(read.get(file, 0)):
                record["unread"] = releases.encode(unread)
            result[file] = record | {key: found[file] for key, found in columns.items() if found.get(file)}
        return result

    def by_target(self) -> dict[str, int]:
        """The masks of the names that only some of a release's targets have."""
        result = {}
        for name in self.seen:
            where = self.where(self.accepted[name])
            whole = sum(1 << index for index, job in enumerate(self.jobs) if job.stands_for & where)
            if self.mask(self.accepted[name]) != self.mask(whole):
                result[name] = self.mask(self.accepted[name])
        return result

    def parts(self, mark: str) -> dict[str, int]:
        """The masks of the members or the specialisations that come and go apart from what they belong to."""
        accepted = {name: self.accepted[name] for name in self.parts_seen if mark in name and self.accepted.get(name)}
        varying = {name for name, jobs in accepted.items() if self.accepted.get(_whole_of(name), jobs) & ~jobs}
        if mark == "<":
            # The steady ones are listed too, so that a use can be matched against all of them.
            templates = set(map(_whole_of, varying))
            varying = {name for name in self.parts_seen if _whole_of(name) in templates}
        return {name: self.mask(accepted.get(name, self.parts_seen[name])) for name in varying}

    def forms(self) -> dict[str, dict[str, Any]]:
        declared = self._sets(lambda found: (f"{n}({s})" for n, forms in found.get("calls", {}).items() for s in forms))
        for_host = self._sets(
            lambda found: (
                f"{n}({s})" for n, forms in found.get("calls", {}).items() for s in forms if forms[s]["host"]
            )
        )
        result: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, (name, signature) in self.calls.items():
            # No probe can call a form whose template arguments are not deduced.
            resolves = self.accepted[key] if "?" not in signature and self.accepted[key] else declared[key]
            record = result[name][signature] = {"on": _support(self.mask(resolves))}
            narrower = {"device": resolves & self.accepted[f"device {key}"] if "?" not in signature else resolves}
            narrower["host"] = resolves & (for_host.get(key, 0) | ~declared[key]) if key in for_host else resolves
            for space, jobs in narrower.items():
                if jobs and self.mask(jobs) != self.mask(resolves):
                    record[space] = _support(self.mask(jobs))
        steady = {name: {"on": _support(self.mask(self.accepted[name]))} for name in result}
        return {n: forms for n, forms in result.items() if any(f != steady[n] for f in forms.values())}

    def type_names(self) -> dict[str, str]:
        """A type that is not the same thing on every release is left out."""
        meanings = defaultdict(set)
        for found in self.surveys:
            for name, meaning in found.get("types", {}).items():
                meanings[name].add(types.built_in(meaning) or meaning)
        return {name: found.pop() for name, found in sorted(meanings.items()) if len(found) == 1}

    def _is_rejected(self, blocks: Iterable[tuple[str, dict[str, str]]], target: str, release: Release) -> bool:
        # Older targets have no instruction table. `cuda::ptx` wraps nothing that only they have.
        if targets.is_below_range(target) and self.part is Part.CCCL:
            target = f"sm_{targets.OLDEST_MEASURED}"
        needs = (need for text, widths in blocks for need in ptx_needs.of_asm(text, widths, target))
        return any(release in need.fails_on and not need.doubt for need in needs)

    def wrappers(self) -> dict[str, dict[str, Any]]:
        """Where every overload with some number of arguments holds PTX that ptxas rejects."""
        defined: dict[tuple[str, int], int] = defaultdict(int)
        sound: dict[tuple[str, int], int] = defaultdict(int)
        for job, found in zip(self.jobs, self.surveys, strict=True):
            for name, count, blocks in found["wrappers"]:
                for bit, (target, release) in job.cells.items():
                    defined[name, count] |= bit
                    if not sound[name, count] & bit and not self._is_rejected(blocks, target, release):
                        sound[name, count] |= bit
        dropped = set().union(*self.unassembled)
        for job, failing in zip(self.jobs, self.unassembled, strict=True):
            for key in failing:
                defined[key] |= sum(job.cells)
                sound[key] &= ~sum(job.cells)
        result: dict[str, dict[str, Any]] = defaultdict(dict)
        cells = common.cells(targets.OLDEST_NAMED)
        everywhere = (1 << len(cells)) - 1
        judged = sum(1 << bit for bit, (target, _) in enumerate(cells) if not targets.is_below_range(target))
        for (name, count), mask in sorted(defined.items()):
            # PTX that fails everywhere is more likely misread, unless ptxas itself said so.
            is_credible = sound[name, count] & judged or (name, count) in dropped
            if name in self.seen and sound[name, count] != mask and is_credible:
                result[name][str(count)] = _support(everywhere & ~mask | sound[name, count])
        return result

    def table(self) -> dict[str, Any]:
        refusing = self._of_files(
            lambda _, found: ((why, name) for why, names in found.get("refusing", {}).items() for name in names)
        )
        deprecated = self._sets(lambda found: found["deprecated"])
        features = {name: self.mask(self.accepted[name]) for name in probes.FEATURES if self.part is Part.CORE}
        moved = (f.release for f in self.fronts if any(folder.name == "cccl" for folder in f.toolkit.include_dirs))
        return {
            **({"own_folder": releases.encode(releases.set_of(moved))} if self.part is Part.CCCL else {}),
            "files": self.files(),
            "refusing": refusing,
            "by_target": _by_support(self.by_target()),
            "deprecated": _grouped({name: self.where(jobs) for name, jobs in deprecated.items()}),
            "members": _by_support(self.parts(".")),
            "specialisations": {name: _support(mask) for name, mask in sorted(self.parts("<").items())},
            "features": {name: _support(mask) for name, mask in features.items()},
            "calls": self.forms(),
            "types": self.type_names(),
            "wrappers": self.wrappers(),
        }


def _whole_of(name: str) -> str:
    """The template of a specialisation, or what a member is a member of."""
    return name.partition("<")[0] if "<" in name else name.rpartition(".")[0]


def generate(toolkits: Sequence[Toolkit]) -> None:
    fronts = [FrontEnd(toolkit, toolkits) for toolkit in toolkits]
    for part in Part:
        common.write_table(part.value, _Measurement(fronts, part).table())
