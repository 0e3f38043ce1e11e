"""Measures what each part of the toolkit declares: on which releases and targets, in which files, and how.

A *job* measures one part, on one release, for one *tier*: a target that stands for all those with the same
declarations. `survey` reads the candidates from the headers, and `probes` checks those that differ between jobs.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
_Survey = dict[str, Any]


class _Job(NamedTuple):
    """Describes one measurement: a part, a release's front end and a tier. `stands_for` is the releases it covers."""

    front: FrontEnd
    part: Part
    tier: str
    stands_for: ReleaseSet

    @property
    def cells(self) -> dict[int, tuple[str, Release]]:
        return _cells(self.part, self.tier, self.stands_for)


@functools.cache
def _cells(part: Part, tier: str, stands_for: ReleaseSet) -> dict[int, tuple[str, Release]]:
    """Returns the cells that a job stands for, by their bits."""
    tier_numbers = [int(name[3:]) for name in _TIERS[part]]

    def tier_of(target: str) -> str:
        target_number = int(target[3:].rstrip("af"))
        reached = [number for number in tier_numbers if number <= target_number]
        return f"sm_{max(reached, default=tier_numbers[0])}"

    return {
        1 << bit: (target, release)
        for bit, (target, release) in enumerate(common.cells(targets.OLDEST_NAMED))
        if release in stands_for and tier_of(target) == tier
    }


def _jobs(fronts: Sequence[FrontEnd], part: Part) -> list[_Job]:
    stands_for = {front: releases.only(front.release) for front in fronts}
    for before, front, after in zip(fronts, fronts[1:], fronts[2:], strict=False):
        # A release that cannot be measured gets whatever either of its neighbours has.
        if part is Part.CCCL and not front.has_complete_cccl:
            stands_for[before] |= stands_for[front]
            stands_for[after] |= stands_for.pop(front)
    jobs = []
    for front, covered in stands_for.items():
        jobs += [_Job(front, part, tier, covered) for tier in _TIERS[part] if front.has_target(tier)]
    return jobs


def _survey(job: _Job) -> _Survey:
    """Surveys the job's headers, and adds what takes further runs: C++20, PTX wrappers and refused dialects."""
    record = survey.survey(job.front, job.part, job.tier, "17")
    if job.part is Part.CCCL:
        # A name or an include that only C++20 has is not missing.
        with_cpp20 = survey.survey(job.front, job.part, job.tier, "20")
        for key in ("includes", "standard", "names"):
            for name, files in with_cpp20[key].items():
                record[key][name] = sorted({*files, *record[key].get(name, ())})
        record["wrappers"] = survey.ptx_wrappers(job.front)
    else:
        # cuCtxCreate is a macro for whichever of cuCtxCreate_v2, cuCtxCreate_v3 and so on is current.
        for name, macro in record["macros"].items():
            alias = macro["alias"]
            if alias in record["calls"]:
                record["calls"][name] = record["calls"][alias]
            if alias in record["types"]:
                record["types"][name] = alias
    if job.tier == "sm_90":
        ask = functools.partial(survey.refusing, job.front, job.part)
        record["refusing"] = {f"c++{dialect}": ask("sm_90", dialect) for dialect in _OLD_DIALECTS}
        record["refusing"][_OLDEST] = ask(_OLDEST, "17") if job.front.has_target(_OLDEST) else []
    return record


def _accepted_keys(questions: Mapping[str, str], calls: Mapping[str, tuple[str, str]], job: _Job) -> set[str]:
    """Returns the keys whose probes compile. A call that device code may make also gets "device KEY"."""
    ask = functools.partial(probes.accepted, job.front, job.part, job.tier)
    on_host = {key: probes.for_call(*call, "") for key, call in calls.items()}
    passed = ask([*questions.values(), *on_host.values()])
    accepted = {key for key, probe in {**questions, **on_host}.items() if probe in passed}
    on_device = {key: probes.for_call(*calls[key], "__device__") for key in calls if key in accepted}
    passed = ask(on_device.values(), calls=True)
    return accepted | {f"device {key}" for key, probe in on_device.items() if probe in passed}


def _unassembled(names: set[str], job: _Job) -> set[tuple[str, int]]:
    """Returns (name, number of arguments) for the functions whose first overload gives PTX that ptxas rejects."""
    declared = survey.survey(job.front, job.part, job.tier, "17").get("calls", {}) if names else {}
    calls = [(name, next(iter(declared[name]))) for name in sorted(names) if declared.get(name)]
    failing = probes.unassembled(job.front, job.tier, calls)
    return {(name, len(signature.split(","))) for name, signature in failing}


def _group_by_releases(releases_by_name: Mapping[str, ReleaseSet]) -> dict[str, str]:
    """Returns a {releases: names} record, newest first, without the names that no release has."""
    groups = defaultdict(list)
    for name, release_set in sorted(releases_by_name.items()):
        groups[release_set].append(name)
    latest_first = sorted(filter(None, groups), key=lambda release_set: release_set.lateness, reverse=True)
    return {releases.encode(release_set): " ".join(groups[release_set]) for release_set in latest_first}


def _group_by_support(masks: Mapping[str, int]) -> list[dict[str, Any]]:
    """Groups the names that share a mask, and gives each group its support record."""
    groups = defaultdict(list)
    for name, mask in sorted(masks.items()):
        groups[mask].append(name)
    return [{"names": " ".join(names), "on": _support(mask)} for mask, names in groups.items()]


def _pairs(lists: Mapping[str, Iterable[str]]) -> Iterator[tuple[str, str]]:
    """Yields (key, item) for each item of each list."""
    for key, items in lists.items():
        for item in items:
            yield key, item


def _call_keys(record: _Survey, *, host_only: bool = False) -> Iterator[str]:
    """Yields "name(signature)" for each call in a survey."""
    for name, forms in record.get("calls", {}).items():
        for signature, spaces in forms.items():
            if spaces["host"] or not host_only:
                yield f"{name}({signature})"


class _Measurement:
    """Runs every job of one part, and builds the part's table from the results.

    A set of jobs is an int with a bit for each of `self.jobs`. `mask` turns one into cells, and `releases_of` into
    releases.
    """

    def __init__(self, fronts: Sequence[FrontEnd], part: Part) -> None:
        self.fronts = fronts
        self.part = part
        self.jobs = _jobs(fronts, part)
        self.mask = functools.cache(self._mask)
        self.releases_of = functools.cache(self._releases)
        # This saves each release's list of headers once, before several jobs ask for it at the same time.
        common.in_parallel(functools.partial(umbrella.headers_of, part=part), {job.front for job in self.jobs})
        self.surveys = common.in_parallel(_survey, self.jobs)
        common.log(f"surveyed {part.value}")
        self.names_seen = self._jobs_by_key(lambda record: (*record["names"], *record["macros"]))
        # A component is a member of a struct, or a specialisation of a template.
        self.components_seen = self._jobs_by_key(
            lambda record: (*record.get("members", ()), *record.get("specialisations", ()))
        )
        self.calls = self._varying_calls()
        seen = self.names_seen | self.components_seen
        questions = self._questions(seen)
        verdicts = common.in_parallel(functools.partial(_accepted_keys, questions, self.calls), self.jobs)
        self.unassembled = common.in_parallel(functools.partial(_unassembled, self._deprecated_on_device()), self.jobs)
        # The jobs that have each key: by the compiler's verdict where it was asked, and else by the surveys.
        self.accepted: dict[str, int] = defaultdict(int, {key: seen[key] for key in seen if key not in questions})
        for index, keys in enumerate(verdicts):
            for key in keys:
                self.accepted[key.partition(" as ")[0]] |= 1 << index
        # The probes are in C++17, and cannot see a name that only C++20 has.
        if part is Part.CCCL:
            for name, jobs in self.names_seen.items():
                if self.accepted[name]:
                    self.accepted[name] |= jobs

    def _jobs_by_key(self, keys_of: Callable[[_Survey], Iterable[str]]) -> dict[str, int]:
        """Maps each key that `keys_of` finds in a survey to the jobs whose surveys have it."""
        result: dict[str, int] = defaultdict(int)
        for index, record in enumerate(self.surveys):
            for key in keys_of(record):
                result[key] |= 1 << index
        return dict(result)

    def _questions(self, seen: Mapping[str, int]) -> dict[str, str]:
        """Returns the probes for the names that only some jobs saw, and for components that differ from their owner."""
        all_jobs = (1 << len(self.jobs)) - 1
        varying = [name for name, jobs in self.names_seen.items() if jobs != all_jobs]
        varying += [name for name, jobs in self.components_seen.items() if jobs != seen.get(_owner_of(name), 0)]
        questions = {name: probes.for_name(name) for name in varying}
        for name in varying:
            questions |= probes.for_specifier(name)
        if self.part is Part.CORE:
            questions |= probes.FEATURES
        return questions

    def _varying_calls(self) -> dict[str, tuple[str, str]]:
        """Returns the calls of the functions whose overloads differ between jobs, keyed "name(signature)"."""
        versions_by_name = defaultdict(list)
        for record in self.surveys:
            for name, forms in record.get("calls", {}).items():
                versions_by_name[name].append(forms)
        calls = {}
        for name, versions in sorted(versions_by_name.items()):
            if all(forms == versions[0] for forms in versions):
                continue
            for signature in sorted(set().union(*versions)):
                if re.fullmatch(r"[\w ,*?]*", signature):
                    calls[f"{name}({signature})"] = (name, signature)
        return calls

    def _deprecated_on_device(self) -> set[str]:
        """Returns the deprecated functions that have an overload for device code only.

        Such a function may stand for an instruction that ptxas has dropped, and hold no `asm` that shows it.
        """
        if self.part is not Part.CORE:
            return set()
        names = set()
        for record in self.surveys:
            for name in record["deprecated"]:
                forms = record["calls"].get(name, {})
                if any(spaces["device"] and not spaces["host"] for spaces in forms.values()):
                    names.add(name)
        return names

    def _jobs_in(self, jobs: int) -> list[_Job]:
        return [job for index, job in enumerate(self.jobs) if jobs >> index & 1]

    def _mask(self, jobs: int) -> int:
        return sum({bit for job in self._jobs_in(jobs) for bit in job.cells})

    def _releases(self, jobs: int) -> ReleaseSet:
        return releases.union(job.stands_for for job in self._jobs_in(jobs))

    def _column(self, pairs_of: Callable[[int, _Survey], Iterable[tuple[str, str]]]) -> dict[str, Any]:
        """Returns a {releases: names} record for each file. `pairs_of` gives a job's (file, name) pairs."""
        by_file: dict[str, dict[str, ReleaseSet]] = defaultdict(lambda: defaultdict(lambda: releases.NONE))
        for index, (job, record) in enumerate(zip(self.jobs, self.surveys, strict=True)):
            for file, name in pairs_of(index, record):
                by_file[file][name] |= job.stands_for
        return {file: _group_by_releases(names) for file, names in by_file.items()}

    def files(self) -> dict[str, Any]:
        """Returns the record of each file: its releases, its includes, and what it declares.

        A name that the compiler accepts and no file was seen to declare belongs to the file "", always visible.
        """
        macro_values = defaultdict(set)
        for job, record in zip(self.jobs, self.surveys, strict=True):
            for name, macro in record["macros"].items():
                macro_values[name, job.front.release].add(macro["value"])

        def names(index: int, record: _Survey) -> Iterable[tuple[str, str]]:
            for name in self.names_seen:
                if self.accepted[name] >> index & 1 and name not in record["macros"]:
                    for home in record["names"].get(name) or [""]:
                        yield home, name

        def macros(index: int, record: _Survey) -> Iterable[tuple[str, str]]:
            for name, macro in record["macros"].items():
                # A value is recorded only if it is the same on all of the release's tiers.
                value, *other_values = macro_values[name, self.jobs[index].front.release]
                entry = name if other_values or value is None else f"{name}={value}"
                for home in macro["homes"]:
                    yield home, entry

        def survey_column(key: str) -> dict[str, Any]:
            return self._column(lambda _, record: _pairs(record[key]))

        shipped: dict[str, ReleaseSet] = defaultdict(lambda: releases.NONE)
        for job in self.jobs:
            for name in job.front.shipped:
                if umbrella.part_in(job.front, name) is self.part:
                    shipped[name] |= job.stands_for
        read_by = self._jobs_by_key(lambda record: record["includes"])
        columns = {key: survey_column(key) for key in ("includes", "standard", "may_include", "switches", "forwards")}
        columns |= {"names": self._column(names), "macros": self._column(macros)}
        result = {}
        for file in sorted({"", *shipped, *read_by}):
            record = {"in": releases.encode(shipped[file])}
            if unread := shipped[file] - self.releases_of(read_by.get(file, 0)):
                record["unread"] = releases.encode(unread)
            result[file] = record | {key: column[file] for key, column in columns.items() if column.get(file)}
        return result

    def by_target(self) -> dict[str, int]:
        """Returns the masks of the names that only some of a release's targets have."""
        result = {}
        for name in self.names_seen:
            accepted_on = self.releases_of(self.accepted[name])
            on_every_tier = sum(1 << index for index, job in enumerate(self.jobs) if job.stands_for & accepted_on)
            if self.mask(self.accepted[name]) != self.mask(on_every_tier):
                result[name] = self.mask(self.accepted[name])
        return result

    def components(self, mark: str) -> dict[str, int]:
        """Returns the masks of the components that are missing somewhere that their struct or template exists.

        `mark` is "." for members, and "<" for specialisations.
        """
        accepted = {
            name: self.accepted[name] for name in self.components_seen if mark in name and self.accepted.get(name)
        }
        varying = {name for name, jobs in accepted.items() if self.accepted.get(_owner_of(name), jobs) & ~jobs}
        if mark == "<":
            # The template's other specialisations are listed too, so that a use can be matched against all of them.
            templates = set(map(_owner_of, varying))
            varying = {name for name in self.components_seen if _owner_of(name) in templates}
        return {name: self.mask(accepted.get(name, self.components_seen[name])) for name in varying}

    def forms(self) -> dict[str, dict[str, Any]]:
        """Returns where each overload resolves, and where device or host code may call it if that is narrower.

        A function is left out if every overload works wherever its name exists.
        """
        declared = self._jobs_by_key(_call_keys)
        declared_for_host = self._jobs_by_key(functools.partial(_call_keys, host_only=True))
        records: dict[str, dict[str, Any]] = defaultdict(dict)
        for key, (name, signature) in self.calls.items():
            if "?" in signature:
                # No probe can call a form whose template arguments are not deduced.
                resolves = on_device = declared[key]
            else:
                resolves = self.accepted[key] or declared[key]
                on_device = resolves & self.accepted[f"device {key}"]
            on_host = resolves
            if key in declared_for_host:
                on_host &= declared_for_host[key] | ~declared[key]
            record = {"on": _support(self.mask(resolves))}
            for space, jobs in (("device", on_device), ("host", on_host)):
                if jobs and self.mask(jobs) != self.mask(resolves):
                    record[space] = _support(self.mask(jobs))
            records[name][signature] = record
        result = {}
        for name, overloads in records.items():
            unrestricted = {"on": _support(self.mask(self.accepted[name]))}
            if any(record != unrestricted for record in overloads.values()):
                result[name] = overloads
        return result

    def type_names(self) -> dict[str, str]:
        """Maps each global type to its meaning. A type whose meaning differs between jobs is left out."""
        meanings_by_name = defaultdict(set)
        for record in self.surveys:
            for name, meaning in record.get("types", {}).items():
                meanings_by_name[name].add(types.built_in(meaning) or meaning)
        return {name: meanings.pop() for name, meanings in sorted(meanings_by_name.items()) if len(meanings) == 1}

    def _is_rejected(self, blocks: Iterable[tuple[str, dict[str, str]]], target: str, release: Release) -> bool:
        """Tells whether the instruction table is certain that one of the `asm` blocks fails in this cell."""
        # Older targets have no instruction table. `cuda::ptx` wraps nothing that only they have.
        if targets.is_below_range(target) and self.part is Part.CCCL:
            target = f"sm_{targets.OLDEST_MEASURED}"
        needs = (need for text, widths in blocks for need in ptx_needs.asm_needs(text, widths, target))
        return any(release in need.fails_on and not need.doubt for need in needs)

    def wrappers(self) -> dict[str, dict[str, Any]]:
        """Returns where each function assembles, by its number of arguments.

        It is listed only if, in some cell, every overload with that many arguments holds PTX that ptxas rejects.
        """
        defined: dict[tuple[str, int], int] = defaultdict(int)
        assembles: dict[tuple[str, int], int] = defaultdict(int)
        for job, record in zip(self.jobs, self.surveys, strict=True):
            for name, count, blocks in record["wrappers"]:
                for bit, (target, release) in job.cells.items():
                    defined[name, count] |= bit
                    if not assembles[name, count] & bit and not self._is_rejected(blocks, target, release):
                        assembles[name, count] |= bit
        rejected_by_ptxas = set().union(*self.unassembled)
        for job, failing in zip(self.jobs, self.unassembled, strict=True):
            for key in failing:
                defined[key] |= sum(job.cells)
                assembles[key] &= ~sum(job.cells)
        result: dict[str, dict[str, Any]] = defaultdict(dict)
        cells = common.cells(targets.OLDEST_NAMED)
        all_cells = (1 << len(cells)) - 1
        judged_cells = sum(1 << bit for bit, (target, _) in enumerate(cells) if not targets.is_below_range(target))
        for (name, count), defined_in in sorted(defined.items()):
            assembles_in = assembles[name, count]
            # PTX that fails everywhere is more likely misread, unless ptxas itself said so.
            is_credible = assembles_in & judged_cells or (name, count) in rejected_by_ptxas
            if name in self.names_seen and assembles_in != defined_in and is_credible:
                result[name][str(count)] = _support((all_cells & ~defined_in) | assembles_in)
        return result

    def table(self) -> dict[str, Any]:
        """Returns the part's table, which `kbuild.cuda.catalog` reads."""
        refusing = self._column(lambda _, record: _pairs(record.get("refusing", {})))
        deprecated = self._jobs_by_key(lambda record: record["deprecated"])
        features = {}
        if self.part is Part.CORE:
            features = {name: self.mask(self.accepted[name]) for name in probes.FEATURES}
        table: dict[str, Any] = {}
        if self.part is Part.CCCL:
            moved = releases.set_of(front.release for front in self.fronts if _has_cccl_folder(front.toolkit))
            table["own_folder"] = releases.encode(moved)
        return table | {
            "files": self.files(),
            "refusing": refusing,
            "by_target": _group_by_support(self.by_target()),
            "deprecated": _group_by_releases({name: self.releases_of(jobs) for name, jobs in deprecated.items()}),
            "members": _group_by_support(self.components(".")),
            "specialisations": {name: _support(mask) for name, mask in sorted(self.components("<").items())},
            "features": {name: _support(mask) for name, mask in features.items()},
            "calls": self.forms(),
            "types": self.type_names(),
            "wrappers": self.wrappers(),
        }


def _has_cccl_folder(toolkit: Toolkit) -> bool:
    return any(folder.name == "cccl" for folder in toolkit.include_dirs)


def _owner_of(name: str) -> str:
    """Returns the template of a specialisation, or the path of the struct that holds a member."""
    return name.partition("<")[0] if "<" in name else name.rpartition(".")[0]


def generate(toolkits: Sequence[Toolkit]) -> None:
    fronts = [FrontEnd(toolkit, toolkits) for toolkit in toolkits]
    for part in Part:
        common.write_table(part.value, _Measurement(fronts, part).table())
