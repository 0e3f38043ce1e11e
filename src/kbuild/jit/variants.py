"""Specialises an entry at run time, with macros and template arguments."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kbuild.cuda import commandline
from kbuild.errors import SelectionError
from kbuild.project.manifest.model import Entry, Flags, Source
from kbuild.project.sources.includes import Scanner

_MACRO_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
# Matches an expression such as `ops::tile<7>`. The group is the kernel's unqualified name.
_KERNEL = re.compile(r"\s*(?:::)?(?:\w+\s*::\s*)*(\w+)\s*(?:<[^;\n#]*>)?\s*", re.ASCII)


def _macro_text(value: object) -> str:
    """Returns the text to define a macro as. None stands for a bare `-DNAME`, which defines it as 1."""
    if value is None:
        return "1"
    if isinstance(value, bool):
        return str(int(value))
    return str(value)


class Variant(NamedTuple):
    """Holds the macros to define and the kernel templates to instantiate when an entry is compiled."""

    defines: tuple[tuple[str, str], ...] = ()
    instances: tuple[str, ...] = ()

    @classmethod
    def create(cls, defines: Mapping[str, object], instances: Sequence[str]) -> Variant:
        """Validates the settings and sorts them, so that equal variants have the same cache key."""
        macros = {}
        for name, value in defines.items():
            text = _macro_text(value)
            if not _MACRO_NAME.fullmatch(name) or re.search(r"[\n\0\\]", text):
                raise SelectionError(f"{name}={text!r} is not a macro's name and a value of one line")
            macros[name] = text
        for expression in instances:
            if not _KERNEL.fullmatch(expression):
                raise SelectionError(f'{expression!r} is not a kernel; write one such as "tile<7>"')
        return cls(tuple(sorted(macros.items())), tuple(sorted(set(instances))))

    def _drop_overridden_macros(self, words: tuple[str, ...]) -> tuple[str, ...]:
        """Removes the manifest's `-D` and `-U` options for the macros that this variant defines."""
        overridden_names = {name for name, _ in self.defines}
        kept_words: list[str] = []
        for option in commandline.parse(words):
            is_macro = option.name in ("--define-macro", "--undefine-macro") and len(option.items) == 1
            is_overridden = is_macro and option.items[0].partition("=")[0] in overridden_names
            if not is_overridden:
                kept_words += option.words
        return tuple(kept_words)

    def _source_by_instance(self, entry: Entry) -> dict[str, Source]:
        """Picks the source to compile each instance in.

        It is the first source that names the template or includes a file that does, and otherwise the first source.
        """
        sources = [source for source in entry.sources if not source.is_ptx]
        if self.instances and not sources:
            raise SelectionError(f"{entry.name} has only PTX, so there is nothing to instantiate")
        scanner = Scanner()
        include_dirs = list(map(entry.locate, entry.include_dirs))

        def mentions_kernel(source: Source, kernel_name: str) -> bool:
            for path in scanner.closure([entry.locate(source.path)], include_dirs).files:
                text = scanner.reader.text_of(path)
                if text and kernel_name in text.words and "__global__" in text.words:
                    return True
            return False

        def source_for(kernel_name: str) -> Source:
            if len(sources) > 1:
                for source in sources:
                    if mentions_kernel(source, kernel_name):
                        return source
            return sources[0]

        source_by_instance = {}
        for instance in self.instances:
            if match := _KERNEL.fullmatch(instance):
                source_by_instance[instance] = source_for(match[1])
        return source_by_instance

    def applied_to(self, entry: Entry) -> Entry:
        """Returns the entry with this variant's macros in its flags, and its instances in its sources."""
        if not self.defines and not self.instances:
            return entry
        define_flags = [f"-D{name}={value}" for name, value in self.defines]
        groups = tuple(group._replace(flags=self._drop_overridden_macros(group.flags)) for group in entry.flags.groups)
        source_by_instance = self._source_by_instance(entry)
        sources = []
        for source in entry.sources:
            instances = tuple(instance for instance in self.instances if source_by_instance[instance] == source)
            new_source = source._replace(instances=instances)
            if source.nvrtc_options is not None:
                nvrtc_options = (*self._drop_overridden_macros(source.nvrtc_options), *define_flags)
                new_source = new_source._replace(nvrtc_options=nvrtc_options)
            sources.append(new_source)
        # nvcc splits a value at its commas.
        flags = Flags(groups).plus(flag.replace(",", "\\,") for flag in define_flags)
        return entry._replace(flags=flags, sources=tuple(sources))


PLAIN = Variant()
