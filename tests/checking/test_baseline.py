import json

import pytest
from samples import NEEDS_12_9


def test_a_baseline_stops_only_new_findings(wrong):
    assert "1 more in the baseline" in wrong.run("check", "--write-baseline").stdout
    wrong.write("k.cu", "\n\n" + NEEDS_12_9)
    assert wrong.codes(status=0) == []
    wrong.write("k.cu", NEEDS_12_9 + "double4_32a x;")
    assert wrong.codes(status=1) == ["floor-too-low"]


MAX = "#include <cub/cub.cuh>\n__global__ void k(int* p) { *p = cub::Max()(p[1], p[2]); }\n"
ODD_GUARD = "#if CUDART_VERSION >= 128\n#endif\n"


@pytest.mark.parametrize(
    ("old", "added", "code"),
    [
        (MAX, "#if CUDART_VERSION >= 12090\n#error not ported\n#endif\n", "ceiling-in-range"),
        (NEEDS_12_9, "#if CUDART_VERSION < 12090\n#error too old\n#endif\n", "floor-too-low"),
        (ODD_GUARD, ODD_GUARD, "guard-impossible-version"),
    ],
)
def test_a_new_cause_with_an_old_code_is_a_new_finding(wrong, old, added, code):
    wrong.write("k.cu", old)
    wrong.run("check", "--write-baseline")
    wrong.write("k.cu", "\n" + old)
    assert wrong.codes(status=0) == []
    wrong.write("k.cu", old + added)
    assert wrong.codes("--strict", status=1) == [code]


def test_a_cause_that_another_stood_in_front_of_is_listed_too(wrong):
    wrong.write("k.cu", MAX + MAX.replace("Max", "Min").replace("k(", "l("))
    wrong.run("check", "--write-baseline")
    wrong.write("k.cu", MAX.replace("Max", "Min"))
    assert wrong.codes(status=0) == []
    wrong.write("k.cu", MAX.replace("Max", "Sum"))
    assert wrong.codes(status=1) == ["ceiling-in-range"]


def test_a_stored_baseline_of_codes_alone_still_holds(wrong):
    findings = {"build.json": {"k_sm_100a": ["floor-too-low 12.9"]}}
    wrong.write("kbuild-baseline.json", json.dumps({"schema": "kbuild-baseline/1", "findings": findings}))
    assert wrong.codes("--strict", status=0) == ["outdated-baseline"]
    wrong.run("check", "--write-baseline")
    assert wrong.codes(status=0) == []
