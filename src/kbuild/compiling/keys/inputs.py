"""Tracks the inputs of a build's jobs: their keys before the compile, and their evidence afterwards."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.cache import evidence
from kbuild.cache.evidence import Evidence, Observer, Site, StoredEvidence
from kbuild.compiling import environment as variables
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Binding, Emit, Job, Outcome
from kbuild.compiling.keys import gathering, lookups, migration, search_paths, tools
from kbuild.compiling.keys.description import Description, closure_of, describe
from kbuild.compiling.keys.gathering import EvidenceGatherer, Search, UncacheableError
from kbuild.compiling.keys.lookups import KnownLookups, Lookups
from kbuild.compiling.keys.search_paths import SearchPaths
from kbuild.compiling.keys.snapshot import Snapshot
from kbuild.compiling.keys.tools import Tools
from kbuild.cuda import module_id
from kbuild.nvcc import host_reads
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.sources.includes import Closure, Scanner
from kbuild.system import debug, files, memo


class GatherResult(NamedTuple):
    """Holds the evidence of one compile, or the reason why there is none."""

    evidence: Evidence | None
    gap: str = ""  # why there is no evidence
    binding: Binding = Binding.NONE


class _JobSetup(NamedTuple):
    """Holds the facts that jobs share if they differ only in the name of their source."""

    search_paths: SearchPaths
    tools: Tools
    site: Site


def _digest(parts: object) -> str:
    return files.digest(json.dumps(parts).encode())


def _contains_path(output: bytes, path: str) -> bool:
    """Tells whether the path occurs in the output: as text, in JSON, or as the numbers that PTX writes for a string."""
    encoded = os.fsencode(path)
    spellings = {encoded, json.dumps(path)[1:-1].encode(), ", ".join(map(str, encoded)).encode()}
    return any(spelling in output for spelling in spellings)


class Inputs:
    """Computes jobs' keys, and gathers and checks their evidence.

    Each file is digested once, when it is first needed, so make a new instance for each build.
    """

    def __init__(self, compilers: Compilers, scanner: Scanner | None = None) -> None:
        self._compilers = compilers
        self.scanner = scanner or Scanner()
        self.reader = self.scanner.reader
        self._observer = Observer(compilers.environment, self.reader.digest)
        self._tools: dict[object, Tools] = {}
        self._setups: dict[Job, _JobSetup] = {}
        self._descriptions: dict[Job, Description] = {}
        self._lookups: dict[str, Lookups] = {}
        self._known_lookups = KnownLookups(compilers.toolkit.version)
        self._joiner = functools.cache(files.joiner)

    def _identify_tools(self, job: Job) -> Tools:
        """Identifies the job's tools, asking the compilers only once for jobs with similar flags."""
        compilers = self._compilers
        named_files = search_paths.files_named_by(job, compilers.environment, self.reader)
        digests = {name: memo.digest_of(os.path.join(job.root, name)) for name in named_files}
        key = (job.root, tools.probe_key(job, compilers), *digests)
        if key not in self._tools:
            self._tools[key] = tools.identify(job, compilers, digests)
        return self._tools[key]

    def _setup_of(self, job: Job) -> _JobSetup:
        key = job._replace(source=f"source{os.path.splitext(job.source)[1]}")
        if key not in self._setups:
            compilers = self._compilers
            job_tools = self._identify_tools(job)
            places = dict(compilers.places(job).folders)
            if job_tools.home:
                places[tools.NVCC_PLACE] = job_tools.home
            reported_paths = search_paths.from_compiler(
                job, job_tools.folders, job_tools.forced, compilers.system_dirs(job)
            )
            paths = search_paths.for_job(job, compilers.environment, self.reader, reported_paths)
            self._setups[key] = _JobSetup(paths, job_tools, Site(job.root, tuple(places.items())))
        return self._setups[key]

    def search_paths(self, job: Job) -> SearchPaths:
        """Returns where the job looks for headers, and which files its flags name."""
        return self._setup_of(job).search_paths

    def tools(self, job: Job) -> Tools:
        """Returns the programs that the job would run."""
        return self._setup_of(job).tools

    def site(self, job: Job) -> Site:
        """Returns the site that maps the paths in the job's evidence to paths on this machine."""
        return self._setup_of(job).site

    def gap(self, job: Job) -> str:
        """Returns the reason why no stored result may be used for the job, or an empty string."""
        return self.search_paths(job).gap or self.tools(job).gap

    def closure(self, job: Job) -> Closure:
        """Returns the files that the job's source includes, as far as scanning can tell."""
        return closure_of(job, self.scanner, self.search_paths(job))

    def describe(self, job: Job) -> Description:
        """Returns the parts of the job's cache key."""
        if job not in self._descriptions:
            compilers = self._compilers
            job_tools = self.tools(job)
            self._descriptions[job] = describe(
                job,
                compilers.toolkit.release,
                self.scanner,
                compilers.environment,
                self.search_paths(job),
                compilers.identity(job),
                _digest([job_tools.identity]),
            )
        return self._descriptions[job]

    def _root_spellings(self, job: Job) -> list[str]:
        """Lists the spellings of the working directory. A build may have entered it through a link."""
        logical = self._compilers.environment.get("PWD", "") if job.call else job.root
        is_the_same = os.path.isabs(logical) and os.path.realpath(logical) == os.path.realpath(job.root)
        return [logical if is_the_same else job.root, os.path.realpath(job.root)]

    def keys(self, job: Job) -> dict[Binding, str]:
        """Returns the job's cache key for each binding that its result can have, the least bound first."""
        key = self.describe(job).key
        places = self.site(job).places
        folder_parts = [key, self._root_spellings(job), places]
        if not job.call:
            return {Binding.NONE: key, Binding.FOLDER: _digest(folder_parts)}
        # As with ccache, a base directory lets a module id be that of the checkout which compiled the source first.
        real_source = "" if job.call.has_base_dir else os.path.realpath(os.path.join(job.root, job.source))
        return {
            Binding.NONE: key,
            Binding.SOURCE: _digest([key, real_source, places]),
            Binding.FOLDER: _digest([*folder_parts, real_source, job.call.output]),
        }

    def legacy_keys(self, job: Job) -> list[str]:
        """Returns the keys under which an earlier kbuild stored the job's result, if such a result can be trusted."""
        if job.call or self.tools(job).is_wrapped:
            return []
        key = self.describe(job).legacy_key
        folders = self._compilers.places(job).folders
        return [key, files.digest(json.dumps([key, job.root, os.path.realpath(job.root), folders]).encode())]

    def _place_paths(self, job: Job) -> set[str]:
        folders = [folder for _, folder in self.site(job).places]
        return {*folders, *map(os.path.realpath, folders)}

    def _depends_on_paths(self, job: Job, output: bytes) -> bool:
        """Tells whether the output may depend on where the project or the toolkit lies."""
        if job.emit is Emit.OBJECT and job.line.records_paths:
            return True  # its cubin is compressed, so the paths in it cannot be seen
        if job.engine is Engine.NVCC and module_id.is_in(output):
            return True
        paths = {*self._root_spellings(job), *self._place_paths(job)}
        return any(_contains_path(output, path) for path in paths)

    def _visible_binding(self, job: Job, job_evidence: Evidence, output: bytes) -> Binding:
        """Returns the binding that the paths in the output and in the evidence call for."""
        if not job.call:
            return Binding.FOLDER if self._depends_on_paths(job, output) else Binding.NONE
        if any(_contains_path(output, folder) for folder in self._root_spellings(job)):
            return Binding.FOLDER
        # The depfile spells every path in the working directory from there, also one that would not move with it.
        if job.call.is_spelled_from_cwd and any(path.startswith(f"{job.root}/") for path in job_evidence.files):
            return Binding.FOLDER
        return Binding.SOURCE if any(_contains_path(output, path) for path in self._place_paths(job)) else Binding.NONE

    def stale_reason(self, job: Job, stored: StoredEvidence) -> str:
        """Returns why a result with this evidence is stale, or an empty string if it is still valid."""
        return self.stale_reason_at(stored, self.site(job))

    def stale_reason_at(self, stored: StoredEvidence, site: Site) -> str:
        """Does the same as `stale_reason` for evidence that belongs to no job, such as that of a link."""
        return self._observer.stored_stale_reason(stored, site)

    def lookups_of(self, path: str) -> Lookups:
        """Returns the header names that a file includes or tests for."""
        if path not in self._lookups:
            self._lookups[path] = self._known_lookups.of_file(path, self.reader.digest(path))
        return self._lookups[path]

    def _portable_folder(self, job: Job, folder: str) -> str:
        """Spells a search folder by its place's name. A folder that the user spelled out keeps that spelling."""
        user_settings = (*job.flags, *self.describe(job).environment.values())
        if any(folder in text for text in user_settings):
            return folder
        for name, place_folder in self.site(job).places:
            if files.is_within(folder, place_folder):
                return name + folder.removeprefix(place_folder)
        return folder

    def _folders(self, job: Job) -> list[str]:
        """Lists the folders that the job searches for headers, as the evidence spells them."""
        if job.engine is Engine.PTXAS:
            return []
        compilers = self._compilers
        folders = [folder or "." for folder in variables.include_dirs(job, compilers.environment)]
        folders += self.tools(job).folders or ()
        folders += compilers.added_include_dirs(job)
        folders += compilers.library_dirs(job)
        if job.engine is Engine.NVRTC:
            folders.append(".")
        return list(dict.fromkeys(self._portable_folder(job, folder) for folder in folders))

    def _search(self, job: Job) -> Search:
        is_host_source_for_nvcc = job.engine is Engine.NVCC and tools.language_of(job) != "cu"
        implicit_headers = ["cuda_runtime.h"] if job.engine in (Engine.NVCC, Engine.HOST) else []
        return Search(
            site=self.site(job),
            source=job.source,
            folders=self._folders(job),
            forced=[*self.search_paths(job).forced, *self.tools(job).forced, *implicit_headers, *job.prelude],
            flags=lookups.scan(os.fsencode("\n".join(job.flags))),
            system_dirs=tuple(map(os.path.realpath, self._compilers.system_dirs(job))),
            uses_precompiled=is_host_source_for_nvcc or job.engine is Engine.HOST,
        )

    def _link_targets(self, job: Job, job_evidence: Evidence, output: bytes, holds_paths: bool) -> dict[str, str]:
        """Returns the real target of each path that may appear in the output.

        A compiler may write a path with its links resolved, so switching a link to an equal file still counts.
        """

        def may_appear(path: str) -> bool:
            if holds_paths:
                return True
            if not os.path.isabs(path):
                return False
            # A launcher's depfile is stored with a place's name for the working directory.
            from_cwd = evidence.CWD_PLACE + path.removeprefix(job.root)
            return _contains_path(output, path) or _contains_path(output, from_cwd)

        site = self.site(job)
        folders = {*job_evidence.folders, *map(os.path.dirname, job_evidence.files)} - {""}
        linked_files = [path for path in job_evidence.files if os.path.islink(site.locate(path))]
        targets = {}
        for path in (*sorted(folders), job.source, *linked_files):
            if may_appear(path) or may_appear(os.path.realpath(site.locate(path))):
                targets[path] = site.target(path)
        return targets

    def gather(self, job: Job, outcome: Outcome) -> GatherResult:
        """Gathers the evidence for a result, or else says why the result must not be stored."""
        if gap := self.search_paths(job).gap or outcome.gap:
            return GatherResult(None, gap)
        if outcome.read is None or outcome.transient or self.tools(job).folders is None:
            return GatherResult(None, self.tools(job).gap)
        search = self._search(job)
        if search.flags.gap:
            return GatherResult(None, f"a flag {search.flags.gap}")
        try:
            job_evidence = EvidenceGatherer(
                search, outcome.read, self.reader, self.lookups_of, self._joiner(job.root)
            ).gather(job.flags)
        except (UncacheableError, OSError) as reason:
            return GatherResult(None, str(reason))
        self._known_lookups.save()
        output = (outcome.output or b"") + outcome.device_code
        binding = max(outcome.binding, self._visible_binding(job, job_evidence, output))
        named_files = {}
        for name in self.search_paths(job).named:
            if digest := self.describe(job).files.get(name):
                named_files[name] = digest
        read_files = dict(job_evidence.files)
        if os.path.isabs(job.source):
            read_files[job.source] = self._source_digest(job)
        job_evidence = job_evidence._replace(
            files=read_files,
            unread={**named_files, **job_evidence.unread},
            links=self._link_targets(job, job_evidence, output, binding is Binding.FOLDER),
            times={path: evidence.modified_at(search.site.locate(path)) or 0 for path in outcome.dated},
        )
        return GatherResult(job_evidence, "", binding)

    def _source_digest(self, job: Job) -> str:
        return self.reader.digest(files.joined(job.root, job.source)) or ""

    def to_store(self, job: Job, read: Iterable[str], job_evidence: Evidence) -> StoredEvidence:
        """Packs the evidence for storing, together with the digests of the project's files that were read."""
        project_files = (name for name in dict.fromkeys((job.source, *read)) if not os.path.isabs(name))
        digests = {name: self.reader.digest(files.joined(job.root, name)) or "" for name in project_files}
        return StoredEvidence(digests, job_evidence.packed())

    def legacy_files_read(self, job: Job, stored: StoredEvidence) -> Sequence[str] | None:
        """Returns the files that the compiler read for a legacy record, or None if its evidence no longer holds."""
        return migration.files_read(
            job, stored, self.search_paths(job), self.closure(job), self.reader, self._compilers
        )

    def migrate(self, job: Job, stored: StoredEvidence, output: bytes) -> tuple[Sequence[str], GatherResult] | None:
        """Returns the files read and current evidence for a legacy record, or None if it cannot be trusted."""
        read = self.legacy_files_read(job, stored)
        if read is None:
            return None
        gathered = self.gather(job, Outcome(output, "", tuple(read)))
        if gathered.evidence is None:
            return None
        # Legacy evidence misses a header that appeared during the compile, and whatever the assembler read.
        if gathering.shadowing_headers(gathered.evidence, self.site(job)):
            return None
        if job.emit.has_host_pass:
            try:
                for name in stored.inputs:
                    if host_reads.may_embed_a_file(files.read_file(files.joined(job.root, name))):
                        return None
            except OSError:
                return None
        return read, gathered

    def read_outside(self, job: Job, stored: StoredEvidence) -> list[str]:
        """Lists the files that were read and are not the project's, by their paths on this machine."""
        places = self._compilers.places(job)
        site = self.site(job)
        paths = (site.locate(path) for path in evidence.unpacked(stored.listing).files if path.startswith(("<", "/")))
        return list(dict.fromkeys(os.path.normpath(places.local(places.portable(path))) for path in paths))

    def snapshot(self, job: Job, extra_paths: Sequence[str] = ()) -> Snapshot:
        """Records the state of the job's inputs before a compile. `extra_paths` are others that it is known to use."""
        site = self.site(job)
        paths = [*(files.joined(job.root, name) for name in self.describe(job).files), *extra_paths]
        for path in map(self._joiner(job.root), extra_paths):
            self.reader.digest(path)
        folders = {job.root, *map(site.locate, self._folders(job)), *map(os.path.dirname, self.closure(job).files)}
        return Snapshot(folders, [*paths, site.locate(job.source)])

    def consulted_paths(self, job: Job, outcome: Outcome, job_evidence: Evidence | None) -> tuple[list[str], list[str]]:
        """Returns the files that a compile's result depends on, and the folders and absent paths that it tested."""
        site = self.site(job)
        job_evidence = job_evidence or Evidence()
        names = (*self.describe(job).files, *(outcome.read or ()), *job_evidence.files, *job_evidence.unread)
        present = list(map(site.locate, names))
        # Only probed names matter. Had an included name led to a file for a while, the compiler would have listed it.
        probed: set[str] = set()
        for path in map(self._joiner(job.root), present):
            if file_lookups := self._lookups.get(path):
                probed.update(file_lookups.probed)
        absent = [evidence.join_as_preprocessor(folder, name) for folder in job_evidence.folders for name in probed]
        absent += (path for path in job_evidence.absent if path.endswith(tuple(probed)))
        return present, list(map(site.locate, (*absent, *job_evidence.folders)))

    def changed_during_compile(self, job: Job, before: Snapshot, present: Sequence[str], absent: Sequence[str]) -> bool:
        """Tells whether the compiler might have seen anything other than what the key and the evidence say."""
        tools_evidence = self.tools(job).evidence._replace(questions=())
        paths = dict.fromkeys(map(self._joiner(job.root), present))
        rewritten_files = (path for path in paths if self.reader.may_have_changed(path, before.started))
        change = (
            next(rewritten_files, None)
            or before.changed_path((*present, *absent))
            or Observer(self._compilers.environment).stale_reason(tools_evidence, Site(job.root))
        )
        if change:
            debug.log(f"{job.source}: may have moved during the compile: {change}")
        return bool(change)
