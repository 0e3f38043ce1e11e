"""`--emit so`: compiles objects, links them, and keeps each package's folder free of stale libraries."""

from __future__ import annotations

import contextlib
import json
import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbuild import files
from kbuild.compiler import link, outputs
from kbuild.compiler.aot import Package
from kbuild.compiler.engines import default_jobs
from kbuild.compiler.job import Job, Outcome
from kbuild.compiler.kit import tvm_ffi_includes
from kbuild.compiler.plan import Refusal, Step
from kbuild.compiler.process import Processes
from kbuild.compiler.results import first_error
from kbuild.compiler.session import Product
from kbuild.errors import ToolchainError
from kbuild.manifest.dispatch import out_of_range
from kbuild.manifest.load import ForeignFileError, load
from kbuild.manifest.model import Entry
from kbuild.manifest.selection import MANIFEST_NAMES

if TYPE_CHECKING:
    from kbuild.compiler.build import Build

# Objects stay in memory until they are linked, so a large selection goes in rounds.
_ENTRIES_PER_ROUND = 400
_TVM_FFI_FOLDERS = ("tvm_ffi.libinfo.find_include_path()", "tvm_ffi.libinfo.find_dlpack_include_path()")


def _neighbours(root: str, manifests: set[str]) -> list[Entry]:
    """The entries of every manifest that shares this folder of libraries."""
    entries: list[Entry] = []
    for path in sorted(manifests | set(filter(os.path.isfile, (os.path.join(root, name) for name in MANIFEST_NAMES)))):
        with contextlib.suppress(ForeignFileError):
            entries += load(path).entries
    return entries


class _Libraries:
    def __init__(self, build: Build) -> None:
        self._build = build
        self._session = build.session
        out = build.request.out
        folders = outputs.package_folders(build.entries, out) if out else {e.root: e.root for e in build.entries}
        self.folders = dict(sorted(folders.items()))
        self._packages: dict[str, Package] = {}
        self._paths = Counter((entry.root, os.path.normpath(entry.library)) for entry in build.entries)

    def _steps(self, entry: Entry) -> list[Step]:
        if not entry.library.endswith(".so"):
            raise Refusal(f"its path, {entry.library!r}, does not end in .so")
        outputs.inside(self.folders[entry.root], entry.library)
        if self._paths[entry.root, os.path.normpath(entry.library)] > 1:
            raise Refusal(f"another entry has the path {entry.library} too")
        if unknown := [name for name in entry.tvm_ffi_includes if name not in _TVM_FFI_FOLDERS]:
            raise Refusal(f"requires.tvm_ffi names {unknown[0]!r}; kbuild knows {' and '.join(_TVM_FFI_FOLDERS)}")
        steps = self._build.planner.library_steps(entry)
        if any(step.job.tvm_ffi for step in steps) and not tvm_ffi_includes():
            raise ToolchainError(f"{entry.name} needs tvm-ffi's headers; run `pip install apache-tvm-ffi`")
        return steps

    def _recipe(self, entry: Entry, steps: Sequence[Step]) -> str:
        words = link.link_flags(entry, self._session.kit)
        keys = [self._session.inputs.describe(job).key for step in steps for job in (step.job, step.fallback) if job]
        return files.digest(
            json.dumps([entry.program, entry.link_flags, words, link.linked_files(entry, words), keys]).encode()
        )

    def _is_current(self, entry: Entry, steps: Sequence[Step] | None = None) -> bool:
        session = self._session
        with contextlib.suppress(Refusal, ToolchainError):
            record = self._packages[entry.root].record_of(entry.library)
            if record is None or out_of_range(entry, self._build.release):
                return False
            if record["recipe"] != self._recipe(entry, steps or self._steps(entry)):
                return False
            unchanged = (
                session.inputs.scanner.digest(os.path.join(entry.root, name)) == digest
                for name, digest in record["inputs"].items()
            )
            return all(unchanged) and all(
                not session.inputs.changed_header(listing)
                for listing in map(session.store.system, record["systems"])
                if listing
            )
        return False

    def _sweep(self, root: str, chosen: dict[str, tuple[Entry, list[Step]]]) -> None:
        """Remove every library that is not current, before the folder's record changes."""
        package = self._packages[root] = Package(self.folders[root], self._session.kit.toolkit)
        known = {
            entry.library: entry
            for entry in _neighbours(root, {e.manifest for e in self._build.entries if e.root == root})
        }
        removed = 0
        for library in sorted({*known, *package.recorded}):
            entry, steps = chosen.get(library) or (known.get(library), None)
            if library.endswith(".so") and not (entry and self._is_current(entry, steps)):
                with contextlib.suppress(Refusal):
                    removed += package.remove(library) and library not in chosen
        if removed:
            self._session.options.warn(
                f"removed {removed} stale libraries from {files.shown(package.folder)}; "
                "they were not selected, so they were not rebuilt"
            )
        package.save(entry.arch for entry, _ in chosen.values())

    def _compile(self, planned: dict[int, list[Step]]) -> dict[int, list[tuple[Job, Product]]]:
        products: dict[Job, Product] = {}
        steps = [step for listed in planned.values() for step in listed]
        self._session.run([step.job for step in steps], products.__setitem__)
        retries = {step: step.fallback for step in steps if step.fallback and products[step.job].output is None}
        self._session.run(list(retries.values()), products.__setitem__)
        return {
            index: [(job := retries.get(step, step.job), products[job]) for step in listed]
            for index, listed in planned.items()
        }

    def _link(self, planned: dict[int, list[Step]]) -> None:
        made = self._compile(planned)
        processes = Processes(self._session.options.timeout)
        links: dict[int, Future[Outcome]] = {}
        with ThreadPoolExecutor(self._session.options.jobs or default_jobs()) as pool:
            try:
                for index, steps in planned.items():
                    parts = [
                        (step.embedded, product.output) for step, (_, product) in zip(steps, made[index], strict=True)
                    ]
                    if all(output for _, output in parts):
                        objects = [output for embedded, output in parts if output and not embedded]
                        cubin = next((output for embedded, output in parts if embedded), None)
                        links[index] = pool.submit(
                            link.link, self._build.entries[index], objects, cubin, self._session.kit, processes
                        )
                for index, steps in planned.items():
                    self._install(index, steps, made[index], links.pop(index).result() if index in links else None)
            except BaseException:
                pool.shutdown(wait=False, cancel_futures=True)
                processes.cancel()
                raise

    def _install(self, index: int, steps: list[Step], made: list[tuple[Job, Product]], linked: Outcome | None) -> None:
        entry = self._build.entries[index]
        package = self._packages[entry.root]
        built = self._build.conclude(index, made, [package.path(entry.library)])
        if linked and linked.output is None:
            self._build.results[index] = built._replace(
                status="failed", outputs=(), reason=f"linking failed: {first_error(linked.log)}", log=linked.log
            )
        elif linked and linked.output:
            records = [product.record for _, product in made if product.record]
            is_exact = len(records) == len(made) and all(
                p.description == self._session.inputs.describe(job) for job, p in made
            )
            record: dict[str, Any] = {
                "arch": entry.arch,
                "recipe": self._recipe(entry, steps) if is_exact else "",
                "inputs": {name: digest for one in records for name, digest in one.inputs.items()},
                "systems": sorted({one.system for one in records}),
            }
            package.add(entry.library, linked.output, record)

    def build(self) -> None:
        entries, planned = self._build.entries, self._build.plan(self._steps)
        for root in self.folders:
            self._sweep(
                root,
                {entries[i].library: (entries[i], steps) for i, steps in planned.items() if entries[i].root == root},
            )
        pending = []
        for index in planned:
            package = self._packages[entries[index].root]
            if entries[index].library in package.recorded:
                self._build.settle(index, "cached")
                engine = "nvrtc" if any(step.embedded for step in planned[index]) else "nvcc"
                self._build.results[index] = self._build.results[index]._replace(
                    engine=engine, outputs=(package.path(entries[index].library),)
                )
            else:
                pending.append(index)
        try:
            for start in range(0, len(pending), _ENTRIES_PER_ROUND):
                self._link({index: planned[index] for index in pending[start : start + _ENTRIES_PER_ROUND]})
        finally:
            for package in self._packages.values():
                package.save()


def build(running: Build) -> None:
    libraries = _Libraries(running)
    with contextlib.ExitStack() as stack:
        for folder in libraries.folders.values():
            stack.enter_context(files.locked(Path(folder, ".kbuild.lock")))
        try:
            libraries.build()
        except Refusal as refusal:
            raise ToolchainError(str(refusal)) from None
