"""Makes a trial of one target match that target's part of the project's own command, which may build several."""

from __future__ import annotations

import os
from typing import NamedTuple

from kbuild.compiling import logs
from kbuild.compiling.compilers import Compilers
from kbuild.compiling.job import MissingTool
from kbuild.cuda import commandline, gencode, targets
from kbuild.nvcc import dryrun
from kbuild.project.manifest.dispatch import lacks_target
from kbuild.project.manifest.model import Entry
from kbuild.system import processes

_ARCH_LIST = "__CUDA_ARCH_LIST__"


class _DryRun(NamedTuple):
    """Describes what nvcc would do with some target flags."""

    error: str
    arch_list: str = ""  # the value of __CUDA_ARCH_LIST__
    passes: frozenset[str] = frozenset()  # the virtual targets that it would compile for


class TargetFlags(NamedTuple):
    """Says how to compile one entry so that it sees what it would see in the project's command."""

    entry: Entry  # with the target flags to compile it with
    extra_flags: tuple[str, ...] = ()
    error: str = ""  # why nvcc refuses the targets together


class TargetFlagResolver:
    """Works out entries' target flags for one toolkit. It asks nvcc's dry run, so the other targets cost no compile."""

    def __init__(self, compilers: Compilers) -> None:
        self._compilers = compilers
        self._dry_runs: dict[tuple[str, ...], _DryRun] = {}

    def _ask_nvcc(self, words: tuple[str, ...]) -> _DryRun:
        command = [str(self._compilers.toolkit.nvcc), "--dryrun", "-c", *words, "-x", "cu", os.devnull]
        if host := self._compilers.chosen_host():
            command += ["-ccbin", host]
        result = processes.run_quick_command(command, environment=self._compilers.environment)
        if result.status:
            return _DryRun(logs.failure(result.log).line or f"nvcc ended with status {result.status}")
        try:
            script = dryrun.parse(result.stderr, is_strict=False)
        except dryrun.NotUnderstood as error:
            return _DryRun(str(error))
        step_words = (word for step in script.steps for word in step.words)
        arch_list = next((word.partition("=")[2] for word in step_words if word.startswith(f"-D{_ARCH_LIST}=")), "")
        passes = frozenset(step.value("-arch") or "" for step in script.of_kind(dryrun.StepKind.DEVICE))
        return _DryRun("", arch_list, passes)

    def _dry_run(self, words: tuple[str, ...]) -> _DryRun:
        if words not in self._dry_runs:
            self._dry_runs[words] = self._ask_nvcc(words)
        return self._dry_runs[words]

    def resolve(self, entry: Entry) -> TargetFlags:
        """Returns the flags for the entry's trial.

        A project chooses its targets by the toolkit, so its command is taken without those that this release lacks.
        """
        release = self._compilers.toolkit.release
        line = commandline.parse(entry.command)
        with_ptx = [
            arch
            for arch in dict.fromkeys(line.targets)
            if release in targets.available(line.virtual_target(arch) or arch)
        ]
        if entry.arch not in with_ptx or lacks_target(entry, release):
            return TargetFlags(entry)
        supported_targets = [arch for arch in with_ptx if release in targets.available(arch)]
        gencodes = entry.gencodes[0][0] if entry.gencodes else (targets.gencode(entry.arch),)
        full_run = self._dry_run(gencode.restricted(entry.command, supported_targets))
        single_run = self._dry_run(gencodes)
        if single_run.error:
            raise MissingTool(f"nvcc does not work here: {single_run.error}")
        if full_run.error:
            return TargetFlags(entry, error=full_run.error)
        if targets.normalise(line.last("--gpu-architecture") or "") == entry.arch:
            # -arch=sm_90a brings a pass for compute_90, which has no entry of its own.
            implicit_passes = sorted(full_run.passes - single_run.passes - {virtual for virtual, _ in line.images})
            gencodes += tuple(f"-gencode=arch={virtual},code={virtual}" for virtual in implicit_passes)
        extra_flags: tuple[str, ...] = ()
        if full_run.arch_list != single_run.arch_list:
            escaped_list = full_run.arch_list.replace(",", "\\,")
            extra_flags = (f"-Xcompiler=-U{_ARCH_LIST},-D{_ARCH_LIST}={escaped_list}",)
        return TargetFlags(entry._replace(gencodes=((gencodes, entry.at),)), extra_flags)
