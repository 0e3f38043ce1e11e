import pytest

from kbuild.checking.analysis import settings
from kbuild.checking.analysis.preprocess.directives import Pass
from kbuild.checking.analysis.preprocess.expansion import Expansion
from kbuild.cuda import releases
from kbuild.project.sources.reader import Reader


@pytest.mark.parametrize(
    ("source", "pass_releases", "text_releases"),
    [
        ("int x;", "11.8-", "11.8-"),
        ("#if __CUDACC_VER_MAJOR__ >= 12\nint x;\n#endif", "12.0-", "12.0-"),
        ("#define P(a, b) a##b\n#define Q(a, b) P(a, b)\nint Q(x, __CUDACC_VER_MAJOR__);", "11.8-", "13.0-"),
    ],
)
def test_a_pass_stands_for_the_releases_that_agree_and_expanding_does_not_change_it(
    source, pass_releases, text_releases, project
):
    path = str(project.write("k.cu", source))
    run = Pass(Reader(), settings.from_flags((), "/", ()), "sm_80", releases.everything(), path, "/")
    assert releases.encode(Expansion(run).releases) == text_releases
    assert releases.encode(run.releases) == pass_releases
