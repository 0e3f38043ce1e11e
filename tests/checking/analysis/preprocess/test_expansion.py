"""Compares our preprocessor with the real one on generated inputs, and checks token pasting."""

import random
import subprocess

import pytest

from kbuild.checking.analysis import settings
from kbuild.checking.analysis.integers import TOKEN
from kbuild.checking.analysis.preprocess import macros
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.expansion import Expansion
from kbuild.cuda import targets
from kbuild.project.sources.reader import Reader

PLAIN_MACROS = ["A", "B", "C"]
ARGUMENT_COUNTS = {"F": 1, "G": 2, "V": 3}


def expression(rng, depth=3):
    """Returns a random condition for an `#if`."""
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(["0", "1", "7", "0x10", "3u", "010", "'a'", "N", "M", "UNSET", "defined A", "defined(F)"])
    a, b, c = (expression(rng, depth - 1) for _ in range(3))
    symbol = rng.choice("+ - * < > <= == != && || & | ^".split())  # noqa: SIM905
    return rng.choice(
        [
            f"{a} {symbol} {b}",
            f"({a} {symbol} {b})",
            f"! {a}",
            f"- {a}",
            f"({a} ? {b} : {c})",
            f"({a}) / 3",
            f"({a}) % 5",
            f"(({a}) >> 1)",
        ]
    )


def text(rng, words, depth=2):
    """Returns random tokens and macro calls, which may include these words."""

    def call():
        name = rng.choice(list(ARGUMENT_COUNTS))
        return (
            f"{name}({', '.join(text(rng, words, depth - 1) for _ in range(ARGUMENT_COUNTS[name]))})" if depth else "y"
        )

    choices = [*words, *PLAIN_MACROS, "word", "+", '"A \\" // s"', "/* A */", "\\\n", None, None]
    return " ".join(rng.choice(choices) or call() for _ in range(rng.randrange(4)))


def conditional(rng, depth):
    first, second, third = (program(rng, depth - 1) for _ in range(3))
    return f"# if {expression(rng)}\n{first}\n#elif {expression(rng)}\n{second}\n#else\n{third}\n#endif"


def program(rng, depth=2):
    """Returns random definitions, uses and conditionals."""
    name = rng.choice(PLAIN_MACROS)
    choices = [
        lambda: "#undef {0}\n#define {0} [ {1} ]".format(rng.choice(PLAIN_MACROS), text(rng, [])),
        lambda: f"#undef F\n#define F(a) {text(rng, ['a', '#a'])}",
        lambda: f"#undef G\n#define G(a, b) {text(rng, ['a', 'b', 'x##y', '#b'])}",
        lambda: f"#undef V\n#define V(a, ...) {text(rng, ['a', '__VA_ARGS__', '#__VA_ARGS__', '__VA_OPT__(a)'])}",
        lambda: f"#undef N\n#define N ({rng.randrange(9)} + M)",
        lambda: f"#undef {name}",
        lambda: f"begin {text(rng, [])} ; // {name}",
        lambda: f"begin {text(rng, [])} ;",
    ]
    if depth:
        choices += [lambda: conditional(rng, depth)] * 3
    return "\n".join(rng.choice(choices)() for _ in range(rng.randrange(2, 7)))


def tokens(preprocessed):
    """Returns the tokens without their spaces, because compilers differ on the spaces in a stringified argument."""
    return [token.replace(" ", "") for token in TOKEN.findall(preprocessed)]


@pytest.mark.usefixtures("toolkit")
def test_it_agrees_with_the_real_preprocessor(tmp_path):
    path = tmp_path / "k.cu"
    rng = random.Random(0)
    compared = 0
    for _ in range(300):
        path.write_text(program(rng) + "\n")
        process = subprocess.run(["g++", "-E", "-P", "-w", "-x", "c++", path], capture_output=True, text=True)
        if process.returncode:
            continue  # a macro passed on a comma, so a call had too many arguments
        compared += 1
        run = Pass(Reader(), settings.from_flags((), "/", ()), "sm_90", targets.available("sm_90"), str(path), "/")
        assert tokens(Expansion(run).text) == tokens(process.stdout), path.read_text()
    assert compared > 250


def test_pasting_handles_empty_arguments_and_the_gnu_comma():
    definitions = ["P(a, b, c) a##b##c", "L(f, ...) (f, ##__VA_ARGS__)"]
    defined = {macro.name: macro for macro in map(macros.define, definitions)}
    expanded = macros.Expander(defined.get).expand(list(macros.tokenize("P(x,,z) P(,,) P(,1,2) L(a) L(a, b)")))
    assert [token.text for token in expanded] == ["xz", "12", *"(a)(a,b)"]
