"""Checks the static verdicts against the recorded verdicts of the real compilers."""

import json

import pytest
from conftest import REPOSITORY
from samples import spelled

from kbuild.checking.assess import assess_all
from kbuild.cuda import releases
from kbuild.project.manifest.load import load

CASES = REPOSITORY / "tests/cases"


def entries(*packages):
    return [entry for name in packages for entry in load(str(CASES / name / "build.json")).entries]


# Only ptxas knows how much shared memory a kernel takes.
ENTRIES = [entry for entry in entries("sources", "reports", "reports-2") if "static_smem" not in entry.name]
READING = [json.loads(line) for line in (CASES / "reading.jsonl").read_text().splitlines()]
UNDECIDED_PROBES = {
    "flag_set_by_if_constexpr",
    "lambda_constant_argument",
    "missing_header",
    "reference_alias",
    "unrolled_loop",
}


def grade(result, labels):
    """Compares a result with the releases on which the compilers built the case and failed to."""
    builds_on = set(map(str, releases.members(result.builds_on)))
    if not builds_on >= set(labels["builds_on"]):
        return "false error"
    if not result.certain:
        return "uncertain"
    return "silent miss" if builds_on & set(labels["fails_on"]) else "exact"


@pytest.mark.parametrize("entry", [*ENTRIES, *entries("probes")], ids=lambda entry: entry.name)
def test_labelled_cases_get_the_compilers_set_on_the_cheap_and_the_full_path(entry):
    labels = json.loads((CASES / entry.root / "expected.json").read_text())[entry.name]
    result = assess_all([entry], {})[0].result
    assert grade(result, labels) == ("uncertain" if entry.name.rpartition("_sm_")[0] in UNDECIDED_PROBES else "exact")
    assert assess_all([entry], {}, thorough=True)[0].result == result


@pytest.mark.parametrize("case", READING, ids=lambda case: case["name"])
def test_macros_names_and_libraries_as_the_compiler_sees_them(case, assess):
    result = assess(case["source"], case["arch"], case["flags"]).result
    assert grade(result, case) == case["grade"]
    assert assess(case["source"], case["arch"], case["flags"], thorough=True).result == result


def test_a_library_name_that_was_removed(assess):
    assert spelled(assess((CASES / "libraries/cufft_result_removed.cu").read_text(), "sm_90")) == "11.8-12.9"
