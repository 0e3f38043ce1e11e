"""Builds the flags that name an nvcc command's targets, in the form that a `kbuild/1` manifest stores."""

from __future__ import annotations

from collections.abc import Collection

from kbuild.cuda import commandline, targets
from kbuild.cuda.commandline import CommandLine


def _flag(virtual: str, codes: Collection[str]) -> str:
    code_list = ",".join(codes)
    if len(codes) > 1:
        code_list = f"[{code_list}]"
    return f"-gencode=arch={virtual},code={code_list}"


def _virtual_name(line: CommandLine, arch: str) -> str:
    """Returns the compute_N whose PTX the command assembles for `arch`."""
    return (line.virtual_target(arch) or arch).replace("sm_", "compute_")


def canonical_flags(line: CommandLine, *, embeds: bool) -> tuple[str, ...]:
    """Returns a command's target flags in a canonical spelling.

    `embeds` is false for a command such as `-cubin`, whose output cannot hold PTX.
    """
    if not embeds:
        return tuple(_flag(_virtual_name(line, target), [target]) for target in line.targets)
    arch = line.last("--gpu-architecture")
    images = line.images
    words = []
    if arch and not line.has("--gpu-code"):
        # The short form is kept because it implies more passes: sm_90a brings one for compute_90 too.
        if arch in targets.ALL or targets.parse(arch.replace("lto_", "sm_")):
            words.append(f"-arch={arch}")
        images = line.without("--gpu-architecture").images
    by_virtual: dict[str, dict[str, None]] = {}
    for virtual, code in images:
        by_virtual.setdefault(virtual, {})[code] = None
    return (*words, *(_flag(virtual, codes) for virtual, codes in by_virtual.items()))


def is_implied(words: tuple[str, ...]) -> bool:
    """Tells whether the flags are a manifest's default: one target, built from its own PTX, with no PTX embedded."""
    built = commandline.parse(words).targets
    return len(built) == 1 and words == (targets.gencode(built[0]),)


def restricted(words: tuple[str, ...], arches: Collection[str]) -> tuple[str, ...]:
    """Returns the flags without the images for targets other than `arches`."""
    kept: list[str] = []
    for option in commandline.parse(words):
        option_line = commandline.parse(option.words)
        # `all` stays if it lacks nothing but targets that the newest release has retired.
        needed = targets.expand(option.value) if option.value in targets.ALL else option_line.targets
        if all(arch in arches for arch in needed):
            kept += option.words
        elif option.value in targets.ALL:
            kept += (targets.gencode(arch) for arch in option_line.targets if arch in arches)
        elif any(arch in arches for arch in option_line.targets):
            codes = [
                code
                for virtual, code in option_line.images
                if code == virtual or commandline.as_built(virtual, code) in arches
            ]
            kept.append(_flag(option_line.images[0][0], codes))
    return tuple(kept)


def flags_for_target(words: tuple[str, ...], arch: str) -> tuple[str, ...]:
    """Returns the flags that build only `arch` as the command does; empty if they are a manifest's default."""
    line = commandline.parse(words)
    virtual = _virtual_name(line, arch)
    embeds_ptx = (virtual, virtual) in line.images
    flag = _flag(virtual, [arch, virtual] if embeds_ptx else [arch])
    return () if flag == targets.gencode(arch) else (flag,)
