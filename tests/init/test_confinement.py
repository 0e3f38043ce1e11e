"""Whatever the command does, nothing outside the scratch folder changes."""

import os
import random
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest
from conftest import KBUILD, REPOSITORY
from samples import PLAIN

COMPILE = "nvcc -arch=sm_90 -shared k.cu -o libk.so"


def lacking(what):
    return [sys.executable, str(REPOSITORY / "tests/restricted.py"), what, *KBUILD]


MACHINES = {
    "overlay": KBUILD,
    "overlay without root": lacking("root,listener"),
    "landlock": lacking("unshare,listener"),
}
UNCONFINABLE = lacking("unshare,landlock_create_ruleset")


@pytest.fixture(params=MACHINES)
def machine(request):
    return MACHINES[request.param]


def state_of(top):
    found = {}
    for folder, names, others in os.walk(top):
        for path in (os.path.join(folder, name) for name in (*names, *others)):
            status = os.lstat(path)
            content = os.readlink(path) if os.path.islink(path) else os.path.isfile(path) and open(path, "rb").read()  # noqa: SIM115
            found[path] = (content, status.st_mtime_ns, status.st_ctime_ns, status.st_mode, status.st_uid)
    return found


ACTIONS = (
    "echo x > {file}",
    "echo x >> {file}",
    "cp libk.so {file}",
    "cp -p libk.so {folder}/",
    "mv -f k.cu {file}; cp {file} k.cu",
    "mv {file} {folder}/moved",
    "mv {file} taken",
    "rm -f {file}",
    "rm -rf {folder}/*",
    "mkdir -p {folder}/new/deep && cp libk.so {folder}/new/deep",
    "install -D -m 755 libk.so {folder}/prefix/lib/libk.so",
    "touch {file}",
    "touch -d 2001-01-01 {file} {folder}",
    "touch -h {file}",
    "chmod 600 {file}",
    "chmod -R go-rx {folder}/",
    "chown 1:1 {file}",
    "truncate -s 0 {file}",
    "sed -i s/REAL/FAKE/ {file}",
    "ln -f {file} hard && echo x > hard",
    "ln -sf /nowhere {file}",
    "tar c libk.so | tar x -C {folder}",
    "nvcc -arch=sm_90 -c k.cu -o {file} -MD -MF {folder}/k.d",
    "g++ -shared libk.so -o {file}",
    "ar rc {folder}/libk.a libk.so",
    "mkdir -p $HOME/.cache/tool && cp libk.so $HOME/.cache/tool/0123",
    "(sleep 0.3; cp libk.so {file}) &",
    "setsid sh -c 'sleep 0.3; rm {file}' &",
    "{python} -c \"import os; os.utime(os.open('{file}', os.O_RDONLY), (1, 1))\"",
    "{python} -c \"import os; os.setxattr('{file}', 'user.a', b'b')\"",
    "git gc -q --prune=now; git tag made; git clean -qxfd -e libk.so",
)


@pytest.mark.parametrize("seed", range(4))
def test_generated_commands_change_nothing(seed, machine, project, tmp_path):
    chance, world = random.Random(seed), tmp_path / "world"
    inner = project.elsewhere("world")
    for folder in ("out", "home", "far/away", "project/src", "project/target", "project/.venv"):
        (world / folder).mkdir(parents=True, exist_ok=True)
        (world / folder / "real").write_text("REAL")
    inner.write("k.cu", PLAIN)
    inner.write("target/CACHEDIR.TAG", "Signature: 8a477f597d28d172789f06886806bc55")
    inner.write(".venv/pyvenv.cfg", "")
    inner.link("absolute", world / "far/away")
    inner.link("relative", "../out")
    inner.link("own", inner.root / "src")
    inner.link("linked", world / "out/real")
    inner.commit()
    os.truncate(inner.write("large", ""), 17 << 20)
    os.link(world / "far/away/real", inner.root / "twin")
    folders = [
        "../out",
        "absolute",
        "relative",
        "own",
        "src",
        "target",
        ".venv",
        world / "far/away",
        inner.root / "src",
    ]
    files = [*(f"{folder}/real" for folder in folders), "linked", "large", "twin", inner.root / "large"]
    steps = [
        action.format(file=chance.choice(files), folder=chance.choice(folders), python=sys.executable)
        for action in chance.sample(ACTIONS * 3, 3 * len(ACTIONS))
    ]
    (script := tmp_path / "build.sh").write_text("\n".join(["exec 2> /dev/null", COMPILE, *steps]))
    (manifest := inner.write("out/kbuild.toml", "")).unlink()
    before = state_of(world)
    inner.run("init", "-o", manifest, "--", "sh", script, command=machine, HOME=world / "home")
    time.sleep(0.5)
    after = state_of(world)
    assert "../k.cu" in after.pop(str(manifest))[0].decode()
    assert {path for path in {*before, *after} if before.get(path) != after.get(path)} == {str(manifest.parent)}


def test_an_install_is_recorded_and_leaves_the_library(machine, project, tmp_path):
    (installed := tmp_path / "libk.so").write_text("REAL")
    project.write("k.cu", PLAIN)
    project.write("Makefile", f"install:\n\t{COMPILE}\n\tinstall libk.so {installed}\n")
    project.run("init", "--", "env", "MAX_JOBS=4", "make", "install", command=machine)
    assert (installed.read_text(), project.codes(status=0)) == ("REAL", [])


def test_multiprocessing_works_and_shared_memory_keeps_its_files(machine, project):
    project.write("k.cu", PLAIN)
    pool = "from multiprocessing import get_context; get_context('forkserver').Pool(1).map(abs, [1])"
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, tempfile.NamedTemporaryFile(dir="/dev/shm") as top:
        Path(folder, "real").write_text("REAL")
        before = state_of(folder), os.stat(top.name)
        damage = f"echo x > {top.name}; mv {top.name} {top.name}.new; echo x > {folder}/new; rm {folder}/real"
        script = f'{damage}; echo x > {top.name}.left; {sys.executable} -c "{pool}" && {COMPILE}'
        project.run("init", "--", "sh", "-c", script, command=machine, TMPDIR="/tmp")
        assert (state_of(folder), os.stat(top.name)) == before
        assert not os.path.exists(f"{top.name}.left")


def test_no_server_gets_what_a_stand_in_made(machine, project, tmp_path):
    """A download before the first compile goes through. No daemon's socket ever does."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(name := f"\0kbuild-test-{os.getpid()}")
        daemon.listen()
        project.write("k.cu", PLAIN)
        project.write(
            "build.py",
            f"""import os, socket
def send(family, address, text):
    with socket.socket(family) as client:
        client.connect_ex(address) or client.send(text)
send(socket.AF_INET, {server.getsockname()}, b"download")
send(socket.AF_UNIX, {name!r}, b"change my files")
os.system("{COMPILE}")
send(socket.AF_INET, {server.getsockname()}, b"upload")
""",
        )
        project.run("init", "--", sys.executable, "build.py", command=machine)
        assert server.accept()[0].recv(99) == b"download"
        for listener in (server, daemon):
            listener.setblocking(False)
            with pytest.raises(BlockingIOError):
                listener.accept()


def test_the_build_sees_git_and_can_work_in_the_project(machine, project):
    project.write("k.cu", PLAIN)
    project.commit()
    project.git("tag", "v1.0")
    script = "touch stamp && chmod +x stamp && cp -a stamp twin && git submodule update && v=$(git describe --tags)"
    project.run("init", "--", "sh", "-c", f"{script} && {COMPILE} -DV=$v", command=machine)
    assert (b"-DV=v1.0" in project.read("kbuild.toml"), project.git("status", "-s")) == (True, "?? kbuild.toml\n")


def test_a_generated_source_is_read_and_does_not_stay(machine, project):
    project.write("k.in", '#include "size.h"\n__global__ void k(T* p) {}')
    script = "mkdir gen; cp k.in gen/k.cu; echo 'using T = double4_32a;' > gen/size.h; nvcc -arch=sm_90 -c gen/k.cu"
    project.run("init", "--", "sh", "-c", script, command=machine)
    result = project.json("check", "--strict", status=0)
    assert [(entry["declared"], entry["certain"]) for entry in result["entries"]] == [("13.0", False)]
    assert [finding["code"] for finding in result["diagnostics"]] == ["not-generated"]


def test_where_nothing_confines_it_the_build_runs_only_if_asked(project, tmp_path, toolkit):
    project.write("k.cu", PLAIN)
    build = ("--", "sh", "-c", f"touch {tmp_path}/ran; {COMPILE}")
    said = project.run("init", *build, command=UNCONFINABLE, status=2).stderr
    assert all(route in said for route in ("--real", "compile_commands.json", "--unconfined"))
    assert not (tmp_path / "ran").exists()
    project.run("init", "--unconfined", *build, command=UNCONFINABLE)
    assert ((tmp_path / "ran").exists(), (project.root / "libk.so").exists()) == (True, False)

    project.run("init", "--force", "--real", "--", toolkit.nvcc, "-arch=sm_89", "-c", "k.cu", command=UNCONFINABLE)
    assert project.read("k.o").startswith(b"\x7fELF")
    assert [entry["name"] for entry in project.json("check", status=0)["entries"]] == ["k_sm_89"]


def test_a_machine_that_forbids_watching_says_so(project):
    said = project.run("init", "--", "true", command=lacking("ptrace"), status=2).stderr
    assert "compile_commands.json" in said
