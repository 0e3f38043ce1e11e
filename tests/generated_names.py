"""A host use and a device use of every name in the tables that comes or goes, read by kbuild and judged by nvcc."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from kbuild.checking.analysis import settings, unit
from kbuild.cuda import catalog, names, releases, seen_headers, targets
from kbuild.project.sources.reader import Reader

_SPACES = ("", "__device__")
_EMITS = "__global__ void root() {{ {} }}\n"


class Outcome(NamedTuple):
    uses: int
    rejected: int  # by nvcc
    found: int  # of those, by reading and for certain
    doubted: int  # and as possible
    false_errors: list[str]


def _statements(name, toolkit):
    if toolkit.specialisations(name):
        opened = f"using namespace {name.rpartition('::')[0]};"
        return [f"{opened} {name}<{', '.join(arguments)}> v;" for arguments in toolkit.specialisations(name)]
    if forms := [form for form in toolkit.forms(name) if "?" not in "".join(form.types)]:
        declared = ("".join(f"{kind} a{n}{{}}; " for n, kind in enumerate(form.types)) for form in forms)
        calls = (f"{name}({', '.join(f'a{n}' for n in range(len(form.types)))});" for form in forms)
        return list(map(str.__add__, declared, calls))
    if name.startswith("cub::Device") and name.count("::") == 2:
        return [f"struct S : {name.rpartition('::')[0]} {{ using {name}; }};"]
    if any(home.value for home in toolkit.seen_headers.macro_homes(name)):
        return [f"(void)({name});"]
    # What a macro with no known value expands to may be anything, and may derail the lines after it.
    is_macro = any(toolkit.seen_headers.macro_homes(name)) and not re.fullmatch("PFN_.*|(?:cu|nv)[a-z]*[A-Z].*", name)
    return [] if is_macro else [f"using {name if '::' in name else '::' + name};"]


def _is_left_out(name, toolkit, front):
    """A toolkit of wheels may lack a library that its other headers would bring in."""
    here = releases.only(front.release)
    files = {home.file for home in toolkit.seen_headers.homes(name) if home.releases & here}
    return bool(files) and files.isdisjoint(front.shipped) and all(map(catalog.shipped, files))


def uses(headers, target, front):
    seen = seen_headers.initial()
    for header in headers:
        seen = seen.plus(header)
    toolkit = names.of(seen, target, False)
    suspects = sorted(name for listed in toolkit.suspects.values() for name in listed)
    found = [one for name in suspects if not _is_left_out(name, toolkit, front) for one in _statements(name, toolkit)]
    members = sorted(name.partition(".") for listed in toolkit.members.values() for name in listed)
    return found + [
        f"{record} v; (void)sizeof(v.{path});" for record, _, path in members if toolkit.presence(record).surely
    ]


def _source(headers, functions):
    """One function a line, so that the lines of the errors tell them apart."""
    lines = [f"{space} void f{n}() {{ {statement} }}" for n, (space, statement) in enumerate(functions)]
    calls = " ".join(f"f{n}();" for n, (space, _) in enumerate(functions) if space)
    return "".join(f"#include <{header}>\n" for header in headers) + "\n".join(lines) + "\n" + _EMITS.format(calls)


def _read(headers, functions, target, release):
    """The functions on which reading is certain that the release fails, and those on which it may."""
    with tempfile.TemporaryDirectory() as scratch:
        # With a suppression about, the same cause is reported in every place that has it.
        Path(scratch, "k.cu").write_text(_source(headers, functions) + "int end; // kbuild: ignore[none]\n")
        variants = [(settings.of_flags((), scratch, ()), releases.only(release))]
        found = unit.analyse(Reader(), f"{scratch}/k.cu", scratch, target, variants)
    assert not found.problem, found.problem
    certain, possible = set(), set()
    for one in found.requirements:
        if 0 <= (line := one.location.line - len(headers) - 1) < len(functions):
            (possible if one.doubt else certain).add(functions[line])
    return certain, possible - certain


def _rejected(headers, functions, target, front):
    """The front end reports some errors only once the others are gone."""
    rejected = set()
    while left := [function for function in functions if function not in rejected]:
        said = front.run(_source(headers, left), target, "-ptx", "-Xcudafe=--error_limit=1000000").stderr
        lines = {int(line) - len(headers) - 1 for line in re.findall(r"^probe\.cu\((\d+)\): error", said, re.M)}
        if not (fresh := {left[line] for line in lines if 0 <= line < len(left)}):
            break
        rejected |= fresh
    return rejected


def compare(headers, target, front, every=1):
    here = releases.only(front.release)
    assert targets.available(target) & here
    functions = [(space, statement) for statement in uses(headers, target, front)[::every] for space in _SPACES]
    headers = [header for header in headers if catalog.shipped(header) & here]
    read, doubted = set(), set()
    for start in range(0, len(functions), 200):
        certain, possible = _read(headers, functions[start : start + 200], target, front.release)
        read, doubted = read | certain, doubted | possible
    rejected = _rejected(headers, functions, target, front)
    # What the front end lets by may still fail in ptxas, which does not say where.
    built = [
        one for one in sorted(read - rejected) if not front.run(_source(headers, [one]), target, "-cubin").returncode
    ]
    rejected |= read.difference(built)
    return Outcome(
        len(functions), len(rejected), len(read & rejected), len(doubted & rejected), [" ".join(one) for one in built]
    )
