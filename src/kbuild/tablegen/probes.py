"""One line of C++ for each question about a name, and the compiler's answer to thousands of them in a run."""

from __future__ import annotations

import re
from collections.abc import Iterable

from kbuild.cuda.catalog import Part
from kbuild.tablegen import bench, umbrella
from kbuild.tablegen.frontend import FrontEnd

# What the compiler offers with no declaration in a header. An attribute is named with its number of arguments.
FEATURES = {
    **{
        f'"{letter}"': f'__device__ void f({kind} v) {{ asm volatile("// %0" :: "{letter}"(v)); }}'
        for letter, kind in zip("hrlfdq", ("short", "int", "long", "float", "double", "__int128"), strict=True)
    },
    '"C"': '__device__ void f() { static constexpr char s[] = "a"; asm volatile("// %0" :: "C"(s)); }',
    "__cluster_dims__/0": "__global__ void __cluster_dims__() k() {}",
    "__cluster_dims__/1": "__global__ void __cluster_dims__(2) k() {}",
    "__cluster_dims__/2": "__global__ void __cluster_dims__(2, 1) k() {}",
    "__cluster_dims__/3": "__global__ void __cluster_dims__(2, 1, 1) k() {}",
    "__launch_bounds__/3": "__global__ void __launch_bounds__(128, 1, 2) k() {}",
    "__block_size__/1": "__global__ void __block_size__((128, 1, 1)) k() {}",
    "__block_size__/2": "__global__ void __block_size__((128, 1, 1), (2, 1, 1)) k() {}",
    "__maxnreg__/1": "__global__ void __maxnreg__(32) k() {}",
    "__local_maxnreg__/1": "__device__ __local_maxnreg__(32) void f() {}",
    "__grid_constant__": "__global__ void k(const __grid_constant__ int x) {}",
}
# The front end looks at who calls whom only once all else is right, so each round has its own last line.
_UNDECLARED = "using ::no_such_name;"
_FORBIDDEN_CALL = "void of_the_host(); __device__ void f() { of_the_host(); }"


def of_name(name: str) -> str:
    record, dot, path = name.partition(".")
    if dot:
        return f"using t = decltype(static_cast<{record}*>(nullptr)->{path});"
    if "<" in name:
        return f"using namespace {name.partition('<')[0].rpartition('::')[0]}; int size = sizeof({name});"
    if name.startswith("cub::Device") and name.count("::") == 2:
        return f"struct s : ::{name.rpartition('::')[0]} {{ using ::{name}; }};"
    return f"using ::{name};" if "::" in name else f"\n#ifndef {name}\nusing ::{name};\n#endif\n"


def of_specifier(name: str) -> dict[str, str]:
    """A macro such as `__noinline__` may go because the compiler has made a keyword of it."""
    uses = (name, f"{name}(16)") if re.fullmatch(r"__\w+__", name) else ()
    return {f"{name} as {use}": f"__device__ {use} void f() {{}}" for use in uses}


def of_call(name: str, signature: str, space: str) -> str:
    kinds = [kind.replace("?", "int") for kind in signature.split(",") if kind]
    parameters = ", ".join(f"{kind}& a{index}" for index, kind in enumerate(kinds))
    return f"{space} void f({parameters}) {{ {name}({', '.join(f'a{index}' for index in range(len(kinds)))}); }}"


def accepted(front: FrontEnd, part: Part, target: str, probes: Iterable[str], *, calls: bool = False) -> set[str]:
    """With `calls`, each probe is known to be well-formed, and the question is whether its call is allowed."""
    includes, asked = umbrella.source(umbrella.headers_of(front, part, target)), sorted(set(probes))

    def ask() -> list[int]:
        lines = [*asked, _FORBIDDEN_CALL if calls else _UNDECLARED]
        text = "".join(f'#line 1 "probe-{n}"\nnamespace probe{n} {{ {line} }}\n' for n, line in enumerate(lines))
        said = front.run(includes + text, target, "-ptx", "-Xcudafe=--error_limit=1000000").stderr
        rejected = {int(number) for number in re.findall(r"^probe-(\d+)\(\d+\): error", said, re.M)}
        if len(asked) not in rejected:
            raise RuntimeError(f"CUDA {front.release} stopped before the last probe of {part.name}:\n{said[-2000:]}")
        return sorted(rejected)

    rejected = set(bench.saved(front.toolkit, ["probes", includes, target, asked], ask)) if asked else set()
    return {probe for number, probe in enumerate(asked) if number not in rejected}
