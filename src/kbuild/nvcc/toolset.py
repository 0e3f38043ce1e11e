"""Identifies the program behind each of a command's steps."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Mapping

from kbuild.cache import evidence
from kbuild.cache.evidence import Site
from kbuild.nvcc.dryrun import Kind, Script, Step
from kbuild.nvcc.toolkits import host_driver, programs
from kbuild.nvcc.toolkits.host_driver import Driver
from kbuild.nvcc.toolkits.programs import Program
from kbuild.system import files


def _with_libdevice(cicc: Program, cwd: str, environment: Mapping[str, str]) -> Program:
    pattern = os.path.join(glob.escape(environment.get("NVVMIR_LIBRARY_DIR", os.devnull)), "*.bc")
    libraries = evidence.observe(sorted(glob.glob(pattern, root_dir=cwd)), Site(cwd))
    identity = files.digest(json.dumps([cicc.identity, list(libraries.files.values())]).encode())
    return cicc._replace(identity=identity, evidence=evidence.merged([cicc.evidence, libraries]))


def _question(step: Step) -> tuple[str, ...]:
    if step.kind not in (Kind.PREPROCESS, Kind.HOST):
        return step.words[:1]
    return (step.value("-x") or "c++", step.words[0], *host_driver.choosing_options(step.words[1:], step.source))


def identify(script: Script, cwd: str, environment: Mapping[str, str]) -> dict[Step, Driver]:
    """`environment` is that of the steps."""
    answers: dict[tuple[str, ...], Driver] = {}
    for step in script.steps:
        if (question := _question(step)) in answers:
            continue
        if step.kind in (Kind.PREPROCESS, Kind.HOST):
            answers[question] = host_driver.identify(question[1:], question[0], cwd, environment)
        else:
            program = programs.identify(step.words[0], cwd, environment)
            program = _with_libdevice(program, cwd, environment) if step.kind is Kind.DEVICE else program
            answers[question] = Driver(program, has_gnu_assembler=False)
    return {step: answers[_question(step)] for step in script.steps}
