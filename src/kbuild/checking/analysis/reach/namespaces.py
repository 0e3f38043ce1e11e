"""Looks names up at namespace scope, through namespace aliases, using-directives and using-declarations."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind
from kbuild.checking.analysis.reach.outline import Outline

Path = tuple[str, ...]  # `a::b` is ("a", "b"), and `::a` is ("", "a")
# The namespaces of the standard library and of the toolkit, whose headers are not read.
EXTERNAL = ("std", "cuda", "cub", "thrust", "cooperative_groups", "nvcuda", "nv", "nvtx3")
_DIRECTIVE = re.compile(r"namespace\s+([\w\s:$]+);")
_ALIAS = re.compile(r"namespace\s+([\w$]+)\s*=\s*([\w\s:$]+);")
_DIRECTIVE_OR_ALIAS = re.compile(r"namespace(?<![\w$]namespace)\s+[\w\s:$=]+;")
_MOST_STEPS = 8
# Bounds on how far one using-directive is combined with the namespaces that earlier ones opened.
_MOST_PREFIXES = 32
_LONGEST_PREFIX = 3


class NamespaceReference(NamedTuple):
    """Describes a using-directive or the definition of a namespace alias."""

    position: int
    block_end: int  # of the enclosing block in a function; -1 at namespace scope
    within: Path  # the namespace in which it is written
    target: str  # the namespace that it names, as written


def path_of(qualifier: str) -> Path:
    return tuple("".join(qualifier.split()).split("::")) if qualifier.strip() else ()


def _in_force(references: Iterable[NamespaceReference], here: Path, position: int) -> list[NamespaceReference]:
    """Selects the directives or aliases that apply at `position`, which is in the namespace `here`."""
    selected = []
    for reference in references:
        if reference.position >= position:
            continue
        if reference.block_end < 0:
            applies = here[: len(reference.within)] == reference.within
        else:
            applies = position < reference.block_end
        if applies:
            selected.append(reference)
    return selected


def _is_scoped_enumerator(definition: Definition) -> bool:
    if definition.kind is not DefinitionKind.ENUMERATOR or definition.defined_type is None:
        return False
    return not definition.defined_type.specifiers.isdisjoint(("class", "struct"))


class Namespaces:
    """Resolves the names of one unit. In its methods, `here` is the namespace in which the name is written.

    `steps` bounds the recursion through aliases and using-declarations, which may be circular.
    """

    def __init__(self, outline: Outline) -> None:
        self._outline = outline
        self._directives: list[NamespaceReference] = []
        self.aliases: dict[str, list[NamespaceReference]] = {}
        self._non_members: dict[str, list[Definition]] = {}
        self._opened_by = functools.cache(self._follow_directives)
        text = outline.text
        for position, _ in outline.matches(_DIRECTIVE_OR_ALIAS):
            if directive := _DIRECTIVE.match(text, position):
                self._directives.append(self._reference_at(position, directive[1]))
            elif alias := _ALIAS.match(text, position):
                self.aliases.setdefault(alias[1], []).append(self._reference_at(position, alias[2]))

    @functools.cached_property
    def opens_toolkit(self) -> bool:
        """Tells whether a using-directive may make the toolkit's names usable without their qualifiers."""
        names = set()
        for directive in self._directives:
            outermost = next(filter(None, path_of(directive.target)), "")
            names.add(outermost)
            for alias in self.aliases.get(outermost, ()):
                names.update(path_of(alias.target))
        names.discard("std")
        return not names.isdisjoint(EXTERNAL)

    def _reference_at(self, position: int, target: str) -> NamespaceReference:
        holder = self._outline.at(position)
        is_local = holder is not None and holder.kind is DefinitionKind.FUNCTION
        block_end = self._outline.braces.closer(self._outline.braces.open_at(position)) if is_local else -1
        return NamespaceReference(position, block_end, self.namespace_of(holder) if holder else (), target)

    def namespace_of(self, definition: Definition) -> Path:
        """Returns a definition's namespace. For `void a::f() {}` that is `a`, and for a member it is its class's."""
        if not definition.qualifier:
            return definition.namespace
        names = [syntax.last_name(part) for part in syntax.split_qualified(definition.qualifier) if part]
        return (*definition.namespace, *(name for name in names if not self.is_class(name)))

    def is_class(self, name: str) -> bool:
        return any(
            definition.kind in (DefinitionKind.RECORD, DefinitionKind.FORWARD)
            for definition in self._outline.named(name)
        )

    def meanings(self, qualifier: Path, here: Path, position: int, steps: int = _MOST_STEPS) -> list[Path]:
        """Returns the namespaces that a qualifier may name, the likeliest first."""
        if qualifier[:1] == ("",):
            qualifier = qualifier[1:]
            here = ()
        prefixes = [here[:length] for length in range(len(here), -1, -1)]
        if steps:
            for index, name in enumerate(qualifier):
                if name in self.aliases and (alias := self._alias_for(qualifier, index, here, position)):
                    targets = self.meanings(path_of(alias.target), alias.within, alias.position, steps - 1)
                    return [(*target, *qualifier[index + 1 :]) for target in targets]
            prefixes += self.opened(here, position)
        return [(*prefix, *qualifier) for prefix in prefixes]

    def _alias_for(self, qualifier: Path, index: int, here: Path, position: int) -> NamespaceReference | None:
        """Returns the namespace alias that `qualifier[index]` refers to, if any."""
        earlier = [alias for alias in self.aliases[qualifier[index]] if alias.position < position]
        if index > 0:
            visible = [alias for alias in earlier if alias.within[-1:] == (qualifier[index - 1],)]
        else:
            visible = _in_force(earlier, here, position)
            if not visible:
                visible = [
                    alias for alias in earlier if alias.block_end < 0 and alias.within in self.opened(here, position)
                ]
        return visible[-1] if visible else None

    def opened(self, here: Path, position: int) -> list[Path]:
        """Returns the namespaces that using-directives may have opened at this position."""
        return self._opened_by(tuple(_in_force(self._directives, here, position)))

    def _follow_directives(self, directives: tuple[NamespaceReference, ...]) -> list[Path]:
        """Returns the namespaces that these directives may open, directly or through the directives in those."""
        opened: dict[Path, None] = {}
        pending = list(directives)
        for directive in pending:
            target = path_of(directive.target)
            if aliases := _in_force(self.aliases.get(target[0], ()), directive.within, directive.position):
                alias = aliases[-1]
                paths = self.meanings((*path_of(alias.target), *target[1:]), alias.within, position=0, steps=0)
            else:
                paths = self.meanings(target, directive.within, directive.position, steps=0)
                is_relative = target[0] != ""
                if is_relative:
                    prefixes = list(opened)[:_MOST_PREFIXES]
                    paths += [(*prefix, *target) for prefix in prefixes if len(prefix) <= _LONGEST_PREFIX]
            new_paths = [path for path in paths if path not in opened]
            opened.update(dict.fromkeys(new_paths))
            pending += [
                nested
                for nested in self._directives
                if nested.block_end < 0 and nested.within in new_paths and nested not in pending
            ]
        return list(opened)

    def non_members(self, name: str) -> list[Definition]:
        """Returns the declarations of this name that are not members of a class."""
        if name not in self._non_members:
            definitions = self._outline.named(name)
            self._non_members[name] = [definition for definition in definitions if not self.is_member(definition)]
        return self._non_members[name]

    def is_member(self, definition: Definition) -> bool:
        if definition.qualifier:
            return self.is_class(definition.class_name)
        return definition.record is not None and "friend" not in definition.specifiers

    def _declared_in(self, name: str, paths: Sequence[Path], steps: int) -> list[Definition]:
        """Returns the declarations of the name in these namespaces, with using-declarations resolved."""
        definitions = []
        for definition in self.non_members(name):
            if self.namespace_of(definition) not in paths or _is_scoped_enumerator(definition):
                continue
            if definition.kind is DefinitionKind.USING:
                targets = self.find(path_of(definition.signature), definition.namespace, definition.start, steps - 1)
                definitions += targets or [definition]
            else:
                definitions.append(definition)
        return definitions

    def find(self, qualified: Path, here: Path, position: int, steps: int = _MOST_STEPS) -> list[Definition]:
        """Returns the declarations that a name, with or without a qualifier, refers to at this position.

        A using-declaration stays in the result only if it names something that the unit does not declare.
        """
        *qualifier, name = qualified
        if not steps or not self.non_members(name):
            return []
        if qualifier:
            for path in self.meanings(tuple(qualifier), here, position):
                directives = tuple(
                    directive for directive in self._directives if directive.block_end < 0 and directive.within == path
                )
                opened = self._opened_by(directives)
                definitions = self._declared_in(name, [path], steps) or self._declared_in(name, opened, steps)
                if definitions:
                    return definitions
            return []
        opened = self.opened(here, position)
        for length in range(len(here), -1, -1):
            # An opened namespace's names appear in the innermost namespace that contains both it and the directive.
            searched = [here[:length], *(path for path in opened if path[:length] == here[:length])]
            definitions = self._declared_in(name, searched, steps)
            if any(definition.start <= position for definition in definitions):
                return definitions
        return []
