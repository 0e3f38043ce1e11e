"""Name lookup at namespace scope: aliases, using-directives and using-declarations."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import Definition, Kind
from kbuild.checking.analysis.reach.outline import Outline

Path = tuple[str, ...]
EXTERNAL = ("std", "cuda", "cub", "thrust", "cooperative_groups", "nvcuda", "nv", "nvtx3")
_DIRECTIVE = re.compile(r"namespace\s+([\w\s:$]+);")
_ALIAS = re.compile(r"namespace\s+([\w$]+)\s*=\s*([\w\s:$]+);")
_OPENING = re.compile(r"namespace(?<![\w$]namespace)\s+[\w\s:$=]+;")
_MOST_STEPS = 8


class Opening(NamedTuple):
    """A using-directive, or the definition of a namespace alias."""

    position: int
    end: int  # of the block that it stands in; -1 if it stands in a namespace
    within: Path
    target: str


def path_of(qualifier: str) -> Path:
    return tuple("".join(qualifier.split()).split("::")) if qualifier.strip() else ()


class Namespaces:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._directives: list[Opening] = []
        self.aliases: dict[str, list[Opening]] = {}
        self._free: dict[str, list[Definition]] = {}
        self._nominated = functools.cache(self._follow)
        text = outline.text
        for position, _ in outline.matches(_OPENING):
            if directive := _DIRECTIVE.match(text, position):
                self._directives.append(self._opening(position, directive[1]))
            elif alias := _ALIAS.match(text, position):
                self.aliases.setdefault(alias[1], []).append(self._opening(position, alias[2]))

    @functools.cached_property
    def opens_toolkit(self) -> bool:
        """May a using-directive make the toolkit's qualified names plain ones?"""
        firsts = {next(filter(None, path_of(directive.target)), "") for directive in self._directives}
        firsts |= {part for first in firsts for alias in self.aliases.get(first, ()) for part in path_of(alias.target)}
        return not firsts.isdisjoint(EXTERNAL[1:])

    def _opening(self, position: int, target: str) -> Opening:
        holder = self._outline.at(position)
        is_local = holder is not None and holder.kind is Kind.FUNCTION
        end = self._outline.braces.closer(self._outline.braces.open_at(position)) if is_local else -1
        return Opening(position, end, self.of(holder) if holder else (), target)

    def of(self, definition: Definition) -> Path:
        """Its namespace. For `void a::f() {}` that is `a`; for a member, its class's."""
        if not definition.qualifier:
            return definition.namespace
        names = [syntax.last_name(part) for part in syntax.split_qualified(definition.qualifier) if part]
        return (*definition.namespace, *(name for name in names if not self.is_class(name)))

    def is_class(self, name: str) -> bool:
        return any(one.kind in (Kind.RECORD, Kind.FORWARD) for one in self._outline.named(name))

    @staticmethod
    def _in_force(openings: Iterable[Opening], here: Path, position: int) -> list[Opening]:
        return [
            one
            for one in openings
            if one.position < position
            and (position < one.end or (one.end < 0 and here[: len(one.within)] == one.within))
        ]

    def meanings(self, qualifier: Path, here: Path, position: int, steps: int = _MOST_STEPS) -> list[Path]:
        """The namespaces that a qualifier may name, the likeliest first."""
        if qualifier[:1] == ("",):
            qualifier, here = qualifier[1:], ()
        for index, name in enumerate(qualifier if steps else ()):
            earlier = [alias for alias in self.aliases.get(name, ()) if alias.position < position]
            if index:
                aliases = [alias for alias in earlier if alias.within[-1:] == qualifier[index - 1 : index]]
            else:
                aliases = self._in_force(earlier, here, position)
                aliases = aliases or [
                    one for one in earlier if one.end < 0 and one.within in self.opened(here, position)
                ]
            if aliases:
                alias = aliases[-1]
                found = self.meanings(path_of(alias.target), alias.within, alias.position, steps - 1)
                return [(*path, *qualifier[index + 1 :]) for path in found]
        enclosing = [here[:length] for length in range(len(here), -1, -1)]
        return [(*prefix, *qualifier) for prefix in (*enclosing, *(self.opened(here, position) if steps else ()))]

    def opened(self, here: Path, position: int) -> list[Path]:
        """The namespaces that using-directives may have opened here."""
        in_force = self._in_force(self._directives, here, position)
        return self._nominated(tuple(in_force))

    def _follow(self, directives: tuple[Opening, ...]) -> list[Path]:
        found: dict[Path, None] = {}
        pending = list(directives)
        for directive in pending:
            target = path_of(directive.target)
            if aliases := self._in_force(self.aliases.get(target[0], ()), directive.within, directive.position):
                paths = self.meanings((*path_of(aliases[-1].target), *target[1:]), aliases[-1].within, 0, 0)
            else:
                paths = self.meanings(target, directive.within, directive.position, 0)
                paths += [(*path, *target) for path in list(found)[:32] if target[0] and len(path) < 4]
            fresh = [path for path in paths if path not in found]
            found.update(dict.fromkeys(fresh))
            pending += [one for one in self._directives if one.end < 0 and one.within in fresh and one not in pending]
        return list(found)

    def free(self, name: str) -> list[Definition]:
        """The declarations of this name that are no members."""
        if name not in self._free:
            self._free[name] = [one for one in self._outline.named(name) if not self.is_member(one)]
        return self._free[name]

    def is_member(self, definition: Definition) -> bool:
        if definition.qualifier:
            return self.is_class(definition.class_name)
        return definition.record is not None and "friend" not in definition.specifiers

    def _inside(self, name: str, paths: Sequence[Path], steps: int) -> list[Definition]:
        found = []
        for one in self.free(name):
            is_scoped = one.kind is Kind.ENUMERATOR and one.of_type and one.of_type.specifiers & {"class", "struct"}
            if self.of(one) in paths and not is_scoped:
                named = (
                    self.find(path_of(one.signature), one.namespace, one.start, steps - 1)
                    if one.kind is Kind.USING
                    else []
                )
                found += named or [one]
        return found

    def find(self, qualified: Path, here: Path, position: int, steps: int = _MOST_STEPS) -> list[Definition]:
        """A using-declaration stays in the result only if it names something that is not the unit's."""
        *qualifier, name = qualified
        if not steps or not self.free(name):
            return []
        if qualifier:
            for path in self.meanings(tuple(qualifier), here, position):
                opened = self._nominated(tuple(one for one in self._directives if one.end < 0 and one.within == path))
                if found := self._inside(name, [path], steps) or self._inside(name, opened, steps):
                    return found
            return []
        opened = self.opened(here, position)
        for length in range(len(here), -1, -1):
            # What a directive opens appears in the innermost namespace that holds both the directive and that.
            level = [here[:length], *(path for path in opened if path[:length] == here[:length])]
            found = self._inside(name, level, steps)
            if any(one.start <= position for one in found):
                return found
        return []
