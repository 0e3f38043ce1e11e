"""Parses compiler logs. No other module depends on the wording of a compiler's messages."""

from __future__ import annotations

import re
from typing import NamedTuple

from kbuild.project.dependencies import known
from kbuild.project.dependencies.dependency import owner_of

_ERROR_LINE = re.compile(r"^.*\b(?:error|fatal)\b\s*(?:#\S+)?\s*:.*$", re.M | re.I)
# A source location, in the formats of nvcc's front end (group a), gcc (b) and ptxas (c).
_PLACE = re.compile(
    r"(?:ptxas )?(?P<path>[^\n:]+?)(?:\((?P<a>\d+)\)|:(?P<b>\d+)(?::(?P<column>\d+))?|, line (?P<c>\d+))[:;] "
)
_INSTANTIATED_AT = re.compile(r"at line (\d+) of (.+)$", re.M)
_PTXAS_PREFIX = re.compile(r"ptxas(?:: |\b.*?\b(?:error|fatal) *: *)")
# The severity that a tool gives its message. It comes first or right after the location, where user text cannot appear.
# The host compiler's driver says "fatal error" when one of its subprocesses was killed. That says nothing about the
# input, so it is not matched.
_SEVERITY = re.compile(
    r"\s*(?:(?:ptxas|nvlink|nvcc|cc1\w*|<command-line>):? +|[\w+.-]+: (?=error))?"
    r"((?:fatal|catastrophic)(?: error)?|error)\b",
    re.I,
)
_LINK_WARNING = re.compile(r"warning #2028[01]-D: ")
_MISSING_HEADER = re.compile(r"error: (\S+): No such file or directory|cannot open source file \"([^\"]+)\"")
_WARNING = re.compile(r"\bwarning\b\s*(?:#\S+)?\s*:")
_WARNING_BLOCK = re.compile(r"^(?:.*\bwarning\b\s*(?:#\S+)?\s*:|Remark: ).*\n(?:[ \t].*\n|\n)*", re.M)
_HINTS = {
    "nv/target.?(?:: No such|\\n)": "this toolkit lacks CCCL; run `pip install 'cuda-toolkit[cccl]'`",
    "Illegal vector size: 8|Vector type too large": "a 256-bit access needs CUDA 12.9 and sm_100 or newer",
    "host functions are not allowed|cannot open source file": (
        "NVRTC has no host code and few host headers; try --engine nvcc"
    ),
}
_LONGEST_ERROR = 400


class Location(NamedTuple):
    """Names a place in a source that a compiler's message points to."""

    path: str  # as the compiler spells it
    line: int
    column: int = 0  # 0 if the compiler gives none


class Failure(NamedTuple):
    """Describes the first error in a log."""

    line: str  # the full line
    message: str  # the line without its location
    places: list[Location]  # the error's location, then the template instantiations that led to it
    is_from_ptxas: bool

    @property
    def _severity(self) -> str:
        place = _PLACE.match(self.line)
        match = _SEVERITY.match(self.line, place.end() if place else 0)
        return match[1].lower() if match else ""

    @property
    def is_diagnostic(self) -> bool:
        """Tells whether a compiler found an error in its input, as opposed to a tool giving up."""
        if self.places and self.missing_header:
            return True
        is_about_the_input = bool(self.places) or self.line.startswith(("ptxas", "nvlink", "cc1"))
        return self._severity == "error" and is_about_the_input

    @property
    def is_fatal(self) -> bool:
        """Tells whether a tool stopped with an error message of its own, so that a rerun should fail the same way."""
        return bool(self._severity) and not self.line.startswith("nvcc error")

    @property
    def missing_header(self) -> str | None:
        """Returns the name of the header that was not found, if that is the error."""
        match = _MISSING_HEADER.search(self.line)
        return (match[1] or match[2]) if match else None


def _is_an_error(match: re.Match[str]) -> bool:
    """Tells a real error from a warning, a note or a quoted source line that contains the user's own "error:"."""
    line = match[0]
    if line[0].isspace():
        return False
    place = _PLACE.match(line)
    if not place:
        return True
    return not line[place.end() :].lstrip().startswith(("warning", "note"))


def failure(log: str) -> Failure:
    """Parses the log's first error. If no line looks like an error, the first line is used."""
    first_error = next(filter(_is_an_error, _ERROR_LINE.finditer(log)), None)
    raw_line = first_error[0] if first_error else log.strip().partition("\n")[0]
    line = " ".join(raw_line.split())[:_LONGEST_ERROR]
    places = []
    if place := _PLACE.match(line):
        line_number = int(place["a"] or place["b"] or place["c"])
        places.append(Location(place["path"], line_number, int(place["column"] or 0)))
    if ptxas_prefix := _PTXAS_PREFIX.match(line):
        return Failure(line, f"ptxas: {line[ptxas_prefix.end() :]}", places, True)
    notes = log[first_error.end() :].partition("\n\n")[0] if first_error else ""
    places += [Location(path, int(number)) for number, path in _INSTANTIATED_AT.findall(notes)]
    return Failure(line, line[place.end() :] if place else line, places, False)


def hint(log: str) -> str:
    """Returns advice for a common failure, or an empty string for any other."""
    if dependency := owner_of(failure(log).missing_header or "", known.DESCRIPTIONS):
        return f'{dependency.how_to_get}, and list "{dependency.name}" in depends'
    return next((advice for pattern, advice in _HINTS.items() if re.search(pattern, log)), "")


def used_the_clock(log: str) -> bool:
    """Tells whether the source used the time of day, which -Wdate-time reports however the macro was spelled."""
    return "[-Wdate-time]" in log


def lacks_a_symbol(error: str) -> bool:
    """Tells whether the error is nvlink's report of an undefined reference."""
    return bool(re.match(r"nvlink error *: Undefined reference", error))


def link_warning(log: str) -> Failure | None:
    """Returns the first warning that a kernel will not link, on this release or a later one."""
    line = next((line for line in log.splitlines() if _LINK_WARNING.search(line) and not line[0].isspace()), None)
    return failure(line) if line else None


def count_warnings(log: str) -> int:
    return len(_WARNING.findall(log))


def without_warnings(log: str) -> str:
    return _WARNING_BLOCK.sub("", log + "\n")


class Resources(NamedTuple):
    """Holds the resources that one kernel uses. Sizes are in bytes."""

    name: str
    registers: int
    spill_stores: int
    spill_loads: int
    stack: int
    shared: int


def _number_before(unit: str, text: str) -> int:
    match = re.search(rf"(\d+) {unit}", text)
    return int(match[1]) if match else 0


def kernel_resources(log: str) -> list[Resources]:
    """Parses each kernel's resource usage from the output of `ptxas -v`."""
    units = ("registers", "bytes spill stores", "bytes spill loads", "bytes stack frame", "bytes smem")
    kernels = []
    for name, report in re.findall(r"Compiling entry function '([^']+)'(.*?Used \d+ registers[^\n]*)", log, re.S):
        properties = report.partition(f"Function properties for {name}")[2] or report
        kernels.append(Resources(name, *(_number_before(unit, properties) for unit in units)))
    return kernels
