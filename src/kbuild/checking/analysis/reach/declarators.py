"""Parses one declaration at namespace or class scope into `Definition`s.

Here `header` is the text of a declaration before its `{` or `;`, and `flat` is that text with the insides of its
brackets blanked. Offsets are the same in both.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import Definition, DefinitionKind

# A name in capitals before a keyword is a macro of a header that was not read.
_NAMESPACE = re.compile(r'(?:[A-Z_]{4,}\s+)*(?:inline\s+)?namespace\b([\w\s:]*)|extern\s*"[^"]*"\s*')
_TEMPLATE = re.compile(r"template\s*<")
_REQUIRES = re.compile(r"requires\b.*?(?=\b(?:struct|class|union)\b)", re.S)
_RECORD = re.compile(
    r"(?:[\w$]+\s+)*?(?:struct|class|union)\b([\w\s$]*(?:::[\w\s$]*)*)(<\s*>)?(?:\s*::[\w\s$]*)*"
    r"\s*(?:final\s*)?(:.*)?",
    re.S,
)
_ENUM = re.compile(r"(?:\w+\s+)*?enum\b(\s+(?:class|struct)\b)?\s*([\w$]*)\s*(?::([\w\s:]*))?")
_OPERATOR = re.compile(r"\boperator\b\s*(\(\s*\)|[^(]*)")
_CALLED = re.compile(r"((?:~ *)?(?<![\w$])[A-Za-z_$][\w$]*)\s*(?:(<\s*>)\s*)?\(")
_DECLARED = re.compile(r"(?<![\w$])([A-Za-z_$][\w$]*)\s*(<\s*>\s*)?((?:\[\s*\]\s*)*)(?::\s*\w+\s*)?(=|\{|$)")
_POINTER_TO_FUNCTION = re.compile(r"\(\s*\*\s*(?:const\s+)?([\w$]+)[^()]*\)\s*\(")
_ALIAS = re.compile(r"(?:using|namespace)\s+([\w$]+)\s*=")
_FORWARD = re.compile(r"(?:struct|class|union)\s+([\w$]+)\s*")
_KEYWORD = re.compile(r"(?:extern\s+template|template|using\s+namespace|using|friend|static_assert|asm|__asm__)\b")
_INITIALISERS = re.compile(r"(?<!:):(?!:)")
_NOT_FUNCTIONS = {"decltype", "noexcept", "requires", "sizeof", "void", "explicit", "static_assert", "asm"}
_KINDS_BY_KEYWORD = {
    "template": DefinitionKind.INSTANTIATION,
    "using": DefinitionKind.USING,
    "using namespace": DefinitionKind.DIRECTIVE,
}


def _read_template_heads(text: str, definition: Definition, end: int) -> int:
    """Fills in the parameters of each leading `template <...>`, and returns the position after the last."""
    position = definition.start
    while match := _TEMPLATE.match(text, position, end):
        closer = syntax.closing_angle(text, match.end() - 1)
        if closer is None or closer >= end:
            break
        parameters = text[match.end() : closer].strip()
        definition.template = ", ".join(filter(None, (definition.template, parameters)))
        position = syntax.skip_space(text, closer + 1)
    return position


def _split_off_qualifier(definition: Definition) -> None:
    """Moves a trailing `A::B::` from the definition's head to its qualifier."""
    head = definition.head.rstrip()
    if head.endswith("::"):
        start = syntax.postfix_before(head, len(head) - 2)
        definition.qualifier = head[start:-2].strip()
        definition.head = head[:start]


def _find_function_name(flat: str) -> re.Match[str] | None:
    """Returns the `name(` in a header that is most likely to be the function's name."""
    candidates = [match for match in _CALLED.finditer(flat) if match[1].strip() not in _NOT_FUNCTIONS]
    for match in candidates:
        # A name in capitals that stands first is more likely a macro of a header that was not read.
        if not match[1].isupper() or ":" in flat[match.end() :]:
            return match
    return candidates[-1] if candidates else None


def _read_function(definition: Definition, start: int, header: str, flat: str) -> int | None:
    """Fills in a function's name and parameters. Returns their end in the header, or None if it is no function."""
    operator = _OPERATOR.search(header) if "operator" in header else None
    if operator:
        name = f"operator {''.join(operator[1].split())}"
        name_start = operator.start()
        paren = syntax.skip_space(header, operator.end())
    else:
        match = _find_function_name(flat)
        if match is None or "=" in flat[: match.start()]:
            return None
        name = "".join(match[1].split())
        name_start = match.start()
        paren = match.end() - 1
        definition.specialises = header[match.start(2) + 1 : match.end(2) - 1] if match[2] else None
    closer = syntax.closing(header, paren)
    definition.name = name
    definition.name_at = start + name_start
    definition.head = header[:name_start]
    definition.signature = header[paren + 1 : closer]
    definition.tail = header[closer + 1 :]
    _split_off_qualifier(definition)
    return closer + 1


def _read_record(definition: Definition, start: int, header: str, flat: str, record: re.Match[str]) -> None:
    """Fills in a class from a match of `_RECORD`."""
    names = [name for name in syntax.NAME.finditer(flat, *record.span(1)) if name[0] != "final"]
    definition.kind = DefinitionKind.RECORD
    if names:
        definition.head = header[: names[-1].start()]
        definition.name = names[-1][0]
        definition.name_at = start + names[-1].start()
    else:
        definition.head = header[: record.start(1)]
        definition.name = ""
        definition.name_at = -1
    definition.specialises = header[record.start(2) + 1 : record.end(2) - 1] if record[2] else None
    definition.signature = header[record.start(3) + 1 :] if record[3] else ""
    _split_off_qualifier(definition)


def read_block(text: str, definition: Definition, brace: int) -> bool:
    """Fills in the namespace, enum, class or function whose body this brace opens.

    Returns False if the brace opens something else, such as an initialiser, and the declaration goes on after it.
    """
    definition.template = None
    start = _read_template_heads(text, definition, brace)
    if constraint := _REQUIRES.match(text, start, brace):
        start = constraint.end()
    header = text[start:brace]
    if header.count("(") != header.count(")") or header.startswith("template") or header.rstrip().endswith("requires"):
        return False
    definition.body = brace
    if namespace := _NAMESPACE.fullmatch(header):
        definition.kind = DefinitionKind.NAMESPACE
        definition.head = header
        definition.name = "".join((namespace[1] or "").split())
        return True
    if "enum" in header and (enum := _ENUM.fullmatch(header)):
        definition.kind = DefinitionKind.ENUM
        definition.name = enum[2]
        definition.name_at = start + enum.start(2)
        definition.head = header[: enum.start(2)]
        definition.signature = (enum[3] or "").strip()
        return True
    flat = syntax.flattened(header)
    if record := _RECORD.fullmatch(flat):
        _read_record(definition, start, header, flat, record)
        return True
    parameters_end = _read_function(definition, start, header, flat)
    if parameters_end is None:
        return False
    if initialisers := _INITIALISERS.search(flat, parameters_end):
        if flat.rstrip()[-1] not in ")}.":
            return False  # the brace belongs to a member initialiser, as in `X() : x{0}`
        definition.body = start + initialisers.end()
        definition.tail = header[parameters_end : initialisers.start()]
    definition.kind = DefinitionKind.FUNCTION
    return True


def read_enumerators(text: str, enum: Definition, closer: int) -> Iterator[Definition]:
    """Yields the enumerators of an enum whose body ends at `closer`.

    An enumerator's `signature` is the last value that was written out, and its `tail` is the number to add to that.
    """
    base = "0"
    distance = 0
    position = enum.body
    for item in syntax.split_arguments(text[enum.body + 1 : closer]):
        name = syntax.NAME.match(item)
        if name is None:
            continue
        if "=" in item:
            base = item.partition("=")[2]
            distance = 0
        position = text.index(item, position)
        enumerator = Definition(
            DefinitionKind.ENUMERATOR, name[0], enum.start, enum.end, enum.parent, position, defined_type=enum
        )
        enumerator.signature = base
        enumerator.tail = str(distance)
        enumerator.body = position
        yield enumerator
        distance += 1
        position += len(item)


def _read_declarator(definition: Definition, declarator: str, position: int) -> str | None:
    """Fills in a variable's name, bounds and value. Returns the text before the name, or None if there is no name."""
    flat = syntax.flattened(declarator)
    equals = flat.find("=")
    pointer = _POINTER_TO_FUNCTION.search(declarator, 0, equals if equals >= 0 else len(declarator))
    if pointer and "(" not in flat[: pointer.start()]:
        definition.name = pointer[1]
        definition.name_at = position + pointer.start(1)
        definition.tail = "()"
        definition.signature = declarator[equals + 1 :] if equals >= 0 else ""
        return declarator[: pointer.start()]
    variable = _DECLARED.search(flat)
    if variable is None:
        return None
    definition.name = variable[1]
    definition.name_at = position + variable.start()
    definition.tail = declarator[variable.start(3) : variable.end(3)].strip()
    definition.specialises = declarator[variable.start(2) + 1 : variable.end(2) - 1] if variable[2] else None
    value = declarator[variable.end() :].strip()
    definition.signature = "{" + value if variable[4] == "{" else value
    return declarator[: variable.start()]


def read_declarators(text: str, blank: Definition, start: int, end: int) -> Iterator[Definition]:
    """Yields the variables or the typedefs of a list such as `int a = 1, *b`.

    Each starts as a copy of `blank`, whose `head` holds the type if that is known already.
    """
    common_type = blank.head or None
    position = start
    for declarator in syntax.split_arguments(text[start:end]):
        position = text.index(declarator, position)
        definition = dataclasses.replace(blank, kind=DefinitionKind.VARIABLE)
        before_name = _read_declarator(definition, declarator, position)
        if before_name is None:
            return
        if common_type is None:
            definition.head = before_name
            common_type = before_name.rstrip("*& \t\n")
        else:
            definition.head = f"{common_type} {before_name}"
        definition.body = definition.name_at + len(definition.name)
        _split_off_qualifier(definition)
        if "typedef" in definition.specifiers:
            definition.kind = DefinitionKind.ALIAS
            definition.signature = definition.head.replace("typedef", "", 1) + definition.tail
        position += len(declarator)
        yield definition


def read_statement(text: str, definition: Definition, end: int) -> list[Definition]:
    """Returns the definitions of a declaration that has no body and ends with the `;` at `end`."""
    definition.template = None
    definition.body = definition.start
    start = _read_template_heads(text, definition, end)
    header = text[start:end]
    flat = syntax.flattened(header)
    if alias := _ALIAS.match(header):
        definition.kind = DefinitionKind.ALIAS
        definition.name = alias[1]
        definition.name_at = start + alias.start(1)
        definition.head = header[: alias.start(1)]
        definition.signature = header[alias.end() :].strip()
    elif keyword := _KEYWORD.match(header):
        definition.head = " ".join(keyword[0].split())
        definition.signature = header[keyword.end() :].strip()
        definition.kind = _KINDS_BY_KEYWORD.get(definition.head, DefinitionKind.OTHER)
        if definition.kind is DefinitionKind.USING:
            definition.name, definition.name_at = syntax.name_before(text, end)
    elif forward := _FORWARD.fullmatch(header):
        definition.kind = DefinitionKind.FORWARD
        definition.name = forward[1]
        definition.name_at = start + forward.start(1)
    elif _may_be_prototype(header, flat) and _read_function(definition, start, header, flat) is not None:
        definition.kind = DefinitionKind.PROTOTYPE
        definition.body = end
    else:
        blank = Definition(DefinitionKind.OTHER, "", definition.start, definition.end, definition.parent)
        blank.template = definition.template
        blank.body = definition.start
        return list(read_declarators(text, blank, start, end)) or [blank]
    return [definition]


def _may_be_prototype(header: str, flat: str) -> bool:
    if "(" not in flat or header.startswith("typedef"):
        return False
    return "operator" in header or not _POINTER_TO_FUNCTION.match(header, flat.index("("))
