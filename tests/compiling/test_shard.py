import pytest

pytestmark = pytest.mark.usefixtures("toolkit")


def test_shards_are_even_and_cover_everything_once(examples):
    from kbuild.compiling import shard
    from kbuild.project.manifest.load import load

    entries = load(str(examples.root / "manifests/build.json")).entries
    parts = [shard.select_shard(entries, index, 4) for index in (1, 2, 3, 4)]
    assert sorted(entry.name for part in parts for entry in part) == sorted(entry.name for entry in entries)
    assert {len(part) for part in parts} == {4, 5}
    assert examples.json("compile", "manifests#wgmma", "--shard=2/2", status=0)["entries"] == []
