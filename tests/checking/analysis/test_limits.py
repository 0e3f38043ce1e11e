import os

import pytest
from samples import NEEDS_12_9, PLAIN, WIDE

from kbuild.project.sources.text import clean

BOMB = "#define A0 asm\n" + "".join(f"#define A{n + 1} A{n} A{n}\n" for n in range(40)) + "A40"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ('#include "k.cu"\n', "includes nest deeper"),
        ("#if 1\n", "no #endif"),
        ("#endif\n", "has no #if"),
        (BOMB, "macros expand to more"),
        ("#define F(x) x asm\n" + "F(" * 300 + ")" * 300, "nest deeper"),
        ("namespace a {" * 200 + NEEDS_12_9, "nest deeper"),
        (bytes(range(4)) * 100, "binary file"),
        (PLAIN.encode("utf-16"), "UTF-16"),
    ],
    ids=lambda value: value if len(value) < 30 else "",
)
def test_what_is_past_a_limit_is_refused_by_name(source, cause, assess):
    assessment = assess(source)
    (diagnostic,) = assessment.diagnostics
    assert (diagnostic.code, assessment.result.certain) == ("unreadable-source", False)
    assert cause in diagnostic.message


@pytest.mark.parametrize(
    "tail", ["/* never closed", '"never closed', 'R"x(never closed', "{" * 3000, "(" * 3000, "\\", "a<" * 3000]
)
def test_what_is_left_open_hides_nothing_before_it(tail, assess):
    assert str(assess(NEEDS_12_9 + tail).result.floor) == "12.9"


def test_stray_bytes_neither_hang_nor_crash(assess):
    source = b'#include "a\0b"\n' + NEEDS_12_9.encode().replace(b"{\n", b"{\n\xc6switch (2) { if ", 1)
    assert assess(source, thorough=True).result.builds_on


def test_a_named_pipe_is_not_waited_on(tmp_path, assess):
    os.mkfifo(tmp_path / "pipe.h")
    assert "not a regular file" in assess('#include "pipe.h"\n').diagnostics[0].message


def test_one_budget_serves_all_of_a_units_conditions(assess):
    doubling = "#define M0 1\n" + "".join(f"#define M{n + 1} M{n}+M{n}\n" for n in range(10))
    (diagnostic,) = assess(doubling + "".join(f"#if M10 > {n}\n#endif\n" for n in range(200))).diagnostics
    assert "macros expand to more" in diagnostic.message


def test_a_file_of_options_that_names_itself_is_a_doubt(tmp_path, assess):
    (tmp_path / "o").write_text("-optf=o " * 10)
    assert not assess(PLAIN, flags=["-optf=o"]).result.certain


def test_a_run_of_unclosed_quotes_is_blanked_once(assess):
    assert clean('a "\\"\\"b\nc "\\"";') == 'a       \nc "\\"";'
    assert str(assess(NEEDS_12_9 + '"\\' * 200_000).result.floor) == "12.9"


@pytest.mark.parametrize("is_called", [True, False])
def test_many_functions_are_looked_up_in_an_index(is_called, assess):
    helpers = "".join(f"__device__ void f{n}(unsigned* p) {{ {WIDE} }}\n" for n in range(900))
    assessment = assess(helpers + f"__global__ void k(unsigned* p) {{ {'f0(p);' if is_called else ''} }}")
    assert (str(assessment.result.floor), assessment.result.certain) == ("12.9" if is_called else "12.8", True)


def test_many_guards_each_get_their_warning(assess):
    guards = "".join(f"#if CUDA_VERSION >= 12090\nint v{n};\n#endif\n" for n in range(3000))
    assert [diagnostic.location.line for diagnostic in assess(guards).diagnostics] == list(range(1, 9000, 3))
