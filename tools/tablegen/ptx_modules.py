"""Measures special registers and directives, which need a probe each rather than a grammar."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from kbuild.cuda import releases
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common
from tablegen.oracle import Ptxas, header

_VECTOR_REGISTERS = "tid ntid ctaid nctaid clusterid nclusterid cluster_ctaid cluster_nctaid"
_32_BIT_REGISTERS = """laneid warpid nwarpid smid nsmid cluster_ctarank cluster_nctarank lanemask_eq lanemask_le
    lanemask_lt lanemask_ge lanemask_gt clock clock_hi globaltimer_lo globaltimer_hi total_smem_size aggr_smem_size
    dynamic_smem_size reserved_smem_offset_begin reserved_smem_offset_end reserved_smem_offset_cap
    reserved_smem_offset_0 reserved_smem_offset_1 perctamemoryoffset perctamemorysize"""
_64_BIT_REGISTERS = "gridid clock64 globaltimer current_graph_exec perctamemoryoffset perctamemorysize"

_KERNEL = ".visible .entry k() {} {{ {} ret; }}\n"
_CALLED = ".func f() {} {{ trap; }}\n" + _KERNEL.format("", "call f;").replace("{", "{{").replace("}", "}}")
DIRECTIVES = {
    ".maxnreg": _KERNEL.format(".maxnreg 32", ""),
    ".minnctapersm": _KERNEL.format(".maxntid 32 .minnctapersm 1", ""),
    ".reqnctapercluster": _KERNEL.format(".reqnctapercluster 2", ""),
    ".explicitcluster": _KERNEL.format(".explicitcluster", ""),
    ".maxclusterrank": _KERNEL.format(".maxclusterrank 2", ""),
    ".blocksareclusters": _KERNEL.format(".reqntid 32 .reqnctapercluster 2 .blocksareclusters", ""),
    ".minperctamemory": _KERNEL.format(".minperctamemory 1024", ""),
    ".language": _KERNEL.format('.language "cuda c++"', ""),
    ".noreturn": _CALLED.format(".noreturn"),
    ".abi_preserve": _CALLED.format(".abi_preserve 8"),
    ".abi_preserve_control": _CALLED.format(".abi_preserve_control 8"),
    ".alias": ".visible .func f() { ret; }\n.visible .func g();\n.alias g, f;\n" + _KERNEL.format("", ""),
    ".unified": ".global .attribute(.unified(1, 2)) .b32 g;\n" + _KERNEL.format("", ""),
    ".b128": _KERNEL.format("", ".reg .b128 q;"),
    **{
        f'.pragma "{name}"': _KERNEL.format("", f'.pragma "{name}{argument}";')
        for name, argument in [("enable_smem_spilling", ""), ("frequency", " 10"), ("mma_throughput", "")]
    },
}


def special_registers() -> dict[str, list[str]]:
    """Lists, for each special register, the statements that might read it."""
    reads = [(name, f"mov.u32 r0, %{name}.x;") for name in _VECTOR_REGISTERS.split()]
    words = [*_32_BIT_REGISTERS.split(), *(f"pm{n}" for n in range(8)), *(f"envreg{n}" for n in range(32))]
    reads += [(name, f"mov.u32 r0, %{name};") for name in words]
    reads += [
        (name, f"mov.u64 rd0, %{name};") for name in [*_64_BIT_REGISTERS.split(), *(f"pm{n}_64" for n in range(8))]
    ]
    reads.append(("is_explicit_cluster", "mov.pred p0, %is_explicit_cluster;"))
    by_register: dict[str, list[str]] = {}
    for name, statement in reads:
        by_register.setdefault(f"%{name}", []).append(statement)
    return by_register


def _directive_masks(toolkit: Toolkit) -> list[int]:
    """Returns, for each directive, the mask of this release's cells that accept it."""
    ptxas = Ptxas(toolkit)
    grid = [(bit, target) for bit, (target, release) in enumerate(common.cells()) if release == toolkit.release]

    def mask(body: str) -> int:
        isa = releases.ptx_isa(toolkit.release)
        return sum(1 << bit for bit, target in grid if ptxas.run(header(isa, target) + body, target)[0])

    return [common.saved(toolkit, [body, grid], functools.partial(mask, body)) for body in DIRECTIVES.values()]


def directive_masks(toolkits: Sequence[Toolkit]) -> dict[str, int]:
    """Maps each directive to the mask of the cells that accept it."""
    by_release = common.in_parallel(_directive_masks, toolkits)
    return {name: sum(masks) for name, masks in zip(DIRECTIVES, zip(*by_release, strict=True), strict=True)}
