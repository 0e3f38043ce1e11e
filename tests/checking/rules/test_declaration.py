import pytest
from samples import PLAIN, kernel


@pytest.mark.parametrize(
    ("source", "declared", "expected"),
    [
        (kernel('asm volatile("wgmma.fence.sync.aligned;");'), {}, ["builds-nowhere"]),
        ("#if __CUDACC_VER_MAJOR__ > 12\n#error old\n#endif", {}, ["ceiling-in-range"]),
        ("#if __CUDACC_VER_MAJOR__ > 12\n#error old\n#endif", {"max_cuda": "12.9"}, []),
        ("#if CUDART_VERSION == 13010\n#error bug\n#endif", {}, ["hole-in-range"]),
        (kernel('asm volatile("frobnicate;");'), {}, ["possibly-fails"]),
        (PLAIN, {"targets": ["sm_90a"], "min_cuda": "12.5", "flags": ["--compress-mode=size"]}, ["possibly-fails"]),
        (PLAIN, {"min_cuda": "13.0"}, []),
    ],
)
def test_whole_sets(source, declared, expected, project):
    project.write("k.cu", source)
    project.manifest(declared)
    assert project.codes(status=int(expected not in ([], ["possibly-fails"]))) == expected
    project.run("check", "--strict", status=int(bool(expected)))


def test_a_high_floor_is_a_note_on_request(project):
    project.write("k.cu", PLAIN)
    project.manifest({"min_cuda": "13.0"})
    assert project.codes("--high-floors", "--strict", status=0) == ["floor-too-high"]
