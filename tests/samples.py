"""Provides the small sources and manifests that several tests share."""

import json

from kbuild.cuda import releases

WIDE = 'asm volatile("st.global.v8.b32 [%0], {%1,%1,%1,%1,%1,%1,%1,%1};" :: "l"(p), "r"(1));'
PLAIN = 'extern "C" __global__ void k(unsigned* p) { *p = 1; }\n'
NEEDS_12_9 = f'extern "C" __global__ void k(unsigned* p) {{\n  {WIDE}\n}}\n'


def kernel(body, before=""):
    """Returns a source whose kernel has this body.

    In the text, `WIDE` stands for a store that needs CUDA 12.9, and `wide(p)` calls a helper that has such a store.
    """
    helper = "__device__ inline void wide(unsigned* p) { WIDE }\n"
    return f"{helper}{before}\n__global__ void k(unsigned* p, float* f, int n) {{\n{body}\n}}\n".replace("WIDE", WIDE)


def spelled(assessment):
    """Returns the releases that an entry builds on as text, such as "12.9-". A "?" follows if that is not certain."""
    return releases.encode(assessment.result.builds_on) + ("" if assessment.result.certain else "?")


def statuses(result):
    """Returns the status of each entry in a JSON report, by name."""
    return {entry["name"]: entry["status"] for entry in result["entries"]}


def cake(*libraries, **common):
    """Returns the text of a cake-build/1 manifest. Each library is a dict of keys that override the defaults."""
    entries = [
        {"name": f"k{n}_sm_100a", "arch": "sm_100a", "sources": ["k.cu"], "min_cuda": "12.8", **library}
        for n, library in enumerate(libraries or [{}])
    ]
    manifest = {"schema": "cake-build/1", "generator": {}, "common": common, "libraries": entries}
    return json.dumps(manifest, indent=2, sort_keys=True) + "\n"


_BRANCH = "template <int N> __device__ void put(unsigned* p) { if constexpr (N == 8) wide(p); else *p = N; }"
_TILE = "template <int N> struct Tile { static __device__ void put(unsigned* p) { *p = N; } };\n"
_TILE += "template <> struct Tile<8> { static __device__ void put(unsigned* p) { wide(p); } };"
_OVERLOADS = "__device__ void put(unsigned* p) { wide(p); }\n__device__ void put(float* p) { *p = 1; }"
_TWINS = "struct A { __device__ void go(unsigned* p) { wide(p); } };\nstruct B { __device__ void go(unsigned* p) { *p = 1; } };"
_SPECIAL = "template <int N> __device__ void put(unsigned* p) { *p = N; }\ntemplate <> __device__ void put<8>(unsigned* p) { wide(p); }"
_BY_TYPE = "template <class T> __device__ void put(T* p) { if constexpr (sizeof(T) == 8) wide((unsigned*)p); }"
_SPACES = "namespace a { __device__ void go(unsigned* p) { wide(p); } }\nnamespace b { __device__ void go(unsigned* p) { *p = 1; } }"
_FUNCTOR = "struct Op { __device__ void operator()(unsigned* p) const { wide(p); } };"
_GENERIC = "template <bool W> __global__ void g(unsigned* p) { if (W) wide(p); }\n"

# Each case says whether the wide store ends up in its source's PTX. A test has nvcc confirm every label.
REACH = {
    "helper": (True, kernel("wide(p);")),
    "unused helper": (False, kernel("*p = 1;")),
    "run-time condition": (True, kernel("if (n > threadIdx.x) wide(p);")),
    "if zero": (False, kernel("if (0) wide(p);")),
    "else of a constant": (False, kernel("if (kOn) { *p = 1; } else { wide(p); }", "constexpr bool kOn = 2 > 1;")),
    "constant local": (False, kernel("int z = 0; if (z) wide(p);")),
    "changed local": (True, kernel("int z = 0; z += n; if (z) wide(p);")),
    "after return": (False, kernel("return; wide(p);")),
    "after a run-time return": (True, kernel("if (n) return; wide(p);")),
    "after a constant return": (False, kernel("if (N < 8) { return; } wide(p);", "#define N 4")),
    "loop of no trips": (False, kernel("for (int i = 0; i < 0; ++i) wide(p);")),
    "loop": (True, kernel("for (int i = 0; i < n; ++i) { wide(p + 8 * i); }")),
    "constant switch": (False, kernel("switch (2) { case 1: wide(p); break; default: *p = 1; }")),
    "switch falling through": (True, kernel("switch (2) { case 2: *p = 1; case 1: wide(p); }")),
    "constant argument": (
        False,
        kernel("put(p, false);", "__device__ void put(unsigned* p, bool w) { if (w) wide(p); }"),
    ),
    "default argument": (
        True,
        kernel("put(p);", "__device__ void put(unsigned* p, bool w = true) { if (w) wide(p); }"),
    ),
    "ternary": (False, kernel("false ? wide(p) : void();")),
    "branch taken": (True, kernel("put<2 * 4>(p);", _BRANCH)),
    "branch not taken": (False, kernel("put<4>(p);", _BRANCH)),
    "argument handed on": (
        True,
        kernel("outer<4>(p);", _BRANCH + "\ntemplate <int M> __device__ void outer(unsigned* p) { put<M * 2>(p); }"),
    ),
    "class specialisation": (True, kernel("Tile<8>::put(p);", _TILE)),
    "other specialisation": (False, kernel("using T = Tile<4>; T::put(p);", _TILE)),
    "function specialisation": (True, kernel("put<8>(p);", _SPECIAL)),
    "primary template": (False, kernel("put<4>(p);", _SPECIAL)),
    "overload": (True, kernel("put(p + n);", _OVERLOADS)),
    "other overload": (False, kernel("put(f);", _OVERLOADS)),
    "member": (True, kernel("A a; a.go(p);", _TWINS)),
    "member of another class": (False, kernel("B b; b.go(p);", _TWINS)),
    "inherited member": (True, kernel("C c; c.go(p);", _TWINS + "struct C : A {};")),
    "member defined outside": (
        True,
        kernel(
            "S().go(p);",
            "struct S { __device__ void go(unsigned*); };\n__device__ void S::go(unsigned* p) { wide(p); }",
        ),
    ),
    "namespace": (True, kernel("a::go(p);", _SPACES)),
    "other namespace": (False, kernel("b::go(p);", _SPACES)),
    "deduced type": (True, kernel("put((double*)f);", _BY_TYPE)),
    "other deduced type": (False, kernel("put(f);", _BY_TYPE)),
    "trait": (
        False,
        kernel(
            "if constexpr (Is<4>::wide) wide(p);", "template <int N> struct Is { static constexpr bool wide = N > 4; };"
        ),
    ),
    "constructor": (True, kernel("S s(p);", "struct S { __device__ S(unsigned* p) { wide(p); } };")),
    "functor": (True, kernel("Op op; op(p);", _FUNCTOR)),
    "functor in a template": (
        True,
        kernel("run(Op{}, p);", _FUNCTOR + "template <class F> __device__ void run(F fn, unsigned* p) { fn(p); }"),
    ),
    "unused functor": (False, kernel("*p = 1;", _FUNCTOR)),
    "lambda": (True, kernel("auto go = [&] { wide(p); }; go();")),
    "unused lambda": (False, kernel("auto go = [&] { wide(p); };")),
    "table of pointers": (True, kernel("table[n](p);", "__device__ void (*table[])(unsigned*) = {wide};")),
    "launched template": (True, kernel("", _GENERIC + "void go(unsigned* p) { g<true><<<1, 1>>>(p); }")),
    "launched without it": (False, kernel("", _GENERIC + "void go(unsigned* p) { g<false><<<1, 1>>>(p); }")),
    "launcher never instantiated": (
        False,
        kernel("", _GENERIC + "template <int N> void go(unsigned* p) { g<true><<<1, 1>>>(p); }"),
    ),
    "pasted name": (True, kernel("CALL(wi, de)", "#define CALL(a, b) a##b(p);")),
    "unused macro": (False, kernel("", "#define GO wide(p)")),
    "kernel made by a macro": (
        True,
        kernel("", "#define MAKE(name) __global__ void name(unsigned* p) { wide(p); }\nMAKE(made)"),
    ),
    "raw string": (
        True,
        kernel('asm volatile(R"(\n st.global.v8.b32 [%0], {%1,%1,%1,%1,%1,%1,%1,%1};\n)" :: "l"(p), "r"(n));'),
    ),
    "width from an operand": (
        True,
        kernel('asm volatile("st.global.v%2.b32 [%0], {%1,%1,%1,%1,%1,%1,%1,%1};" :: "l"(p), "r"(n), "n"(4 + 4));'),
    ),
    "target dispatch": (
        False,
        kernel("NV_IF_TARGET(NV_PROVIDES_SM_90, (*p = 1;), (wide(p);))", "#include <nv/target>"),
    ),
    "header that exists": (True, kernel("#if __has_include(<cuda_fp16.h>)\nwide(p);\n#endif")),
}


def for_fuzzing(parser):
    """Returns seed inputs for one of the parsers that `benchmarks/fuzz.py` fuzzes."""
    if parser == "manifest":
        library = {
            "sha256": {"k.cu": "0"},
            "gencode": "-arch=sm_100a",
            "nvcc_flags_if": [{"cuda": ">=12.9", "flags": ["-DA"]}],
        }
        return [cake(library, {"min_cuda": 12.9}, requires={"cuda_toolkit": {"min": "12.8"}})]
    if parser == "commands":
        words = '-I../include -DA=\\"b\\" -optf o -gencode arch=compute_100f,code=[sm_100,compute_100f] -x cu -include h.h -c k.cu'
        return [
            json.dumps([{"directory": ".", "file": "k.cu", **command}])
            for command in (
                {"command": f"ccache nvcc {words} -o k.o && true"},
                {"command": f'"C:\\Program Files\\nvcc.exe" {words}'},
                {"arguments": ["nvcc", "-arch=all-major", "-dc", "k.cu"]},
            )
        ]
    if parser == "depfile":
        return ["output.o : k.cu \\\n    two\\ words.h ../a\\#b.h c$$d.h\n\nk.cu:\n"]
    if parser == "lock":
        fault = '{ on = "12.4,12.6", inferred = "12.0-12.3", error = "no", why = "so", at = "k.cu:1:2+3" }'
        fields = f'inputs = "1", built = "12.8-12.9", fails = [{fault}], also = ["h"], with = {{ torch = "2" }}, settled = "ab", read = true'
        return [f'schema = "kbuild-lock/1"\n\n["kbuild.toml#k"]\nk_sm_100a = {{ {fields} }}\n\n# end\n']
    if parser == "ptx":
        return [
            '{ .reg .pred p; @p st.global.v%0.b32 [%1], {r0, r1}; L: mov.u32 r0, %%clusterid.x; .pragma "nounroll"; }'
        ]
    return [source for _, source in REACH.values()]


FOR_THE_JIT = r"""
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#ifndef VALUE
#define VALUE 1
#endif
struct Pair { float a, b; };
extern "C" __global__ void scale(float* y, float a, int n) { if (threadIdx.x < n) y[threadIdx.x] *= a; }
extern "C" __global__ void add(float* y, const float* x) { y[threadIdx.x] += x[threadIdx.x]; }
extern "C" __global__ void kinds(float* y, double d, bool b, unsigned u, __half h, __nv_bfloat16 f, Pair p) {
  y[0] = d; y[1] = b; y[2] = u; y[3] = __half2float(h); y[4] = __bfloat162float(f); y[5] = p.b;
}
__global__ void gemm_reference(float* y) { *y = VALUE; }
__global__ void twice(float* y) { *y = 1; }
__global__ void twice(float* y, int) { *y = 2; }
namespace { __global__ void hidden(float* y) { *y = 3; } }
namespace ops { template <unsigned N, class T = float> __global__ void tile(T* y) { *y = N; } }
template __global__ void ops::tile<7>(float*);
extern "C" __global__ void shares(float* y, int last) {
  __shared__ volatile float fixed[8192];
  extern __shared__ volatile float rest[];
  fixed[threadIdx.x] = 1; rest[last] = 2; __syncthreads(); *y = fixed[0] + rest[last];
}
extern "C" __global__ void in_a_cluster(float* y) { *y = cooperative_groups::this_cluster().num_blocks(); }
extern "C" __global__ void __cluster_dims__(2, 1, 1) in_its_cluster(float* y) { *y = cooperative_groups::this_cluster().num_blocks(); }
extern "C" __global__ void in_step(float* y) {
  y[blockIdx.x] = blockIdx.x; cooperative_groups::this_grid().sync(); if (!blockIdx.x) y[0] = y[gridDim.x - 1];
}
extern "C" __global__ void waits(volatile float* y) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); y[1] != 5 && clock64() - start < 400000000;) {}
  y[0] = y[1];
}
extern "C" __global__ void signals(volatile float* y) { y[1] = 5; }
"""
