"""Reads one declaration at namespace or class scope."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator

from kbuild.checking.analysis import syntax
from kbuild.checking.analysis.reach.definitions import Definition, Kind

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


def _after_templates(text: str, definition: Definition, end: int) -> int:
    position = definition.start
    while match := _TEMPLATE.match(text, position, end):
        closer = syntax.closing_angle(text, match.end() - 1)
        if closer is None or closer >= end:
            break
        own = text[match.end() : closer].strip()
        definition.template = ", ".join(filter(None, (definition.template, own)))
        position = syntax.skip_space(text, closer + 1)
    return position


def _take_qualifier(definition: Definition) -> None:
    head = definition.head.rstrip()
    if head.endswith("::"):
        start = syntax.postfix_before(head, len(head) - 2)
        definition.qualifier, definition.head = head[start:-2].strip(), head[:start]


def _function(definition: Definition, start: int, header: str, flat: str) -> int | None:
    """Fill in the name and the parameters, and return where these end; None if it is no function."""
    if operator := "operator" in header and _OPERATOR.search(header):
        name, name_start = f"operator {''.join(operator[1].split())}", operator.start()
        paren = syntax.skip_space(header, operator.end())
    else:
        calls = [call for call in _CALLED.finditer(flat) if call[1].strip() not in _NOT_FUNCTIONS]
        # A name in capitals that stands first is more likely a macro of a header that was not read.
        call = next((call for call in calls if not call[1].isupper() or ":" in flat[call.end() :]), None)
        call = call or (calls[-1] if calls else None)
        if call is None or "=" in flat[: call.start()]:
            return None
        name, name_start, paren = "".join(call[1].split()), call.start(), call.end() - 1
        definition.specialises = header[call.start(2) + 1 : call.end(2) - 1] if call[2] else None
    end = syntax.closing(header, paren)
    definition.name, definition.name_at, definition.head = name, start + name_start, header[:name_start]
    definition.signature, definition.tail = header[paren + 1 : end], header[end + 1 :]
    _take_qualifier(definition)
    return end + 1


def read_block(text: str, definition: Definition, brace: int) -> bool:
    """Fill in what this brace opens. False if it is only a part of a declaration that goes on."""
    definition.template = None
    start = _after_templates(text, definition, brace)
    if constraint := _REQUIRES.match(text, start, brace):
        start = constraint.end()
    header = text[start:brace]
    if header.count("(") != header.count(")") or header.startswith("template") or header.rstrip().endswith("requires"):
        return False
    definition.body = brace
    if namespace := _NAMESPACE.fullmatch(header):
        definition.kind, definition.head = Kind.NAMESPACE, header
        definition.name = "".join((namespace[1] or "").split())
        return True
    if "enum" in header and (enum := _ENUM.fullmatch(header)):
        definition.kind, definition.name, definition.name_at = Kind.ENUM, enum[2], start + enum.start(2)
        definition.head, definition.signature = header[: enum.start(2)], (enum[3] or "").strip()
        return True
    flat = syntax.flattened(header)
    if record := _RECORD.fullmatch(flat):
        names = [name for name in syntax.NAME.finditer(flat, *record.span(1)) if name[0] != "final"]
        definition.kind, definition.head = Kind.RECORD, header[: names[-1].start() if names else record.start(1)]
        definition.name, definition.name_at = (names[-1][0], start + names[-1].start()) if names else ("", -1)
        definition.specialises = header[record.start(2) + 1 : record.end(2) - 1] if record[2] else None
        definition.signature = header[record.start(3) + 1 :] if record[3] else ""
        _take_qualifier(definition)
        return True
    after = _function(definition, start, header, flat)
    if after is None:
        return False
    if initialisers := _INITIALISERS.search(flat, after):
        if flat.rstrip()[-1] not in ")}.":
            return False
        definition.body, definition.tail = start + initialisers.end(), header[after : initialisers.start()]
    definition.kind = Kind.FUNCTION
    return True


def enumerators(text: str, enum: Definition, closer: int) -> Iterator[Definition]:
    """Each one's `signature` is its value, and `tail` its distance from that."""
    base, distance, position = "0", 0, enum.body
    for item in syntax.split_arguments(text[enum.body + 1 : closer]):
        if name := syntax.NAME.match(item):
            if "=" in item:
                base, distance = item.partition("=")[2], 0
            position = text.index(item, position)
            constant = Definition(Kind.ENUMERATOR, name[0], enum.start, enum.end, enum.parent, position, of_type=enum)
            constant.signature, constant.tail, constant.body = base, str(distance), position
            yield constant
            distance, position = distance + 1, position + len(item)


def declarators(text: str, blank: Definition, start: int, end: int) -> Iterator[Definition]:
    """The variables or the typedefs of `int a = 1, *b`. `blank.head` holds the type, if that is known already."""
    shared, position = blank.head or None, start
    for part in syntax.split_arguments(text[start:end]):
        position = text.index(part, position)
        flat, one = syntax.flattened(part), dataclasses.replace(blank, kind=Kind.VARIABLE)
        pointer = _POINTER_TO_FUNCTION.search(part, 0, flat.find("=") if "=" in flat else len(part))
        if pointer and "(" not in flat[: pointer.start()]:
            before, one.name, one.name_at = part[: pointer.start()], pointer[1], position + pointer.start(1)
            one.tail, one.signature = "()", part[flat.find("=") + 1 :] if "=" in flat else ""
        elif variable := _DECLARED.search(flat):
            before, one.name, one.name_at = part[: variable.start()], variable[1], position + variable.start()
            value = part[variable.end() :].strip()
            one.tail = part[slice(*variable.span(3))].strip()
            one.specialises = part[variable.start(2) + 1 : variable.end(2) - 1] if variable[2] else None
            one.signature = "{" + value if variable[4] == "{" else value
        else:
            return
        one.head, one.body = before if shared is None else f"{shared} {before}", one.name_at + len(one.name)
        _take_qualifier(one)
        shared = before.rstrip("*& \t\n") if shared is None else shared
        if "typedef" in one.specifiers:
            one.kind, one.signature = Kind.ALIAS, one.head.replace("typedef", "", 1) + one.tail
        position += len(part)
        yield one


def read_statement(text: str, definition: Definition, end: int) -> list[Definition]:
    """What a declaration that ends with the `;` at `end` declares."""
    definition.template, definition.body = None, definition.start
    start = _after_templates(text, definition, end)
    header = text[start:end]
    flat = syntax.flattened(header)
    if alias := _ALIAS.match(header):
        definition.kind, definition.name, definition.name_at = Kind.ALIAS, alias[1], start + alias.start(1)
        definition.head, definition.signature = header[: alias.start(1)], header[alias.end() :].strip()
    elif keyword := _KEYWORD.match(header):
        definition.head, definition.signature = " ".join(keyword[0].split()), header[keyword.end() :].strip()
        kinds = {"template": Kind.INSTANTIATION, "using": Kind.USING, "using namespace": Kind.DIRECTIVE}
        definition.kind = kinds.get(definition.head, Kind.OTHER)
        if definition.kind is Kind.USING:
            definition.name, definition.name_at = syntax.name_before(text, end)
    elif forward := _FORWARD.fullmatch(header):
        definition.kind, definition.name, definition.name_at = Kind.FORWARD, forward[1], start + forward.start(1)
    elif _is_prototype(header, flat) and _function(definition, start, header, flat) is not None:
        definition.kind, definition.body = Kind.PROTOTYPE, end
    else:
        blank = Definition(Kind.OTHER, "", definition.start, definition.end, definition.parent)
        blank.template, blank.body = definition.template, definition.start
        return list(declarators(text, blank, start, end)) or [blank]
    return [definition]


def _is_prototype(header: str, flat: str) -> bool:
    if "(" not in flat or header.startswith("typedef"):
        return False
    return "operator" in header or not _POINTER_TO_FUNCTION.match(header, flat.index("("))
