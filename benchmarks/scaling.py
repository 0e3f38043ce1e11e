"""For each thing that an input can have many of: the CPU time of a cold command at one size, and at ten times that.

usage: scaling.py [SERIES...]

It exits 1 if any series takes more than 12 times as long. Each time is the best of three runs.
"""

import resource
import sys
from collections.abc import Callable

from common import KBUILD, fresh, timed

MOST = 12
WIDE = 'asm volatile("st.global.v8.b32 [%0], {%1,%1,%1,%1,%1,%1,%1,%1};" :: "l"(p), "r"(n));'
Files = dict[str, str]


def each(count: int, line: str) -> str:
    """`@` stands for the line's number, and `~` for the one before."""
    return "".join(line.replace("@", str(n)).replace("~", str(n - 1)) + "\n" for n in range(1, count + 1))


def kernel(body: str, before: str = "") -> str:
    return f"{before}\n__global__ void k(unsigned* p, unsigned n) {{\n{body}\n}}\n"


def entries(count: int, source: str = "k.cu", more: str = "") -> str:
    table = f'[[kernels]]\nname = "k@"\nsources = ["{source}"]\ntargets = ["sm_100a"]\nmin_cuda = "12.8"\n{more}'
    return 'schema = "kbuild/1"\n' + each(count, table)


def unit(body: str, before: str = "", **others: str) -> Files:
    return {"kbuild.toml": entries(1), "k.cu": kernel(body, before), **others}


def helper(name: str, body: str = WIDE) -> str:
    return f"__device__ void {name}(unsigned* p, unsigned n) {{ {body} }}"


def listed(key: str, count: int, item: str) -> Files:
    return {**unit(WIDE), "kbuild.toml": entries(1, more=f"{key} = [{each(count, f'{item!r},')}]")}


def manifests(count: int) -> Files:
    return {f"p{n}/{name}": text for n in range(count) for name, text in unit(WIDE).items()}


def sources(count: int) -> Files:
    return {"kbuild.toml": entries(count, "k@.cu"), **{f"k{n + 1}.cu": kernel(WIDE) for n in range(count)}}


def headers(count: int) -> Files:
    return unit(WIDE, each(count, '#include "h@.h"'), **{f"h{n + 1}.h": f"int v{n};\n" for n in range(count)})


_METHOD = "struct S@ { " + helper("go") + " };"
_TEMPLATE = "template <int N> " + helper("put", f"if constexpr (N > 0) {WIDE}")
# The smaller size, the files, and the command.
SERIES: dict[str, tuple[int, Callable[[int], Files], str]] = {
    "entries": (400, lambda n: {**unit(WIDE), "kbuild.toml": entries(n)}, "check"),
    "entries, --diff": (400, lambda n: {**unit(WIDE), "kbuild.toml": entries(n)}, "check --diff"),
    "entries, --fix": (400, lambda n: {**unit(WIDE), "kbuild.toml": entries(n)}, "check --fix"),
    "entries, baseline": (400, lambda n: {**unit(WIDE), "kbuild.toml": entries(n)}, "check --write-baseline"),
    "entries, SARIF": (400, lambda n: {**unit(WIDE), "kbuild.toml": entries(n)}, "check --format=sarif"),
    "entries, matrix": (400, lambda n: {**unit(WIDE), "kbuild.toml": entries(n)}, "matrix"),
    "manifests": (100, manifests, "check"),
    "manifests, hook": (100, manifests, "check --changed"),
    "sources": (200, sources, "check"),
    "sources, init": (200, sources, "init --force --arch=sm_100a"),
    "sources, init --update": (200, lambda n: {**sources(n), "kbuild.toml": entries(n, "gone@.cu")}, "init --update"),
    "headers": (500, headers, "check"),
    "flags": (1000, lambda n: listed("flags", n, "-DM@=1"), "check"),
    "include folders": (1000, lambda n: listed("include_dirs", n, "d@"), "check"),
    "missing headers": (1000, lambda n: unit(WIDE, each(n, '#include "h@.h"')), "check"),
    "macros": (2000, lambda n: unit(each(n, "p[M@] = n;") + WIDE, each(n, "#define M@ @")), "check"),
    "guards": (2000, lambda n: unit(each(n, "#if CUDA_VERSION >= 12090\np[@] = n;\n#endif")), "check"),
    "guarded asm": (400, lambda n: unit(each(n, f"#if CUDART_VERSION >= 12090\n{WIDE}\n#endif")), "check"),
    "unknown guards": (400, lambda n: unit(each(n, f"#if X@\n{WIDE}\n#endif"), '#include "gone.h"'), "check"),
    "suppressions": (400, lambda n: unit(each(n, f"{WIDE} // kbuild: ignore[floor-too-low]")), "check"),
    "asm statements": (800, lambda n: unit(each(n, WIDE)), "check"),
    "conditions": (400, lambda n: unit(each(n, f"if (n == @) {{ {WIDE} }}")), "check"),
    "early returns": (400, lambda n: unit(each(n, f"if (n == @) return; {WIDE}")), "check"),
    "variables": (800, lambda n: unit("unsigned v0 = n;" + each(n, f"unsigned v@ = v~; if (v@) {WIDE}")), "check"),
    "called functions": (800, lambda n: unit(each(n, "f@(p, n);"), each(n, helper("f@"))), "check"),
    "unused functions": (800, lambda n: unit("", each(n, helper("f@"))), "check"),
    "a chain of calls": (
        400,
        lambda n: unit(f"f{n}(p, n);", helper("f0") + each(n, helper("f@", "f~(p, n);"))),
        "check",
    ),
    "methods of one name": (200, lambda n: unit(each(n, "S@().go(p, n);"), each(n, _METHOD)), "check"),
    "instantiations": (400, lambda n: unit(each(n, "put<@>(p, n);"), _TEMPLATE), "check"),
    "kernels": (800, lambda n: unit("", each(n, kernel(WIDE).replace(" k(", " k@("))), "check"),
    "namespaces": (400, lambda n: unit(each(n, "n@::f(p, n);"), each(n, f"namespace n@ {{ {helper('f')} }}")), "check"),
    "lambdas": (400, lambda n: unit(each(n, f"auto f@ = [&] {{ {WIDE} }}; f@();")), "check"),
    "new names": (800, lambda n: unit(each(n, "double4_32a v@;")), "check"),
    "assertions": (800, lambda n: unit(each(n, "static_assert(CUDART_VERSION >= 12090 + @ * 0);")), "check"),
    "macro uses on a line": (2000, lambda n: unit('"";' + "GO(n);" * n + WIDE, "#define GO(x) *p = x"), "check"),
    "unclosed includes": (5000, lambda n: unit(WIDE, "// " + "#include <" * n), "init --force --arch=sm_100a"),
    "unclosed quotes": (20_000, lambda n: unit(WIDE + "}" + '"\\' * n), "check"),
    "unclosed comments": (20_000, lambda n: unit(WIDE + "}" + "'/*' " * n), "check"),
    "unclosed raw strings": (20_000, lambda n: unit(WIDE + "}" + 'R"x(' * n), "check"),
    "unclosed brackets": (5_000, lambda n: unit(WIDE + "a<(" * n), "check"),
}


def seconds(files: Files, command: str) -> float:
    times = []
    while len(times) < 3 and sum(times) < 30:
        root, cache = fresh("scaling"), fresh("scaling-cache")
        for name, text in files.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text)
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        timed(["timeout", 60, *KBUILD, *command.split()], root, {"KBUILD_CACHE_DIR": cache}, ok=(0, 1, 124))
        times.append(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)
    return min(times)


def main(wanted: list[str]) -> bool:
    ratios = []
    for name in wanted or SERIES:
        size, files_of, command = SERIES[name]
        small, large = (seconds(files_of(count), command) for count in (size, 10 * size))
        ratios.append(large / small)
        print(f"{name}: {small:.2f} s at {size}, {large:.2f} s at {10 * size}, ratio {ratios[-1]:.1f}", flush=True)
    return max(ratios) <= MOST


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
