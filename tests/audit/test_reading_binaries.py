import random
import re
import struct
import zipfile

import pytest
from binaries import gencodes, kernel, nvcc, statuses, verdicts

from kbuild.audit import fatbin, reading
from kbuild.errors import KbuildError

TILED = "__global__ void k(int* p) { __shared__ int s[300]; int x[50]; x[*p] = s[*p] = 1; __syncthreads(); *p = s[7] + x[p[1]]; }"


def read(path, content):
    path.write_bytes(content)
    return reading.read([str(path)], with_resources=True)


@pytest.mark.parametrize("name", ["12.1", "12.8", "13.0"])
def test_resources_are_what_ptxas_reports(name, project, release):
    toolkit = release(name, nvcc=True)
    project.write("k.cu", TILED)
    log = project.run("-cubin", "-arch=sm_80", "-Xptxas=-v", "k.cu", command=[toolkit.nvcc]).stderr
    (found,) = project.json("audit", "k.cubin", "--kernels")["modules"][0]["images"][0]["kernels"]
    said = [int(re.search(rf"(\d+) {words}", log)[1]) for words in ("registers", "bytes stack", "bytes smem")]
    assert [found["registers"], found["stack"], found["shared"]] == said


@pytest.mark.parametrize("out", ["k.o", "k.a", "k.so", "k.fatbin", "k.cubin", "k.ptx"])
def test_what_is_cut_or_corrupt_gets_a_message(out, project, toolkit):
    code = "compute_90" if out == "k.ptx" else "sm_90"
    whole, path = nvcc(project, toolkit, out, kernel("k"), *gencodes(code), "--cudart=none"), project.root / out
    assert "9.0" in statuses(project, out)
    for tenths in range(10):
        with pytest.raises(KbuildError, match=r"cannot be audited|no CUDA kernel"):
            read(path, whole[: len(whole) * tenths // 10])
    chance, refused = random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        for _ in range(20):
            damaged[chance.randrange(len(whole))] = chance.choice((0, 1, 0x7F, 0xFF))
        try:
            read(path, damaged)
        except KbuildError:
            refused += 1
    assert refused


def test_one_bad_file_passes_no_gate_and_hides_no_verdict(project, toolkit):
    packed = nvcc(project, toolkit, "out/a.fatbin", kernel("k"), *gencodes("sm_90"), "--compress-mode=size")
    for content, cause in (
        (packed[:16] + b"\x63" + packed[17:], "unknown kind 99"),
        (packed[:4] + b"\2" + packed[5:], "unknown version 2"),
        (packed[:72] + struct.pack("<Q", 1 << 40) + packed[80:], "limit of 1 GiB"),
        (packed.replace(b"\x28\xb5\x2f\xfd", b"\0\0\0\0"), "compressed image is corrupt"),
        (b"version https://git-lfs.github.com/spec/v1\n", "no wheel, library"),
    ):
        project.write("out/b.fatbin", content)
        done = project.run("audit", "out", "--gpu=H100", status=2)
        said = " ".join(done.stderr.split())
        assert "runs natively" in done.stdout
        assert "out/b.fatbin cannot be audited" in said
        assert cause in said


def test_a_wheel_that_lost_its_middle_is_named(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "k.whl", "w") as wheel:
        wheel.writestr("k.so", bytes(500))
    whole = path.read_bytes()
    with pytest.raises(KbuildError, match=r"k\.whl\S* cannot be audited"):
        read(path, whole[:100] + whole[300:])


def test_a_member_with_no_name_is_passed_over(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "k.whl", "w") as wheel:
        wheel.writestr("nameless", "")
    with pytest.raises(KbuildError, match="no CUDA kernel"):
        read(path, path.read_bytes().replace(b"nameless", bytes(8)))


def test_no_device_code_is_no_pass(project):
    project.write("out/notes.txt", "")
    assert "no CUDA kernel" in project.run("audit", "out", "--gpu=H100", status=2).stderr


def test_a_windows_library(project, toolkit):
    nvcc(project, toolkit, "k.o", kernel("k"), *gencodes("sm_90a"))
    project.run("-O", "binary", "--only-section=.nv_fatbin", "k.o", "k.bin", command=["objcopy"])
    assert project.read("k.bin").startswith(fatbin.MAGIC)
    words = ["-I", "binary", "-O", "pei-x86-64", "--rename-section", ".data=.nv_fatb", "k.bin", "k.dll"]
    project.run(*words, command=["objcopy"])
    assert statuses(project, "k.dll") == {"9.0": "native"}


@pytest.mark.parametrize("mode", ["speed", "size"])
def test_concatenated_images(mode, project, toolkit):
    codes = gencodes("sm_80", "sm_90a", "sm_100a", "sm_120f", "compute_90", "compute_120")
    nvcc(project, toolkit, "apart.fatbin", kernel("k"), *codes)
    nvcc(project, toolkit, "k.fatbin", kernel("k"), *codes, "--concat", f"--compress-mode={mode}")
    assert statuses(project, "k.fatbin") == statuses(project, "apart.fatbin")


def test_relocatable_ptx_is_linked_by_the_driver(project, toolkit):
    for name in "ab":
        nvcc(project, toolkit, f"{name}.o", kernel(name), "-rdc=true", "-arch=sm_80")
    project.run("-dlink", "-arch=sm_80", "--relocatable-ptx", "a.o", "b.o", "-o", "k.o", command=[toolkit.nvcc])
    assert [statuses(project, "k.o")[gpu] for gpu in ("8.0", "9.0")] == ["native", "jit"]


def test_tile_ir_is_compiled_by_the_driver(project, toolkit):
    """nvcc needs tileiras for a tile kernel's cubin, so this takes a PTX entry and gives it Tile IR's kind and version."""
    made = bytearray(nvcc(project, toolkit, "k.fatbin", kernel("k"), *gencodes("compute_100")))
    made[16], made[42:44] = 128, (5, 13)
    project.write("k.fatbin", bytes(made))
    found = verdicts(project, "k.fatbin")
    assert (found["9.0"]["status"], found["10.0"]["status"], found["10.0"]["oldest_driver"]) == ("none", "jit", 620)


@pytest.mark.parametrize("suffix", ["fatbin", "cubin", "ptx"])
def test_images_that_a_program_keeps_as_data(suffix, project, toolkit):
    arrays = ['extern const char start[] = ".version 8.0\\n.target sm_90\\n";']
    for target in ("sm_80", "sm_90"):
        content = nvcc(project, toolkit, f"k.{suffix}", kernel("k"), f"-arch={target}")
        arrays.append(f"extern const unsigned char {target}[] = {{{','.join(map(str, content))}, 0}};")
    project.write("k.cpp", "\n".join(arrays))
    project.run("-shared", "-fPIC", "k.cpp", "-o", "k.so", command=["g++"])
    found = verdicts(project, "k.so")
    assert [found[gpu]["status"] for gpu in ("7.5", "8.0", "9.0")] == [
        "none",
        *["jit" if suffix == "ptx" else "native"] * 2,
    ]


@pytest.mark.parametrize("how", ["gnu", "thin", "bsd", "windows"])
def test_each_kind_of_archive(how, project, toolkit):
    name = "an_object_with_a_long_name.o"
    content = nvcc(project, toolkit, name, kernel("k"), *gencodes("sm_90a"))
    if how == "windows":
        project.run("-O", "binary", "--only-section=.nv_fatbin", name, "k.bin", command=["objcopy"])
        words = [
            "-Ibinary",
            "-Bi386:x86-64",
            "-Ope-x86-64",
            "--rename-section",
            ".data=.nv_fatb",
            "k.bin",
            name := "k.obj",
        ]
        project.run(*words, command=["objcopy"])
    if how == "bsd":
        header = f"{'#1/' + str(len(name)):<48}{len(name) + len(content):<10}`\n{name}"
        project.write("k.lib", b"!<arch>\n" + header.encode() + content)
    else:
        project.run("crT" if how == "thin" else "cr", "k.lib", name, command=["ar"])
    assert statuses(project, "k.lib") == {"9.0": "native"}
    if how == "thin":
        (project.root / name).unlink()
        assert "thin" in project.run("audit", "k.lib", status=2).stderr
