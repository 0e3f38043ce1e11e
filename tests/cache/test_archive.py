import json
import tarfile

from kbuild.cache import item as items
from kbuild.cache.store import Store
from kbuild.system.files import digest


def filled(project, count=2):
    store = Store(project.cache)
    for n in range(count):
        record = items.Record(digest(b"%d" % n), "0" * 64, ".cubin", digest(b"cubin"), True, "", {}, digest(b"[]"), "")
        store.put(items.Item(record, b"cubin", b"[]"))
    project.run("cache", "export", "whole.tar")
    return project.read("whole.tar")


def test_an_archive_that_is_cut_anywhere_is_an_error(project, tmp_path):
    whole = filled(project)
    with tarfile.open(project.root / "whole.tar") as archive:
        second = archive.getmembers()[1]
    end = second.offset_data + tarfile.BLOCKSIZE
    for length in (0, 100, second.offset, second.offset + 100, second.offset_data + 10, end):
        project.write("cut.tar", whole[:length])
        project.run("cache", "import", "cut.tar", status=2, KBUILD_CACHE_DIR=tmp_path / "other")
    assert "Imported 2" in project.run("cache", "import", "whole.tar", KBUILD_CACHE_DIR=tmp_path / "other").stdout


def test_a_huge_member_is_refused_unread(project):
    member = tarfile.TarInfo("huge")
    member.size = 3 << 30
    with open(project.write("huge.tar", member.tobuf(tarfile.USTAR_FORMAT)), "ab") as stream:
        stream.truncate(member.size + 10240)
    out = project.run("-c", "ulimit -v 2000000; kbuild cache import huge.tar", command=["bash"], status=1).stdout
    assert "refused 1" in out


def test_a_record_without_signatures_is_read():
    stored = ["0" * 64, "1" * 64, ".cubin", "2" * 64, True, "", {}, "3" * 64, "", 0.0]
    assert items.Record.from_json(stored).to_json() == [*stored, ""]
    typed = items.Record.from_json(stored)._replace(signatures="k f32")
    assert items.Record.from_json(json.loads(json.dumps(typed.to_json()))) == typed
