"""A result in the form that earlier releases stored is a hit, unless its weaker evidence leaves a doubt."""

import json
import os

import pytest

from kbuild.cache.item import Item, Record
from kbuild.cache.store import Store
from kbuild.compiling.builder import Builder
from kbuild.compiling.job import Emit
from kbuild.compiling.options import Options
from kbuild.compiling.package.provenance import Provenance
from kbuild.nvcc import depfile
from kbuild.nvcc.toolkits.choose import Choice
from kbuild.nvcc.toolkits.engines import Engine
from kbuild.project.manifest.load import load
from kbuild.project.sources.shadowing import Search, Shadowing
from kbuild.system.files import digest, digest_of

SOURCE = '#include <value.h>\nextern "C" __global__ void k(int* p) { *p = VALUE; }\n'
FLAGS = ("-Ifirst", "-Isecond")


@pytest.fixture
def project(project, toolkit):
    project.write("k.cu", SOURCE)
    project.write("second/value.h", "#define VALUE 1")
    project.manifest(include_dirs=["first", "second"])
    return project


def import_as_first_stored(project, toolkit, meanwhile=lambda: None, cut=None):
    """Has nvcc compile, and imports an archive that holds the result. `meanwhile` runs before its record is made."""
    cubin = project.by_hand(toolkit, *FLAGS, "-MD", "-MF", "listed")[:cut]
    read = depfile.read(str(project.root / "listed"))
    meanwhile()
    with Builder(Choice(toolkit, Engine.NVCC), Options()) as builder:
        (step,) = builder.planner.device_steps(Emit.CUBIN, load(str(project.root / "build.json")).entries[0])
        description, places = builder.inputs.describe(step.job), builder.compilers.places(step.job)
        dirs, system_dirs = builder.inputs.search_paths(step.job).dirs, builder.compilers.system_dirs(step.job)
    inputs = {name: digest_of(project.root / name) for name in read if not os.path.isabs(name)}
    listing = json.dumps(
        [{places.portable(path): digest_of(path) for path in read if os.path.isabs(path)}, []]
    ).encode()
    visible = Shadowing().digest(Search(str(project.root), dirs, inputs, False), system_dirs, ())
    record = Record(
        description.legacy_key, description.recipe, ".cubin", digest(cubin), True, "", inputs, digest(listing), visible
    )
    Store(project.root / "old").put(Item(record, cubin, listing))
    project.run("cache", "export", "old.tar", KBUILD_CACHE_DIR=project.root / "old")
    project.run("cache", "import", "old.tar")
    return cubin


def test_an_archive_gives_hits_until_a_header_shadows(project, toolkit):
    cubin = import_as_first_stored(project, toolkit)
    assert project.build() == project.build() == ("cached", cubin)
    project.write("first/vector_types.h", "#include_next <vector_types.h>\n")
    assert project.build()[0] == "compiled"


def test_a_cubin_that_was_stored_cut_is_a_miss(project, toolkit):
    import_as_first_stored(project, toolkit, cut=-100)
    assert project.build() == ("compiled", project.by_hand(toolkit, *FLAGS))


def test_a_result_that_missed_a_new_header_is_a_miss(project, toolkit):
    import_as_first_stored(project, toolkit, lambda: project.write("first/value.h", "#define VALUE 2"))
    assert project.build() == ("compiled", project.by_hand(toolkit, *FLAGS))


def test_a_library_with_the_first_kind_of_record_stays_until_its_source_changes(project, toolkit):
    project.write("other.cu", 'extern "C" __global__ void other() {}')
    project.manifest({}, {"name": "other", "sources": ["other.cu"]}, include_dirs=["second"])
    project.run("compile", "--emit=so")
    entry = load(str(project.root / "build.json")).entries[0]
    with Builder(Choice(toolkit, Engine.NVCC), Options()) as builder:
        keys = [builder.inputs.describe(step.job).legacy_key for step in builder.planner.library_steps(entry)]
        recipe = Provenance(builder)._recipe(entry, keys)
    state = json.loads(project.read("aot/.kbuild.json"))
    record = state["libraries"][entry.library]
    state["libraries"][entry.library] = {name: record[name] for name in ("arch", "digest", "inputs", "systems")}
    state["libraries"][entry.library]["recipe"] = recipe
    project.write("aot/.kbuild.json", json.dumps(state))
    for value in (1, 2):
        project.write("second/value.h", f"#define VALUE {value}")
        project.run("compile", ".#other", "--emit=so")
        assert (project.root / entry.library).exists() == (value == 1)
