"""Measures how a cold command's CPU time grows when its input has ten times as many of something.

usage: scaling.py [SERIES...]

It exits 1 if any series takes more than 12 times as long. Each time is the best of three runs.
"""

import sys
from collections.abc import Callable

from common import KBUILD, cpu_seconds, fresh

MAX_RATIO = 12
WIDE = 'asm volatile("st.global.v8.b32 [%0], {%1,%1,%1,%1,%1,%1,%1,%1};" :: "l"(p), "r"(n));'
Files = dict[str, str]


def repeat(count: int, line: str) -> str:
    """Repeats a line. In the line, `@` stands for its number, from 1, and `~` for the number before that."""
    return "".join(line.replace("@", str(n)).replace("~", str(n - 1)) + "\n" for n in range(1, count + 1))


def kernel(body: str, before: str = "") -> str:
    return f"{before}\n__global__ void k(unsigned* p, unsigned n) {{\n{body}\n}}\n"


def entries(count: int, source: str = "k.cu", extra_keys: str = "") -> str:
    """Returns a manifest with that many entries."""
    table = f'[[kernels]]\nname = "k@"\nsources = ["{source}"]\ntargets = ["sm_100a"]\nmin_cuda = "12.8"\n{extra_keys}'
    return 'schema = "kbuild/1"\n' + repeat(count, table)


def unit(body: str, before: str = "", **extra_files: str) -> Files:
    """Returns a project with one entry, whose kernel has this body."""
    return {"kbuild.toml": entries(1), "k.cu": kernel(body, before), **extra_files}


def helper(name: str, body: str = WIDE) -> str:
    return f"__device__ void {name}(unsigned* p, unsigned n) {{ {body} }}"


def long_list(key: str, count: int, item: str) -> Files:
    """Returns a project whose entry has a list of `count` items under `key`."""
    items = repeat(count, f"{item!r},")
    return {**unit(WIDE), "kbuild.toml": entries(1, extra_keys=f"{key} = [{items}]")}


def manifests(count: int) -> Files:
    files = {}
    for number in range(count):
        for name, text in unit(WIDE).items():
            files[f"p{number}/{name}"] = text
    return files


def sources(count: int) -> Files:
    return {"kbuild.toml": entries(count, "k@.cu"), **{f"k{n + 1}.cu": kernel(WIDE) for n in range(count)}}


def headers(count: int) -> Files:
    return unit(WIDE, repeat(count, '#include "h@.h"'), **{f"h{n + 1}.h": f"int v{n};\n" for n in range(count)})


_METHOD = "struct S@ { " + helper("go") + " };"
_TEMPLATE = "template <int N> " + helper("put", f"if constexpr (N > 0) {WIDE}")
# Each series has its smaller size, a function from a size to the project's files, and kbuild's arguments.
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
    "flags": (1000, lambda n: long_list("flags", n, "-DM@=1"), "check"),
    "include folders": (1000, lambda n: long_list("include_dirs", n, "d@"), "check"),
    "missing headers": (1000, lambda n: unit(WIDE, repeat(n, '#include "h@.h"')), "check"),
    "macros": (2000, lambda n: unit(repeat(n, "p[M@] = n;") + WIDE, repeat(n, "#define M@ @")), "check"),
    "guards": (2000, lambda n: unit(repeat(n, "#if CUDA_VERSION >= 12090\np[@] = n;\n#endif")), "check"),
    "guarded asm": (400, lambda n: unit(repeat(n, f"#if CUDART_VERSION >= 12090\n{WIDE}\n#endif")), "check"),
    "unknown guards": (400, lambda n: unit(repeat(n, f"#if X@\n{WIDE}\n#endif"), '#include "gone.h"'), "check"),
    "suppressions": (400, lambda n: unit(repeat(n, f"{WIDE} // kbuild: ignore[floor-too-low]")), "check"),
    "asm statements": (800, lambda n: unit(repeat(n, WIDE)), "check"),
    "conditions": (400, lambda n: unit(repeat(n, f"if (n == @) {{ {WIDE} }}")), "check"),
    "early returns": (400, lambda n: unit(repeat(n, f"if (n == @) return; {WIDE}")), "check"),
    "variables": (800, lambda n: unit("unsigned v0 = n;" + repeat(n, f"unsigned v@ = v~; if (v@) {WIDE}")), "check"),
    "called functions": (800, lambda n: unit(repeat(n, "f@(p, n);"), repeat(n, helper("f@"))), "check"),
    "unused functions": (800, lambda n: unit("", repeat(n, helper("f@"))), "check"),
    "a chain of calls": (
        400,
        lambda n: unit(f"f{n}(p, n);", helper("f0") + repeat(n, helper("f@", "f~(p, n);"))),
        "check",
    ),
    "methods of one name": (200, lambda n: unit(repeat(n, "S@().go(p, n);"), repeat(n, _METHOD)), "check"),
    "instantiations": (400, lambda n: unit(repeat(n, "put<@>(p, n);"), _TEMPLATE), "check"),
    "kernels": (800, lambda n: unit("", repeat(n, kernel(WIDE).replace(" k(", " k@("))), "check"),
    "namespaces": (
        400,
        lambda n: unit(repeat(n, "n@::f(p, n);"), repeat(n, f"namespace n@ {{ {helper('f')} }}")),
        "check",
    ),
    "lambdas": (400, lambda n: unit(repeat(n, f"auto f@ = [&] {{ {WIDE} }}; f@();")), "check"),
    "new names": (800, lambda n: unit(repeat(n, "double4_32a v@;")), "check"),
    "assertions": (800, lambda n: unit(repeat(n, "static_assert(CUDART_VERSION >= 12090 + @ * 0);")), "check"),
    "macro uses on a line": (2000, lambda n: unit('"";' + "GO(n);" * n + WIDE, "#define GO(x) *p = x"), "check"),
    "unclosed includes": (5000, lambda n: unit(WIDE, "// " + "#include <" * n), "init --force --arch=sm_100a"),
    "unclosed quotes": (20_000, lambda n: unit(WIDE + "}" + '"\\' * n), "check"),
    "unclosed comments": (20_000, lambda n: unit(WIDE + "}" + "'/*' " * n), "check"),
    "unclosed raw strings": (20_000, lambda n: unit(WIDE + "}" + 'R"x(' * n), "check"),
    "unclosed brackets": (5_000, lambda n: unit(WIDE + "a<(" * n), "check"),
}


def best_seconds(files: Files, command: str) -> float:
    """Returns the lowest CPU time of three cold runs, or of fewer if they have taken 30 seconds."""
    times = []
    while len(times) < 3 and sum(times) < 30:
        root = fresh("scaling")
        cache = fresh("scaling-cache")
        for name, text in files.items():
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(text)
        times.append(cpu_seconds(["timeout", 60, *KBUILD, *command.split()], root, cache, ok=(0, 1, 124)))
    return min(times)


def main(series_names: list[str]) -> bool:
    ratios = []
    for name in series_names or SERIES:
        size, make_files, command = SERIES[name]
        small = best_seconds(make_files(size), command)
        large = best_seconds(make_files(10 * size), command)
        ratios.append(large / small)
        print(f"{name}: {small:.2f} s at {size}, {large:.2f} s at {10 * size}, ratio {ratios[-1]:.1f}", flush=True)
    return max(ratios) <= MAX_RATIO


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
