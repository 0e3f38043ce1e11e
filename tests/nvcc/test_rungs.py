"""Each rung is taken where it should be, and gives what nvcc gives."""

import os
import random
import subprocess

import pytest
from generated_edits import Unit

from kbuild.cache.steps import StepCache
from kbuild.cache.store import Store
from kbuild.nvcc import dryrun
from kbuild.nvcc.cicc import ProbePolicy
from kbuild.nvcc.runner import CachingNvcc
from kbuild.nvcc.step_context import Command
from kbuild.system.cores import Lanes
from kbuild.system.processes import Processes

TWO_TARGETS = "-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90"
HIDDEN = (
    "namespace { __global__ void touch() {} }\ntemplate <int> void go() { touch<<<1, 1>>>(); }\ntemplate void go<1>();"
)


@pytest.fixture
def unit(tmp_path, toolkit):
    return Unit(tmp_path, toolkit.nvcc, random.Random(0))


def after(unit, **changes):
    unit.state |= changes
    return unit.compare()


def test_each_edit_stops_at_its_rung(unit):
    assert unit.compare() == "compiled"
    assert after(unit, header_top="\n" * 12, indent="\t", checkout="two") == "tokens"
    assert after(unit, top="int on_the_host();\n", block="64") == "device-code"
    assert after(unit, literal="0", factor="2.0") == "ptx"
    assert after(unit, unroll="#pragma unroll 2") == "compiled"


def test_code_that_a_tidied_ir_would_lose_counts(unit):
    after(unit, unused="__device__ __int128 wide;")
    assert after(unit, block="64") == "device-code"
    assert after(unit, hint="if (n % 4) __builtin_unreachable();") == "compiled"


@pytest.mark.parametrize("targets", ["-arch=sm_80", "-arch=sm_100a"])
def test_what_inlining_would_lose_counts(unit, targets):
    after(unit, targets=targets)
    assert after(unit, block="64") == "device-code"
    assert after(unit, aliasing="__restrict__") in ("compiled", "ptx")


@pytest.mark.parametrize("start", [{}, {"debugging": "-lineinfo"}, {"targets": "-arch=sm_100a"}])
def test_a_branch_that_only_the_optimiser_takes_counts(unit, start):
    """Device code may ask from 13.4 on."""
    assert after(unit, constant_test="__builtin_constant_p(x) ? 1 : x", **start) == "compiled"
    assert after(unit, block="64") == "device-code"
    assert after(unit, constant_test="__builtin_constant_p(x) ? 2 : x") == "compiled"
    assert after(unit, constant_test="__builtin_constant_p(+threadIdx.x) ? 2 : x") == "compiled"


def test_warnings_name_todays_lines_and_can_still_be_errors(unit):
    assert after(unit, local="int idle;") == "compiled"
    assert after(unit, checkout="two") == "tokens"
    assert after(unit, top="\n" * 20) == "device-code"
    assert after(unit, warnings="-Werror=all-warnings", local="") == "compiled"
    assert after(unit, local="int idle;") == "fails"


@pytest.mark.parametrize("start", [{"debugging": "-lineinfo"}, {"check": "out[2] = __builtin_LINE();"}])
def test_lines_count_where_they_reach_the_output(unit, start):
    after(unit, **start)
    assert after(unit, top="\n\n") == "compiled"
    assert after(unit, host_last="int last();") == "device-code"


def test_an_assert_of_a_newer_glibc_binds_only_its_own_line(unit):
    assert after(unit, check="PLACED(n);", mode="-c") == "compiled"
    assert after(unit, header_top="\n" * 12, checkout="two") == "tokens"
    assert after(unit, block="64") == "device-code"
    assert after(unit, gap="\n") == "compiled"
    for start, end in (("\n", ""), ("", "\n")):
        after(unit, host_last=f"void checks(int x) {{{start}x++,{end}PLACED(x); }}")


def test_a_cubin_that_holds_its_sources_time_is_assembled_again(tmp_path, release):
    unit = Unit(tmp_path, release("12.8", nvcc=True).nvcc, None)
    after(unit, debugging="-lineinfo")
    assert (after(unit, host_last="// longer"), unit.compare()) == ("compiled", "tokens")


@pytest.mark.parametrize("lead", ["", '"%s%s","ERROR",'])
def test_the_layout_of_a_raw_string_counts(unit, lead):
    after(unit, text=f'printf({lead}R"(a\n  b)");')
    assert after(unit, text=f'printf({lead}R"(a\n\nb)");') == "compiled"


def test_a_host_edit_or_a_new_target_compiles_no_other_device_code(unit):
    after(unit, mode="-c", host_first="int first() { return 1; }")
    assert after(unit, host_last="int last(int x) { return x + 1; }") == "device-code"
    unit.state["targets"] = TWO_TARGETS
    assert unit.by_ladder()[1].seconds_saved > 0
    assert unit.compare() == "tokens"


def test_no_probe_is_tried_where_cudafe_shows_that_the_front_end_is_most_of_the_work(unit, tmp_path):
    policy = ProbePolicy(min_compile_ratio=0, max_probe_share=0.001)
    unit.ladder = CachingNvcc(StepCache(Store(tmp_path / "cache")), Processes(600), policy)
    after(unit, mode="-c", host_first="int first() { return 1; }")
    assert after(unit, host_last="int last(int x) { return x + 1; }") == "ptx"


@pytest.mark.parametrize("debugging", ["", "-g"])
def test_a_launch_stub_outlives_its_lines(unit, debugging):
    after(unit, mode="-c", plain="__global__ void plain(int) {}", debugging=debugging)
    assert after(unit, top="\n\n") == "tokens"
    assert after(unit, top="int declared();\n\n\n\n") == "device-code"


def test_a_module_id_in_the_output_is_todays(unit):
    hidden = "namespace { __device__ int hidden; __global__ void touch() { hidden++; } }\n"
    after(unit, host_first=hidden + "void go() { touch<<<1, 1>>>(); }", inlining="static")
    assert after(unit, block="64") == "device-code"
    assert after(unit, checkout="two") == "tokens"
    assert after(unit, top="int another_first() { return 1; }") == "compiled"


@pytest.mark.parametrize("mode", ["-cubin", "-c"])
def test_a_random_module_id_is_no_miss(unit, mode):
    start = {"table": "static __device__", "inlining": "static"}
    assert after(unit, mode=mode, host_first=HIDDEN, **start) == "compiled, nvcc varies"
    assert after(unit, block="64") == "device-code, nvcc varies"


@pytest.mark.parametrize("name", ["12.1", "13.5"])
def test_generated_edits(name, tmp_path, release):
    unit = Unit(tmp_path, release(name, nvcc=True).nvcc, random.Random(name))
    assert len({unit.step()[1] for _ in range(8)}) > 1


def run_steps(project, nvcc, *flags, threads=1):
    (scratch := project.root / f"scratch-{os.urandom(4).hex()}").mkdir()
    words = [str(nvcc), *flags, "k.cu", "-o", f"{scratch}/output"]
    ladder = CachingNvcc(StepCache(Store(project.cache)), Processes(60))
    result = ladder.run(Command(words, str(project.root), os.environ, str(scratch), "k.cu", Lanes({}, threads=threads)))
    return result, scratch / "output"


def test_an_object_is_plain_nvccs_but_for_a_temporary_name(project, toolkit):
    def contents(path):
        subprocess.run(["objcopy", "--strip-unneeded", path], check=True)
        return path.read_bytes()

    project.write("k.cu", "__global__ void k(int* p) { *p = 1; }\nvoid go(int* p) { k<<<1, 1>>>(p); }")
    flags = ("-c", *TWO_TARGETS.split(), "--threads=2")
    project.run(*flags, "k.cu", "-o", "plain.o", command=[toolkit.nvcc])
    for rung in (None, "tokens"):
        result, output = run_steps(project, toolkit.nvcc, *flags, threads=2)
        assert (result.rung, result.unstored_reason, contents(output)) == (rung, "", contents(project.root / "plain.o"))


def test_every_pass_says_what_it_read(project, toolkit):
    project.write(
        "k.cu", '#if __CUDA_ARCH__ == 900\n#include "a.h"\n#elif !defined(__CUDA_ARCH__)\n#include "b.h"\n#endif'
    )
    project.write("a.h", "")
    project.write("b.h", "")
    wrapper = project.script("nvcc", f'exec {toolkit.nvcc} $MORE "$@"')
    for nvcc, reason in ((toolkit.nvcc, ""), (wrapper, "nvcc is a wrapper")):
        result, _ = run_steps(project, nvcc, "-c", *TWO_TARGETS.split())
        assert ({"k.cu", "a.h", "b.h"} - set(result.reads.paths), result.unstored_reason) == (set(), reason)


def test_a_step_with_an_unknown_option_runs_every_time(project, toolkit):
    project.write("k.cu", "__global__ void k() {}")
    project.write("options", "-O1")
    run_steps(project, toolkit.nvcc, "-cubin", "-Xptxas=--options-file=options")
    project.write("options", "-O2")
    result, output = run_steps(project, toolkit.nvcc, "-cubin", "-Xptxas=--options-file=options")
    project.run("-cubin", "-Xptxas=--options-file=options", "k.cu", command=[toolkit.nvcc])
    assert (result.unstored_reason, output.read_bytes()) == ("ptxas is given --options-file", project.read("k.cubin"))


def test_a_failure_after_a_spared_step_is_nvccs_own(project, toolkit):
    project.write("k.cu", '__global__ void k() { asm("nope;"); }')
    first, second = (run_steps(project, toolkit.nvcc, "-cubin")[0] for _ in range(2))
    assert (first.finished.status, first.unstored_reason) == (255, "")
    assert (second.finished.status, second.unstored_reason) == (255, "it failed after a step was spared")


def test_a_damaged_step_is_a_miss(project, toolkit):
    project.write("k.cu", "__global__ void k() {}")
    expected = run_steps(project, toolkit.nvcc, "-cubin")[1].read_bytes()
    for path in project.cache.glob("objects/*/*.step"):
        path.write_bytes(path.read_bytes()[:-9] + b"\0" * 9)
    result, output = run_steps(project, toolkit.nvcc, "-cubin")
    assert (result.rung, output.read_bytes()) == (None, expected)


@pytest.mark.parametrize(
    "line",
    ["#$ newtool k.ptx -o k.bin", '#$ gcc -E -x c++ "-DA=$HOME" k.cu -o k.ii', "#$ ptxas k.ptx > log", "hello", ""],
)
def test_what_is_not_understood_is_left_to_nvcc(line):
    with pytest.raises(dryrun.NotUnderstood):
        dryrun.parse(line.encode())
