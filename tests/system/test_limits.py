import pytest

from kbuild.compiling.engines.local import default_jobs

pytestmark = pytest.mark.usefixtures("toolkit")


def test_the_default_job_count_fits_the_cgroups_memory(project):
    project.write("proc/self/cgroup", "0::/job\n")
    project.write("sys/fs/cgroup/job/memory.max", str(3 << 29))
    assert default_jobs(str(project.root)) == 1
