"""Traces nvcc with strace, and changes what it touched, one thing at a time. kbuild must then give what nvcc gives.

usage: traced_changes.py CHANGES SEED NVCC g++|clang++|wrapper

A change is to a file that some process opened or ran, to a path that one failed to find, to a link on the way to either,
or to a variable whose name is in a tool's strings. The run has mounts of its own, with overlays on /usr and the toolkit,
so that it can change those too and leave the machine as it was.
"""

import collections
import contextlib
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kbuild.cuda.tables import table

BIN = Path(sys.executable).parent
SOURCE = r"""#include <cmath>
#include <cuda/std/type_traits>
#include <vendor.h>
#include "own.h"
#if __has_include(<optional.h>)
#include <optional.h>
#endif
#ifndef MARK
#define MARK 0
#endif
__global__ void k(float* p) { *p = sinf(*p) + MARK + OWN + VENDOR; }
int go(float* p) { k<<<1, 1>>>(p); return MARK; }
#ifndef __CUDA_ARCH__
asm(".pushsection .rodata\n\t.incbin\t\"table.bin\"\n.popsection");
#endif
"""
# It changes the kernel, or the host's object if only the host compiler reads the header.
MARKED_HEADER = """
#ifndef MARK
#define MARK {mark}
#ifndef __CUDACC__
__asm__(".ident \\"mark {mark}\\"");
#endif
#endif
"""
CALL = re.compile(r'^\d+ +(\w+)\((?:AT_FDCWD, )?"([^"]+)"(.*)$', re.M)
TEMPORARY = re.compile(rb"/\S*?(?:tmpxft_\w+-\d+_?|kbuild-[\w-]+/|cc\w{6}\.)|tmpxft_\w+-\d+_")


def links_on_the_way(path):
    found, pending = [], [Path(path)]
    for spelled in pending:
        for part in (spelled, *spelled.parents):
            link = Path(os.path.realpath(part.parent), part.name)
            if part.name != ".." and link.is_symlink() and link not in found:
                found.append(link)
                pending.append(link.parent / link.readlink())
    return found


class Machine:
    """A project, a toolkit and a host compiler, of which any part may be changed and changed back."""

    def __init__(self, top, nvcc, host, dice):
        self.top, self.dice, self.mark = top, dice, 0
        toolkit = Path(os.path.realpath(nvcc)).parent.parent
        self.changeable = [top, Path("/usr"), toolkit]
        for index, folder in enumerate(self.changeable[1:]):
            changes, work = (top / "layers" / f"{name}{index}" for name in ("changes", "work"))
            changes.mkdir(parents=True)
            work.mkdir()
            options = f"lowerdir={folder},upperdir={changes},workdir={work}"
            subprocess.run(["mount", "-t", "overlay", "overlay", "-o", options, folder], check=True)
        self.project, self.entered = top / "project", top / "entered"
        self._write_project(toolkit, host)
        self.nvcc = str(top / "cuda/bin/nvcc")
        self.flags = ["-lineinfo", "-std=c++17", "-Ifirst", "-Isecond", "-isystem", f"{top}/vendor"]
        self.flags += ["-ccbin", str(top / "bin/c++")]
        self.environment = {"PATH": f"{top}/bin:/usr/bin", "LANG": "C.UTF-8", "TMPDIR": str(top / "tmp")}
        self.environment |= {"KBUILD_CACHE_DIR": str(top / "cache"), "KBUILD_LOG": str(top / "log")}
        kernel = {"name": "k", "sources": ["k.cu"], "targets": ["sm_80"], "min_cuda": "12.0", "flags": self.flags}
        (self.project / "build.json").write_text(json.dumps({"schema": "kbuild/1", "kernels": [kernel]}))
        self.before = set(self.project.iterdir())

    def _write_project(self, toolkit, host):
        texts = {"project/k.cu": SOURCE, "project/second/own.h": "#define OWN 1\n", "project/table.bin": "a table"}
        texts |= {"vendors/of/another/name/vendor.h": "#define VENDOR 2\n", "settings": "-DSITE\n"}
        texts["wrapper"] = f'#!/bin/sh\nread -r site < {self.top}/settings\nexec g++ $SITE_FLAGS $site "$@"\n'
        for name, text in texts.items():
            (self.top / name).parent.mkdir(parents=True, exist_ok=True)
            (self.top / name).write_text(text)
        (self.top / "wrapper").chmod(0o755)
        for name in ("bin", "tmp", "kept"):
            (self.top / name).mkdir()
        compiler = self.top / host if host == "wrapper" else shutil.which(host, path="/usr/bin")
        links = {"cuda": toolkit, "entered": "project", "vendor": "vendors/of/another/name", "bin/c++": compiler}
        for name, target in links.items():
            (self.top / name).symlink_to(target)

    def _run(self, *command, folder=None):
        environment = {**self.environment, "PWD": str(folder or self.entered)}
        try:
            return subprocess.run(
                command, cwd=environment["PWD"], env=environment, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            return subprocess.CompletedProcess(command, 127, b"", str(error.errno).encode())

    def _take_what_was_written(self):
        written = {}
        for path in set(self.entered.resolve().iterdir()) - self.before:
            if path.is_file() and not path.is_symlink():
                written[path.name] = path.read_bytes()
                path.unlink()
        if written.get("k.o", b"").startswith(b"\x7fELF"):
            # The object's symbols and its debug information name temporary files.
            (copy := self.top / "kept/k.o").write_bytes(written["k.o"])
            folders = re.findall(rb"/[\w/-]*/(?:project|entered)\b", written["k.o"])
            subprocess.run([self.top / "kept/objcopy", "--strip-unneeded", copy], env=self.for_objcopy, check=True)
            written["k.o"] = (copy.read_bytes(), set(folders))
        return {name: TEMPORARY.sub(b"", text) if isinstance(text, bytes) else text for name, text in written.items()}

    def command(self):
        return [self.nvcc, "-c", "-g", "-arch=sm_80", *self.flags, "-MD", "k.cu"]

    def object_by(self, *launcher):
        self.before = set(self.entered.resolve().iterdir())
        done = self._run(*launcher, *self.command())
        written = self._take_what_was_written()
        if done.returncode:
            return "fails"
        return TEMPORARY.sub(b"", done.stdout + done.stderr), written

    def cubin_by_nvcc(self):
        real = self.entered.resolve()
        self.before = set(real.iterdir())
        done = self._run(self.nvcc, "-cubin", "-gencode=arch=compute_80,code=sm_80", *self.flags, "k.cu", folder=real)
        cubin = None if done.returncode else (real / "k.cubin").read_bytes()
        self._take_what_was_written()
        return cubin

    def cubin_by_kbuild(self):
        self.before = set((real := self.entered.resolve()).iterdir())
        done = self._run(BIN / "kbuild", "compile", "--format=json", "--engine=nvcc", "--nvcc", self.nvcc, folder=real)
        assert b"Traceback" not in done.stderr, done.stderr.decode()
        self._take_what_was_written()
        return None if done.returncode else (real / json.loads(done.stdout)["entries"][0]["outputs"][0]).read_bytes()

    def by_nvcc(self):
        return self.object_by(), self.cubin_by_nvcc()

    def by_kbuild(self):
        """Returns the launcher's result and `compile`'s, and how many of the two were hits by their files."""
        (self.top / "log").write_text("")
        results = self.object_by(BIN / "kbuild-nvcc"), self.cubin_by_kbuild()
        return results, (self.top / "log").read_text().count("hit by files")

    def keep_own_tools(self):
        """objcopy shares libraries with the assembler, and must go on working when one of those is damaged."""
        objcopy = shutil.copy(shutil.which("objcopy"), self.top / "kept")
        for library in re.findall(r"=> (\S+)", subprocess.check_output(["ldd", objcopy], text=True)):
            shutil.copy(library, self.top / "kept")
        self.for_objcopy = {"LD_LIBRARY_PATH": str(self.top / "kept")}

    def trace(self):
        """Returns the files that nvcc's processes used, the paths that they did not find, and the programs."""
        self.object_by(shutil.which("strace"), "-f", "-s4096", "-e", "trace=%file", "-o", self.top / "trace")
        paths, programs = {}, set()
        for call, path, rest in CALL.findall((self.top / "trace").read_text()):
            if call not in ("getcwd", "unlink", "readlink") and "O_CREAT" not in rest:
                paths[located := os.path.join(self.entered, path)] = None
                programs |= {located} if call == "execve" and os.path.exists(located) else set()
        # Python and the shell run the launcher and this script, which therefore need them as they are.
        needed = {*re.findall(r"/\S+", Path("/proc/self/maps").read_text()), os.path.realpath("/bin/sh")}
        listed = [path for path in paths if self.may_change(path) and os.path.realpath(path) not in needed]
        listed = [path for path in listed if not path.startswith(self.environment["TMPDIR"])]
        return list(filter(os.path.isfile, listed)), [path for path in listed if not os.path.exists(path)], programs

    def may_change(self, path):
        return any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in self.changeable)

    def _write_changed(self, path, content):
        """Writes something else than the content, in a form that its reader takes or trips over."""
        self.mark += 1
        name = os.path.basename(path)
        if name == "nvcc.profile":
            content += b"\nINCLUDES += -DMARK=%d\n" % self.mark
        elif name == "settings":
            content = b"-DMARK=%d\n" % self.mark
        elif name == "specs":
            content = b"*cpp:\n+ -DMARK=%d\n\n" % self.mark
        elif ".so" in name:
            content = b"this is no library, and is long enough to be read as the header of one\n" * 20
        elif content.startswith(b"\x7fELF") or "/bin/" in os.path.realpath(path) or name.endswith(("cc1plus", "as")):
            content = self.dice.choice([Path("/usr/bin/false").read_bytes(), b"#!/bin/sh\nexit 3\n"])
        else:
            content += MARKED_HEADER.format(mark=self.mark).encode()
        Path(path).write_bytes(content)
        os.chmod(path, 0o755)

    @contextlib.contextmanager
    def changed_file(self, path):
        real = Path(os.path.realpath(path))
        content, status = real.read_bytes(), real.stat()
        how = self.dice.choices(["edit", "remove", "touch"], [8, 1, 1])[0]
        if how == "remove":
            real.unlink()
        elif how == "edit":
            self._write_changed(real, content)
        # Even the time may stay, as `cp -p` and package managers leave it.
        with contextlib.suppress(FileNotFoundError):
            os.utime(real, ns=(status.st_atime_ns, status.st_mtime_ns + 10**10 * (how == "touch")))
        yield
        real.write_bytes(content)
        real.chmod(status.st_mode)
        os.utime(real, ns=(status.st_atime_ns, status.st_mtime_ns))

    @contextlib.contextmanager
    def new_file(self, path):
        real = Path(os.path.realpath(path))
        first_new = next(part for part in reversed((real, *real.parents)) if not part.exists())
        # A folder that was missing gets a header that every compile looks for.
        is_a_folder = re.search(r"(?:include[\w-]*|first|-gnu|/\.?)$", path)
        real = real / "stdc-predef.h" if is_a_folder else real
        with contextlib.suppress(NotADirectoryError, FileExistsError):
            real.parent.mkdir(parents=True, exist_ok=True)
            self._write_changed(real, b"")
        yield
        if first_new.is_dir():
            shutil.rmtree(first_new)
        elif first_new.exists():
            first_new.unlink()

    def _twin(self, original, twin, changed):
        """Makes a twin of a file or a folder, of links to its parts, but for the way to the file that is to differ."""
        if original.is_file():
            shutil.copy2(original, twin)
            if original == changed:
                self._write_changed(twin, original.read_bytes())
            return
        twin.mkdir()
        for child in original.iterdir():
            # nvcc finds its toolkit from where it lies, and `compile` follows a link to it.
            is_copied = child.name in ("bin", "nvcc", "build.json") or (changed and changed.is_relative_to(child))
            if is_copied and not child.is_symlink():
                self._twin(child, twin / child.name, changed)
            else:
                (twin / child.name).symlink_to(child)

    @contextlib.contextmanager
    def switched_link(self, link, files):
        """Switches a link to a twin of its target, in which one file differs or none does."""
        target, real = link.readlink(), link.resolve()
        behind = [path for file in files if (path := Path(os.path.realpath(file))).is_relative_to(real)]
        changed = self.dice.choice(behind) if behind and self.dice.random() < 0.7 else None
        twin = self.top / "t" if real.is_dir() else real.with_name(f"twin-{real.name}")
        if real == self.project:
            shutil.copytree(real, twin)
        else:
            self._twin(real, twin, changed)
        link.unlink()
        link.symlink_to(twin)
        yield
        link.unlink()
        link.symlink_to(target)
        shutil.rmtree(twin) if twin.is_dir() else twin.unlink()

    @contextlib.contextmanager
    def set_variable(self, name):
        self.mark += 1
        before, folder = dict(self.environment), self.top / "named"
        folder.mkdir(exist_ok=True)
        (folder / "optional.h").write_text(MARKED_HEADER.format(mark=self.mark))
        values = {"NV_NVVM_VERSION": "nvvm-latest", "CCC_OVERRIDE_OPTIONS": f"+-DMARK={self.mark}"}
        if name.endswith(("FLAGS", "INCLUDES")):
            values[name] = f"-DMARK={self.mark}"
        elif name == "PATH":
            values[name] = f"{folder}:{before[name]}"
        elif name.endswith(("PATH", "DIR", "ROOT", "PREFIX")):
            values[name] = f"{folder}/"
        self.environment[name] = values.get(name, "1")
        yield
        self.environment = before


def variables_named_in(programs, dice):
    """Most such strings are no variables. So the measured ones, and those that a tool could take as flags, get a share."""
    listing = subprocess.Popen(["strings", "-n3", *programs], stdout=subprocess.PIPE)
    matching = ["grep", "-xE", "[A-Z][A-Z0-9_]+"]
    strings = sorted(
        set(subprocess.check_output(matching, stdin=listing.stdout, env={"LC_ALL": "C"}, text=True).split())
    )
    likely = [name for name in strings if re.search("FLAGS|_PATH$|^(?:NV|CUDA|GCC|LLVM|EDG|PTX)", name)]
    while True:
        yield dice.choice(dice.choices([strings, likely, table("variables"), ["SITE_FLAGS"]], [2, 2, 6, 0.5])[0])


def changes(machine, dice):
    """Yields changes without end: each link in its turn, and paths from each folder alike, however many it has."""
    files, missing, programs = machine.trace()
    links = {link for path in (*files, *missing) for link in links_on_the_way(path)}
    links = sorted(link for link in links if machine.may_change(link.parent) and ".so" not in link.name)
    dice.shuffle(links)
    print(f"traced {len(files)} files, {len(missing)} missing paths and {len(links)} links", flush=True)
    variables = variables_named_in(programs, dice)

    def pick(paths):
        folder = dice.choice(sorted({os.path.dirname(path) for path in paths}))
        return dice.choice([path for path in paths if os.path.dirname(path) == folder])

    def kinds_of(paths):
        groups = collections.defaultdict(list)
        for path in paths:
            groups[
                "loader" if re.search(r"\.so|hwcaps|/tls", path) else "header" if "include" in path else "other"
            ] += [path]
        return dice.choice([*groups.values(), groups["header"], groups["other"]])

    for turn in range(sys.maxsize):
        yield f"file {(path := pick(kinds_of(files)))}", machine.changed_file(path)
        yield f"missing {(path := pick(kinds_of(missing)))}", machine.new_file(path)
        yield f"variable {(name := next(variables))}", machine.set_variable(name)
        if turn < 2 * len(links):
            yield f"link {(link := links[turn % len(links)])}", machine.switched_link(link, files)


def main(count, seed, nvcc, host, top):
    subprocess.run(["mount", "-t", "tmpfs", "none", top], check=True)
    dice = random.Random(seed)
    machine = Machine(Path(top).resolve(), nvcc, host, dice)
    machine.keep_own_tools()
    # A file's stamp is trusted only once it is this old.
    time.sleep(2.1)
    usual = machine.by_nvcc()
    assert usual[0] != "fails", machine._run(*machine.command()).stderr.decode()
    assert machine.by_kbuild()[0] == usual
    usual_hits = machine.by_kbuild()[1]
    # clang's assembler does not list what `.incbin` reads, and a wrapper may read anything.
    assert usual_hits == {"g++": 2, "clang++": 1, "wrapper": 0}[host], (machine.top / "log").read_text()
    tally = collections.Counter()
    for _, (name, change) in zip(range(count), changes(machine, dice), strict=False):
        with change:
            (ours, hits), theirs = machine.by_kbuild(), machine.by_nvcc()
            log = (machine.top / "log").read_text()
        outcome = "the same" if theirs == usual else "fails" if theirs[0] == "fails" else "another result"
        if ours != theirs or (hits < 2 and machine.by_kbuild()[0] != usual):
            outcome = "WRONG"
            print(
                log,
                [mine == real for mine, real in zip(ours, theirs, strict=True)],
                str(ours[0])[:600],
                str(theirs[0])[:600],
            )
        tally[outcome] += 1
        print(f"{name}: {outcome}, {hits} hits", flush=True)
    print(f"{count} changes: {dict(tally)}")
    return "WRONG" in tally


if __name__ == "__main__":
    if len(sys.argv) == 6:
        sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]))
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(subprocess.run(["unshare", "-rm", sys.executable, *sys.argv, folder]).returncode)
