"""Replays a sample of each table's measurements on the real compilers."""

import subprocess

import generated_names
import pytest

from kbuild.cuda import catalog, commandline, flags, headers
from kbuild.cuda.catalog import Part
from kbuild.cuda.tables import table
from tablegen import flag_table, learn
from tablegen.frontend import FrontEnd

pytestmark = pytest.mark.whole_prelude


@pytest.fixture(params=["12.8", "the newest"])
def real(request, release, toolkit):
    return toolkit if request.param == "the newest" else release(request.param, nvcc=True)


@pytest.fixture
def front(real, tmp_path):
    """Without the libraries' headers, whose wheels are large: `benchmarks/generated.py` has those."""
    return FrontEnd(real, [real], libraries=tmp_path)


def test_headers(front):
    listed = {name for part in (Part.CORE, Part.CCCL) for name in catalog.for_part(part).files}
    expected = {name for name in listed if front.release in catalog.shipped(name)}
    assert {name for name in front.shipped.keys() ^ expected if not catalog.shipped(name) or name in listed} == set()


@pytest.mark.parametrize("flag", ["-fopenmp", "-fno-exceptions", "-Os"])
def test_macros(front, flag):
    listing = front.run("", "sm_90", "-E", f"-Xcompiler=-dM,{flag}").stdout
    defined = {line.split()[1] for line in listing.splitlines()}
    change = headers.effect_of_flag(flag, of_host_compiler=True)
    assert change.defines or change.undefines
    assert defined >= {definition.split()[0] for definition in change.defines}
    assert defined.isdisjoint(change.undefines)


def test_flags(real):
    varying = {
        name: record
        for name, record in table("flags")["nvcc"]["options"].items()
        if not record["releases"].startswith("12.1")
    }
    words = [f"{name}=1" if record.get("value") else name for name, record in varying.items()]
    expected = [real.release not in flags.rejection(commandline.parse((word,)).options[0]).rejected for word in words]
    assert flag_table.accepted_by("nvcc", [(word, False) for word in words], real) == expected


@pytest.mark.parametrize(
    ("included", "target", "every"),
    [("cuda.h cudaTypedefs.h cuda_bf16.h mma.h", "sm_75", 5), ("thrust/functional.h", "sm_90", 15)],
)
def test_names_in_host_and_in_device_code(front, included, target, every):
    outcome = generated_names.compare(included.split(), target, front, every)
    assert outcome.false_errors == []
    assert outcome.found > 50
    assert outcome.found + outcome.doubted >= 0.8 * outcome.rejected


def test_the_learner_finds_the_plainest_cause():
    measured = {
        frozenset({size, kind, "operands=2"}): 0b10 if size == ".v8" else 0b11
        for size in (".v4", ".v8")
        for kind in (".b32", ".f32")
    }
    assert learn.rules(measured) == [((), 0b11), ((".v8",), 0b10)]


@pytest.mark.parametrize(("word", "header"), [("cout", "iostream"), ("setw", "iomanip"), ("memcpy", "cstring")])
@pytest.mark.usefixtures("toolkit")
def test_standard_names(word, header):
    for included in (header, "type_traits"):
        text = f"#include <{included}>\nusing std::{word};\n".encode()
        done = subprocess.run(["g++", "-fsyntax-only", "-x", "c++", "-"], input=text, capture_output=True)
        assert (headers.c_name(included) in headers.declaring(word)) == (done.returncode == 0)
