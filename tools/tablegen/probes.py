"""One line of C++ for each question about a name, and the compiler's answer to thousands of them in a run."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from kbuild.cuda import releases
from kbuild.cuda.catalog import Part
from tablegen import common, umbrella
from tablegen.frontend import FrontEnd
from tablegen.oracle import Ptxas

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
    **{
        kind: f"__global__ void k({kind}* p) {{ p[0] = p[1] * p[2]; }}" for kind in ("__float128", "_Float16", "__bf16")
    },
    **{
        f"{kind}/operators": f"__device__ void f({kind}& v) {{ v = -v * v + v; v += v; }}"
        for kind in ("__half", "__half2", "__nv_bfloat16", "__nv_bfloat162")
    },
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


def unassembled(front: FrontEnd, target: str, calls: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """The calls, each a function's name and its signature, whose PTX the release's own ptxas rejects."""

    def kernel(number: int, name: str, signature: str) -> str:
        kinds = signature.split(",")
        arguments = ", ".join(f"*({kind}*)p" for kind in kinds if kind)
        body = f"auto made = {name}({arguments}); *(decltype(made)*)p = made;"
        return f'extern "C" __global__ void kernel{number}(int* p) {{ {body} }}\n'

    def rejected(numbers: Sequence[int]) -> list[int]:
        with tempfile.TemporaryDirectory() as scratch:
            output = Path(scratch, "probe.ptx")
            text = "".join(kernel(number, *calls[number]) for number in numbers)
            if front.run(text, target, "-ptx", "-o", str(output)).returncode:
                # One that gives no PTX is the other probes' business.
                half = len(numbers) // 2
                return [*rejected(numbers[:half]), *rejected(numbers[half:])] if half else []
            module = re.sub(r"\.version .*", f".version {releases.ptx_isa(front.release)}", output.read_text())
        lines = map(int, re.findall(r"line (\d+); error", Ptxas(front.toolkit).run(module, target)[1]))
        before = ("\n".join(module.split("\n")[:line]) for line in lines)
        return sorted({int(re.findall(r"entry kernel(\d+)", text)[-1]) for text in before})

    found = (
        common.saved(front.toolkit, ["unassembled", target, calls], lambda: rejected(range(len(calls))))
        if calls
        else []
    )
    return [calls[number] for number in found]


def accepted(front: FrontEnd, part: Part, target: str, probes: Iterable[str], *, calls: bool = False) -> set[str]:
    """Returns the probes that compile.

    With `calls`, each is known to be well-formed, and the question is whether its call is allowed.
    """
    includes, asked = umbrella.source(umbrella.headers_of(front, part, target)), sorted(set(probes))

    def ask() -> list[int]:
        lines = [*asked, _FORBIDDEN_CALL if calls else _UNDECLARED]
        text = "".join(f'#line 1 "probe-{n}"\nnamespace probe{n} {{ {line} }}\n' for n, line in enumerate(lines))
        said = front.run(includes + text, target, "-ptx", "-Xcudafe=--error_limit=1000000").stderr
        rejected = {int(number) for number in re.findall(r"^probe-(\d+)\(\d+\): error", said, re.M)}
        if len(asked) not in rejected:
            raise RuntimeError(f"CUDA {front.release} stopped before the last probe of {part.name}:\n{said[-2000:]}")
        return sorted(rejected)

    rejected = set(common.saved(front.toolkit, ["probes", includes, target, asked], ask)) if asked else set()
    return {probe for number, probe in enumerate(asked) if number not in rejected}
