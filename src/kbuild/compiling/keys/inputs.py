"""All that a build knows of its jobs' inputs: their keys beforehand, and their evidence afterwards."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from kbuild.cache import evidence
from kbuild.cache.evidence import Evidence, Observer, Site, StoredEvidence
from kbuild.compiling import environment as variables
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import Emit, Job, Outcome
from kbuild.compiling.keys import gathering, lookups, migration, search_paths, tools
from kbuild.compiling.keys.description import Description, closure_of, describe
from kbuild.compiling.keys.gathering import Gatherer, Search, Unaccounted
from kbuild.compiling.keys.lookups import Lookups
from kbuild.compiling.keys.search_paths import Account
from kbuild.compiling.keys.snapshot import Snapshot
from kbuild.compiling.keys.tools import Tools
from kbuild.cuda import module_id
from kbuild.nvcc import host_reads
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.sources.includes import Closure, Scanner
from kbuild.system import debug, files, memo


class Gathered(NamedTuple):
    """What was found out about one compile."""

    evidence: Evidence | None
    gap: str = ""  # why it has none
    holds_paths: bool = False  # its result is right only in this folder


def _shows(output: bytes, path: str) -> bool:
    """PTX writes a string as a list of numbers."""
    spelled = os.fsencode(path)
    return spelled in output or ", ".join(map(str, spelled)).encode() in output


class Inputs:
    """Each file is digested once, when it is first needed, so make a new one for each build."""

    def __init__(self, compilers: Compilers, scanner: Scanner | None = None) -> None:
        self._compilers = compilers
        self.scanner = scanner or Scanner()
        self.reader = self.scanner.reader
        self._observer = Observer(compilers.environment, self.reader.digest)
        self._tools: dict[object, Tools] = {}
        self._accounts: dict[Job, tuple[Account, Tools, Site]] = {}
        self._descriptions: dict[Job, Description] = {}
        self._lookups: dict[str, Lookups] = {}

    def _accounted(self, job: Job) -> tuple[Account, Tools, Site]:
        alike = job._replace(source=f"source{os.path.splitext(job.source)[1]}")
        if alike not in self._accounts:
            compilers = self._compilers
            named = search_paths.named_by(job, compilers.environment, self.reader)
            digests = {name: memo.digest_of(os.path.join(job.root, name)) for name in named}
            if (question := (job.root, tools.question_of(job, compilers), *digests)) not in self._tools:
                self._tools[question] = tools.of(job, compilers, digests)
            found = self._tools[question]
            places = {**compilers.places(job).folders, **({tools.NVCC_PLACE: found.home} if found.home else {})}
            asked = search_paths.asked(job, found.folders, found.forced, compilers.system_dirs(job))
            self._accounts[alike] = (
                search_paths.of(job, compilers.environment, self.reader, asked),
                found,
                Site(job.root, tuple(places.items())),
            )
        return self._accounts[alike]

    def account(self, job: Job) -> Account:
        return self._accounted(job)[0]

    def tools(self, job: Job) -> Tools:
        return self._accounted(job)[1]

    def site(self, job: Job) -> Site:
        return self._accounted(job)[2]

    def gap(self, job: Job) -> str:
        """Says why no stored result may be used for the job, if that is so."""
        return self.account(job).gap or self.tools(job).gap

    def closure(self, job: Job) -> Closure:
        return closure_of(job, self.scanner, self.account(job))

    def describe(self, job: Job) -> Description:
        if job not in self._descriptions:
            compilers, found = self._compilers, self.tools(job)
            # Two relocatable objects of one source may be linked together, and then need module ids of their own.
            output = job.call.output if job.call and found.is_relocatable else ""
            self._descriptions[job] = describe(
                job,
                compilers.toolkit.release,
                self.scanner,
                compilers.environment,
                self.account(job),
                compilers.identity(job),
                files.digest(json.dumps([found.identity, output]).encode()),
            )
        return self._descriptions[job]

    def _own_paths(self, job: Job) -> list[str]:
        """Lists the spellings of the working directory. A build may have entered it through a link."""
        logical = self._compilers.environment.get("PWD", "") if job.call else job.root
        is_the_same = os.path.isabs(logical) and os.path.realpath(logical) == os.path.realpath(job.root)
        return [logical if is_the_same else job.root, os.path.realpath(job.root)]

    def bound_key(self, job: Job) -> str:
        """Returns the key of a result that has paths in it, as `-lineinfo` and anonymous namespaces bring about."""
        return files.digest(json.dumps([self.describe(job).key, self._own_paths(job), self.site(job).places]).encode())

    def first_keys(self, job: Job) -> list[str]:
        """Returns the keys under which an earlier release stored the job's result, if such a result can be trusted."""
        if job.call or self.tools(job).is_wrapped:
            return []
        key, folders = self.describe(job).first_key, self._compilers.places(job).folders
        return [key, files.digest(json.dumps([key, job.root, os.path.realpath(job.root), folders]).encode())]

    def depends_on_paths(self, job: Job, output: bytes) -> bool:
        if job.emit is Emit.OBJECT and job.line.records_paths:
            return True  # its cubin is compressed, so the paths in it cannot be seen
        if job.engine is Engine.NVCC and module_id.is_in(output):
            return True
        places = [folder for _, folder in self.site(job).places]
        return any(_shows(output, path) for path in {*self._own_paths(job), *places, *map(os.path.realpath, places)})

    def stale_reason(self, job: Job, stored: StoredEvidence) -> str:
        """Says why a result with this evidence no longer holds, or nothing if it does."""
        return self.stale_reason_at(stored, self.site(job))

    def stale_reason_at(self, stored: StoredEvidence, site: Site) -> str:
        return self._observer.stored_stale_reason(stored, site)

    def lookups_of(self, path: str) -> Lookups:
        if path not in self._lookups:
            self._lookups[path] = lookups.of(files.read_file(path))
        return self._lookups[path]

    def _folders(self, job: Job) -> list[str]:
        """Lists the folders that the job searches. One that the user spelled keeps its spelling on every machine."""
        compilers, site = self._compilers, self.site(job)
        given = [folder or "." for folder in variables.include_dirs(job, compilers.environment)]
        listed = [
            *given,
            *(self.tools(job).folders or ()),
            *compilers.own_include_dirs(job),
            *compilers.library_dirs(job),
        ]
        if job.engine is Engine.NVRTC:
            listed.append(".")

        def portable(folder: str) -> str:
            homes = (name + folder.removeprefix(home) for name, home in site.places if files.is_within(folder, home))
            is_the_users = any(folder in text for text in (*job.flags, *self.describe(job).environment.values()))
            return folder if is_the_users else next(homes, folder)

        return [] if job.engine is Engine.PTXAS else list(dict.fromkeys(map(portable, listed)))

    def _search(self, job: Job) -> Search:
        is_compiled_as_it_is = job.engine in (Engine.NVCC, Engine.HOST) and tools.language_of(job) != "cu"
        implicit = ["cuda_runtime.h"] if job.engine in (Engine.NVCC, Engine.HOST) else []
        return Search(
            self.site(job),
            job.source,
            self._folders(job),
            [*self.account(job).forced, *self.tools(job).forced, *implicit, *job.prelude],
            lookups.of(os.fsencode("\n".join(job.flags))),
            tuple(map(os.path.realpath, self._compilers.system_dirs(job))),
            is_compiled_as_it_is or job.engine is Engine.HOST,
        )

    def _links(self, job: Job, found: Evidence, shows: Callable[[str], bool]) -> dict[str, str]:
        """A compiler may write a path as it really is, so a link that is switched to an equal file still counts."""
        site = self.site(job)
        folders = {*found.folders, *map(os.path.dirname, found.files)} - {""}
        paths = (*sorted(folders), job.source, *(path for path in found.files if os.path.islink(site.locate(path))))
        return {path: site.target(path) for path in paths if shows(path) or shows(os.path.realpath(site.locate(path)))}

    def gather(self, job: Job, outcome: Outcome) -> Gathered:
        """Gathers the evidence for a result, or else says why the result must not be stored."""
        if gap := self.account(job).gap or outcome.gap:
            return Gathered(None, gap)
        if outcome.read is None or outcome.transient or self.tools(job).folders is None:
            return Gathered(None, self.tools(job).gap)
        search, output = self._search(job), (outcome.output or b"") + outcome.device_code
        try:
            if search.flags.gap:
                raise Unaccounted(f"a flag {search.flags.gap}")
            found = Gatherer(search, outcome.read, self.reader, self.lookups_of).gather(job.flags)
        except (Unaccounted, OSError) as reason:
            return Gathered(None, str(reason))
        holds_paths = outcome.holds_paths or self.depends_on_paths(job, output)
        named = {name: digest for name in self.account(job).named if (digest := self.describe(job).files.get(name))}
        found = found._replace(
            files={**found.files, **({job.source: self._source_digest(job)} if os.path.isabs(job.source) else {})},
            unread={**named, **found.unread},
            links=self._links(job, found, lambda path: holds_paths or (os.path.isabs(path) and _shows(output, path))),
            times={path: evidence.modified_at(search.site.locate(path)) or 0 for path in outcome.dated},
        )
        return Gathered(found, "", holds_paths)

    def _source_digest(self, job: Job) -> str:
        return self.reader.digest(files.joined(job.root, job.source)) or ""

    def to_store(self, job: Job, read: Iterable[str], found: Evidence) -> StoredEvidence:
        own = (name for name in dict.fromkeys((job.source, *read)) if not os.path.isabs(name))
        digests = {name: self.reader.digest(files.joined(job.root, name)) or "" for name in own}
        return StoredEvidence(digests, found.packed())

    def first_read(self, job: Job, stored: StoredEvidence) -> Sequence[str] | None:
        """Returns what the compiler read for a result that an earlier release stored, if that evidence holds."""
        return migration.read_by(job, stored, self.account(job), self.closure(job), self.reader, self._compilers)

    def migrated(self, job: Job, stored: StoredEvidence, output: bytes) -> tuple[Sequence[str], Gathered] | None:
        """Gathers today's evidence for a result that an earlier release stored. Returns what was read too."""
        read = self.first_read(job, stored)
        if read is None or (gathered := self.gather(job, Outcome(output, "", tuple(read)))).evidence is None:
            return None
        # The old evidence missed a header that appeared during the compile, and whatever the assembler read.
        is_doubtful = bool(gathering.shadowing(gathered.evidence, self.site(job)))
        with contextlib.suppress(OSError):
            texts = (files.read_file(files.joined(job.root, name)) for name in stored.inputs if job.emit.has_host_pass)
            return None if is_doubtful or any(map(host_reads.may_embed_a_file, texts)) else (read, gathered)
        return None

    def read_outside(self, job: Job, stored: StoredEvidence) -> list[str]:
        """Lists the files that were read and are not the project's, by their paths on this machine."""
        places, site = self._compilers.places(job), self.site(job)
        paths = (site.locate(path) for path in evidence.unpacked(stored.listing).files if path.startswith(("<", "/")))
        return list(dict.fromkeys(os.path.normpath(places.local(places.portable(path))) for path in paths))

    def snapshot(self, job: Job, also: Sequence[str] = ()) -> Snapshot:
        """Notes how things stand before a compile. `also` are more paths that it is known to look at."""
        site = self.site(job)
        paths = [*(files.joined(job.root, name) for name in self.describe(job).files), *also]
        for path in map(files.joiner(job.root), also):
            self.reader.digest(path)
        folders = {job.root, *map(site.locate, self._folders(job)), *map(os.path.dirname, self.closure(job).files)}
        return Snapshot(folders, [*paths, site.locate(job.source)])

    def looked_at(self, job: Job, outcome: Outcome, found: Evidence | None) -> tuple[list[str], list[str]]:
        """Lists the files that a compile's result rests on, and the absent paths for which it tested."""
        site, found = self.site(job), found or Evidence()
        present = [*map(site.locate, (*self.describe(job).files, *(outcome.read or ()), *found.files, *found.unread))]
        # Had any other name led to a file for a while, the compiler would have listed that file.
        read = map(self._lookups.get, map(files.joiner(job.root), present))
        probed = {name for listed in read if listed for name in listed.probed}
        absent = [evidence.spelled(folder, name) for folder in found.folders for name in probed]
        absent += (path for path in found.absent if path.endswith(tuple(probed)))
        return present, [*map(site.locate, (*absent, *found.folders))]

    def has_moved(self, job: Job, before: Snapshot, present: Sequence[str], absent: Sequence[str]) -> bool:
        """Tells whether the compiler might have seen anything other than what the key and the evidence say."""
        lookups = self.tools(job).evidence._replace(questions=())
        paths = dict.fromkeys(map(files.joiner(job.root), present))
        rewritten = (path for path in paths if self.reader.has_moved(path, before.started))
        moved = next(rewritten, None) or before.changed((*present, *absent))
        if moved := moved or Observer(self._compilers.environment).stale_reason(lookups, Site(job.root)):
            debug.log(f"{job.source}: may have moved during the compile: {moved}")
        return bool(moved)
