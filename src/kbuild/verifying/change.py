"""Plans `verify --since` and `verify --budget`: the likeliest trials to fail run first, the rest if time allows."""

from __future__ import annotations

import itertools
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from kbuild.checking.assess import Assessor
from kbuild.compiling.options import Options
from kbuild.cuda import releases
from kbuild.cuda.releases import Release, ReleaseSet
from kbuild.project.lock.fingerprint import Fingerprinter
from kbuild.project.manifest.model import Entry
from kbuild.project.ranking import ChangeRanker
from kbuild.system.limits import usable_cores
from kbuild.system.processes import Processes
from kbuild.verifying.case import Case
from kbuild.verifying.cells import Cell, CellRanker
from kbuild.verifying.driver import Driver
from kbuild.verifying.search import releases_to_try
from kbuild.verifying.toolkits import Toolkits
from kbuild.verifying.trials import Verdict

# Each ranked kernel gets this many trials before any kernel gets more.
_FIRST_TRIALS_PER_KERNEL = 4


class ChangePlan:
    """Proves the entries that a change affects."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._search = driver.search
        self._options = driver.options
        self._toolkits = driver.toolkits
        self._entry_ranker = ChangeRanker(driver.changes, Fingerprinter(driver.scanner))
        self._cell_ranker = CellRanker(driver.changes, driver.scanner)
        # The analysis takes time too, so an entry is analysed only if the ranker picks it, or after it has failed.
        assessor = Assessor(driver.documents, driver.reader)
        self._cases = {entry: Case(assessor.assess(entry)) for entry in driver.changes}

    def _pool(self, entry: Entry) -> ReleaseSet:
        """Returns the releases that the entry can be tried on."""
        if self._search.only:
            at_hand = releases.set_of(release for release in self._search.only if release in releases.known())
        else:
            at_hand = self._toolkits.with_nvcc & self._toolkits.within_reach
        return at_hand & entry.declared_releases

    def _analyse(self, entries: Sequence[Entry]) -> None:
        for analysed_case in self._driver.analyse(entries):
            self._cases[analysed_case.entry].assessment = analysed_case.assessment

    def _priority_cells(self) -> Iterator[Cell]:
        """Yields the first few cells of each ranked kernel, and then the kernels' other cells in turns."""
        kernels: dict[tuple[str, str], list[Entry]] = defaultdict(list)
        for entry in self._entry_ranker.entries():
            kernels[entry.manifest, entry.program].append(entry)
        deferred_cells = []
        for entries in kernels.values():
            self._analyse(entries)
            cases = [self._cases[entry] for entry in entries]
            cells = self._cell_ranker.rank(cases, {entry: self._pool(entry) for entry in entries})
            yield from cells[:_FIRST_TRIALS_PER_KERNEL]
            deferred_cells.append(cells[_FIRST_TRIALS_PER_KERNEL:])
        for turn in itertools.zip_longest(*deferred_cells):
            yield from (cell for cell in turn if cell)

    def _try_cell(self, cell: Cell, toolkits: Toolkits, slots: threading.Semaphore) -> None:
        try:
            trial = toolkits.try_all(cell.release, {0: cell.entry})[0]
            self._cases[cell.entry].trials[cell.release] = trial
            self._options.log(f"{cell.entry.name} on CUDA {cell.release}: {trial.verdict}")
        finally:
            slots.release()

    def _try_priority_cells(self) -> None:
        """Tries the priority cells in parallel until the budget runs out, and always at least one of them.

        The cells are of many releases, so each has a build of its own.
        """
        options = self._options
        processes = Processes(options.timeout)
        cell_options = Options(
            options.config, 1, options.timeout, options.cluster, warn=options.warn, processes=processes
        )
        toolkits = self._toolkits.with_options(cell_options)
        jobs = options.jobs or usable_cores()
        slots = threading.Semaphore(jobs)
        with ThreadPoolExecutor(jobs) as executor:
            try:
                futures: list[Future[None]] = []
                for cell in self._priority_cells():
                    slots.acquire()
                    if futures and options.is_out_of_time:
                        break
                    futures.append(executor.submit(self._try_cell, cell, toolkits, slots))
                for future in futures:
                    future.result()
            finally:
                processes.cancel()
                processes.close()

    def _releases_to_try(self, case: Case) -> set[Release]:
        """Returns the usual releases, the newest of the pool, and those that see the changed lines in a new way."""
        pool = self._pool(case.entry)
        wanted = set(releases_to_try(case, self._search, self._toolkits))
        if pool:
            wanted.add(pool.newest)
        with_new_view = self._cell_ranker.releases_with_new_view[case.entry.arch]
        wanted.update(release for release in with_new_view if release in pool)
        return wanted

    def prove(self) -> list[Case]:
        """Tries the priority cells, and then every affected entry, the cheapest first. Returns all the cases."""
        self._try_priority_cells()
        cases_by_cost = [self._cases[entry] for entry in sorted(self._cases, key=self._entry_ranker.cost)]
        has_started = any(case.trials for case in cases_by_cost)
        self._driver.prove(cases_by_cost, self._releases_to_try, has_started=has_started)
        unexplained_failures = [
            entry
            for entry, case in self._cases.items()
            if case.releases_with(Verdict.FAILS) and not case.assessment.findings
        ]
        self._analyse(unexplained_failures[:1] if self._options.is_out_of_time else unexplained_failures)
        return list(self._cases.values())
