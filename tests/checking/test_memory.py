"""What was read of one unit is let go before the next, however seldom the collector runs by itself."""

import gc

from samples import NEEDS_12_9

import kbuild
from kbuild.checking.analysis.detect.sites import UnitView


def test_no_expanded_text_outlives_its_unit(project):
    project.write("k.cu", NEEDS_12_9)
    project.manifest({"sources": ["k.cu"]})
    gc.collect()
    before = sum(type(value) is UnitView for value in gc.get_objects())
    gc.disable()
    try:
        assert kbuild.check(project.root / "build.json").diagnostics
        assert sum(type(value) is UnitView for value in gc.get_objects()) == before
    finally:
        gc.enable()
