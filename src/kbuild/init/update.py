"""`init --update`: brings a manifest in line with the project's sources and with its build."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kbuild.cuda import targets
from kbuild.cuda.releases import Release
from kbuild.errors import ManifestError
from kbuild.init import draft, merge, renames, settings
from kbuild.init.draft import Drafter, Kernel
from kbuild.init.floors import Bounds
from kbuild.init.merge import Difference, Merge
from kbuild.init.settings import OF_A_KERNEL, OF_THE_PROJECT, SHARED, Table
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest import native
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.globs import is_glob
from kbuild.project.manifest.load import parse
from kbuild.project.manifest.model import Entry, Manifest
from kbuild.project.manifest.rewrite import Rewriter
from kbuild.project.manifest.spans import Pointer
from kbuild.project.sources.includes import Scanner
from kbuild.system import files
from kbuild.system.privacy import project_of


def load(path: str, resolve: Resolver) -> Manifest:
    manifest = parse(Document.read(path), resolve)
    if manifest.format is not native.FORMAT:
        raise ManifestError(f"{files.shown(path)}: only a kbuild/1 manifest can be updated")
    return manifest


def usual_targets(manifest: Manifest) -> tuple[str, ...]:
    by_kernel: dict[Pointer, list[str]] = {}
    for entry in manifest.entries:
        by_kernel.setdefault(entry.at, []).append(entry.arch)
    return next((listed for listed, _ in Counter(map(tuple, by_kernel.values())).most_common(1)), ())


def oldest_supported(manifest: Manifest) -> Release | None:
    """The lowest floor, unless each kernel that has it could have no lower one for its target."""
    lowest = min((entry.floor for entry in manifest.entries if entry.floor), default=None)
    at_lowest = (entry for entry in manifest.entries if entry.floor == lowest)
    return lowest if lowest and any(targets.available(entry.arch).before(lowest) for entry in at_lowest) else None


class _Listed:
    """A kernel that the manifest has."""

    def __init__(self, entries: Sequence[Entry], top: Table, written: Table) -> None:
        self.entries = entries
        self.at = entries[0].at
        self.written = written
        self.whole = settings.in_effect(top, written)
        self.whole["sources"] = list(written["sources"])
        self.paths = [entries[0].locate(source.path) for source in entries[0].sources]
        own, shared = written.get(merge.KEY, "").split(), top.get(merge.shared_key(written), "").split()
        self.marks = [*own[:1], *shared, *own[1:]] if own else []
        self.name: str = written["name"]


class Update:
    """Make one, let it follow the sources and perhaps the build, and take its `text`."""

    def __init__(self, manifest: Manifest, drafter: Drafter) -> None:
        self.differences: dict[Difference, list[str]] = defaultdict(list)  # each with the kernels that it concerns
        self.added: list[Kernel] = []
        self.unseen: list[str] = []  # kernels that the build once compiled, and that a partial run did not get to
        self._manifest = manifest
        self._drafter = drafter
        self._root = os.path.dirname(manifest.path)
        self._written_top = {key: value for key, value in manifest.document.data.items() if key != "kernels"}
        self._top = dict(self._written_top)
        by_kernel: dict[Pointer, list[Entry]] = defaultdict(list)
        for entry in manifest.entries:
            by_kernel[entry.at].append(entry)
        written = manifest.document.data["kernels"]
        self._kernels = [_Listed(entries, self._top, written[at[1]]) for at, entries in by_kernel.items()]
        self._dropped: list[_Listed] = []
        self._marks_before = {tuple(kernel.marks) for kernel in self._kernels}
        self._is_partial = False

    def _say(self, text: str, name: str = "", *, is_change: bool = True) -> None:
        self.differences[Difference(text, is_change)] += [name] if name else []

    def _path_of(self, kernel: Kernel) -> str:
        return files.joined(self._root, kernel.table["sources"][0])

    def _drop(self, kernel: _Listed, why: str) -> None:
        own = " ".join(kernel.written.get("flags", ()))
        self._say(f"dropped {kernel.name}: {why}" + (f"; its own flags were {own}" if own else ""))
        self._kernels.remove(kernel)
        self._dropped.append(kernel)

    def _unlisted(self, found: Sequence[Kernel]) -> list[Kernel]:
        listed = {os.path.realpath(path) for kernel in self._kernels for path in kernel.paths}
        return [one for one in found if os.path.realpath(self._path_of(one)) not in listed]

    def follow_sources(self, found: Sequence[Kernel]) -> None:
        """Follows the sources that were renamed, and drops those that are gone."""
        made = set(map(self._path_of, found))
        gone = {
            (kernel, source): path
            for kernel in self._kernels
            for source, path in zip(kernel.entries[0].sources, kernel.paths, strict=True)
            if not (os.path.lexists(path) or path in made or kernel.entries[0].is_yet_to_be_generated(source.path))
        }
        old = [path for path in dict.fromkeys(gone.values()) if not is_glob(os.path.basename(path))]
        new = list(dict.fromkeys(map(self._path_of, self._unlisted(found))))
        renamed = renames.among(old, new, project_of(self._manifest.path))
        for (kernel, source), path in gone.items():
            sources, written = kernel.whole["sources"], kernel.written["sources"][source.at[-1]]
            if path in renamed:
                sources[sources.index(written)] = self._drafter.near(renamed[path])
                kernel.paths[kernel.paths.index(path)] = renamed[path]
                self._say(f"{source.path} was renamed to {self._drafter.near(renamed[path])}", kernel.name)
                continue
            kernel.whole["sources"] = [one for one in sources if one != written]
            kernel.paths.remove(path)
            if kernel.paths:
                self._say(f"dropped {source.path}, which is gone", kernel.name)
            else:
                self._drop(kernel, f"{source.path} is gone")

    def _add(self, kernels: Sequence[Kernel]) -> None:
        taken = {kernel.name for kernel in self._kernels}
        named = []
        for kernel in kernels:
            taken.add(name := draft.unused_name(kernel.table["sources"][0], taken))
            named.append(kernel._replace(table={**kernel.table, "name": name}))
        self.added += self._drafter.with_bounds(named, self._top.get("flags_if", ()))
        for kernel in self.added:
            self._say(f"added {kernel.table['sources'][0]}, for {', '.join(kernel.table['targets'])}")
        if self.added:
            self._say("to keep a source out, list it under `exclude` in [tool.kbuild]", is_change=False)

    def add_loose(self, found: Sequence[Kernel], *, only_beside_others: bool) -> None:
        """Adds the sources that no kernel lists or includes, with the top level's settings."""
        scanner, used = Scanner(), set[str]()
        for kernel in self._kernels:
            folders = [files.joined(self._root, folder) for folder in kernel.whole["include_dirs"]]
            used.update(map(os.path.realpath, scanner.closure(kernel.paths, folders).files))
        homes = {os.path.dirname(path) for kernel in self._kernels for path in kernel.paths}
        new = []
        for one in found:
            if os.path.realpath(path := self._path_of(one)) in used:
                continue
            if only_beside_others and not any(files.is_within(path, home) for home in homes):
                advice = "name it, or give the build's command"
                self._say(f"left out {files.shown(path)}, which lies apart from the others; {advice}", is_change=False)
            else:
                own = draft.without_empty(settings.own_part(self._top, one.table))
                new.append(Kernel(settings.in_effect(self._top, own)))
        self._add(new)

    def _pairs(self, found: Sequence[Kernel]) -> Iterator[tuple[_Listed, Kernel]]:
        """Where a source is compiled in several ways, each goes to the kernel that is most like it."""
        by_path = defaultdict(list)
        for kernel in self._kernels:
            for path in kernel.paths:
                by_path[os.path.realpath(path)].append(kernel)
        offers = []
        for index, one in enumerate(found):
            for kernel in by_path[path := os.path.realpath(self._path_of(one))]:
                unlike = set(one.marks[1:]) ^ set((kernel.marks or merge.marks_of_kernel(kernel.whole))[1:])
                offers.append((len(unlike), kernel.at, index, path, kernel))
        paired, taken = set(), set()
        for _, at, index, path, kernel in sorted(offers, key=lambda offer: offer[:3]):
            if index not in paired and (at, path) not in taken:
                paired.add(index)
                taken.add((at, path))
                yield kernel, found[index]

    def _merged(self, table: Table, theirs: Table, keys: Sequence[str], base: Sequence[str], name: str) -> None:
        for key in keys:
            is_partial = self._is_partial and key in ("linked_into", *OF_THE_PROJECT)
            merged = Merge(key, table.get(key, []), theirs[key], base, is_partial=is_partial)
            table[key] = merged.value
            for difference in merged.differences():
                self._say(difference.text, name, is_change=difference.is_change)

    def _merge_kernel(self, kernel: _Listed, built: Sequence[Kernel], keys: Sequence[str]) -> None:
        first = built[0]
        if any(one.marks[1:] != first.marks[1:] or one.table["host"] != first.table["host"] for one in built):
            self._say("left as it is: the build compiles its sources in different ways", kernel.name, is_change=False)
            return
        if first.table["host"] != kernel.whole.get("host", False):
            kernel.whole["host"] = first.table["host"]
            self._say(f"{'the host compiler' if first.table['host'] else 'nvcc'} builds it now", kernel.name)
        self._merged(kernel.whole, first.table, keys, kernel.marks, kernel.name)
        if not kernel.whole["targets"]:
            kernel.whole["targets"] = first.table["targets"]
        unknown = [mark for mark in merge.marks(kernel.whole, set(OF_A_KERNEL) - set(keys)) if mark in kernel.marks]
        kernel.marks = [*first.marks, *(mark for mark in unknown if mark not in first.marks)]

    def _bound_new_targets(self, readable: Mapping[_Listed, Mapping[str, Any]]) -> None:
        """A floor that is declared is the maintainer's promise, and stays. `check` says if it no longer holds."""
        changed = [kernel for kernel in readable if kernel.whole["targets"] != kernel.written["targets"]]
        had = {kernel: {entry.arch: entry for entry in kernel.entries} for kernel in changed}
        fresh = {kernel: [arch for arch in kernel.whole["targets"] if arch not in had[kernel]] for kernel in changed}
        asked = [kernel for kernel in changed if fresh[kernel]]
        tables = [{**kernel.whole, **readable[kernel], "targets": fresh[kernel]} for kernel in asked]
        computed = dict(zip(asked, self._drafter.floors.of(tables, self._top.get("flags_if", ())), strict=True))
        for kernel in changed:
            new = computed.get(kernel, Bounds({}, {}, []))
            kept = [entry for arch, entry in had[kernel].items() if arch in kernel.whole["targets"]]
            floors = {entry.arch: entry.min_cuda.text for entry in kept if entry.min_cuda} | new.floors
            ceilings = {entry.arch: entry.max_cuda.text for entry in kept if entry.max_cuda} | new.ceilings
            kernel.whole |= {"targets": list(floors), **Bounds(floors, ceilings, []).keys()}
            for reason in new.reasons:
                self._say(reason, kernel.name)
            if not floors:
                self._drop(kernel, "it builds for none of its targets")

    def _pass_over(self, kernel: _Listed, twins: set[tuple[str, ...]]) -> None:
        """For a kernel that the build did not compile. `twins` are the marks of those that it did."""
        if not kernel.marks or tuple(kernel.marks) in twins:
            self._say("kept, though the build does not compile it so", kernel.name, is_change=False)
        elif self._is_partial:
            self.unseen.append(kernel.name)
        else:
            self._drop(kernel, "the build no longer compiles it")

    def follow_build(self, found: Sequence[Kernel], of_project: Table, *, is_partial: bool) -> None:
        """Takes over the build's settings, and its sources. With `is_partial`, it may have more than were seen."""
        self._is_partial = is_partial
        # A compile_commands.json does not say what is linked, and that is no reason to forget it.
        is_blind = bool(self._top.get("links")) and not of_project["links"]
        keys = [key for key in OF_A_KERNEL if not (is_blind and key == "linked_into")]
        built: dict[_Listed, list[Kernel]] = defaultdict(list)
        for kernel, one in self._pairs(found):
            built[kernel].append(one)
        twins = {tuple(kernel.marks) for kernel in built}
        for kernel in list(self._kernels):
            if kernel in built:
                self._merge_kernel(kernel, built[kernel], keys)
            else:
                self._pass_over(kernel, twins)
        self._bound_new_targets({kernel: ones[0].readable for kernel, ones in built.items()})
        base = self._top.get(merge.KEY, "").split()
        paired = {id(one) for ones in built.values() for one in ones}
        self._add([self._with_common_edits(one) for one in found if id(one) not in paired])
        self._merged(self._top, of_project, OF_THE_PROJECT[: 1 if is_blind else None], base, "")
        still_there = [mark for mark in merge.marks(self._top, OF_THE_PROJECT) if mark in base]
        self._arrange(list(dict.fromkeys([*merge.marks(of_project, OF_THE_PROJECT), *still_there])))

    def _with_common_edits(self, new: Kernel) -> Kernel:
        """What was added to the top level by hand is meant for every kernel."""
        if not (built := {mark for marks in self._marks_before for mark in marks}):
            return new
        table, given = dict(new.table), settings.in_effect(self._top, {"host": new.table["host"]})
        for key in ("depends", "include_dirs", "flags"):
            table[key] = Merge(key, merge.unrecorded(key, given[key], built), table[key], ()).value
        return new._replace(table=table)

    def _arrange(self, of_project: Sequence[str]) -> None:
        """Moves what is no longer common to the kernels that keep it, and what all have gained to the top."""
        wholes = [*(kernel.whole for kernel in self._kernels), *(kernel.table for kernel in self.added)]
        common = settings.in_common(wholes, settings.own_items(kernel.written for kernel in self._kernels))
        if any(difference.is_change for difference in self.differences):
            self._top |= common
        marks = [*(kernel.marks for kernel in self._kernels), *(kernel.marks for kernel in self.added)]
        of_top, own = merge.divided(of_project, list(zip(map(merge.shared_key, wholes), marks, strict=True)))
        self._top |= of_top
        for whole, recorded in zip(wholes, own, strict=True):
            whole[merge.KEY] = recorded

    @staticmethod
    def _is_same(key: str, old: Any, new: Any) -> bool:
        if key in SHARED or key == "targets":
            return [item.text for item in settings.items(key, old or ())] == [i.text for i in settings.items(key, new)]
        if key.endswith(merge.KEY):
            return sorted((old or "").split()) == sorted(new.split())
        return bool((old or None) == (new or None))

    @property
    def text(self) -> str:
        document = self._manifest.document
        rewriter = Rewriter(document)
        tables = [(kernel.at, kernel.written, settings.own_part(self._top, kernel.whole)) for kernel in self._kernels]
        for at, old, new in [((), self._written_top, self._top), *tables]:
            for key, value in new.items():
                if not self._is_same(key, old.get(key), value):
                    rewriter.set(at, key, value)
        text = rewriter.text
        if self.added:
            rewriter = Rewriter(Document(document.path, document.encode(text)))
            own = [(draft.without_empty(settings.own_part(self._top, one.table)), one.reasons) for one in self.added]
            rewriter.add_kernels([(table, draft.spelled_kernel(table, reasons)) for table, reasons in own])
            text = rewriter.text
        if self._dropped:
            rewriter = Rewriter(Document(document.path, document.encode(text)))
            rewriter.remove_kernels([int(kernel.at[1]) for kernel in self._dropped])
            text = rewriter.text
        return text
