import random
import subprocess

import pytest

from kbuild.project.sources import layout

PIECES = [
    *["a", "b1", "1", "1'000", "+", "/", "*", "#", "\n#define M ", "M", "R", "u8", "\\", "??/", "'", '"'],
    *['"s // t"', "'/'", "'\"'", 'R"(x\n  /* y */ z)"', '"/*"', "/*", "*/", "//", "\n#if 0\n", "\n#endif\n"],
]
LAYOUT = [" ", "\t", "\n", "\n\n", "\\\n", "/* c */", "/* it's\n */", "// c\n", "// c \\\n"]


def preprocessed(text):
    command = ["g++", "-E", "-P", "-w", "-std=c++14", "-x", "c++", "-"]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    return None if done.returncode else done.stdout.split()


def test_texts_that_come_out_equal_are_equal_to_the_preprocessor():
    dice, compared = random.Random(0), 0
    while compared < 200:
        pieces = dice.choices(PIECES + LAYOUT, k=7)
        edited = [*pieces[: (at := dice.randrange(8))], dice.choice(LAYOUT), *pieces[at:]]
        one, other = ("".join(listed) + "\nM end\n" for listed in (pieces, edited))
        if layout.without_layout(one) is not None and layout.without_layout(one) == layout.without_layout(other):
            compared += 1
            assert preprocessed(one) == preprocessed(other), (one, other)


def test_layout_does_not_count():
    plain = "#define A(x) \\\n x + 1\nint f(int a) {\nreturn g(a, 1'000);\n}\n"
    laid_out = "// it's\r\n#define A(x)     \\\r\n    x + 1\r\n\r\nint f(int a) {  // why\n\treturn g(/* n */ a, 1'000 /**/);\n}"
    assert layout.without_layout(plain) == layout.without_layout(laid_out) is not None


@pytest.mark.parametrize(
    ("code", "minds"),
    [
        ('printf("%d", __LINE__);', False),
        ("#define CHECK(x) check(x, __FILE__,\\\n __LINE__)", False),
        ("log_event(__LINE__, x);", False),
        ('static_assert(__LINE__ < 9, "late");', True),
        ("#define UNIQUE CAT(name, __LINE__)", True),
        ("char a[9 - __LINE__];", True),
        ('#pragma GCC diagnostic error "-Wcomment"', True),
    ],
)
def test_where_a_line_number_can_decide(code, minds):
    assert layout.minds_layout(layout.without_layout(code)) is minds
