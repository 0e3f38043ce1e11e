import os
import time

from kbuild.project.sources.includes import Scanner
from kbuild.project.sources.reader import Reader


def test_an_edit_that_keeps_the_size_and_the_time_is_seen(project):
    path, reader = project.write("a.h", "1"), Reader()
    before, _ = path.stat(), reader.digest(str(path))
    started = time.time_ns()
    assert not reader.may_have_changed(str(path), started)
    path.write_text("2")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reader.may_have_changed(str(path), started)


def test_a_file_that_changes_between_two_reads_matches_neither(project):
    path, reader = str(project.write("a.h", "1")), Reader()
    first = reader.digest(path)
    reader.evict(path)
    project.write("a.h", "2")
    reader.open(path)
    assert reader.digest(path) not in (first, Reader().digest(path))


def test_a_closure_holds_whatever_could_be_included(project):
    source = project.write("k.cu", '#if 0\n#include "dead.h"\n#endif\n#include <both.h>\n#include <vector>\n')
    headers = [project.write(name, "") for name in ("dead.h", "a/both.h", "b/both.h")]
    closure = Scanner().closure([str(source)], [str(project.root / name) for name in "ab"])
    assert closure[:3] == (tuple(map(str, (source, *headers))), ("vector",), False)
