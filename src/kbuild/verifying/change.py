"""`verify --since` and `verify --budget`: the telling trials first, and the rest for as long as there is time."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kbuild.checking.assess import Judge
from kbuild.compiling.engines.local import default_jobs
from kbuild.compiling.options import Options
from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.manifest.model import Entry
from kbuild.project.ranking import ChangeRanker
from kbuild.system.processes import Processes
from kbuild.verifying.case import Case
from kbuild.verifying.cells import Cell, Cells
from kbuild.verifying.driver import Driver
from kbuild.verifying.search import wanted_of
from kbuild.verifying.toolkits import Toolkits
from kbuild.verifying.trials import Verdict

# So many trials of each telling kernel come before any further ones of the others.
_FIRST_OF_EACH = 4


class ChangePlan:
    """Proves the entries that a change affects."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._search = driver.search
        self._options = driver.options
        self._toolkits = driver.toolkits
        self._ranker = ChangeRanker(driver.changes, Fingerprinter(driver.scanner))
        self._cells = Cells(driver.changes, driver.scanner)
        # Reading costs too, so an entry is read only if it is ranked first, or once it has failed.
        judge = Judge(driver.documents, driver.reader)
        self.cases = {entry: Case(judge.assess(entry)) for entry in driver.changes}

    def _pool(self, entry: Entry) -> ReleaseSet:
        toolkits, only = self._toolkits, [one for one in self._search.only if one in releases.known()]
        at_hand = releases.set_of(only) if self._search.only else toolkits.with_nvcc & toolkits.within_reach
        return at_hand & entry.declared_releases

    def _read(self, entries: Sequence[Entry]) -> None:
        for read in self._driver.read(entries):
            self.cases[read.entry].static = read.static

    def _telling_cells(self) -> Iterator[Cell]:
        kernels: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in self._ranker.entries():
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

    def prove(self) -> list[Case]:
        self._try_the_telling()
        by_cost = [self.cases[entry] for entry in sorted(self.cases, key=self._ranker.cost)]
        self._driver.prove(by_cost, self._wanted, has_started=any(case.trials for case in by_cost))
        failed = [entry for entry, case in self.cases.items() if case.where(Verdict.FAILS) and not case.static.findings]
        self._read(failed[:1] if self._options.is_out_of_time else failed)
        return list(self.cases.values())
