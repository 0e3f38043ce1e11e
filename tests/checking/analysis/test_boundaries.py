import pytest

from kbuild.cuda import releases
from kbuild.project.manifest.model import Entry, Flags, Source
from kbuild.project.sources.reader import Reader
from kbuild.verifying.classes import release_classes

EVERY_RELEASE = "13.0 13.1 13.2 13.3 13.4 13.5"


@pytest.mark.parametrize(
    ("text", "firsts"),
    [
        ("int plain;", "13.0"),
        ("#if CUDART_VERSION >= 13020\nint a;\n#endif", "13.0 13.2"),
        ("#ifndef __CUDA_ARCH__\n#if CUDART_VERSION >= 13020\nint a;\n#endif\n#endif", "13.0 13.2"),
        ("#if 0\n#if CUDART_VERSION >= 13020\nint a;\n#endif\n#endif", "13.0"),
        ('#include "lost.h"\n#ifdef FROM_IT\n#if CUDART_VERSION >= 13020\nint a;\n#endif\n#endif', "13.0 13.2"),
        ('#include "lost.h"\n#if CUDA_VERSION >= 13030\nint a;\n#endif', "13.0 13.3"),
        ("void f() { if constexpr (CUDART_VERSION == 13020) g(); }", "13.0 13.2"),
        ("void f() { if constexpr (big && 13040 <= CUDART_VERSION) g(); }", "13.0 13.4"),
        ("#define V (__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__)\nstatic_assert(V > 1300);", "13.0 13.1"),
        ('void f() { printf("CUDART_VERSION %d", CUDART_VERSION); }', "13.0"),
        ("#define AT_LEAST(v) (CUDART_VERSION >= (v))\nint unused;", "13.0"),
        ("#define AT_LEAST(v) (CUDART_VERSION >= (v))\nstatic_assert(AT_LEAST(13020));", EVERY_RELEASE),
        ("constexpr int version = CUDART_VERSION;", EVERY_RELEASE),
        ("Traits<CUDART_VERSION> traits;", EVERY_RELEASE),
        ("static_assert(CUDART_VERSION > limit + 1);", EVERY_RELEASE),
    ],
)
def test_the_first_release_of_each_class(text, firsts, tmp_path):
    (tmp_path / "k.cu").write_text(text + "\n")
    entry = Entry(str(tmp_path / "m.json"), "k", "sm_110a", (Source("k.cu"),), Flags(), (), None)
    oldest = [release_class.oldest for release_class in release_classes(entry, Reader())]
    assert " ".join(str(release) for release in oldest if release <= releases.named("13.5")) == firsts
