"""Measures the options of nvcc and ptxas: `--help` proposes, and each release judges."""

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
_MISTAKES = """@file -Wall -Wextra -Wpedantic -fPIC -fpic -fopenmp -pthread -ffast-math -fno-exceptions -fno-rtti
    -fvisibility=hidden -march=native -mavx2 -Os -Ofast -pedantic"""
_DIALECTS = [f"{kind}++{year}" for kind in ("c", "gnu") for year in "98 03 0x 11 1y 14 1z 17 2a 20 2b 23 2c 26".split()]  # noqa: SIM905
_UNKNOWN_WORD = re.compile(r"Unknown option|Don't know what to do|expected a number")
_TOOLS = ("nvcc", "ptxas")
_WITH_INPUT = {"nvcc": ("--dryrun", "-c", "k.cu"), "ptxas": ("-arch=sm_80", "k.ptx")}
# For the releases before the oldest nvcc that can be had: the first that has an option or a value, and who says so.
_DOCUMENTED = {
    "--std=c++20": {"since": "12.0", "source": "kokkos/kokkos#5977, aws/aws-ofi-nccl#1380"},
    "--split-compile": {"since": "12.1", "source": "tile-ai/tilelang#2809, NVIDIA/cuopt#1722"},
}


def _program(toolkit: Toolkit, tool: str) -> Path | None:
    return toolkit.nvcc if tool == "nvcc" else toolkit.ptxas


def _listed(toolkit: Toolkit, tool: str, options: dict[str, dict[str, Any]]) -> None:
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
    def ask() -> list[bool]:
        # With no input file, the tool reads its options and then stops. Some values are judged only after that.
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "k.ptx").write_text(".version 7.8 .target sm_80 .address_size 64 .entry k() { ret; }")
            Path(scratch, "k.cu").touch()
            program = str(_program(toolkit, tool))
            commands = ([program, *(_WITH_INPUT[tool] if with_value else ()), word] for word, with_value in probes)
            runs = (subprocess.run(command, cwd=scratch, capture_output=True, text=True) for command in commands)
            return [
                not (_UNKNOWN_VALUE if with_value else _UNKNOWN_OPTION).search(run.stderr)
                for run, (_, with_value) in zip(runs, probes, strict=True)
            ]

    return common.saved(toolkit, [tool, probes, _WITH_INPUT], ask)


def _measure(tool: str, toolkits: Sequence[Toolkit]) -> dict[str, Any]:
    options: dict[str, dict[str, Any]] = {}
    for toolkit in toolkits:
        _listed(toolkit, tool, options)
    options.get("--std", {"values": set()})["values"].update(_DIALECTS)
    plain = {name: f"{name}=1" if record["value"] else name for name, record in sorted(options.items())}
    probes = [(word, False) for word in plain.values()]
    probes += [(f"{name}={value}", True) for name in plain for value in sorted(options[name]["values"])]
    verdicts = common.in_parallel(functools.partial(accepted_by, tool, probes), toolkits)
    accepted = {
        probe: releases.encode(releases.set_of(t.release for t, ok in zip(toolkits, column, strict=True) if ok))
        for probe, column in zip(probes, zip(*verdicts, strict=True), strict=True)
    }
    result = {}
    for name, word in plain.items():
        record, everywhere = options[name], accepted[word, False]
        values = {value: accepted[f"{name}={value}", True] for value in sorted(record["values"])}
        values = {value: found for value, found in values.items() if (found or name == "--std") and found != everywhere}
        result[name] = {"short": record["short"], "releases": everywhere}
        result[name] |= {key: found for key, found in (("value", record["value"]), ("values", values)) if found}
    return {"measured": releases.encode(releases.set_of(t.release for t in toolkits)), "options": result}


def _rejects(word: str, toolkit: Toolkit) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        done = subprocess.run([str(toolkit.nvcc), word], cwd=scratch, capture_output=True, text=True)
    return _UNKNOWN_WORD.search(done.stderr) is not None


def generate(toolkits: Sequence[Toolkit]) -> None:
    having = {tool: [toolkit for toolkit in toolkits if _program(toolkit, tool)] for tool in _TOOLS}
    record = {tool: _measure(tool, having[tool]) for tool in _TOOLS}
    mistakes = (word for word in _MISTAKES.split() if all(_rejects(word, toolkit) for toolkit in having["nvcc"]))
    record["nvcc"]["rejected"] = " ".join(mistakes)
    record["nvcc"]["documented"] = _DOCUMENTED
    common.write_table("flags", record)
