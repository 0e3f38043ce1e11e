"""An entry, specialised at run time by macros and template arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda import commandline
from kbuild.errors import SelectionError
from kbuild.project.manifest.model import Entry, Flags, Source
from kbuild.project.sources.includes import Scanner

_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_KERNEL = re.compile(r"\s*(?:::)?(?:\w+\s*::\s*)*(\w+)\s*(?:<[^;\n#]*>)?\s*", re.ASCII)


class Variant(NamedTuple):
    defines: tuple[tuple[str, str], ...] = ()
    instances: tuple[str, ...] = ()

    @classmethod
    def of(cls, defines: Mapping[str, object], instances: Sequence[str]) -> Variant:
        """Puts the settings in one order, so that equal variants share their place in the cache."""
        spelled = {}
        for name, value in defines.items():
            spelled[name] = str(int(value)) if isinstance(value, bool) else "1" if value is None else str(value)
            if not _NAME.fullmatch(name) or re.search(r"[\n\0\\]", spelled[name]):
                raise SelectionError(f"{name}={spelled[name]!r} is not a macro's name and a value of one line")
        for expression in instances:
            if not _KERNEL.fullmatch(expression):
                raise SelectionError(f'{expression!r} is not a kernel; write one such as "tile<7>"')
        return cls(tuple(sorted(spelled.items())), tuple(sorted(set(instances))))

    def _without_ours(self, words: tuple[str, ...]) -> tuple[str, ...]:
        """The caller's definition replaces the manifest's."""
        names, kept = dict(self.defines), list[str]()
        for option in commandline.parse(words):
            is_macro = option.name in ("--define-macro", "--undefine-macro") and len(option.items) == 1
            if not (is_macro and option.items[0].partition("=")[0] in names):
                kept += option.words
        return tuple(kept)

    def _homes(self, entry: Entry) -> dict[str, Source]:
        """For each instance, the first source that names its template, or includes a file that does."""
        sources, scanner = [source for source in entry.sources if not source.is_ptx], Scanner()
        folders = list(map(entry.locate, entry.include_dirs))

        def names(source: Source, word: str) -> bool:
            paths = scanner.closure([entry.locate(source.path)], folders).files
            return any(
                word in text.words and "__global__" in text.words
                for text in filter(None, map(scanner.reader.text_of, paths))
            )

        if self.instances and not sources:
            raise SelectionError(f"{entry.name} has only PTX, so there is nothing to instantiate")
        words = {one: found[1] for one in self.instances if (found := _KERNEL.fullmatch(one))}
        several = sources if len(sources) > 1 else []
        return {
            one: next((source for source in several if names(source, word)), sources[0]) for one, word in words.items()
        }

    def applied_to(self, entry: Entry) -> Entry:
        if not self.defines and not self.instances:
            return entry
        plain = [f"-D{name}={value}" for name, value in self.defines]
        groups = tuple(group._replace(flags=self._without_ours(group.flags)) for group in entry.flags.groups)
        homes, sources = self._homes(entry), []
        for source in entry.sources:
            own = source._replace(instances=tuple(one for one in self.instances if homes[one] == source))
            if source.nvrtc_options is not None:
                own = own._replace(nvrtc_options=(*self._without_ours(source.nvrtc_options), *plain))
            sources.append(own)
        # nvcc splits a value at its commas.
        flags = Flags(groups).plus(flag.replace(",", "\\,") for flag in plain)
        return entry._replace(flags=flags, sources=tuple(sources))


PLAIN = Variant()
