import re

from samples import kernel


def test_a_line_suppression_hides_its_own_cause_only_and_is_reported_when_unused(wrong):
    wrong.write("k.cu", kernel("// kbuild: ignore[floor-too-low]\nWIDE"))
    assert wrong.codes() == []
    wrong.write("k.cu", kernel("WIDE // kbuild: ignore[floor-too-low]\nWIDE"))
    assert wrong.codes() == ["floor-too-low"]
    wrong.write("k.cu", kernel("*p = 1; // kbuild: ignore[floor-too-low]"))
    assert wrong.codes() == ["unused-suppression"]


def test_entry_suppressions_and_configuration(wrong):
    wrong.manifest({"ignore": ["floor-too-low", "builds-nowhere"]})
    assert wrong.codes() == ["unused-suppression"]
    wrong.manifest()
    for table, expected, status in [
        ('[tool.kbuild.ignore]\n"build.json#k_*" = ["floor-too-low"]', [], 0),
        ('[tool.kbuild.ignore]\n"build.json#other" = ["floor-too-low"]', ["floor-too-low", "unused-suppression"], 1),
        ('[tool.kbuild.rules]\nfloor-too-low = "warning"', ["floor-too-low"], 0),
        ('[tool.kbuild]\nstrict = true\nrules.floor-too-low = "warning"', ["floor-too-low"], 1),
    ]:
        wrong.write("pyproject.toml", table)
        assert wrong.codes(status=status) == expected
    for table, message in [
        ('[tool.kbuild]\nexcludes = ["x"]', r"pyproject.toml:2:\d+: .*did you mean exclude"),
        ('[tool.kbuild.rules]\nfloor-to-low = "off"', "did you mean floor-too-low"),
        ('[tool.kbuild]\nexclude = ["*.json"]', "no manifest"),
    ]:
        wrong.write("pyproject.toml", table)
        assert re.search(message, wrong.run("check", status=2).stderr)
