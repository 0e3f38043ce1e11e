"""Rules definitions out by name alone. It errs only one way: what it calls unused, nothing uses.

A member counts only if its class does, and a specialisation only if the classes among its arguments do. That is what
keeps the thousands of wrappers in a library such as CUTLASS out of a unit that names three of them.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, Kind
from kbuild.checking.analysis.reach.program import Program
from kbuild.project.sources.text import words

_DEEPEST = 120
_EXPLICIT = re.compile(r"template\s+(?:struct|class)\s")
NO_USES = (Kind.NAMESPACE, Kind.DIRECTIVE, Kind.USING, Kind.FORWARD)

Node = Definition | str


class Mentions:
    def __init__(self, program: Program, is_root: Callable[[Definition], bool], hidden: Container[str]) -> None:
        """`is_root` tells the functions that count by themselves. `hidden` are the words of text that may be live."""
        self._program = program
        self._outline = program.outline
        self._is_root = is_root
        self._hidden = hidden
        self._known: dict[Node, bool] = {}
        self._visited: set[Node] = set()
        self._named_by_the_host: dict[str, bool] = {}

    @functools.cached_property
    def _instantiated_whole(self) -> set[str]:
        """The classes that stand in a `template struct X<1>;`."""
        text, found = self._outline.text, self._outline.matches(_EXPLICIT)
        return {syntax.last_name(text[end : text.find(";", end)]) for _, end in found}

    def holders(self, name: str) -> Iterator[tuple[Definition, int]]:
        """The definitions that mention a name, other than to declare it, each with a place.

        The last come first: kernels stand at the end of a unit, behind the libraries that they use.
        """
        done = len(self._outline.text)
        for position in reversed(self._outline.occurrences(name)):
            holder = self._outline.at(position) if position < done else None
            if holder and holder.name_at != position and holder.kind not in NO_USES:
                done = holder.start if holder.kind is Kind.FUNCTION else position
                yield holder, position

    def is_handed_over(self, member: Definition) -> bool:
        """A library's kernel calls, by name, the members of a class that the host gives it."""
        if not (self._program.has_unread_kernels and member.class_name):
            return False
        if (name := member.class_name) not in self._named_by_the_host:
            self._named_by_the_host[name] = any(
                holder.kind in (Kind.FUNCTION, Kind.ALIAS)
                and holder.class_name != name
                and self._program.specifiers(holder).isdisjoint(("__device__", "__global__"))
                for holder, _ in self.holders(name)
            )
        return self._named_by_the_host[name]

    def may_be_used(self, definition: Definition) -> bool:
        # What was taken for unused, because it was still being looked into, may have turned out to be used.
        while definition not in self._known:
            self._visited, found = set(), len(self._known)
            if not self._holds(definition, 0) and len(self._known) == found:
                self._known.update(dict.fromkeys(self._visited, False))
        return self._known[definition]

    def _holds(self, node: Node, depth: int) -> bool:
        if node in self._known or node in self._visited:
            return self._known.get(node, False)
        self._visited.add(node)
        if depth > _DEEPEST:
            result = True
        elif isinstance(node, str):
            result = node in self._hidden or any(self._holds(holder, depth + 1) for holder, _ in self.holders(node))
        else:
            result = all(self._holds(need, depth + 1) for need in self._needs(node))
        if result:
            self._known[node] = True
        return result

    def _classes_in(self, spelled: str, definition: Definition) -> Iterator[str]:
        """The names of the unit's classes that must be used for this type to come about."""
        own = {parameter.name for parameter in definition.template_parameters}
        for part in syntax.split_arguments(spelled):
            name = syntax.last_name(part.replace("const", ""))
            meanings = self._outline.named(name) if name and name not in own else []
            if meanings and all(one.kind in (Kind.RECORD, Kind.FORWARD) or one.class_name == name for one in meanings):
                yield name

    def _needs(self, definition: Definition) -> Iterator[Node]:
        if definition.kind is Kind.FUNCTION and self._is_root(definition):
            return
        owner = self._program.owner(definition)
        if owner and "friend" not in definition.specifiers:
            yield owner
        if definition.kind is Kind.RECORD:
            yield from self._classes_in(definition.specialises or "", definition)
            # `struct { } x;` is used through `x`.
            if definition.name and self._outline.text.startswith(
                ";", syntax.skip_space(self._outline.text, definition.end)
            ):
                yield definition.name
        elif definition.kind in CALLABLE:
            if (definition.class_name and definition.class_name in self._instantiated_whole) or self.is_handed_over(
                definition
            ):
                return
            if not definition.is_implicit and "virtual" not in self._program.specifiers(definition):
                yield definition.name
            elif not definition.class_name:
                yield from self._classes_in(", ".join(one.type for one in definition.parameters), definition)
        elif definition.kind is Kind.VARIABLE:
            is_constant = definition.specifiers & {"const", "constexpr"} and not definition.specifiers & {
                "__device__",
                "__constant__",
            }
            if (is_constant or definition.template) and (not owner or "static" in definition.specifiers):
                yield definition.name
        elif definition.kind in (Kind.ALIAS, Kind.ENUMERATOR):
            yield definition.name
        elif definition.kind is Kind.OTHER and words(definition.head) & {"static_assert", "extern", "friend"}:
            yield ""
