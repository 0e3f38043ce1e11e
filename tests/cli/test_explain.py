from samples import kernel

from kbuild.checking.rules.catalog import RULES


def test_explain_shows_the_chain(examples):
    out = examples.run("explain", "docs/demo#splat").stdout
    for part in (
        "splat.cu:2:17",
        "kernel splat -> store_eight",
        "PTX ISA 8.8",
        "CUDA 12.9",
        'min_cuda = "12.8"',
        "fix:",
        "x   ok",
    ):
        assert part in out
    assert "min_cuda 12.0 holds" in examples.run("explain", "manifests#wgmma").stdout


def test_explain_knows_rules_instructions_and_names(project):
    assert project.run("explain", *RULES).stdout.count("\n  ") >= len(RULES)
    assert "CUDA 12.9 and newer: sm_100 sm_100a" in project.run("explain", "st.global.v8.b32").stdout
    assert "12.8 and newer" in project.run("explain", "cuda_fp4.h").stdout
    assert "did you mean floor-too-low" in project.run("explain", "floor-to-low", status=2).stderr


def test_targets_that_agree_share_a_row_and_what_is_met_needs_verbose(project):
    project.write("k.cu", kernel('asm volatile("fence.proxy.async;");\nWIDE'))
    project.manifest({"targets": ["sm_100a", "sm_120a", "sm_103a"], "min_cuda": "12.9"})
    out = project.run("explain", "build.json#k").stdout
    assert "sm_100a, sm_120a: declares CUDA 12.9" in out
    assert (out.count("st.global.v8.b32 ("), "fence.proxy" in out) == (1, False)
    assert "met: fence.proxy.async" in project.run("explain", "build.json#k", "--verbose").stdout
