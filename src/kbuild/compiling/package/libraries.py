"""`--emit so`: compiles objects, links them, and keeps each package's folder free of stale libraries."""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kbuild.compiling import logs, outputs
from kbuild.compiling.batch import Batch
from kbuild.compiling.engines.local import default_jobs
from kbuild.compiling.job import Refusal, Step
from kbuild.compiling.package import link
from kbuild.compiling.package.folder import Package
from kbuild.compiling.package.link import Linked
from kbuild.compiling.package.provenance import Provenance
from kbuild.compiling.results import Made, Status
from kbuild.errors import KbuildError, ManifestError, ToolchainError
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.dependencies import cake_loader
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest.dispatch import out_of_range
from kbuild.project.manifest.load import ForeignFileError, load
from kbuild.project.manifest.model import Entry
from kbuild.project.manifest.search import MANIFEST_NAMES
from kbuild.system import files
from kbuild.system.locks import locked
from kbuild.system.processes import Processes

# Objects stay in memory until they are linked, so a large selection goes in rounds.
_ENTRIES_PER_ROUND = 400
_MOST_NAMED = 5


class _Libraries:
    def __init__(self, batch: Batch, out: str | None) -> None:
        self._batch = batch
        self._builder = batch.builder
        folders = outputs.package_folders(batch.entries, out) if out else {e.root: e.root for e in batch.entries}
        self.folders = dict(sorted(folders.items()))
        self._provenance = Provenance(self._builder)
        self._resolve = Resolver(self._builder.options.config.dependencies)
        self._manifests: dict[str, dict[str, Entry]] = {}
        self._packages: dict[str, Package] = {}
        self._paths = Counter((entry.root, os.path.normpath(entry.library)) for entry in batch.entries)

    def _steps(self, entry: Entry) -> list[Step]:
        if not entry.library.endswith(".so"):
            raise Refusal(f"its path, {entry.library!r}, does not end in .so")
        outputs.inside(self.folders[entry.root], entry.library)
        if self._paths[entry.root, os.path.normpath(entry.library)] > 1:
            raise Refusal(f"another entry has the path {entry.library} too")
        if objection := cake_loader.objection_to(entry.include_functions):
            raise Refusal(objection)
        steps = self._builder.planner.library_steps(entry)
        for dependency in (one for step in steps for one in step.job.dependencies if not one.include_dirs):
            raise ToolchainError(f"{entry.name}: {dependency.how_to_get}")
        return steps

    def _entries_of(self, manifest: str) -> dict[str, Entry]:
        """By their libraries; none if the manifest is gone, or is not ours."""
        if manifest not in self._manifests:
            self._manifests[manifest] = {}
            with contextlib.suppress(ForeignFileError):
                if os.path.isfile(manifest):
                    self._manifests[manifest] = {
                        entry.library: entry for entry in load(manifest, self._resolve).entries
                    }
        return self._manifests[manifest]

    def _is_current(self, package: Package, library: str, entry: Entry | None, steps: Sequence[Step] | None) -> bool:
        """`steps` are given for an entry that is selected."""
        if (record := package.record_of(library)) is None:
            return False
        if steps is None and isinstance(owner := record.get("manifest"), str):
            # The folder may hold the libraries of a manifest that this run knows nothing of.
            try:
                entry = self._entries_of(files.joined(package.folder, owner)).get(library) or entry
            except ManifestError:
                return package.is_of_this_toolkit
        if entry is None:
            return "manifest" not in record and package.is_of_this_toolkit
        with contextlib.suppress(Refusal, ToolchainError):
            if not out_of_range(entry, self._builder.release):
                planned = steps or self._builder.planner.library_steps(entry)
                return self._provenance.holds(package, entry, planned, record, is_selected=steps is not None)
        return False

    def _known(self, root: str) -> dict[str, Entry]:
        """Returns the entries of all the manifests in a folder, by their libraries."""
        manifests = {entry.manifest for entry in self._batch.entries if entry.root == root}
        manifests.update(os.path.join(root, name) for name in MANIFEST_NAMES)
        return {library: entry for path in sorted(manifests) for library, entry in self._entries_of(path).items()}

    def _refuse_to_touch_foreign_files(self) -> None:
        """The loader trusts every library in the folder by one record, so an unselected one is in the way too."""
        foreign = [path for root, package in self._packages.items() for path in package.foreign(self._known(root))]
        if foreign:
            named = ", ".join(map(files.shown, foreign[:_MOST_NAMED]))
            more = f" and {len(foreign) - _MOST_NAMED} more" if len(foreign) > _MOST_NAMED else ""
            raise KbuildError(
                f"this build would replace or remove what kbuild did not make: {named}{more}. Nothing was changed. "
                "Build into another folder with --out, or allow it with --overwrite"
            )

    def _sweep(self, root: str, chosen: dict[str, tuple[Entry, list[Step]]]) -> None:
        """Remove every library that is not current, before the folder's record changes."""
        package, known = self._packages[root], self._known(root)
        selected = [entry for entry in self._batch.entries if entry.root == root]
        refused = {
            entry.library for entry in selected if not out_of_range(entry, self._builder.release)
        } - chosen.keys()
        removed = 0
        for library in sorted({*known, *package.recorded}):
            entry, steps = chosen.get(library) or (known.get(library), None)
            with contextlib.suppress(Refusal):
                if library.endswith(".so") and (
                    library in refused or not self._is_current(package, library, entry, steps)
                ):
                    removed += package.remove(library) and library not in chosen and library not in refused
        if removed:
            self._builder.options.warn(
                f"removed {removed} stale libraries from {files.shown(package.folder)}; "
                "they were not selected, so they were not rebuilt"
            )
        package.save(entry.arch for entry, _ in chosen.values())

    def _link(self, planned: dict[int, list[Step]]) -> None:
        made = self._builder.make(planned)
        processes = Processes(self._builder.options.timeout)

        def linked(index: int) -> Linked | None:
            if made[index].failure:
                return None
            parts = list(zip(planned[index], made[index].products, strict=True))
            objects = [product.output for step, product in parts if not step.embedded]
            cubin = next((product.output for step, product in parts if step.embedded), None)
            return link.link(self._batch.entries[index], objects, cubin, self._builder.compilers, processes)

        with contextlib.closing(processes), ThreadPoolExecutor(self._builder.options.jobs or default_jobs()) as pool:
            try:
                for index, outcome in zip(planned, pool.map(linked, planned), strict=True):
                    self._install(index, planned[index], made[index], outcome)
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                processes.cancel()
                raise

    def _install(self, index: int, steps: list[Step], made: Made, linked: Linked | None) -> None:
        entry = self._batch.entries[index]
        package = self._packages[entry.root]
        built = self._batch.conclude(index, made, [package.path(entry.library)])
        if linked is None:
            return
        if linked.output is None:
            reason = f"linking failed: {logs.failure(linked.log).line}"
            self._batch.results[index] = built._replace(status=Status.FAILED, outputs=(), reason=reason, log=linked.log)
            return
        package.add(entry.library, linked.output, self._provenance.record(package, entry, steps, made, linked))

    def build(self, overwrite: bool) -> None:
        self._packages = {root: Package(folder, self._builder.toolkit) for root, folder in self.folders.items()}
        if not overwrite:
            self._refuse_to_touch_foreign_files()
        entries, planned = self._batch.entries, self._batch.plan(self._steps)
        for root in self.folders:
            self._sweep(
                root,
                {entries[i].library: (entries[i], steps) for i, steps in planned.items() if entries[i].root == root},
            )
        pending = []
        for index in planned:
            package = self._packages[entries[index].root]
            if entries[index].library in package.recorded:
                engine = Engine.NVRTC if any(step.embedded for step in planned[index]) else Engine.NVCC
                self._batch.results[index] = self._batch.settle(index, Status.CACHED)._replace(
                    engine=engine, outputs=(package.path(entries[index].library),)
                )
            else:
                pending.append(index)
        for start in range(0, len(pending), _ENTRIES_PER_ROUND):
            try:
                self._link({index: planned[index] for index in pending[start : start + _ENTRIES_PER_ROUND]})
            finally:
                for package in self._packages.values():
                    package.save()


def build(batch: Batch, out: str | None, *, overwrite: bool) -> None:
    libraries = _Libraries(batch, out)
    with contextlib.ExitStack() as stack:
        for folder in libraries.folders.values():
            stack.enter_context(locked(Path(folder, ".kbuild.lock")))
        try:
            libraries.build(overwrite)
        except Refusal as refusal:
            raise ToolchainError(str(refusal)) from None
