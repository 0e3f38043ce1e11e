"""Checks that what is cached from one unit, or one class of releases, never changes the verdict on another."""

import random

import pytest

from kbuild.checking.analysis import settings, unit
from kbuild.checking.analysis.reach import relevance
from kbuild.checking.rules.support import Support
from kbuild.cuda import releases, targets
from kbuild.project.sources.reader import Reader

TARGET = "sm_75"
LARGE = "".join(f"constexpr int padding_{n} = {n};\n" for n in range(relevance.SMALL_UNIT // 25))
HALF = "__nv_bfloat16"
TYPES = ["typedef float elem;", "typedef __nv_bfloat16 elem;", "struct elem { float x; };", "#define elem double"]
VERSIONED_LIMIT = "#define LIMIT (CUDART_VERSION < 12000 ? 1 : 3)"
USES = """#pragma once
template <class T> __device__ T across(T v) { return __shfl_xor_sync(~0u, v, 1); }
template <int N> __device__ void nested(elem* p) { if constexpr (N > LIMIT) *p = across(*p); }
template <int N> __device__ void direct(elem* p) { *p = __ldg(p); }
"""


def analyse_file(reader, path, candidates):
    variants = [(settings.from_flags((), str(path.parent), ()), candidates)]
    findings = unit.analyse(reader, str(path), str(path.parent), TARGET, variants)
    assert not findings.problem
    return findings


def verdict(requirements):
    return Support.from_requirements(list(requirements))


def main_source(rng):
    """Returns a random source. The sources differ only slightly, in and around what the shared header looks up."""
    return "\n".join(
        [
            '#include "large.h"',
            f'#include "type{rng.choice([0, 0, 1, 1, 1, 1, 2, 3])}.h"',
            rng.choice(["#define LIMIT 1", "#define LIMIT 3", VERSIONED_LIMIT, VERSIONED_LIMIT]),
            '#include "uses.h"',
            rng.choice(["", "", f"__device__ {HALF} __ldg(const {HALF}*, int = 0);"]),
            rng.choice(["", "", f"__device__ {HALF} across({HALF} v) {{ return v; }}"]),
            "__global__ void k(elem* p) {",
            rng.choice(["#if 1", "#if CUDART_VERSION < 12000", "#if CUDART_VERSION >= 12000"]),
            rng.choice(["nested<2>(p);", "direct<1>(p);", "across(*p);", "across(1.f);"]),
            "#else",
            rng.choice(["", "nested<0>(p);", "across(1);"]),
            "#endif\n}\n",
        ]
    )


def test_a_unit_gets_the_verdict_that_it_would_get_alone_on_each_release(tmp_path):
    (tmp_path / "large.h").write_text(f"#include <cuda_bf16.h>\n{LARGE}")
    (tmp_path / "uses.h").write_text(USES)
    for number, text in enumerate(TYPES):
        # They all have the same length, so that the shared header is always at the same offset.
        (tmp_path / f"type{number}.h").write_text(text.replace(" ", " " * (41 - len(text)), 1) + "\n")
    rng = random.Random(0)
    shared_reader = Reader()
    verdicts = set()
    sampled_releases = [releases.only(releases.named(name)) for name in ("11.8", "12.1", "12.8")]
    for number in range(60):
        path = tmp_path / f"k{number}.cu"
        path.write_text(main_source(rng))
        together = verdict(analyse_file(shared_reader, path, targets.available(TARGET)).requirements)
        for release in sampled_releases:
            alone = verdict(analyse_file(Reader(), path, release).requirements)
            assert [part & release for part in together] == [part & release for part in alone], path.read_text()
        verdicts.add(together)
    assert len(verdicts) > 1


def test_a_walk_is_repeated_where_only_the_kernel_itself_differs(assess):
    body = 'if (on) asm volatile("wgmma.fence.sync.aligned;");'
    switch = "#if CUDART_VERSION < 12000\nconstexpr bool on = true;\n#else\nconstexpr bool on = false;\n#endif"
    result = assess(f"__global__ void k() {{\n{switch}\n{body}\n}}", TARGET).result
    assert (str(result.floor), result.certain) == ("12.0", True)


@pytest.mark.parametrize("first", ["a.cu", "b.cu"])
def test_a_header_that_includes_its_includer_is_followed_anew(tmp_path, first):
    (tmp_path / "outer.h").write_text('#pragma once\n#include "inner.h"\n#define OUTER\n')
    (tmp_path / "inner.h").write_text('#pragma once\n#include "outer.h"\n#ifndef OUTER\n#error early\n#endif\n')
    (tmp_path / "a.cu").write_text('#include "outer.h"\n')
    (tmp_path / "b.cu").write_text('#include "inner.h"\n')
    reader = Reader()
    findings = {
        name: analyse_file(reader, tmp_path / name, targets.available(TARGET)) for name in (first, "a.cu", "b.cu")
    }
    assert [bool(findings[name].requirements) for name in ("a.cu", "b.cu")] == [True, False]


def test_a_walk_is_repeated_where_only_a_macro_differs(assess):
    switch = "#if CUDART_VERSION < 12000\n#define ON 1\n#else\n#define ON 0\n#endif"
    result = assess(
        f'{switch}\n__global__ void k() {{ if (ON) asm volatile("wgmma.fence.sync.aligned;"); }}', TARGET
    ).result
    assert (str(result.floor), result.certain) == ("12.0", True)
