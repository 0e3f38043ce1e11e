"""Tests the outline of a unit, the values and types of expressions, and the search for a witness."""

import pytest

from kbuild.checking.analysis.reach import evaluate, values
from kbuild.checking.analysis.reach.definitions import DefinitionKind
from kbuild.checking.analysis.reach.outline import Outline
from kbuild.checking.analysis.reach.program import Program
from kbuild.checking.analysis.reach.scope import scope_at
from kbuild.checking.analysis.reach.values import Constant
from kbuild.checking.analysis.segment import Segment


def scope_at_marker(text):
    """Returns the scope at the word HERE in the text."""
    program = Program(Outline([Segment(text)]), text, evaluate, lambda _: None)
    return scope_at(program, text.index("HERE"))


DECLARATIONS = """
namespace a { inline namespace v1 { typedef struct Tag { int x, *y; } Alias; enum class E { p, q = 4, r }; } }
template <class T> struct Box { static constexpr int n = 1, m = n + 1; Box() : v{0}, w(1) {} T get(); T v, w; };
template <class T> T Box<T>::get() { return v; }
template <> struct Box<char> { static constexpr int m = 7; };
__device__ constexpr int twice(int x) { return 2 * x; }
"""


def test_lookup_by_name_finds_what_a_full_listing_finds():
    definitions = list(Outline([Segment(DECLARATIONS)]).all_definitions())
    variables = [definition.name for definition in definitions if definition.kind is DefinitionKind.VARIABLE]
    functions = [definition.name for definition in definitions if definition.kind is DefinitionKind.FUNCTION]
    assert variables == ["x", "y", "n", "m", "v", "w", "m"]
    assert functions == ["Box", "get", "twice"]
    for definition in definitions:
        if definition.kind is not DefinitionKind.NAMESPACE:
            matches = Outline([Segment(DECLARATIONS)]).named(definition.name)
            assert (definition.kind, definition.name_at) in [(match.kind, match.name_at) for match in matches]


@pytest.mark.parametrize(
    ("before", "expression", "expected"),
    [
        ("", "~0u == 0xffffffffu", 1),
        ("", "-1 < 0u", 0),
        ("", "(unsigned char)264 + -7 / 2", 5),
        ("", "(int)a::E::r", 5),
        ("", "Box<int>::m * 10 + Box<char>::m", 27),
        ("", "twice(3) or n", 1),
        ("unsigned v[2][4];", "sizeof(v)", 32),
        ("int i = 1, j = i + 2;", "j", 3),
        ("int z = 5; { int z = 6; }", "z", 5),
        ("", "2147483647 + 1", None),
        ("", "sizeof(a::Alias)", None),
        ("int z = 0; int& r = z;", "z", None),
        ("int z = 0; unseen(z);", "z", None),
    ],
)
def test_constants(before, expression, expected):
    value = scope_at_marker(f"{DECLARATIONS} __global__ void k(int n) {{ {before} HERE; }}").value(expression)
    assert (value.number if isinstance(value, Constant) else value) == expected


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["n > 4", "n % 8 == 3"], True),
        (["threadIdx.x / 32 == 3", "p[threadIdx.x] > n"], True),
        (["n > 4", "n < 2"], False),
        (["n - n"], False),
        (["(n & 3) > 3"], False),
        (["n + 1 < n"], False),
        (["threadIdx.x > 2000"], False),
        (["*p != p[0]"], False),
    ],
)
def test_a_witness_is_found_only_for_what_can_happen(conditions, expected):
    scope = scope_at_marker("__global__ void k(int* p, int n) { HERE; }")
    assert values.has_witness([scope.value(condition) for condition in conditions]) is expected


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("p[1] - p[2]", "float"),
        ("&p[n] + 1", "float*"),
        ("t.y", "int*"),
        ("make_float4(1, 2, 3, 4).x * 2.0", "double"),
        ("Box<short>().get()", "short"),
        ("unseen(p)", "None"),
    ],
)
def test_types(expression, expected):
    scope = scope_at_marker(f"{DECLARATIONS} void f(float* p, int n, a::Alias t) {{ HERE; }}")
    assert str(scope.type_of(expression)) == expected
