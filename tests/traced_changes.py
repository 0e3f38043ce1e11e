"""Traces nvcc with strace, and changes what it touched, one thing at a time. kbuild must then give what nvcc gives.

usage: traced_changes.py CHANGES SEED NVCC g++|clang++|wrapper

A change is to a file that some process opened or ran, to a path that one failed to find, to a link on the way to either,
or to a variable whose name is in a tool's strings. The run has mounts of its own, with overlays on /usr and the toolkit,
so that it can change those too and leave the machine as it was.
"""

import collections
import contextlib
import errno
import itertools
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
# This text changes the kernel, or changes the host object if only the host compiler reads the header.
MARKED_HEADER = """
#ifndef MARK
#define MARK {mark}
#ifndef __CUDACC__
__asm__(".ident \\"mark {mark}\\"");
#endif
#endif
"""
FILE_SYSCALL = re.compile(r'^\d+ +(\w+)\((?:AT_FDCWD, )?"([^"]+)"(.*)$', re.M)
TIMINGS = re.compile(rb"total=[\d.]+ ms, user=[\d.]+ ms, mem=\d+ Kb")  # clang prints these under CC_PRINT_PROC_STAT
TEMPORARY = re.compile(rb"/\S*?(?:tmpxft_\w+-\d+_?|kbuild-[\w-]+/|cc\w{6}\.)|tmpxft_\w+-\d+_?")


def links_on_the_way(path):
    """Returns every symbolic link that is followed when the path is resolved."""
    links = []
    pending = [Path(path)]
    for pending_path in pending:
        for part in (pending_path, *pending_path.parents):
            link = Path(os.path.realpath(part.parent), part.name)
            if part.name != ".." and link.is_symlink() and link not in links:
                links.append(link)
                pending.append(link.parent / link.readlink())
    return links


def _overwrite(path, content):
    """Writes a file in place. A paused compiler's program is busy, so that is replaced, as a package manager would."""
    try:
        path.write_bytes(content)
    except OSError as error:
        if error.errno != errno.ETXTBSY:
            raise
        path.unlink()
        path.write_bytes(content)


class Machine:
    """Holds a project, a toolkit and a host compiler, and can change any part of them and change it back."""

    def __init__(self, top, nvcc, host, rng):
        self.top = top
        self.rng = rng
        self.mark = 0  # counts the changes, so that each writes a different value
        toolkit = Path(os.path.realpath(nvcc)).parent.parent
        self.changeable = [top, Path("/usr"), toolkit]
        for index, folder in enumerate(self.changeable[1:]):
            changes = top / "layers" / f"changes{index}"
            work = top / "layers" / f"work{index}"
            changes.mkdir(parents=True)
            work.mkdir()
            options = f"lowerdir={folder},upperdir={changes},workdir={work}"
            subprocess.run(["mount", "-t", "overlay", "overlay", "-o", options, folder], check=True)
        self.project = top / "project"
        self.project_link = top / "entered"
        self._write_project(toolkit, host)
        self.nvcc = str(top / "cuda/bin/nvcc")
        self.flags = ["-lineinfo", "-std=c++17", "-Ifirst", "-Isecond", "-isystem", f"{top}/vendor"]
        self.flags += ["-ccbin", str(top / "bin/c++")]
        self.environment = {"PATH": f"{top}/bin:/usr/bin", "LANG": "C.UTF-8", "TMPDIR": str(top / "tmp")}
        self.environment |= {"KBUILD_CACHE_DIR": str(top / "cache"), "KBUILD_LOG": str(top / "log")}
        kernel = {"name": "k", "sources": ["k.cu"], "targets": ["sm_80"], "min_cuda": "12.0", "flags": self.flags}
        (self.project / "build.json").write_text(json.dumps({"schema": "kbuild/1", "kernels": [kernel]}))
        self.files_before = set(self.project.iterdir())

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
        environment = {**self.environment, "PWD": str(folder or self.project_link)}
        try:
            return subprocess.run(
                command, cwd=environment["PWD"], env=environment, stdin=subprocess.DEVNULL, capture_output=True
            )
        except OSError as error:
            return subprocess.CompletedProcess(command, 127, b"", str(error.errno).encode())

    def _take_outputs(self):
        """Deletes the files that the last build wrote, and returns their contents without any temporary names."""
        contents = {}
        for path in set(self.project_link.resolve().iterdir()) - self.files_before:
            if path.is_file() and not path.is_symlink():
                contents[path.name] = path.read_bytes()
                path.unlink()
        outputs = {}
        for name, content in contents.items():
            if name == "k.o" and content.startswith(b"\x7fELF"):
                outputs[name] = self._comparable_object(content)
            else:
                outputs[name] = TEMPORARY.sub(b"", content)
        return outputs

    def _comparable_object(self, content):
        """Returns the object stripped, because its symbols and debug information name temporary files.

        The project folders that the object named are returned with it.
        """
        copy = self.top / "kept/k.o"
        copy.write_bytes(content)
        folders = re.findall(rb"/[\w/-]*/(?:project|entered)\b", content)
        subprocess.run([self.top / "kept/objcopy", "--strip-unneeded", copy], env=self.objcopy_environment, check=True)
        return copy.read_bytes(), set(folders)

    def command(self):
        return [self.nvcc, "-c", "-g", "-arch=sm_80", *self.flags, "-MD", "k.cu"]

    def build_object(self, *launcher):
        """Compiles the object, through the launcher if one is given. Returns its messages and outputs, or "fails"."""
        self.files_before = set(self.project_link.resolve().iterdir())
        process = self._run(*launcher, *self.command())
        outputs = self._take_outputs()
        if process.returncode:
            return "fails"
        return TIMINGS.sub(b"", TEMPORARY.sub(b"", process.stdout + process.stderr)), outputs

    def cubin_by_nvcc(self):
        real = self.project_link.resolve()
        self.files_before = set(real.iterdir())
        process = self._run(
            self.nvcc, "-cubin", "-gencode=arch=compute_80,code=sm_80", *self.flags, "k.cu", folder=real
        )
        cubin = None if process.returncode else (real / "k.cubin").read_bytes()
        self._take_outputs()
        return cubin

    def cubin_by_kbuild(self):
        real = self.project_link.resolve()
        self.files_before = set(real.iterdir())
        process = self._run(
            BIN / "kbuild", "compile", "--format=json", "--engine=nvcc", "--nvcc", self.nvcc, folder=real
        )
        assert b"Traceback" not in process.stderr, process.stderr.decode()
        self._take_outputs()
        if process.returncode:
            return None
        output = json.loads(process.stdout)["entries"][0]["outputs"][0]
        return (real / output).read_bytes()

    def by_nvcc(self):
        """Returns plain nvcc's results for the object and for the cubin."""
        return self.build_object(), self.cubin_by_nvcc()

    def by_kbuild(self):
        """Returns the results of the launcher and of `compile`, and how many of the two were "hit by files"."""
        (self.top / "log").write_text("")
        results = self.build_object(BIN / "kbuild-nvcc"), self.cubin_by_kbuild()
        return results, (self.top / "log").read_text().count("hit by files")

    def copy_objcopy(self):
        """Copies objcopy and its libraries, so that it still works when a library of the assembler is damaged."""
        objcopy = shutil.copy(shutil.which("objcopy"), self.top / "kept")
        for library in re.findall(r"=> (\S+)", subprocess.check_output(["ldd", objcopy], text=True)):
            shutil.copy(library, self.top / "kept")
        self.objcopy_environment = {"LD_LIBRARY_PATH": str(self.top / "kept")}

    def trace(self):
        """Returns the files that nvcc's processes used, the paths that they did not find, and the programs."""
        self.build_object(shutil.which("strace"), "-f", "-s4096", "-e", "trace=%file", "-o", self.top / "trace")
        paths = []
        programs = set()
        for call, path, rest in FILE_SYSCALL.findall((self.top / "trace").read_text()):
            if call in ("getcwd", "unlink", "readlink") or "O_CREAT" in rest:
                continue
            absolute_path = os.path.join(self.project_link, path)
            paths.append(absolute_path)
            if call == "execve" and os.path.exists(absolute_path):
                programs.add(absolute_path)
        # Python and the shell run the launcher and this script, so their files must stay as they are.
        protected = {*re.findall(r"/\S+", Path("/proc/self/maps").read_text()), os.path.realpath("/bin/sh")}
        files = []
        missing_paths = []
        for path in dict.fromkeys(paths):
            is_temporary = path.startswith(self.environment["TMPDIR"])
            if is_temporary or not self.may_change(path) or os.path.realpath(path) in protected:
                continue
            if os.path.isfile(path):
                files.append(path)
            elif not os.path.exists(path):
                missing_paths.append(path)
        return files, missing_paths, programs

    def may_change(self, path):
        return any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in self.changeable)

    def _write_changed(self, path, content):
        """Writes a changed version of the content, in a form that either alters the output or makes the build fail."""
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
            content = self.rng.choice([Path("/usr/bin/false").read_bytes(), b"#!/bin/sh\nexit 3\n"])
        else:
            content += MARKED_HEADER.format(mark=self.mark).encode()
        _overwrite(Path(path), content)
        os.chmod(path, 0o755)

    @contextlib.contextmanager
    def changed_file(self, path):
        """Edits, removes or touches a file inside the block."""
        real = Path(os.path.realpath(path))
        content = real.read_bytes()
        status = real.stat()
        (action,) = self.rng.choices(["edit", "remove", "touch"], [8, 1, 1])
        mtime_ns = status.st_mtime_ns
        if action == "remove":
            real.unlink()
        elif action == "edit":
            self._write_changed(real, content)
        else:
            mtime_ns += 10**10
        # An edited file keeps its time, as it does after `cp -p` or a package manager's update.
        with contextlib.suppress(FileNotFoundError):
            os.utime(real, ns=(status.st_atime_ns, mtime_ns))
        yield
        _overwrite(real, content)
        real.chmod(status.st_mode)
        os.utime(real, ns=(status.st_atime_ns, status.st_mtime_ns))

    @contextlib.contextmanager
    def new_file(self, path):
        """Creates a file inside the block, at a path where a tool looked and found nothing."""
        real = Path(os.path.realpath(path))
        first_new = next(part for part in reversed((real, *real.parents)) if not part.exists())
        # A folder that was missing gets a header that every compile looks for.
        is_a_folder = re.search(r"(?:include[\w-]*|first|-gnu|/\.?)$", path)
        if is_a_folder:
            real /= "stdc-predef.h"
        with contextlib.suppress(NotADirectoryError, FileExistsError):
            real.parent.mkdir(parents=True, exist_ok=True)
            self._write_changed(real, b"")
        yield
        if first_new.is_dir():
            shutil.rmtree(first_new)
        elif first_new.exists():
            first_new.unlink()

    def _make_twin(self, original, twin, changed_path):
        """Makes a lookalike of a file or a folder, in which only `changed_path` differs.

        A folder's twin consists of links to its children, except for the children that lead to `changed_path`.
        """
        if original.is_file():
            shutil.copy2(original, twin)
            if original == changed_path:
                self._write_changed(twin, original.read_bytes())
            return
        twin.mkdir()
        for child in original.iterdir():
            leads_to_change = changed_path is not None and changed_path.is_relative_to(child)
            # nvcc finds its toolkit from its own location, and `compile` follows a link to nvcc.
            is_copied = child.name in ("bin", "nvcc", "build.json") or leads_to_change
            if is_copied and not child.is_symlink():
                self._make_twin(child, twin / child.name, changed_path)
            else:
                (twin / child.name).symlink_to(child)

    @contextlib.contextmanager
    def switched_link(self, link, files):
        """Switches a link to a twin of its target, in which one file differs or none does."""
        target = link.readlink()
        real = link.resolve()
        real_files = [Path(os.path.realpath(file)) for file in files]
        files_behind_link = [path for path in real_files if path.is_relative_to(real)]
        changed_path = None
        if files_behind_link and self.rng.random() < 0.7:
            changed_path = self.rng.choice(files_behind_link)
        twin = self.top / "t" if real.is_dir() else real.with_name(f"twin-{real.name}")
        if real == self.project:
            shutil.copytree(real, twin)
        else:
            self._make_twin(real, twin, changed_path)
        link.unlink()
        link.symlink_to(twin)
        yield
        link.unlink()
        link.symlink_to(target)
        if twin.is_dir():
            shutil.rmtree(twin)
        else:
            twin.unlink()

    @contextlib.contextmanager
    def set_variable(self, name):
        """Sets an environment variable inside the block, to a value that suits its name."""
        self.mark += 1
        before = dict(self.environment)
        folder = self.top / "named"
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


def variables_named_in(programs, rng):
    """Yields random names of environment variables without end, some of them from the strings in the programs.

    Most of those strings are not variables. So the measured variables, and the strings that look like settings,
    are drawn more often.
    """
    listing = subprocess.Popen(["strings", "-n3", *programs], stdout=subprocess.PIPE)
    matching = ["grep", "-xE", "[A-Z][A-Z0-9_]+"]
    strings = sorted(
        set(subprocess.check_output(matching, stdin=listing.stdout, env={"LC_ALL": "C"}, text=True).split())
    )
    likely = [name for name in strings if re.search("FLAGS|_PATH$|^(?:NV|CUDA|GCC|LLVM|EDG|PTX)", name)]
    while True:
        (group,) = rng.choices([strings, likely, table("variables"), ["SITE_FLAGS"]], [2, 2, 6, 0.5])
        yield rng.choice(group)


def path_kind(path):
    if re.search(r"\.so|hwcaps|/tls", path):
        return "loader"
    return "header" if "include" in path else "other"


def random_path(paths, rng):
    """Picks a kind of path, then a folder, then a path. Each folder is equally likely, however many paths it has."""
    groups = collections.defaultdict(list)
    for path in paths:
        groups[path_kind(path)].append(path)
    # The loader's paths get half the weight of the other two kinds.
    group = rng.choice([*groups.values(), groups["header"], groups["other"]])
    folder = rng.choice(sorted({os.path.dirname(path) for path in group}))
    return rng.choice([path for path in group if os.path.dirname(path) == folder])


def changes(machine, rng):
    """Yields changes without end, each as a description and a context manager. Every link is switched twice."""
    files, missing, programs = machine.trace()
    all_links = set()
    for path in (*files, *missing):
        all_links.update(links_on_the_way(path))
    links = sorted(link for link in all_links if machine.may_change(link.parent) and ".so" not in link.name)
    rng.shuffle(links)
    print(f"traced {len(files)} files, {len(missing)} missing paths and {len(links)} links", flush=True)
    variables = variables_named_in(programs, rng)
    for turn in itertools.count():
        path = random_path(files, rng)
        yield f"file {path}", machine.changed_file(path)
        path = random_path(missing, rng)
        yield f"missing {path}", machine.new_file(path)
        name = next(variables)
        yield f"variable {name}", machine.set_variable(name)
        if turn < 2 * len(links):
            link = links[turn % len(links)]
            yield f"link {link}", machine.switched_link(link, files)


def main(count, seed, nvcc, host, top):
    subprocess.run(["mount", "-t", "tmpfs", "none", top], check=True)
    rng = random.Random(seed)
    machine = Machine(Path(top).resolve(), nvcc, host, rng)
    machine.copy_objcopy()
    # kbuild trusts a file's timestamp only once it is this old.
    time.sleep(2.1)
    baseline = machine.by_nvcc()
    assert baseline[0] != "fails", machine._run(*machine.command()).stderr.decode()
    assert machine.by_kbuild()[0] == baseline
    baseline_hits = machine.by_kbuild()[1]
    # clang's assembler does not list what `.incbin` reads, and a wrapper may read anything.
    assert baseline_hits == {"g++": 2, "clang++": 1, "wrapper": 0}[host], (machine.top / "log").read_text()
    tally = collections.Counter()
    for name, change in itertools.islice(changes(machine, rng), count):
        with change:
            actual, hits = machine.by_kbuild()
            expected = machine.by_nvcc()
            log = (machine.top / "log").read_text()
        is_wrong = actual != expected
        if not is_wrong and hits < 2:
            # A miss stored a new result, which kbuild must not use after the change is undone.
            is_wrong = machine.by_kbuild()[0] != baseline
        if is_wrong:
            outcome = "WRONG"
            matches = [result == expected_result for result, expected_result in zip(actual, expected, strict=True)]
            print(log, matches, str(actual[0])[:600], str(expected[0])[:600])
        elif expected == baseline:
            outcome = "the same"
        elif expected[0] == "fails":
            outcome = "fails"
        else:
            outcome = "another result"
        tally[outcome] += 1
        print(f"{name}: {outcome}, {hits} hits", flush=True)
    print(f"{count} changes: {dict(tally)}")
    return "WRONG" in tally


if __name__ == "__main__":
    # The script runs itself again in new user and mount namespaces, with a folder as an extra argument.
    if len(sys.argv) == 6:
        sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), *sys.argv[3:]))
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(subprocess.run(["unshare", "-rm", sys.executable, *sys.argv, folder]).returncode)
