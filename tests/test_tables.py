"""Replays a sample of each table's measurements on the real compilers."""

import pytest
from kbuild.tablegen.header_table import shipped_by

from kbuild.cuda import flags, headers, names, releases
from kbuild.cuda.tables import table
from kbuild.tablegen import declarations, flag_table, learn
from kbuild.tablegen.frontend import FrontEnd


@pytest.fixture(params=["12.8", "the newest"])
def real(request, release, toolkit):
    return toolkit if request.param == "the newest" else release(request.param, nvcc=True)


def test_headers(real):
    expected = {name for name, where in headers.shipped().items() if where & releases.only(real.release)}
    assert {name for name in shipped_by(real) ^ expected if not name.startswith("crt/")} == set()


def test_flags(real):
    varying = {
        name: record
        for name, record in table("flags")["nvcc"]["options"].items()
        if not record["releases"].startswith("12.1")
    }
    words = [f"{name}=1" if record.get("value") else name for name, record in varying.items()]
    expected = [not flags.support(flags.parse((word,))[0]).rejected & releases.only(real.release) for word in words]
    assert flag_table.accepted_by("nvcc", [(word, False) for word in words], real) == expected


def test_names(real):
    declared = names.declared("sm_90")
    sample = sorted(name for name in declared if "::" not in name and not name.startswith("."))[::5]
    found = declarations.existing(FrontEnd(real, [real]), "core", "sm_90", sample)
    assert set(found) == {name for name in sample if declared[name] & releases.only(real.release)}


def test_the_learner_finds_the_plainest_cause():
    measured = {
        frozenset({size, kind, "operands=2"}): 0b10 if size == ".v8" else 0b11
        for size in (".v4", ".v8")
        for kind in (".b32", ".f32")
    }
    assert learn.rules(measured) == [((), 0b11), ((".v8",), 0b10)]
