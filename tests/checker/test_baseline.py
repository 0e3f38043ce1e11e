from samples import NEEDS_12_9


def test_a_baseline_stops_only_new_findings(wrong):
    assert "1 more in the baseline" in wrong.run("check", "--write-baseline").stdout
    wrong.write("k.cu", "\n\n" + NEEDS_12_9)
    assert wrong.codes(status=0) == []
    wrong.write("k.cu", NEEDS_12_9 + "double4_32a x;")
    assert wrong.codes(status=1) == ["floor-too-low"]
