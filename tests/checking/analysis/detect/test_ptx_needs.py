import json

import pytest
from conftest import REPOSITORY
from samples import kernel, spelled

from kbuild.cuda import releases
from tablegen import accuracy
from tablegen.oracle import Ptxas

CASES = REPOSITORY / "tests/cases"


def test_labelled_forms_get_the_set_of_ptxas():
    for line in (CASES / "forms.jsonl").read_text().splitlines():
        case = json.loads(line)
        for target, accepted in case["accepted"].items():
            expected = releases.set_of(map(releases.named, accepted))
            assert accuracy.verdict(case["statement"], target) == (expected, True), (case["statement"], target)


def test_fresh_forms_get_the_set_of_ptxas(release):
    toolkits = [release("12.3"), release("12.8"), release("12.9")]
    comparisons = list(accuracy.compare(accuracy.fresh_forms(300, 7, toolkits[-1]), ["sm_90a", "sm_100a"], toolkits))
    assert not [comparison for comparison in comparisons if comparison.is_false_error]
    assert sum(comparison.is_exact for comparison in comparisons) >= 0.99 * len(comparisons) > 500


def test_ptxas_12_8_rejects_what_check_flags_and_12_9_accepts_it(release, assess):
    statement = "st.global.v8.b32 [rd0], {r0, r0, r0, r0, r0, r0, r0, r0};"
    assert spelled(assess(kernel("WIDE"))) == "12.9-"
    accepted, log = Ptxas(release("12.8")).assembles(statement, "sm_100a")
    assert not accepted
    assert "Illegal vector size: 8" in log
    assert Ptxas(release("12.9")).assembles(statement, "sm_100a")[0]


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        (".version 8.7\n.target sm_100a", ""),
        (".version 9.1\n.target sm_100", "13.1-"),
        (".version 8.8\n.target sm_90a", ""),
    ],
)
def test_a_ptx_unit_is_judged_under_its_own_header(header, expected, assess):
    body = ".entry k() { .reg .b64 a; .reg .b32 r; st.global.v8.b32 [a], {r,r,r,r,r,r,r,r}; }"
    assert spelled(assess(f"{header}\n.address_size 64\n{body}", name="k.ptx")) == expected
