"""A budget reads the users of what changed first, so the declaration around a changed line must be found."""

import pytest

from kbuild.project.sources.declarations import Users
from kbuild.project.sources.reader import Reader


@pytest.mark.parametrize(
    "header",
    [
        "__device__ void wanted() { EDIT; }",
        "template <class T> struct wanted<kind::SUM, T> { static __device__ void f() { EDIT; } };",
        "template <> __device__ int wanted<1>(int) { EDIT; }",
        "template <class T, template <class> class P = pair<T, box<T>>> __device__ box<T> wanted(T) { EDIT; }",
        "template <int N = sizeof(int)> __global__ void __launch_bounds__(N) wanted() { EDIT; }",
        "void f() {\n#if A\nfor (;;) {\n#elif B\nif (b) {\n#else\n{\n#endif\n}\n}\nvoid wanted() { EDIT; }",
        "#if A\nvoid wanted(int) {\n#else\nvoid wanted(long) {\n#endif\nEDIT; }\nvoid other() {}",
    ],
)
def test_the_declaration_around_a_change_is_named(tmp_path, header):
    (path := tmp_path / "a.cuh").write_text(header)
    place = header.index("EDIT")
    assert Users(Reader()).names_at(str(path), [range(place, place + 4)]) == {"wanted"}
