"""Writes one line of C++ for each question about a name, and has the compiler answer thousands of them in a run."""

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
# A last line that must fail shows that the front end read every probe. The front end checks calls between host and
# device only if there is no other error, so the run that asks about those has its own last line.
_UNDECLARED = "using ::no_such_name;"
_FORBIDDEN_CALL = "void of_the_host(); __device__ void f() { of_the_host(); }"


def for_name(name: str) -> str:
    """Returns a probe that compiles if the name, member or specialisation exists."""
    record, dot, path = name.partition(".")
    if dot:
        return f"using t = decltype(static_cast<{record}*>(nullptr)->{path});"
    if "<" in name:
        return f"using namespace {name.partition('<')[0].rpartition('::')[0]}; int size = sizeof({name});"
    if name.startswith("cub::Device") and name.count("::") == 2:
        return f"struct s : ::{name.rpartition('::')[0]} {{ using ::{name}; }};"
    return f"using ::{name};" if "::" in name else f"\n#ifndef {name}\nusing ::{name};\n#endif\n"


def for_specifier(name: str) -> dict[str, str]:
    """Returns probes that use the name as a specifier, keyed "NAME as USE".

    A macro such as `__noinline__` may be gone only because the compiler has made a keyword of it.
    """
    if not re.fullmatch(r"__\w+__", name):
        return {}
    return {f"{name} as {use}": f"__device__ {use} void f() {{}}" for use in (name, f"{name}(16)")}


def for_call(name: str, signature: str, space: str) -> str:
    """Returns a probe that calls the function from the execution space `space`: "__device__", or "" for the host."""
    kinds = [kind.replace("?", "int") for kind in signature.split(",") if kind]
    parameters = ", ".join(f"{kind}& a{index}" for index, kind in enumerate(kinds))
    arguments = ", ".join(f"a{index}" for index in range(len(kinds)))
    return f"{space} void f({parameters}) {{ {name}({arguments}); }}"


def unassembled(front: FrontEnd, target: str, calls: Sequence[tuple[str, str]]) -> list[tuple[str, str]]:
    """Returns the calls, each a function's name and its signature, whose PTX the release's own ptxas rejects."""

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
                # Bisect to skip the calls that give no PTX. The other probes report those.
                half = len(numbers) // 2
                return [*rejected(numbers[:half]), *rejected(numbers[half:])] if half else []
            module = re.sub(r"\.version .*", f".version {releases.ptx_isa(front.release)}", output.read_text())
        lines = map(int, re.findall(r"line (\d+); error", Ptxas(front.toolkit).run(module, target)[1]))
        # An error belongs to the last kernel that starts before its line.
        texts_before = ("\n".join(module.split("\n")[:line]) for line in lines)
        return sorted({int(re.findall(r"entry kernel(\d+)", text)[-1]) for text in texts_before})

    if not calls:
        return []
    failing = common.saved(front.toolkit, ["unassembled", target, calls], lambda: rejected(range(len(calls))))
    return [calls[number] for number in failing]


def accepted(front: FrontEnd, part: Part, target: str, probes: Iterable[str], *, calls: bool = False) -> set[str]:
    """Returns the probes that compile.

    With `calls`, each is known to be well-formed, and the question is whether its call is allowed.
    """
    includes = umbrella.source(umbrella.headers_of(front, part, target))
    questions = sorted(set(probes))

    def ask() -> list[int]:
        lines = [*questions, _FORBIDDEN_CALL if calls else _UNDECLARED]
        text = "".join(f'#line 1 "probe-{n}"\nnamespace probe{n} {{ {line} }}\n' for n, line in enumerate(lines))
        stderr = front.run(includes + text, target, "-ptx", "-Xcudafe=--error_limit=1000000").stderr
        rejected = {int(number) for number in re.findall(r"^probe-(\d+)\(\d+\): error", stderr, re.M)}
        if len(questions) not in rejected:
            raise RuntimeError(f"CUDA {front.release} stopped before the last probe of {part.name}:\n{stderr[-2000:]}")
        return sorted(rejected)

    rejected = set(common.saved(front.toolkit, ["probes", includes, target, questions], ask)) if questions else set()
    return {probe for number, probe in enumerate(questions) if number not in rejected}
