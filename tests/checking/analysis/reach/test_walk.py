"""Tests that nvcc agrees with every verdict that the analysis is certain of, and that the rest are doubts."""

from concurrent.futures import ThreadPoolExecutor

import generated_programs
import pytest
from samples import kernel

from kbuild.cuda import releases

# The seeds of programs that have exposed a verdict that was certain and wrong.
_REGRESSION_SEEDS = (447, 654, 674, 690, 1776)


def test_generated_programs_are_never_certain_and_wrong(release):
    nvcc = release(generated_programs.RELEASE, nvcc=True).nvcc
    programs = [generated_programs.program(seed) for seed in (*range(60), *_REGRESSION_SEEDS)]
    verdicts = [generated_programs.read(*program) for program in programs]
    certain = [(program, verdict) for program, verdict in zip(programs, verdicts, strict=True) if verdict is not None]
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(lambda pair: generated_programs.compiled(*pair[0], nvcc), certain))
    wrong = []
    for (program, verdict), builds in zip(certain, outcomes, strict=True):
        # None means that the program is ill-formed for some other reason.
        if builds is not None and builds != verdict:
            wrong.append(program)
    assert wrong == []
    assert min(outcomes.count(True), outcomes.count(False)) >= 10


@pytest.mark.parametrize(
    "source",
    [
        kernel("*p = 1;\n#if __has_builtin(__builtin_trap)\n#else\nwide(p);\n#endif"),
        kernel("#if __GNUC__ < 5\nGO\n#endif", "#define GO wide(p);"),
        kernel("by<wide>(p);", "template <void (*F)(unsigned*)> __device__ void by(unsigned* p) { F(p); }"),
        kernel(
            "Unseen<4>::type::go(p);",
            "template <int> struct Unseen; struct A { static __device__ void go(unsigned* p) { wide(p); } }; A a;",
        ),
        kernel("if (n > 2) { if (n < 2) wide(p); }"),
    ],
)
def test_what_is_not_tracked_is_a_doubt(source, assess):
    result = assess(source).result
    assert (releases.encode(result.builds_on), result.certain) == ("12.8-", False)


def test_a_class_that_nothing_names_keeps_its_members_out(assess):
    library = "struct Atom { static __device__ void copy(unsigned* p) { wide(p); } };\n"
    library += "template <class> struct Traits; template <> struct Traits<Atom> { using Op = Atom; };\n"
    library += "struct Plain { static __device__ void copy(unsigned*) {} };\n"
    library += "template <class T> __device__ void run(unsigned* p) { decltype(T())::copy(p); }"
    assert assess(kernel("run<Plain>(p);", library)).result.certain
    assert not assess(kernel("run<Traits<Atom>::Op>(p);", library)).result.certain
