"""Compiles objects, links them into libraries, and keeps each package's folder free of stale ones."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbuild.compiling import logs, outputs
from kbuild.compiling.batch import Batch
from kbuild.compiling.job import Refusal, Step, missing_dependency
from kbuild.compiling.package import link
from kbuild.compiling.package.folder import Package
from kbuild.compiling.package.link import LinkResult
from kbuild.compiling.package.provenance import Provenance
from kbuild.compiling.results import EntryProducts, Status
from kbuild.errors import KbuildError, ManifestError, ToolchainError
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.dependencies import cake_loader
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest.dispatch import out_of_range
from kbuild.project.manifest.load import ForeignFileError, load
from kbuild.project.manifest.model import Entry
from kbuild.project.manifest.search import MANIFEST_NAMES
from kbuild.system import files
from kbuild.system.limits import usable_cores
from kbuild.system.locks import locked
from kbuild.system.processes import Processes

# Objects stay in memory until they are linked, so a large selection goes in rounds.
_ENTRIES_PER_ROUND = 400
_MAX_PATHS_IN_MESSAGE = 5


class _Libraries:
    """Builds the libraries of one batch."""

    def __init__(self, batch: Batch, out: str | None) -> None:
        self._batch = batch
        self._builder = batch.builder
        if out:
            folders = outputs.package_folders(batch.entries, out)
        else:
            folders = {entry.root: entry.root for entry in batch.entries}
        self.folders = dict(sorted(folders.items()))
        self._provenance = Provenance(self._builder)
        self._resolve = Resolver(self._builder.options.config.dependencies)
        self._manifests: dict[str, dict[str, Entry]] = {}
        self._packages: dict[str, Package] = {}
        self._path_counts = Counter((entry.root, os.path.normpath(entry.library)) for entry in batch.entries)

    def _steps(self, entry: Entry) -> list[Step]:
        """Plans the steps of an entry's library. Raises Refusal if the entry cannot have one."""
        if not entry.library.endswith(".so"):
            raise Refusal(f"its path, {entry.library!r}, does not end in .so")
        outputs.inside(self.folders[entry.root], entry.library)
        if self._path_counts[entry.root, os.path.normpath(entry.library)] > 1:
            raise Refusal(f"another entry has the path {entry.library} too")
        if problem := cake_loader.unsupported_reason(entry.include_functions):
            raise Refusal(problem)
        steps = self._builder.planner.library_steps(entry)
        if dependency := missing_dependency(steps):
            raise ToolchainError(f"{entry.name}: {dependency.how_to_get}")
        return steps

    def _entries_of(self, manifest: str) -> dict[str, Entry]:
        """Returns a manifest's entries by library path. It is empty if the file is gone, or is another tool's."""
        if manifest not in self._manifests:
            self._manifests[manifest] = {}
            with contextlib.suppress(ForeignFileError):
                if os.path.isfile(manifest):
                    self._manifests[manifest] = {
                        entry.library: entry for entry in load(manifest, self._resolve).entries
                    }
        return self._manifests[manifest]

    def _is_current(self, package: Package, library: str, entry: Entry | None, steps: Sequence[Step] | None) -> bool:
        """Tells whether a library in the package is up to date. `steps` is None unless its entry is selected."""
        if (record := package.record_of(library)) is None:
            return False
        if steps is None and isinstance(owner := record.get("manifest"), str):
            # The folder may hold the libraries of a manifest that this run knows nothing of.
            try:
                entry = self._entries_of(files.joined(package.folder, owner)).get(library) or entry
            except ManifestError:
                return package.has_same_toolkit
        if entry is None:
            return "manifest" not in record and package.has_same_toolkit
        with contextlib.suppress(Refusal, ToolchainError):
            if not out_of_range(entry, self._builder.release):
                planned = steps or self._builder.planner.library_steps(entry)
                return self._provenance.is_current(package, entry, planned, record, is_selected=steps is not None)
        return False

    def _entries_in_folder(self, root: str) -> dict[str, Entry]:
        """Returns the entries of all the manifests in a folder, by their libraries."""
        manifests = {entry.manifest for entry in self._batch.entries if entry.root == root}
        manifests.update(os.path.join(root, name) for name in MANIFEST_NAMES)
        return {library: entry for path in sorted(manifests) for library, entry in self._entries_of(path).items()}

    def _refuse_to_touch_foreign_files(self) -> None:
        """Raises KbuildError if the build would replace or remove a file that kbuild did not write.

        The loader trusts every library in the folder by one record, so an unselected library is in the way too.
        """
        paths = []
        for root, package in self._packages.items():
            paths += package.foreign_files(self._entries_in_folder(root))
        if paths:
            path_list = ", ".join(map(files.display_path, paths[:_MAX_PATHS_IN_MESSAGE]))
            omitted_count = len(paths) - _MAX_PATHS_IN_MESSAGE
            more = f" and {omitted_count} more" if omitted_count > 0 else ""
            raise KbuildError(
                f"this build would replace or remove what kbuild did not make: {path_list}{more}. Nothing was changed. "
                "Build into another folder with --out, or allow it with --overwrite"
            )

    def _remove_stale(self, root: str, planned: dict[int, list[Step]]) -> None:
        """Removes a package's libraries that are not current, before the folder's record changes."""
        package = self._packages[root]
        folder_entries = self._entries_in_folder(root)
        to_build: dict[str, tuple[Entry, list[Step]]] = {}
        for index, entry_steps in planned.items():
            planned_entry = self._batch.entries[index]
            if planned_entry.root == root:
                to_build[planned_entry.library] = (planned_entry, entry_steps)
        selected = [entry for entry in self._batch.entries if entry.root == root]
        in_range = {entry.library for entry in selected if not out_of_range(entry, self._builder.release)}
        refused = in_range - to_build.keys()
        removed_count = 0  # of the libraries that were not selected
        for library in sorted({*folder_entries, *package.recorded_libraries}):
            if not library.endswith(".so"):
                continue
            entry, steps = to_build.get(library) or (folder_entries.get(library), None)
            with contextlib.suppress(Refusal):
                if library in refused:
                    package.remove(library)
                elif not self._is_current(package, library, entry, steps):
                    existed = package.remove(library)
                    if existed and library not in to_build:
                        removed_count += 1
        if removed_count:
            self._builder.options.warn(
                f"removed {removed_count} stale libraries from {files.display_path(package.folder)}; "
                "they were not selected, so they were not rebuilt"
            )
        package.save(entry.arch for entry, _ in to_build.values())

    def _compile_and_link(self, planned: dict[int, list[Step]]) -> None:
        """Compiles the planned entries, links them in parallel, and adds the libraries to their packages."""
        made = self._builder.make(planned)
        processes = Processes(self._builder.options.timeout)

        def link_entry(index: int) -> LinkResult | None:
            if made[index].failure:
                return None
            parts = list(zip(planned[index], made[index].products, strict=True))
            objects = [product.output for step, product in parts if not step.embedded]
            cubin = next((product.output for step, product in parts if step.embedded), None)
            return link.link(self._batch.entries[index], objects, cubin, self._builder.compilers, processes)

        with contextlib.closing(processes), ThreadPoolExecutor(self._builder.options.jobs or usable_cores()) as pool:
            try:
                for index, outcome in zip(planned, pool.map(link_entry, planned), strict=True):
                    self._install(index, planned[index], made[index], outcome)
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                processes.cancel()
                raise

    def _install(self, index: int, steps: list[Step], made: EntryProducts, linked: LinkResult | None) -> None:
        """Records an entry's result, and adds its library to the package. `linked` is None if a compile failed."""
        entry = self._batch.entries[index]
        package = self._packages[entry.root]
        built = self._batch.record_products(index, made, [package.path(entry.library)])
        if linked is None:
            return
        if linked.output is None:
            reason = f"linking failed: {logs.failure(linked.log).line}"
            self._batch.results[index] = built._replace(status=Status.FAILED, outputs=(), reason=reason, log=linked.log)
            return
        package.add(entry.library, linked.output, self._provenance.record(package, entry, steps, made, linked))

    def build(self, overwrite: bool) -> None:
        """Removes the stale libraries, and builds the selected ones that are then missing."""
        self._packages = {root: Package(folder, self._builder.toolkit) for root, folder in self.folders.items()}
        if not overwrite:
            self._refuse_to_touch_foreign_files()
        planned = self._batch.plan(self._steps)
        for root in self.folders:
            self._remove_stale(root, planned)
        pending = []
        for index, steps in planned.items():
            entry = self._batch.entries[index]
            package = self._packages[entry.root]
            if entry.library in package.recorded_libraries:
                engine = Engine.NVRTC if any(step.embedded for step in steps) else Engine.NVCC
                built = self._batch.record_status(index, Status.CACHED)
                self._batch.results[index] = built._replace(engine=engine, outputs=(package.path(entry.library),))
            else:
                pending.append(index)
        for start in range(0, len(pending), _ENTRIES_PER_ROUND):
            try:
                self._compile_and_link({index: planned[index] for index in pending[start : start + _ENTRIES_PER_ROUND]})
            finally:
                for package in self._packages.values():
                    package.save()


def build(batch: Batch, out: str | None, *, overwrite: bool) -> None:
    """Builds the batch's libraries while holding a lock on each package's folder."""
    libraries = _Libraries(batch, out)
    with contextlib.ExitStack() as stack:
        for folder in libraries.folders.values():
            stack.enter_context(locked(Path(folder, ".kbuild.lock")))
        try:
            libraries.build(overwrite)
        except Refusal as refusal:
            raise ToolchainError(str(refusal)) from None
