"""Reads what compilers say. No other module looks into their words."""

from __future__ import annotations

import re
from typing import NamedTuple

from kbuild.project.dependencies import known
from kbuild.project.dependencies.dependency import owner_of

_ERROR_LINE = re.compile(r"^.*\b(?:error|fatal)\b\s*(?:#\S+)?\s*:.*$", re.M | re.I)
# As nvcc's front end, gcc and ptxas name a place.
_PLACE = re.compile(
    r"(?:ptxas )?(?P<path>[^\n:]+?)(?:\((?P<a>\d+)\)|:(?P<b>\d+)(?::(?P<column>\d+))?|, line (?P<c>\d+))[:;] "
)
_INSTANTIATED_AT = re.compile(r"at line (\d+) of (.+)$", re.M)
_OF_PTXAS = re.compile(r"ptxas(?:: |\b.*?\b(?:error|fatal) *: *)")
# What a tool calls its own message. It stands first, or right after the place, where no user's text can.
# The host compiler's driver is fatal when a program of its own was killed, which is no message about the input.
_SEVERITY = re.compile(
    r"\s*(?:(?:ptxas|nvlink|nvcc|cc1\w*|<command-line>):? +|[\w+.-]+: (?=error))?"
    r"((?:fatal|catastrophic)(?: error)?|error)\b",
    re.I,
)
_FORETELLING = re.compile(r"warning #2028[01]-D: ")
_MISSING_HEADER = re.compile(r"error: (\S+): No such file or directory|cannot open source file \"([^\"]+)\"")
_UNDEFINED = re.compile(r'identifier "(\w+)" is undefined|\W(\w+)\W was not declared in this scope')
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


class Blamed(NamedTuple):
    path: str  # as the compiler spells it
    line: int
    column: int = 0  # if it says


class Failure(NamedTuple):
    """A log's first error."""

    line: str  # whole
    message: str  # without its place
    places: list[Blamed]  # where it is, and then what instantiated that
    is_of_ptxas: bool

    @property
    def _severity(self) -> str:
        place = _PLACE.match(self.line)
        found = _SEVERITY.match(self.line, place.end() if place else 0)
        return found[1].lower() if found else ""

    @property
    def is_diagnostic(self) -> bool:
        """Is it a compiler's finding in its input, rather than a tool's giving up?"""
        is_of_the_input = bool(self.places) or self.line.startswith(("ptxas", "nvlink", "cc1"))
        return (self._severity == "error" and is_of_the_input) or bool(self.places and self.missing_header)

    @property
    def is_fatal(self) -> bool:
        """Did a tool give up in good order, as it would again?"""
        return bool(self._severity) and not self.line.startswith("nvcc error")

    @property
    def missing_header(self) -> str | None:
        found = _MISSING_HEADER.search(self.line)
        return found and (found[1] or found[2])

    @property
    def undefined_name(self) -> str | None:
        found = _UNDEFINED.search(self.line)
        return found and (found[1] or found[2])


def _is_an_error(line: re.Match[str]) -> bool:
    """A warning, and a source line that is shown with one, may hold the user's own "error:"."""
    place = _PLACE.match(line[0])
    return not line[0][0].isspace() and not (place and line[0][place.end() :].lstrip().startswith(("warning", "note")))


def failure(log: str) -> Failure:
    first = next(filter(_is_an_error, _ERROR_LINE.finditer(log)), None)
    line = " ".join((first[0] if first else log.strip().partition("\n")[0]).split())[:_LONGEST_ERROR]
    place = _PLACE.match(line)
    places = (
        [Blamed(place["path"], int(place["a"] or place["b"] or place["c"]), int(place["column"] or 0))] if place else []
    )
    if of_ptxas := _OF_PTXAS.match(line):
        return Failure(line, f"ptxas: {line[of_ptxas.end() :]}", places, True)
    notes = log[first.end() :].partition("\n\n")[0] if first else ""
    places += [Blamed(path, int(number)) for number, path in _INSTANTIATED_AT.findall(notes)]
    return Failure(line, line[place.end() :] if place else line, places, False)


def hint(log: str) -> str:
    """What to do about a failure that people often meet; empty for the others."""
    if dependency := owner_of(failure(log).missing_header or "", known.PLAIN):
        return f'{dependency.how_to_get}, and list "{dependency.name}" in depends'
    return next((advice for pattern, advice in _HINTS.items() if re.search(pattern, log)), "")


def used_the_clock(log: str) -> bool:
    """Tells whether the source used the time of day, which -Wdate-time reports however the macro was spelled."""
    return "[-Wdate-time]" in log


def lacks_a_symbol(error: str) -> bool:
    return bool(re.match(r"nvlink error *: Undefined reference", error))


def foretelling(log: str) -> Failure | None:
    """The first warning that a kernel will not link, on this release or a later one."""
    line = next((line for line in log.splitlines() if _FORETELLING.search(line) and not line[0].isspace()), None)
    return failure(line) if line else None


def count_warnings(log: str) -> int:
    return len(_WARNING.findall(log))


def without_warnings(log: str) -> str:
    return _WARNING_BLOCK.sub("", log + "\n")


class Resources(NamedTuple):
    """The resources that one kernel uses. Sizes are in bytes."""

    name: str
    registers: int
    spill_stores: int
    spill_loads: int
    stack: int
    shared: int


def kernels_in(log: str) -> list[Resources]:
    """Parses what `ptxas -v` says."""
    found = []
    for name, report in re.findall(r"Compiling entry function '([^']+)'(.*?Used \d+ registers[^\n]*)", log, re.S):
        own = report.partition(f"Function properties for {name}")[2] or report
        units = (r"registers", "bytes spill stores", "bytes spill loads", "bytes stack frame", "bytes smem")
        found.append(
            Resources(name, *(int(match[1]) if (match := re.search(rf"(\d+) {unit}", own)) else 0 for unit in units))
        )
    return found
