"""Identifies the program behind each of a command's steps."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterable, Mapping

from kbuild.cache import evidence
from kbuild.cache.evidence import Site
from kbuild.nvcc.dryrun import Script, Step, StepKind
from kbuild.nvcc.toolkits import host_driver, programs
from kbuild.nvcc.toolkits.host_driver import Tool
from kbuild.nvcc.toolkits.programs import Program
from kbuild.system import files


def _with_files(program: Program, paths: Iterable[str], cwd: str) -> Program:
    observed = evidence.observe(sorted(paths), Site(cwd))
    identity = files.digest(json.dumps([program.identity, list(observed.files.values())]).encode())
    return program._replace(identity=identity, evidence=evidence.merged([program.evidence, observed]))


def _with_libdevice(cicc: Program, cwd: str, environment: Mapping[str, str]) -> Program:
    """Adds the libdevice bitcode, which cicc links into its output, to cicc's identity and evidence."""
    pattern = os.path.join(glob.escape(environment.get("NVVMIR_LIBRARY_DIR", os.devnull)), "*.bc")
    return _with_files(cicc, glob.glob(pattern, root_dir=cwd), cwd)


def _with_helpers(tileiras: Program, bin_dir: str, cwd: str) -> Program:
    """Adds ptxas and libnvvm, which tileiras finds from its own folder, to its identity and evidence."""
    return _with_files(tileiras, [f"{bin_dir}/ptxas", *glob.glob(f"{glob.escape(bin_dir)}/../nvvm/lib64/*.so*")], cwd)


def _tool_key(step: Step) -> tuple[str, ...]:
    """Returns what selects the step's tool: the program, or for a host compiler its language, program and options."""
    if step.kind not in (StepKind.PREPROCESS, StepKind.HOST):
        return step.words[:1]
    return (step.value("-x") or "c++", step.words[0], *host_driver.tool_selecting_options(step.words[1:], step.source))


def identify(script: Script, cwd: str, environment: Mapping[str, str]) -> dict[Step, Tool]:
    """Returns the tool that each step runs. `environment` must include the variables that nvcc sets for the steps."""
    tools: dict[tuple[str, ...], Tool] = {}
    for step in script.steps:
        key = _tool_key(step)
        if key in tools:
            continue
        if step.kind in (StepKind.PREPROCESS, StepKind.HOST):
            language, *command = key
            tools[key] = host_driver.identify(command, language, cwd, environment)
        else:
            program = programs.identify(step.words[0], cwd, environment)
            if step.kind is StepKind.DEVICE:
                program = _with_libdevice(program, cwd, environment)
            elif step.kind is StepKind.ASSEMBLE_TILE:
                program = _with_helpers(program, environment.get("_HERE_", ""), cwd)
            tools[key] = Tool(program, has_gnu_assembler=False)
    return {step: tools[_tool_key(step)] for step in script.steps}
