"""`verify --since` and `verify --budget`: the telling trials first, and the rest for as long as there is time."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kbuild.build.engines.local import default_jobs
from kbuild.build.options import Options
from kbuild.checker.assess import unread
from kbuild.checker.telling import Change, Telling
from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.lock.fingerprint import Fingerprinter
from kbuild.manifest.linking import Links
from kbuild.manifest.model import Entry, Manifest
from kbuild.proof.budget import compile_the_minimum
from kbuild.proof.case import Case
from kbuild.proof.cells import Cell, Cells
from kbuild.proof.toolkits import Toolkits
from kbuild.proof.trials import Verdict
from kbuild.proof.verify import Search, cases_of, in_rounds, note_saved_files, wanted_of
from kbuild.sources.includes import Scanner
from kbuild.sources.reader import Reader
from kbuild.system.processes import Processes

# So many trials of each telling kernel come before any further ones of the others.
_FIRST_OF_EACH = 4


class _Run:
    def __init__(
        self, changes: Mapping[Entry, Change], manifests: Mapping[str, Manifest], search: Search, options: Options
    ) -> None:
        self._changes = changes
        self._manifests = manifests
        self._search = search
        self._options = options
        self._scanner = Scanner()
        self._toolkits = search.toolkits(options, self._scanner, {path: Links(one) for path, one in manifests.items()})
        self._toolkits.require_any()
        self._telling = Telling(changes, Fingerprinter(self._scanner))
        self._cells = Cells(changes, self._scanner)
        self._reader = Reader()
        # Reading costs too, so an entry is read only if it is telling, or once it has failed.
        documents = {path: manifest.document for path, manifest in manifests.items()}
        self.cases = {one.entry: Case(one) for one in unread(list(changes), documents, self._reader)}

    def _pool(self, entry: Entry) -> ReleaseSet:
        toolkits, only = self._toolkits, [one for one in self._search.only if one in releases.known()]
        at_hand = releases.set_of(only) if self._search.only else toolkits.with_nvcc & toolkits.within_reach
        return at_hand & entry.declared_releases

    def _read(self, entries: Sequence[Entry]) -> None:
        for read in cases_of(entries, self._manifests, self._reader):
            self.cases[read.entry].static = read.static

    def _telling_cells(self) -> Iterator[Cell]:
        kernels: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in self._telling.entries():
            kernels[entry.manifest, entry.program].append(entry)
        later = []
        for entries in kernels.values():
            self._read(entries)
            cells = self._cells.of([self.cases[one] for one in entries], {one: self._pool(one) for one in entries})
            yield from cells[:_FIRST_OF_EACH]
            later.append(cells[_FIRST_OF_EACH:])
        yield from (cell for cells in itertools.zip_longest(*later) for cell in cells if cell)

    def _try_alone(self, cell: Cell, toolkits: Toolkits, slots: threading.Semaphore) -> None:
        try:
            trial = toolkits.try_all(cell.release, {0: cell.entry})[0]
            self.cases[cell.entry].trials[cell.release] = trial
            self._options.log(f"{cell.entry.name} on CUDA {cell.release}: {trial.verdict}")
        finally:
            slots.release()

    def _try_the_telling(self) -> None:
        """They are of many releases, so each has a build of its own. One is tried however small the budget."""
        options, processes = self._options, Processes(self._options.timeout)
        quiet = Options(options.config, 1, options.timeout, options.cluster, warn=options.warn, processes=processes)
        toolkits, slots = self._toolkits.running(quiet), threading.Semaphore(jobs := options.jobs or default_jobs())
        with ThreadPoolExecutor(jobs) as pool:
            try:
                futures: list[Future[None]] = []
                for cell in self._telling_cells():
                    slots.acquire()
                    if futures and options.is_out_of_time:
                        break
                    futures.append(pool.submit(self._try_alone, cell, toolkits, slots))
                for future in futures:
                    future.result()
            finally:
                processes.cancel()
                processes.close()

    def _wanted(self, case: Case) -> set[Release]:
        pool = self._pool(case.entry)
        distinct = (release for release in self._cells.distinct[case.entry.arch] if release in pool)
        return {*wanted_of(case, self._search, self._toolkits), *[*pool][-1:], *distinct}

    def run(self) -> None:
        self._try_the_telling()
        by_cost = [self.cases[one] for one in sorted(self.cases, key=self._telling.cost)]
        in_rounds(by_cost, self._wanted, self._toolkits)
        has_started = any(case.trials for case in by_cost)
        compile_the_minimum(by_cost, self._changes, self._toolkits, has_started=has_started)
        failed = [entry for entry, case in self.cases.items() if case.where(Verdict.FAILS) and not case.static.findings]
        self._read(failed[:1] if self._options.is_out_of_time else failed)
        for case in self.cases.values():
            note_saved_files(case, self._scanner.reader)


def verify(
    changes: Mapping[Entry, Change], manifests: Mapping[str, Manifest], search: Search, options: Options
) -> list[Case]:
    if not changes:
        return []
    run = _Run(changes, manifests, search, options)
    run.run()
    return list(run.cases.values())
