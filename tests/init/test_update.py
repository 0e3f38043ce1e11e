import json
import random

import pytest
import tomli
from samples import PLAIN

from kbuild.cuda import commandline
from kbuild.project.manifest.load import load


class Followed:
    """A project whose build is a list of commands."""

    def __init__(self, project, manifest):
        self.project, self.manifest = project, manifest

    def init(self, *options, status=0, **commands):
        for name in commands:
            self.project.write(f"{name}.cu", PLAIN)
        if commands:
            listed = [
                {"directory": ".", "file": f"{k}.cu", "command": f"nvcc {v} -c {k}.cu"} for k, v in commands.items()
            ]
            self.project.write("commands.json", json.dumps(listed))
        return self.project.run("init", "-o", self.manifest, *options, "commands.json", status=status).stdout

    @property
    def text(self):
        return self.project.read(self.manifest).decode()

    def edit(self, old, new):
        assert old in self.text
        self.project.write(self.manifest, self.text.replace(old, new, 1))

    def entries(self):
        return load(str(self.project.root / self.manifest)).entries

    def flags(self):
        return {entry.program: list(entry.flags.on(entry.floor)) for entry in self.entries()}


@pytest.fixture(params=["kbuild.toml", "build.json"])
def followed(request, project):
    return Followed(project, request.param)


def test_check_names_the_difference_and_update_takes_it_over(followed):
    followed.init(k="-arch=sm_80 -DOLD", other="-arch=sm_80 -DOLD")
    before = followed.text
    assert "up to date" in followed.init("--check")
    said = followed.init("--check", k="-arch=sm_120 -DNEW", status=1)
    assert all(
        text in said for text in ("added -DNEW", "dropped -DOLD", "added sm_120", "dropped sm_80", "dropped other")
    )
    assert followed.text == before
    followed.init("--update")
    assert [(entry.name, str(entry.floor)) for entry in followed.entries()] == [("k_sm_120", "12.8")]
    assert followed.flags() == {"k": ["-DNEW"]}
    followed.init("--check")


def test_hand_edits_stay_and_a_disagreement_names_both(followed):
    followed.init(k="-arch=sm_80 -DTILE=1 -DCOMMIT=abc -O2")
    followed.edit('"-DTILE=1"', '"-DTILE=8"')
    followed.edit('"-DCOMMIT=abc"', '"-DMINE"')
    followed.edit('"11.8"', '"12.4"')
    assert "kept the manifest's -DTILE=8, though the build has -DTILE=1" in followed.init("--check")
    followed.init("--check", k="-arch=sm_80 -DTILE=1 -DCOMMIT=def -O2")
    followed.init("--check", k="-arch=sm_80 -DTILE=2 -DCOMMIT=def -O2", status=1)
    said = followed.init("--update", k="-arch=sm_80 -DTILE=2 -DCOMMIT=def -O3", new="-arch=sm_80 -O3")
    assert "kept the manifest's -DTILE=8, though the build has -DTILE=2" in said
    assert {name: set(flags) for name, flags in followed.flags().items()} == {
        "k": {"-DTILE=8", "-DMINE", "-O3"},
        "new": {"-DTILE=8", "-DMINE", "-O3"},
    }
    assert {str(entry.floor) for entry in followed.entries()} == {"12.4"}
    followed.init("--check")


def test_a_new_source_does_not_get_the_others_flags(followed):
    followed.init(a="-arch=sm_90a --use_fast_math -O3")
    followed.init("--update", a="-arch=sm_90a --use_fast_math -O3", exact="-arch=sm_90a -O3")
    assert followed.flags() == {"a": ["-O3", "--use_fast_math"], "exact": ["-O3"]}


def test_after_any_changes_an_update_means_what_a_new_manifest_would(followed):
    chance, fresh = random.Random(followed.manifest), Followed(followed.project, "fresh.toml")
    pool = [
        "-DA",
        "-DA=2",
        "-UA",
        "-DB",
        "-O2",
        "-O3",
        "-Ix",
        "-Iy",
        "-Iz",
        "-Xcompiler -Wall",
        "-lineinfo",
        "-rdc=true",
    ]
    arches = [
        "-arch=sm_80",
        "-arch=sm_70",
        "-gencode=arch=compute_90,code=sm_90",
        "-arch=compute_80 -code=sm_80,sm_120",
    ]

    def meaning(one):
        return {
            e.name: (
                sorted(
                    commandline.parse(e.flags.on(e.floor)),
                    key=lambda o: o.value[0] if o.name.endswith("macro") else o.name,
                ),
                e.include_dirs,
                e.command,
                e.ceiling,
            )
            for e in one.entries()
        }

    followed.init(a=arches[0])
    for _ in range(6):
        common = chance.sample(pool, chance.randrange(5))
        names = chance.sample("abcd", chance.randrange(1, 5))
        build = {
            name: " ".join([chance.choice(arches), *common, *chance.sample(pool, chance.randrange(3))])
            for name in names
        }
        followed.init("--update", **build)
        fresh.init("--force")
        assert meaning(followed) == meaning(fresh)
        followed.init("--check")


COMMENTED = """schema = "kbuild/1"  # top

[[kernels]]
name = "k"
sources = ["k.cu"]
flags = [
  # why it is fast
  "-O3",  # beside it
  "-DMINE",
]
targets = ["8.0"]  # one for now

[kernels.min_cuda]
sm_80 = "12.2"  # promised

[[kernels]]
name = "gone"
sources = ["gone.cu"]
targets = ["sm_80"]
min_cuda = "12.2"

# Off until bug 123 is fixed:
# [[kernels]]
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_manifest_written_by_hand_keeps_its_comments_and_its_flags(newline, project):
    followed = Followed(project, "kbuild.toml")
    project.write("kbuild.toml", COMMENTED.replace("\n", newline))
    said = followed.init("--update", k="-O3 -lineinfo -arch=compute_80 -code=sm_80,sm_120")
    assert "kept the manifest's -DMINE, which the build does not have" in said
    for comment in ("# top", '# why it is fast\n  "-O3",  # beside it', "# one for now", "# promised", "bug 123"):
        assert comment.replace("\n", newline) in followed.text
    assert followed.text.count("\n") == followed.text.count(newline)
    assert {entry.name: str(entry.floor) for entry in followed.entries()} == {"k_sm_80": "12.2", "k_sm_120": "12.8"}
    assert set(followed.flags()["k"]) == {"-O3", "-DMINE", "-lineinfo"}


@pytest.mark.parametrize("is_committed", [False, True])
def test_a_renamed_file_keeps_its_settings(is_committed, project):
    project.write("old.cu", PLAIN + "// Hopper\n")
    project.manifest({"sources": ["old.cu"], "flags": ["-DHOPPER"], "targets": ["sm_90a"], "min_cuda": "12.6"})
    project.commit()
    (project.root / "old.cu").unlink()
    project.write("new.cu", PLAIN + "// Hopper\n// and more\n")
    project.write("another.cu", "__global__ void another() {}\n")
    if is_committed:
        project.commit()
    assert "old.cu was renamed to new.cu" in project.run("init", "--update", "-o", "build.json").stdout
    kernels = json.loads(project.read("build.json"))["kernels"]
    assert [(kernel["sources"], kernel.get("flags"), kernel["min_cuda"]) for kernel in kernels] == [
        (["new.cu"], ["-DHOPPER"], "12.6"),
        (["another.cu"], None, "12.6"),
    ]


def test_without_the_build_only_sources_beside_its_own_are_added(project):
    for name in ("app/a.cu", "optional/plugin.cu"):
        project.write(name, PLAIN)
    project.run("init", "--", "nvcc", "-arch=sm_80", "-c", "app/a.cu")
    project.write("app/b.cu", PLAIN)
    assert "left out optional/plugin.cu" in project.run("init", "--update").stdout
    assert [kernel["name"] for kernel in tomli.loads(project.read("kbuild.toml").decode())["kernels"]] == ["a", "b"]


def test_a_build_that_stops_early_drops_nothing_and_does_not_pass(project):
    for name in ("a.cu", "b.cu"):
        project.write(name, PLAIN)
    build = ("--", "sh", "-c", 'nvcc -arch=sm_80 -c a.cu && test -z "$BREAK" && nvcc -arch=sm_80 -c b.cu')
    project.run("init", *build)
    before = project.read("kbuild.toml")
    assert "did not compile b" in project.run("init", "--check", *build, BREAK=1, status=2).stderr
    project.run("init", "--update", *build, BREAK=1)
    assert project.read("kbuild.toml") == before
