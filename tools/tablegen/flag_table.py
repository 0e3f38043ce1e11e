"""Measures the options of nvcc and ptxas: `--help` gives the candidates, and each release is run with them."""

from __future__ import annotations

import functools
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kbuild.cuda import commandline, releases
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common

_OPTION = re.compile(r"^(--[\w-]+)(.*?)\((-[\w-]+)\) *\n((?:[ \t]+.*\n)*)", re.M)
_UNKNOWN_OPTION = re.compile(r"Unknown option")
_UNKNOWN_VALUE = re.compile(r"Unknown option|is not defined for option|Unsupported|Invalid", re.I)
# Words that people bring from gcc. No help text lists them, so only a measurement makes their rejection certain.
_GCC_OPTIONS = """@file -Wall -Wextra -Wpedantic -fPIC -fpic -fopenmp -pthread -ffast-math -fno-exceptions -fno-rtti
    -fvisibility=hidden -march=native -mavx2 -Os -Ofast -pedantic"""
_DIALECTS = [f"{kind}++{year}" for kind in ("c", "gnu") for year in "98 03 0x 11 1y 14 1z 17 2a 20 2b 23 2c 26".split()]  # noqa: SIM905
_UNKNOWN_WORD = re.compile(r"Unknown option|Don't know what to do|expected a number")
_TOOLS = ("nvcc", "ptxas")
_WITH_INPUT = {"nvcc": ("--dryrun", "-c", "k.cu"), "ptxas": ("-arch=sm_80", "k.ptx")}
# The releases before the oldest installable nvcc cannot be measured. This gives the first release that has an option
# or a value, and the source of that fact.
_DOCUMENTED = {
    "--std=c++20": {"since": "12.0", "source": "kokkos/kokkos#5977, aws/aws-ofi-nccl#1380"},
    "--split-compile": {"since": "12.1", "source": "tile-ai/tilelang#2809, NVIDIA/cuopt#1722"},
}


def _program(toolkit: Toolkit, tool: str) -> Path | None:
    return toolkit.nvcc if tool == "nvcc" else toolkit.ptxas


def _add_listed_options(toolkit: Toolkit, tool: str, options: dict[str, dict[str, Any]]) -> None:
    """Adds the options and the values in this release's `--help` to `options`."""
    command = [str(_program(toolkit, tool)), "--help"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for name, argument, short, description in _OPTION.findall(usage):
        record = options.setdefault(name, {"short": short, "value": False, "values": set()})
        if not argument.strip() and name not in ("--help", "--version") and "checked" not in record:
            # The help text leaves out some options' arguments.
            record["checked"] = subprocess.run([command[0], name], capture_output=True, text=True).stderr
        record["value"] |= bool(argument.strip()) or "argument expected" in record.get("checked", "")
        if name not in (*commandline.TARGET_OPTIONS, "--gpu-name"):
            record["values"] |= set(re.findall(r"'([^'\s]+)'", description.partition("Allowed values")[2]))
            if choices := re.fullmatch(r" *(?:[\[{]|<(?=.*\|))([\w+|,-]+)[\]}>] *", argument):
                record["values"] |= set(re.split(r"[|,]", choices[1]))


def accepted_by(tool: str, probes: Sequence[tuple[str, bool]], toolkit: Toolkit) -> list[bool]:
    """Tells whether the tool accepts each probe. A probe is a word, and whether its value is being tested too."""

    def accepts(word: str, with_value: bool, scratch: str) -> bool:
        # With no input file, the tool reads its options and then stops. Some values are judged only after that.
        input_arguments = _WITH_INPUT[tool] if with_value else ()
        command = [str(_program(toolkit, tool)), *input_arguments, word]
        process = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
        refusal = _UNKNOWN_VALUE if with_value else _UNKNOWN_OPTION
        return not refusal.search(process.stderr)

    def ask() -> list[bool]:
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "k.ptx").write_text(".version 7.8 .target sm_80 .address_size 64 .entry k() { ret; }")
            Path(scratch, "k.cu").touch()
            return [accepts(word, with_value, scratch) for word, with_value in probes]

    return common.saved(toolkit, [tool, probes, _WITH_INPUT], ask)


def _measure(tool: str, toolkits: Sequence[Toolkit]) -> dict[str, Any]:
    """Returns the tool's part of the table: the releases that accept each option, and each value that differs."""
    options: dict[str, dict[str, Any]] = {}
    for toolkit in toolkits:
        _add_listed_options(toolkit, tool, options)
    if "--std" in options:
        options["--std"]["values"].update(_DIALECTS)
    words = {name: f"{name}=1" if option["value"] else name for name, option in sorted(options.items())}
    probes = [(word, False) for word in words.values()]
    probes += [(f"{name}={value}", True) for name in words for value in sorted(options[name]["values"])]
    by_toolkit = common.in_parallel(functools.partial(accepted_by, tool, probes), toolkits)
    accepted_on = {}
    for probe, verdicts in zip(probes, zip(*by_toolkit, strict=True), strict=True):
        accepting = (toolkit.release for toolkit, accepts in zip(toolkits, verdicts, strict=True) if accepts)
        accepted_on[probe] = releases.encode(releases.set_of(accepting))
    records = {}
    for name, word in words.items():
        option = options[name]
        option_releases = accepted_on[word, False]
        values = {}
        for value in sorted(option["values"]):
            value_releases = accepted_on[f"{name}={value}", True]
            # A value that no release takes is probably misread from the help text, unless it is a dialect.
            is_real = value_releases or name == "--std"
            if is_real and value_releases != option_releases:
                values[value] = value_releases
        record = {"short": option["short"], "releases": option_releases}
        if option["value"]:
            record["value"] = option["value"]
        if values:
            record["values"] = values
        records[name] = record
    measured = releases.set_of(toolkit.release for toolkit in toolkits)
    return {"measured": releases.encode(measured), "options": records}


def _rejects(word: str, toolkit: Toolkit) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        process = subprocess.run([str(toolkit.nvcc), word], cwd=scratch, capture_output=True, text=True)
    return _UNKNOWN_WORD.search(process.stderr) is not None


def generate(toolkits: Sequence[Toolkit]) -> None:
    with_tool = {tool: [toolkit for toolkit in toolkits if _program(toolkit, tool)] for tool in _TOOLS}
    record = {tool: _measure(tool, with_tool[tool]) for tool in _TOOLS}
    rejected = (word for word in _GCC_OPTIONS.split() if all(_rejects(word, toolkit) for toolkit in with_tool["nvcc"]))
    record["nvcc"]["rejected"] = " ".join(rejected)
    record["nvcc"]["documented"] = _DOCUMENTED
    common.write_table("flags", record)
