import pytest

import kbuild

pytestmark = pytest.mark.usefixtures("toolkit")


def test_check_and_compile_from_python(examples, monkeypatch):
    monkeypatch.chdir(examples.root)
    result = kbuild.check("docs/demo")
    assert (result.ok, result.entries[0].floor, result.diagnostics[0].code) == (False, "12.9", "floor-too-low")
    (built,) = kbuild.compile("manifests#saxpy", arch="sm_90a", out="out")
    assert built.outputs == ("out/saxpy_sm_90a.cubin",)
    with pytest.raises(kbuild.SelectionError):
        kbuild.check("manifests#nothing")
    assert all(getattr(kbuild, name) for name in kbuild.__all__)
