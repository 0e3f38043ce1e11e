import pytest
from samples import WIDE


@pytest.mark.parametrize(
    "secret", ["#error hunter2", f"__global__ void hunter2(unsigned* p) {{ {WIDE} }}", '#include "hunter2.cuh"']
)
def test_files_outside_the_project_are_never_quoted(secret, project):
    (project.root.parent / "secret").write_text(secret)
    (project.root / "link.h").symlink_to("../secret")
    project.write("k.cu", '#include "link.h"\n')
    project.manifest()
    assert project.codes()
    for command in (
        ["check"],
        ["check", "--format=json"],
        ["explain", "build.json"],
        ["scan", "k.cu", "--arch=sm_100a"],
    ):
        assert "hunter2" not in project.run(*command, status=None).stdout
