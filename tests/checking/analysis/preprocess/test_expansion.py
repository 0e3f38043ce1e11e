"""Our preprocessor against the real one, on generated inputs, and its limits."""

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

PLAIN_MACROS, CALLS = ["A", "B", "C"], {"F": 1, "G": 2, "V": 3}


def expression(dice, depth=3):
    if depth == 0 or dice.random() < 0.2:
        return dice.choice(["0", "1", "7", "0x10", "3u", "010", "'a'", "N", "M", "UNSET", "defined A", "defined(F)"])
    a, b, c = (expression(dice, depth - 1) for _ in range(3))
    symbol = dice.choice("+ - * < > <= == != && || & | ^".split())  # noqa: SIM905
    return dice.choice(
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


def text(dice, words, depth=2):
    def call():
        name = dice.choice(list(CALLS))
        return f"{name}({', '.join(text(dice, words, depth - 1) for _ in range(CALLS[name]))})" if depth else "y"

    choices = [*words, *PLAIN_MACROS, "word", "+", '"A \\" // s"', "/* A */", "\\\n", None, None]
    return " ".join(dice.choice(choices) or call() for _ in range(dice.randrange(4)))


def conditional(dice, depth):
    first, second, third = (program(dice, depth - 1) for _ in range(3))
    return f"# if {expression(dice)}\n{first}\n#elif {expression(dice)}\n{second}\n#else\n{third}\n#endif"


def program(dice, depth=2):
    name = dice.choice(PLAIN_MACROS)
    choices = [
        lambda: "#undef {0}\n#define {0} [ {1} ]".format(dice.choice(PLAIN_MACROS), text(dice, [])),
        lambda: f"#undef F\n#define F(a) {text(dice, ['a', '#a'])}",
        lambda: f"#undef G\n#define G(a, b) {text(dice, ['a', 'b', 'x##y', '#b'])}",
        lambda: f"#undef V\n#define V(a, ...) {text(dice, ['a', '__VA_ARGS__', '#__VA_ARGS__', '__VA_OPT__(a)'])}",
        lambda: f"#undef N\n#define N ({dice.randrange(9)} + M)",
        lambda: f"#undef {name}",
        lambda: f"begin {text(dice, [])} ; // {name}",
        lambda: f"begin {text(dice, [])} ;",
        *[lambda: conditional(dice, depth)] * (3 if depth else 0),
    ]
    return "\n".join(dice.choice(choices)() for _ in range(dice.randrange(2, 7)))


def tokens(preprocessed):
    """White space inside a stringified argument is the one thing that compilers differ on."""
    return [token.replace(" ", "") for token in TOKEN.findall(preprocessed)]


@pytest.mark.usefixtures("toolkit")
def test_it_agrees_with_the_real_preprocessor(tmp_path):
    path, dice = tmp_path / "k.cu", random.Random(0)
    compared = 0
    for _ in range(300):
        path.write_text(program(dice) + "\n")
        done = subprocess.run(["g++", "-E", "-P", "-w", "-x", "c++", path], capture_output=True, text=True)
        if done.returncode:
            continue  # a macro handed on a comma, and so too many arguments
        compared += 1
        run = Pass(Reader(), settings.of_flags((), "/", ()), "sm_90", targets.available("sm_90"), str(path), "/")
        assert tokens(Expansion(run).text) == tokens(done.stdout), path.read_text()
    assert compared > 250


def test_pasting_handles_empty_arguments_and_the_gnu_comma():
    defined = {m.name: m for m in map(macros.define, ["P(a, b, c) a##b##c", "L(f, ...) (f, ##__VA_ARGS__)"])}
    expanded = macros.Expander(defined.get).expand(list(macros.tokenize("P(x,,z) P(,,) P(,1,2) L(a) L(a, b)")))
    assert [token.text for token in expanded] == ["xz", "12", *"(a)(a,b)"]
