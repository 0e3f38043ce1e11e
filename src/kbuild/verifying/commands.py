"""Makes a trial of one target stand for its part in the project's own command, which may build several."""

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


class _Plan(NamedTuple):
    """What nvcc would do with some target flags."""

    error: str
    arch_list: str
    passes: frozenset[str]  # the virtual targets that it would compile for


class InCommand(NamedTuple):
    entry: Entry  # with the target flags to compile it with
    flags: tuple[str, ...] = ()
    error: str = ""  # why nvcc refuses the targets together


class Commands:
    """For one toolkit. nvcc's dry run answers, so the other targets cost no compile."""

    def __init__(self, compilers: Compilers) -> None:
        self._compilers = compilers
        self._plans: dict[tuple[str, ...], _Plan] = {}

    def _dry_run(self, words: tuple[str, ...]) -> _Plan:
        command = [str(self._compilers.toolkit.nvcc), "--dryrun", "-c", *words, "-x", "cu", os.devnull]
        if host := self._compilers.chosen_host():
            command += ["-ccbin", host]
        done = processes.ask(command, environment=self._compilers.environment)
        if done.status:
            return _Plan(logs.failure(done.log).line or f"nvcc ended with status {done.status}", "", frozenset())
        try:
            script = dryrun.parse(done.stderr, is_strict=False)
        except dryrun.NotUnderstood as error:
            return _Plan(str(error), "", frozenset())
        step_words = (word for step in script.steps for word in step.words)
        arch_list = next((word.partition("=")[2] for word in step_words if word.startswith(f"-D{_ARCH_LIST}=")), "")
        return _Plan("", arch_list, frozenset(step.value("-arch") or "" for step in script.of_kind(dryrun.Kind.DEVICE)))

    def _plan(self, words: tuple[str, ...]) -> _Plan:
        if words not in self._plans:
            self._plans[words] = self._dry_run(words)
        return self._plans[words]

    def of(self, entry: Entry) -> InCommand:
        """A project chooses its targets by the toolkit, so those that this release lacks are left out."""
        release = self._compilers.toolkit.release
        line = commandline.parse(entry.command)
        is_there = {arch: release in targets.available(line.virtual_target(arch) or arch) for arch in line.targets}
        if not is_there.get(entry.arch) or lacks_target(entry, release):
            return InCommand(entry)
        present = [arch for arch in is_there if is_there[arch] and release in targets.available(arch)]
        own = entry.gencodes[0][0] if entry.gencodes else (targets.gencode(entry.arch),)
        whole, alone = self._plan(gencode.restricted(entry.command, present)), self._plan(own)
        if alone.error:
            raise MissingTool(f"nvcc does not work here: {alone.error}")
        if whole.error:
            return InCommand(entry, error=whole.error)
        if targets.normalise(line.last("--gpu-architecture") or "") == entry.arch:
            # -arch=sm_90a brings a pass for compute_90, which is no entry of its own.
            unlisted = sorted(whole.passes - alone.passes - {virtual for virtual, _ in line.images})
            own += tuple(f"-gencode=arch={virtual},code={virtual}" for virtual in unlisted)
        listed = whole.arch_list.replace(",", "\\,")
        flags = () if whole.arch_list == alone.arch_list else (f"-Xcompiler=-U{_ARCH_LIST},-D{_ARCH_LIST}={listed}",)
        return InCommand(entry._replace(gencodes=((own, entry.at),)), flags)
