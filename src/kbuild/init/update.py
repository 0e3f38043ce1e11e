"""Brings a manifest in line with the project's sources and with its build, for `init --update`."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from kbuild.cuda import targets
from kbuild.cuda.releases import Release
from kbuild.errors import ManifestError
from kbuild.init import draft, merge, renames, settings
from kbuild.init.draft import Drafter, DraftKernel
from kbuild.init.floors import Bounds
from kbuild.init.merge import Difference, Merge
from kbuild.init.settings import INHERITED_KEYS, KERNEL_KEYS, PROJECT_KEYS, Table
from kbuild.project.dependencies.known import Resolver
from kbuild.project.manifest import native
from kbuild.project.manifest.document import Document
from kbuild.project.manifest.globs import is_glob
from kbuild.project.manifest.load import parse
from kbuild.project.manifest.model import Entry, Manifest, Source
from kbuild.project.manifest.rewrite import Rewriter
from kbuild.project.manifest.spans import Pointer
from kbuild.project.sources.includes import Scanner
from kbuild.system import files
from kbuild.system.privacy import project_of


def load(path: str, resolve: Resolver) -> Manifest:
    """Loads the manifest to update, which must be a `kbuild/1` one."""
    manifest = parse(Document.read(path), resolve)
    if manifest.format is not native.FORMAT:
        raise ManifestError(f"{files.display_path(path)}: only a kbuild/1 manifest can be updated")
    return manifest


def _entries_by_kernel(manifest: Manifest) -> dict[Pointer, list[Entry]]:
    by_kernel: dict[Pointer, list[Entry]] = defaultdict(list)
    for entry in manifest.entries:
        by_kernel[entry.at].append(entry)
    return by_kernel


def declared_build_folder(manifest: Manifest | None) -> str | None:
    """Returns the build folder as the manifest spells it, whatever folder the user has named."""
    return next(iter(manifest.document.data.get("generated", ())), None) if manifest else None


def most_common_targets(manifest: Manifest) -> tuple[str, ...]:
    """Returns the list of targets that most of the manifest's kernels have."""
    counts = Counter(tuple(entry.arch for entry in entries) for entries in _entries_by_kernel(manifest).values())
    return counts.most_common(1)[0][0] if counts else ()


def oldest_supported(manifest: Manifest) -> Release | None:
    """Returns the manifest's lowest floor, or None if that is only the first release with those entries' targets."""
    lowest = min((entry.floor for entry in manifest.entries if entry.floor), default=None)
    if lowest is None:
        return None
    lowest_entries = (entry for entry in manifest.entries if entry.floor == lowest)
    could_be_lower = any(targets.available(entry.arch).before(lowest) for entry in lowest_entries)
    return lowest if could_be_lower else None


def _is_same_value(key: str, old: Any, new: Any) -> bool:
    """Tells whether two values of a key differ at most in their spelling, so that the text can stay."""
    if key in INHERITED_KEYS or key == "targets":
        old_texts = [item.text for item in settings.to_items(key, old)]
        new_texts = [item.text for item in settings.to_items(key, new)]
        return old_texts == new_texts
    if key.endswith(merge.KEY):
        return sorted(old.split()) == sorted(new.split())
    return bool(old == new)


class _ExistingKernel:
    """Tracks a kernel that the manifest already has, while it is updated."""

    def __init__(self, entries: Sequence[Entry], top: Table, written: Table) -> None:
        self.entries = entries
        self.at = entries[0].at
        self.name: str = written["name"]
        self.written = written  # its table in the file, which is never changed
        self.effective = settings.with_inherited(top, written)  # the update edits this
        self.effective["sources"] = list(written["sources"])
        self.old_targets = self.effective["targets"]
        self.paths = [entries[0].locate(source.path) for source in entries[0].sources]
        self.marks: list[str] = []  # none if it was written by hand
        if kernel_marks := written.get(merge.KEY, "").split():
            shared_marks = top.get(merge.shared_key(written), "").split()
            self.marks = [kernel_marks[0], *shared_marks, *kernel_marks[1:]]


class Update:
    """Plans the changes to one manifest.

    Call `follow_sources`, then `follow_build` or `add_loose`, and read `text`. Their `drafts` are the kernels that
    `init` would write for the project if it had no manifest.
    """

    def __init__(self, manifest: Manifest, drafter: Drafter) -> None:
        self.differences: dict[Difference, list[str]] = defaultdict(list)  # each with the kernels that it concerns
        self.added: list[DraftKernel] = []
        self.unseen: list[str] = []  # kernels that the build once compiled, and that a partial run did not get to
        self._manifest = manifest
        self._drafter = drafter
        self._root = os.path.dirname(manifest.path)
        self._written_top = {key: value for key, value in manifest.document.data.items() if key != "kernels"}
        self._top = dict(self._written_top)
        tables = manifest.document.data["kernels"]
        self._kernels = [
            _ExistingKernel(entries, self._top, tables[at[1]]) for at, entries in _entries_by_kernel(manifest).items()
        ]
        self._dropped: list[_ExistingKernel] = []
        self._recorded_marks = {mark for kernel in self._kernels for mark in kernel.marks}
        self._is_partial = False
        self._knows_links = False

    def _report(self, text: str, kernel_name: str = "", *, is_change: bool = True) -> None:
        names = self.differences.setdefault(Difference(text, is_change), [])
        if kernel_name:
            names.append(kernel_name)

    def _source_path(self, drafted: DraftKernel) -> str:
        return files.joined(self._root, drafted.table["sources"][0])

    def _drop(self, kernel: _ExistingKernel, reason: str) -> None:
        text = f"dropped {kernel.name}: {reason}"
        if flags := " ".join(kernel.written.get("flags", ())):
            text += f"; its own flags were {flags}"
        self._report(text)
        self._kernels.remove(kernel)
        self._dropped.append(kernel)

    def _unlisted_paths(self, drafts: Sequence[DraftKernel]) -> list[str]:
        """Returns the drafts' sources that no kernel of the manifest lists."""
        listed_paths = {os.path.realpath(path) for kernel in self._kernels for path in kernel.paths}
        drafted_paths = dict.fromkeys(map(self._source_path, drafts))
        return [path for path in drafted_paths if os.path.realpath(path) not in listed_paths]

    def _missing_sources(self, drafts: Sequence[DraftKernel]) -> dict[tuple[_ExistingKernel, Source], str]:
        """Returns the path of each source in the manifest that does not exist, and that no build generates."""
        drafted_paths = set(map(self._source_path, drafts))
        missing = {}
        for kernel in self._kernels:
            entry = kernel.entries[0]
            for source, path in zip(entry.sources, kernel.paths, strict=True):
                if not (os.path.lexists(path) or path in drafted_paths or entry.is_yet_to_be_generated(source.path)):
                    missing[kernel, source] = path
        return missing

    def follow_sources(self, drafts: Sequence[DraftKernel]) -> None:
        """Follows the sources that were renamed, and drops those that are gone."""
        missing = self._missing_sources(drafts)
        missing_files = [path for path in dict.fromkeys(missing.values()) if not is_glob(os.path.basename(path))]
        new_paths = renames.find(missing_files, self._unlisted_paths(drafts), project_of(self._manifest.path))
        for (kernel, source), path in missing.items():
            sources = kernel.effective["sources"]
            old_spelling = kernel.written["sources"][source.at[-1]]
            if path in new_paths:
                new_spelling = self._drafter.manifest_path(new_paths[path])
                sources[sources.index(old_spelling)] = new_spelling
                kernel.paths[kernel.paths.index(path)] = new_paths[path]
                self._report(f"{source.path} was renamed to {new_spelling}", kernel.name)
                continue
            kernel.effective["sources"] = [spelling for spelling in sources if spelling != old_spelling]
            kernel.paths.remove(path)
            if kernel.paths:
                self._report(f"dropped {source.path}, which is gone", kernel.name)
            else:
                self._drop(kernel, f"{source.path} is gone")

    def _add(self, drafts: Sequence[DraftKernel]) -> None:
        """Adds new kernels, each with an unused name and with computed bounds."""
        taken_names = {kernel.name for kernel in self._kernels}
        named_drafts = []
        for drafted in drafts:
            name = draft.unused_name(drafted.table["sources"][0], taken_names)
            taken_names.add(name)
            named_drafts.append(drafted._replace(table={**drafted.table, "name": name}))
        for drafted in self._drafter.with_bounds(named_drafts, self._top.get("flags_if", ())):
            # A ceiling at the top is meant for all, and so are the links unless the build says otherwise.
            for key in ("max_cuda",) if self._knows_links else ("max_cuda", "linked_into"):
                drafted.table[key] = drafted.table[key] or self._top.get(key, drafted.table[key])
            self.added.append(drafted)
        for kernel in self.added:
            self._report(f"added {kernel.table['sources'][0]}, for {', '.join(kernel.table['targets'])}")
        if self.added:
            self._report("to keep a source out, list it under `exclude` in [tool.kbuild]", is_change=False)

    def add_loose(self, drafts: Sequence[DraftKernel], *, only_beside_others: bool) -> None:
        """Adds the sources that no kernel lists or includes, with the top level's settings.

        With `only_beside_others`, a source must lie under the folder of one that the manifest lists.
        """
        scanner = Scanner()
        used_paths: set[str] = set()
        for kernel in self._kernels:
            include_dirs = [files.joined(self._root, folder) for folder in kernel.effective["include_dirs"]]
            used_paths.update(map(os.path.realpath, scanner.closure(kernel.paths, include_dirs).files))
        source_dirs = {os.path.dirname(path) for kernel in self._kernels for path in kernel.paths}
        new_kernels = []
        for drafted in drafts:
            path = self._source_path(drafted)
            if os.path.realpath(path) in used_paths:
                continue
            if only_beside_others and not any(files.is_within(path, folder) for folder in source_dirs):
                problem = f"left out {files.display_path(path)}, which lies apart from the others"
                self._report(f"{problem}; name it, or give the build's command", is_change=False)
            else:
                table = draft.without_empty(settings.without_inherited(self._top, drafted.table))
                new_kernels.append(DraftKernel(settings.with_inherited(self._top, table)))
        self._add(new_kernels)

    def _match_drafts(self, drafts: Sequence[DraftKernel]) -> Iterator[tuple[_ExistingKernel, DraftKernel]]:
        """Pairs the manifest's kernels with the drafts of their sources.

        If a source is compiled in several ways, each draft goes to the kernel that is most like it.
        """
        kernels_by_path = defaultdict(list)
        for kernel in self._kernels:
            for path in kernel.paths:
                kernels_by_path[os.path.realpath(path)].append(kernel)
        candidates = []
        for index, drafted in enumerate(drafts):
            path = os.path.realpath(self._source_path(drafted))
            for kernel in kernels_by_path[path]:
                kernel_marks = kernel.marks or merge.marks_of_kernel(kernel.effective)
                distance = len(set(drafted.marks[1:]) ^ set(kernel_marks[1:]))
                candidates.append((distance, kernel.at, index, path, kernel))
        matched_indexes = set()
        matched_sources = set()
        for _, at, index, path, kernel in sorted(candidates, key=lambda candidate: candidate[:3]):
            if index not in matched_indexes and (at, path) not in matched_sources:
                matched_indexes.add(index)
                matched_sources.add((at, path))
                yield kernel, drafts[index]

    def _merge_keys(
        self, table: Table, build_table: Table, keys: Sequence[str], recorded_marks: Sequence[str], kernel_name: str
    ) -> None:
        """Merges the build's values of the keys into `table`, and reports the differences."""
        for key in keys:
            is_partial = self._is_partial and key in ("linked_into", *PROJECT_KEYS)
            key_merge = Merge(key, table.get(key, []), build_table[key], recorded_marks, is_partial=is_partial)
            table[key] = key_merge.value
            for difference in key_merge.differences():
                self._report(difference.text, kernel_name, is_change=difference.is_change)

    def _merge_kernel(self, kernel: _ExistingKernel, drafts: Sequence[DraftKernel], keys: Sequence[str]) -> None:
        """Merges the build's settings into a kernel, given a draft for each of its sources."""
        first = drafts[0]
        is_host = first.table["host"]
        if any(drafted.marks[1:] != first.marks[1:] or drafted.table["host"] != is_host for drafted in drafts):
            text = "left as it is: the build compiles its sources in different ways"
            self._report(text, kernel.name, is_change=False)
            return
        if is_host != kernel.effective.get("host", False):
            kernel.effective["host"] = is_host
            self._report(f"{'the host compiler' if is_host else 'nvcc'} builds it now", kernel.name)
        self._merge_keys(kernel.effective, first.table, keys, kernel.marks, kernel.name)
        if not kernel.effective["targets"]:
            kernel.effective["targets"] = first.table["targets"]
        # The keys that were not merged keep the marks that they had.
        unmerged_marks = merge.marks(kernel.effective, set(KERNEL_KEYS) - set(keys))
        kept_marks = [mark for mark in unmerged_marks if mark in kernel.marks and mark not in first.marks]
        kernel.marks = [*first.marks, *kept_marks]

    def _bounds_of_new_targets(
        self, kernels: Sequence[_ExistingKernel], readable_paths: Mapping[_ExistingKernel, Mapping[str, Any]]
    ) -> dict[_ExistingKernel, Bounds]:
        """Computes bounds for the targets that the kernels have gained. A kernel that gained none is left out."""
        tables = {}
        for kernel in kernels:
            old_targets = {entry.arch for entry in kernel.entries}
            if new_targets := [arch for arch in kernel.effective["targets"] if arch not in old_targets]:
                tables[kernel] = {**kernel.effective, **readable_paths[kernel], "targets": new_targets}
        all_bounds = self._drafter.floors.compute(list(tables.values()), self._top.get("flags_if", ()))
        return dict(zip(tables, all_bounds, strict=True))

    def _update_bounds(self, readable_paths: Mapping[_ExistingKernel, Mapping[str, Any]]) -> None:
        """Gives bounds to the kernels' new targets, and removes those of the targets that are gone.

        A declared floor is the maintainer's promise, and stays. `check` says if it no longer holds.
        """
        retargeted = [kernel for kernel in readable_paths if kernel.effective["targets"] != kernel.old_targets]
        new_bounds = self._bounds_of_new_targets(retargeted, readable_paths)
        for kernel in retargeted:
            bounds = new_bounds.get(kernel, Bounds({}, {}, []))
            old_entries = {entry.arch: entry for entry in kernel.entries}
            kept_entries = [entry for arch, entry in old_entries.items() if arch in kernel.effective["targets"]]
            floors = {entry.arch: entry.min_cuda.text for entry in kept_entries if entry.min_cuda} | bounds.floors
            ceilings = {entry.arch: entry.max_cuda.text for entry in kept_entries if entry.max_cuda} | bounds.ceilings
            kernel.effective |= {"targets": list(floors), **Bounds(floors, ceilings, []).as_table()}
            for reason in bounds.reasons:
                self._report(reason, kernel.name)
            if not floors:
                self._drop(kernel, "it builds for none of its targets")

    def _keep_or_drop_unbuilt(self, kernel: _ExistingKernel, built_marks: set[tuple[str, ...]]) -> None:
        """Decides on a kernel that the build did not compile. `built_marks` has the marks of each one that it did."""
        is_written_by_hand = not kernel.marks
        is_copy_of_built_kernel = tuple(kernel.marks) in built_marks
        if is_written_by_hand or is_copy_of_built_kernel:
            self._report("kept, though the build does not compile it so", kernel.name, is_change=False)
        elif self._is_partial:
            self.unseen.append(kernel.name)
        else:
            self._drop(kernel, "the build no longer compiles it")

    def follow_build(self, drafts: Sequence[DraftKernel], project_settings: Table, *, is_partial: bool) -> None:
        """Takes over the build's settings and its sources. With `is_partial`, it may have more than were seen."""
        self._is_partial = is_partial
        self._knows_links = any(drafted.table["linked_into"] for drafted in drafts)
        kernel_keys = list(KERNEL_KEYS)
        project_keys = list(PROJECT_KEYS)
        if self._top.get("links") and not project_settings["links"]:
            # A compile_commands.json does not say what is linked, and that is no reason to forget it.
            kernel_keys.remove("linked_into")
            project_keys.remove("links")

        matches: dict[_ExistingKernel, list[DraftKernel]] = defaultdict(list)
        for kernel, drafted in self._match_drafts(drafts):
            matches[kernel].append(drafted)
        built_marks = {tuple(kernel.marks) for kernel in matches}
        for kernel in list(self._kernels):
            if kernel in matches:
                self._merge_kernel(kernel, matches[kernel], kernel_keys)
            else:
                self._keep_or_drop_unbuilt(kernel, built_marks)
        self._update_bounds({kernel: kernel_drafts[0].readable_paths for kernel, kernel_drafts in matches.items()})
        matched_ids = {id(drafted) for kernel_drafts in matches.values() for drafted in kernel_drafts}
        self._add([self._with_top_level_edits(drafted) for drafted in drafts if id(drafted) not in matched_ids])

        top_marks = self._top.get(merge.KEY, "").split()
        self._merge_keys(self._top, project_settings, project_keys, top_marks, kernel_name="")
        kept_marks = [mark for mark in merge.marks(self._top, PROJECT_KEYS) if mark in top_marks]
        self._redivide(list(dict.fromkeys([*merge.marks(project_settings, PROJECT_KEYS), *kept_marks])))

    def _with_top_level_edits(self, drafted: DraftKernel) -> DraftKernel:
        """Gives a new kernel the settings that were added to the top level by hand, since they are meant for all."""
        if not self._recorded_marks:
            return drafted
        table = dict(drafted.table)
        inherited = settings.with_inherited(self._top, {"host": table["host"]})
        for key in ("depends", "include_dirs", "flags"):
            manual_value = merge.added_by_hand(key, inherited[key], self._recorded_marks)
            table[key] = Merge(key, manual_value, table[key], recorded_marks=()).value
        return drafted._replace(table=table)

    def _replace_unused_defaults(self, tables: Sequence[Table]) -> None:
        """Gives the top level the commonest value of each key whose old value no kernel has any more."""
        for key in native.DEFAULTED_KEYS:
            if key in self._top and tables and all(table.get(key) != self._top[key] for table in tables):
                self._top[key] = settings.commonest(tables, key)

    def _redivide(self, project_marks: Sequence[str]) -> None:
        """Divides the settings and the marks between the top level and the kernels again.

        What all the kernels have gained moves to the top, and what is no longer common moves to those that keep it.
        """
        tables = [kernel.effective for kernel in self._kernels] + [kernel.table for kernel in self.added]
        common = settings.in_common(tables, settings.pinned_items(kernel.written for kernel in self._kernels))
        if any(difference.is_change for difference in self.differences):
            self._top |= common
            self._replace_unused_defaults(tables)
        mark_lists = [*(kernel.marks for kernel in self._kernels), *(kernel.marks for kernel in self.added)]
        keyed_marks = [(merge.shared_key(table), marks) for table, marks in zip(tables, mark_lists, strict=True)]
        top_marks, kernel_marks = merge.divide_marks(project_marks, keyed_marks)
        self._top |= top_marks
        for table, marks in zip(tables, kernel_marks, strict=True):
            table[merge.KEY] = marks

    def _text_with_new_values(self) -> str:
        rewriter = Rewriter(self._manifest.document)
        edits: list[tuple[Pointer, Table, Table]] = [((), self._written_top, draft.without_empty(self._top))]
        for kernel in self._kernels:
            pinned = [key for key, value in kernel.written.items() if value == kernel.effective[key]]
            edits.append((kernel.at, kernel.written, settings.own_table(self._top, kernel.effective, pinned)))
        for at, old_table, new_table in edits:
            for key, value in new_table.items():
                if key not in old_table or not _is_same_value(key, old_table[key], value):
                    rewriter.set(at, key, value)
            for key, value in old_table.items():
                if value and key not in new_table:
                    rewriter.remove(at, key)
        return rewriter.text

    def _rewriter_for(self, text: str) -> Rewriter:
        document = self._manifest.document
        return Rewriter(Document(document.path, document.encode(text)))

    @property
    def text(self) -> str:
        """Returns the updated manifest's text. Comments and unchanged values stay as they are."""
        text = self._text_with_new_values()
        if self.added:
            rewriter = self._rewriter_for(text)
            rewriter.add_kernels(
                [
                    (settings.own_table(self._top, kernel.table), draft.comments_on_bounds(kernel.reasons))
                    for kernel in self.added
                ]
            )
            text = rewriter.text
        if self._dropped:
            rewriter = self._rewriter_for(text)
            rewriter.remove_kernels([int(kernel.at[1]) for kernel in self._dropped])
            text = rewriter.text
        return text
