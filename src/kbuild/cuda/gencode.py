"""The flags by which one nvcc command names its targets, as a `kbuild/1` manifest keeps them."""

from __future__ import annotations

from collections.abc import Collection

from kbuild.cuda import commandline, targets
from kbuild.cuda.commandline import CommandLine


def _flag(virtual: str, codes: Collection[str]) -> str:
    return f"-gencode=arch={virtual},code=" + (f"[{','.join(codes)}]" if len(codes) > 1 else "".join(codes))


def of_command(line: CommandLine, *, embeds: bool) -> tuple[str, ...]:
    """Spells a command's target flags one way. `embeds` is false for one such as `-cubin`, which cannot keep PTX."""
    arch, images = line.last("--gpu-architecture"), line.images
    if not embeds:
        return tuple(_flag((line.virtual_target(one) or one).replace("sm_", "compute_"), [one]) for one in line.targets)
    words = []
    if arch and not line.has("--gpu-code"):
        # The short form means more than it says: sm_90a brings a pass for compute_90 too.
        words += [f"-arch={arch}"] if arch in targets.ALL or targets.parse(arch.replace("lto_", "sm_")) else []
        images = line.without("--gpu-architecture").images
    by_virtual: dict[str, dict[str, None]] = {}
    for virtual, code in images:
        by_virtual.setdefault(virtual, {})[code] = None
    return (*words, *(_flag(virtual, codes) for virtual, codes in by_virtual.items()))


def is_implied(words: tuple[str, ...]) -> bool:
    """Does it build one target, from its own PTX, and embed none? A manifest means that unless it says more."""
    built = commandline.parse(words).targets
    return len(built) == 1 and words == (targets.gencode(built[0]),)


def restricted(words: tuple[str, ...], arches: Collection[str]) -> tuple[str, ...]:
    """The command less what it builds for other targets."""
    kept: list[str] = []
    for option in commandline.parse(words):
        alone = commandline.parse(option.words)
        # `all` stays if it lacks nothing but targets that the newest release has retired.
        needed = targets.expand(option.value) if option.value in targets.ALL else alone.targets
        if all(arch in arches for arch in needed):
            kept += option.words
        elif option.value in targets.ALL:
            kept += (targets.gencode(arch) for arch in alone.targets if arch in arches)
        elif any(arch in arches for arch in alone.targets):
            codes = [
                code
                for virtual, code in alone.images
                if code == virtual or commandline.as_built(virtual, code) in arches
            ]
            kept.append(_flag(alone.images[0][0], codes))
    return tuple(kept)


def share_of(words: tuple[str, ...], arch: str) -> tuple[str, ...]:
    """What the command does for one target; empty if that is what a manifest implies."""
    line = commandline.parse(words)
    virtual = (line.virtual_target(arch) or arch).replace("sm_", "compute_")
    flag = _flag(virtual, [arch, virtual] if (virtual, virtual) in line.images else [arch])
    return () if flag == targets.gencode(arch) else (flag,)
