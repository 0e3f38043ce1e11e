"""Compares kbuild with nvcc on a host use and a device use of every toolkit name that some release adds or removes."""

import re
import tempfile
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from kbuild.checking.analysis import settings, unit
from kbuild.cuda import catalog, names, releases, seen_headers, targets
from kbuild.project.sources.reader import Reader

_EXECUTION_SPACES = ("", "__device__")
_ROOT_KERNEL = "__global__ void root() {{ {} }}\n"


class Outcome(NamedTuple):
    """Holds the counts of one comparison, and the uses that kbuild wrongly called errors."""

    uses: int
    rejected: int  # the uses that nvcc rejects
    found: int  # the rejected uses that kbuild reports as certain errors
    doubted: int  # the rejected uses that kbuild reports as possible errors
    false_errors: list[str]


def _call(name, types):
    """Returns statements that declare a variable of each type, and call the function with those variables."""
    declarations = "".join(f"{kind} a{n}{{}}; " for n, kind in enumerate(types))
    arguments = ", ".join(f"a{n}" for n in range(len(types)))
    return f"{declarations}{name}({arguments});"


def _statements(name, toolkit):
    """Returns statements that each use the name, in a way that suits the kind of thing that it names."""
    scope = name.rpartition("::")[0]
    if specialisations := toolkit.specialisations(name):
        return [f"using namespace {scope}; {name}<{', '.join(arguments)}> v;" for arguments in specialisations]
    if forms := [form for form in toolkit.forms(name) if "?" not in "".join(form.types)]:
        return [_call(name, form.types) for form in forms]
    if name.startswith("cub::Device") and name.count("::") == 2:
        return [f"struct S : {scope} {{ using {name}; }};"]
    if any(home.value for home in toolkit.seen_headers.macro_homes(name)):
        return [f"(void)({name});"]
    # A macro with no known value may expand to anything, and may break the lines after it.
    is_macro = any(toolkit.seen_headers.macro_homes(name)) and not re.fullmatch("PFN_.*|(?:cu|nv)[a-z]*[A-Z].*", name)
    if is_macro:
        return []
    qualified_name = name if "::" in name else f"::{name}"
    return [f"using {qualified_name};"]


def _library_is_missing(name, toolkit, front):
    """Tells whether the name's headers are not installed.

    A toolkit made of wheels may lack a library that its other headers would include.
    """
    release_set = releases.only(front.release)
    files = {home.file for home in toolkit.seen_headers.homes(name) if home.releases & release_set}
    return bool(files) and files.isdisjoint(front.shipped) and all(map(catalog.shipped, files))


def uses(headers, target, front):
    """Returns statements that use each name and struct member of the headers that differs between releases."""
    visible_headers = seen_headers.initial()
    for header in headers:
        visible_headers = visible_headers.plus(header)
    toolkit = names.for_headers(visible_headers, target, False)
    statements = []
    for name in sorted(chain.from_iterable(toolkit.suspects.values())):
        if not _library_is_missing(name, toolkit, front):
            statements += _statements(name, toolkit)
    members = chain.from_iterable(toolkit.members.values())
    for record, _, path in sorted(member.partition(".") for member in members):
        if toolkit.presence(record).surely:
            statements.append(f"{record} v; (void)sizeof(v.{path});")
    return statements


def _source(headers, functions):
    """Returns a source with one function on each line, so that an error's line number identifies the function.

    A function is given as its execution space and its body.
    """
    includes = "".join(f"#include <{header}>\n" for header in headers)
    lines = [f"{space} void f{n}() {{ {statement} }}" for n, (space, statement) in enumerate(functions)]
    calls = " ".join(f"f{n}();" for n, (space, _) in enumerate(functions) if space)
    return includes + "\n".join(lines) + "\n" + _ROOT_KERNEL.format(calls)


def _static_failures(headers, functions, target, release):
    """Returns the functions that kbuild is certain will fail on the release, and those that it says may fail."""
    with tempfile.TemporaryDirectory() as scratch:
        # If a source has any suppression, kbuild reports a cause at every place where it occurs.
        Path(scratch, "k.cu").write_text(_source(headers, functions) + "int end; // kbuild: ignore[none]\n")
        variants = [(settings.from_flags((), scratch, ()), releases.only(release))]
        findings = unit.analyse(Reader(), f"{scratch}/k.cu", scratch, target, variants)
    assert not findings.problem, findings.problem
    certain = set()
    possible = set()
    for requirement in findings.requirements:
        index = requirement.location.line - len(headers) - 1
        if not 0 <= index < len(functions):
            continue
        if requirement.doubt:
            possible.add(functions[index])
        else:
            certain.add(functions[index])
    return certain, possible - certain


def _nvcc_failures(headers, functions, target, front):
    """Returns the functions that nvcc's front end rejects.

    It compiles repeatedly, because the front end reports some errors only after the others are gone.
    """
    failures = set()
    while remaining := [function for function in functions if function not in failures]:
        errors = front.run(_source(headers, remaining), target, "-ptx", "-Xcudafe=--error_limit=1000000").stderr
        indexes = {int(line) - len(headers) - 1 for line in re.findall(r"^probe\.cu\((\d+)\): error", errors, re.M)}
        new_failures = {remaining[index] for index in indexes if 0 <= index < len(remaining)}
        if not new_failures:
            break
        failures |= new_failures
    return failures


def compare(headers, target, front, stride=1):
    """Compares kbuild's verdicts with nvcc's on every `stride`-th use of the headers' names, and returns an Outcome."""
    release_set = releases.only(front.release)
    assert targets.available(target) & release_set
    functions = []
    for statement in uses(headers, target, front)[::stride]:
        functions += [(space, statement) for space in _EXECUTION_SPACES]
    headers = [header for header in headers if catalog.shipped(header) & release_set]
    certain = set()
    possible = set()
    for start in range(0, len(functions), 200):
        batch_certain, batch_possible = _static_failures(headers, functions[start : start + 200], target, front.release)
        certain |= batch_certain
        possible |= batch_possible
    failures = _nvcc_failures(headers, functions, target, front)
    # A function that the front end accepts may still fail in ptxas, which does not say where. So each is built alone.
    false_errors = []
    for function in sorted(certain - failures):
        if front.run(_source(headers, [function]), target, "-cubin").returncode:
            failures.add(function)
        else:
            false_errors.append(" ".join(function))
    return Outcome(len(functions), len(failures), len(certain & failures), len(possible & failures), false_errors)
