"""Finds unused definitions by name alone. It may take an unused definition for used, but never the reverse.

A member is used only if its class is, and a specialisation only if the classes among its arguments are. That is what
keeps the thousands of wrappers in a library such as CUTLASS out of a unit that names three of them.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Container, Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import CALLABLE, Definition, DefinitionKind
from kbuild.checking.analysis.reach.program import Program
from kbuild.project.sources.text import words

_DEEPEST = 120
_CLASS_INSTANTIATION = re.compile(r"template\s+(?:struct|class)\s")
# A name in one of these declarations is not a use of that name.
NOT_USERS = (DefinitionKind.NAMESPACE, DefinitionKind.DIRECTIVE, DefinitionKind.USING, DefinitionKind.FORWARD)

# A definition is used if all of its prerequisites are. A name is used if any definition that mentions it is.
Node = Definition | str
_UNUSED_NAME = ""  # nothing mentions it, so a definition with this prerequisite is never used


class Mentions:
    """Searches the graph of which definition mentions which name, for one unit."""

    def __init__(self, program: Program, is_root: Callable[[Definition], bool], skipped_words: Container[str]) -> None:
        """Prepares the search.

        `is_root` tells which functions count as used even if nothing names them. `skipped_words` are the words in
        `#if` branches that were skipped but may be live.
        """
        self._program = program
        self._outline = program.outline
        self._is_root = is_root
        self._skipped_words = skipped_words
        self._is_used: dict[Node, bool] = {}
        self._visited: set[Node] = set()
        self._named_by_the_host: dict[str, bool] = {}

    @functools.cached_property
    def _explicitly_instantiated(self) -> set[str]:
        """Returns the names of the classes that appear in a `template struct X<1>;`."""
        text = self._outline.text
        spans = self._outline.matches(_CLASS_INSTANTIATION)
        return {syntax.last_name(text[end : text.find(";", end)]) for _, end in spans}

    def users(self, name: str) -> Iterator[tuple[Definition, int]]:
        """Yields each definition that mentions a name, other than to declare it, with the position of a mention.

        The last come first, because kernels stand at the end of a unit, after the libraries that they use.
        """
        searched_from = len(self._outline.text)
        for position in reversed(self._outline.occurrences(name)):
            if position >= searched_from:
                continue
            user = self._outline.at(position)
            if user and user.name_at != position and user.kind not in NOT_USERS:
                searched_from = user.start if user.kind is DefinitionKind.FUNCTION else position
                yield user, position

    def may_be_called_by_library(self, member: Definition) -> bool:
        """Tells whether a kernel of a library that was not read may call this member.

        Such a kernel calls, by name, the members of a class that host code passes to it.
        """
        if not self._program.has_unread_kernels or not member.class_name:
            return False
        name = member.class_name
        if name not in self._named_by_the_host:
            self._named_by_the_host[name] = any(
                user.kind in (DefinitionKind.FUNCTION, DefinitionKind.ALIAS)
                and user.class_name != name
                and self._program.specifiers(user).isdisjoint(("__device__", "__global__"))
                for user, _ in self.users(name)
            )
        return self._named_by_the_host[name]

    def may_be_used(self, definition: Definition) -> bool:
        """Returns False only if the definition is certainly unused."""
        # The search breaks a cycle by taking a node that it is still visiting for unused. That node may turn out
        # to be used, so "unused" is final only after a search that has found no new used node.
        while definition not in self._is_used:
            self._visited = set()
            decided_before = len(self._is_used)
            if not self._search(definition, 0) and len(self._is_used) == decided_before:
                self._is_used.update(dict.fromkeys(self._visited, False))
        return self._is_used[definition]

    def _search(self, node: Node, depth: int) -> bool:
        """Searches depth first for a reason to count the node as used, and records the node if there is one."""
        if node in self._is_used or node in self._visited:
            return self._is_used.get(node, False)
        self._visited.add(node)
        if depth > _DEEPEST:
            is_used = True
        elif isinstance(node, str):
            is_used = node in self._skipped_words or any(self._search(user, depth + 1) for user, _ in self.users(node))
        else:
            is_used = all(self._search(prerequisite, depth + 1) for prerequisite in self._prerequisites(node))
        if is_used:
            self._is_used[node] = True
        return is_used

    def _classes_in(self, type_list: str, definition: Definition) -> Iterator[str]:
        """Yields the names of the unit's classes that must be used for these comma-separated types to exist."""
        template_names = {parameter.name for parameter in definition.template_parameters}
        for type_text in syntax.split_arguments(type_list):
            name = syntax.last_name(type_text.replace("const", ""))
            if not name or name in template_names:
                continue
            meanings = self._outline.named(name)
            # A constructor has the name of its class.
            if meanings and all(
                meaning.kind in (DefinitionKind.RECORD, DefinitionKind.FORWARD) or meaning.class_name == name
                for meaning in meanings
            ):
                yield name

    def _prerequisites(self, definition: Definition) -> Iterator[Node]:
        """Yields the definitions and names that must all be used for this definition to be used."""
        if definition.kind is DefinitionKind.FUNCTION and self._is_root(definition):
            return
        owner = self._program.owner(definition)
        if owner and "friend" not in definition.specifiers:
            yield owner
        if definition.kind is DefinitionKind.RECORD:
            yield from self._classes_in(definition.specialises or "", definition)
            # `struct X { } x;` is used through `x`, so the class's name is needed only if `;` follows its body.
            text = self._outline.text
            if definition.name and text.startswith(";", syntax.skip_space(text, definition.end)):
                yield definition.name
        elif definition.kind in CALLABLE:
            if definition.class_name and definition.class_name in self._explicitly_instantiated:
                return
            if self.may_be_called_by_library(definition):
                return
            if not definition.is_implicit and "virtual" not in self._program.specifiers(definition):
                yield definition.name
            elif not definition.class_name:
                parameter_types = ", ".join(parameter.type for parameter in definition.parameters)
                yield from self._classes_in(parameter_types, definition)
        elif definition.kind is DefinitionKind.VARIABLE:
            if _is_dropped_unless_named(definition, owner):
                yield definition.name
        elif definition.kind in (DefinitionKind.ALIAS, DefinitionKind.ENUMERATOR):
            yield definition.name
        elif definition.kind is DefinitionKind.OTHER and words(definition.head) & {"static_assert", "extern", "friend"}:
            yield _UNUSED_NAME


def _is_dropped_unless_named(variable: Definition, owner: Definition | None) -> bool:
    """Tells whether the variable is a compile-time constant or a template, and is no field of an object."""
    specifiers = variable.specifiers
    if owner and "static" not in specifiers:
        return False
    if variable.template:
        return True
    is_const = "const" in specifiers or "constexpr" in specifiers
    return is_const and specifiers.isdisjoint(("__device__", "__constant__"))
