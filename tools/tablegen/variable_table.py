"""Measures which environment variables the compilers read, and those of this machine's g++ and clang.

Neither method is enough alone. A run misses a variable that only some flags ask for, and the machine code hides a name
that is put together or decoded first.
"""

from __future__ import annotations

import os
import re
import shutil
import struct
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from kbuild.errors import ToolchainError
from kbuild.nvcc.toolkits.toolkit import Toolkit
from tablegen import common

# A preloaded `getenv` that logs each name. It allocates nothing, since cicc's allocator asks for a variable too.
_SPY = r"""
#include <fcntl.h>
#include <string.h>
#include <sys/uio.h>
#include <unistd.h>
extern char **environ;
char *getenv(const char *name) {
  size_t length = strlen(name);
  struct iovec line[] = {{(void *)name, length}, {"\n", 1}};
  int log = open(LOG, O_WRONLY | O_APPEND | O_CREAT, 0600);
  writev(log, line, 2);
  close(log);
  for (char **pair = environ; pair && *pair; pair++)
    if (!strncmp(*pair, name, length) && (*pair)[length] == '=') return *pair + length + 1;
  return 0;
}
char *secure_getenv(const char *name) { return getenv(name); }
"""
_SOURCE = "#warning a warning\n__global__ void k(int* p) { int unused; *p = __TIME__[0]; }\n"
_FLAGS = (
    "-c -g -lineinfo -arch=sm_90",
    "-c -arch=sm_100",
    "-dc -G --threads=2 -arch=sm_90 -ccbin=clang++ -allow-unsupported-compiler",
    "-dc -dlto --split-compile=2 -arch=sm_80",
)
_TOOLKIT_PROGRAMS = ("bin/cudafe++", "bin/fatbinary", "nvvm/bin/cicc")
# On x86-64: `lea NAME(%rip), %rdi` or `mov $NAME, %edi`, and a call or a jump.
_FIRST_ARGUMENT = re.compile(rb"(?=\x48\x8d\x3d(....)|\xbf(....))", re.S)
_CALL = re.compile(rb"[\xe8\xe9](?=(....))", re.S)
_LOOK_BACK = 48


def _asked_in_runs(nvcc: Path) -> set[str]:
    """Returns the variables that nvcc and its tools ask for during a few real compiles."""
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, "log")
        spy = Path(scratch, "spy.so")
        Path(scratch, "k.cu").write_text(_SOURCE)
        build = ["gcc", "-shared", "-fPIC", f'-DLOG="{log}"', "-x", "c", "-", "-o", str(spy)]
        subprocess.run(build, input=_SPY.encode(), check=True)
        for flags in _FLAGS:
            # A release that lacks an option has still shown what it reads without it.
            environment = {"PATH": os.environ["PATH"], "LD_PRELOAD": str(spy)}
            subprocess.run([nvcc, *flags.split(), "k.cu"], cwd=scratch, env=environment, capture_output=True)
        return set(log.read_text().split())


def _named_in_code(path: Path) -> Iterator[str]:
    """Yields the strings that the program's machine code passes to `getenv`."""
    from elftools.elf.elffile import ELFFile

    stubs = subprocess.run(["objdump", "-d", "-j.plt", "-j.plt.sec", "-j.plt.got", path], capture_output=True).stdout
    getenv_stubs = {int(address, 16) for address in re.findall(rb"^(\w+) <(?:secure_)?getenv@plt", stubs, re.M)}
    content = path.read_bytes()
    with open(path, "rb") as stream:
        elf = ELFFile(stream)
        text = elf.get_section_by_name(".text")
        start = text["sh_addr"]
        code = text.data()
        for call in _CALL.finditer(code):
            # The match ends after the opcode, and the displacement counts from the end of its own four bytes.
            callee = start + call.end() + 4 + struct.unpack("<i", call[1])[0]
            if callee not in getenv_stubs:
                continue
            names = []
            for load in _FIRST_ARGUMENT.finditer(code, max(call.start() - _LOOK_BACK, 0), call.start()):
                relative, absolute = load.groups()
                # A `lea` is seven bytes long, and its operand counts from its end.
                base = start + load.start() + 7 if relative else 0
                for offset in elf.address_offsets(base + struct.unpack("<i", relative or absolute)[0]):
                    names += re.findall(rb"\A\w+(?=\0)", content[offset : offset + 80])
            if names:
                yield names[-1].decode()


def _host_programs() -> list[Path]:
    """Lists g++ and clang, the programs that they run, and the libraries that hold most of their code."""
    compiler = subprocess.run(["g++", "-print-prog-name=cc1plus"], capture_output=True, text=True).stdout.strip()
    programs = [path for name in ("g++", "clang++", "as", compiler) if (path := shutil.which(name))]
    if len(programs) < 4:
        raise ToolchainError("measuring the variables needs both g++ and clang++")
    loaded = subprocess.run(["ldd", *programs], capture_output=True, text=True).stdout
    return list(map(Path, {*programs, *re.findall(r"=> (\S+/lib(?:bfd|clang|LLVM)\S+)", loaded)}))


def _toolkit_variables(toolkit: Toolkit) -> list[str]:
    def measure() -> list[str]:
        programs = [toolkit.nvcc, toolkit.ptxas, toolkit.nvrtc, *(toolkit.root / name for name in _TOOLKIT_PROGRAMS)]
        names: set[str] = set()
        for path in programs:
            if path and path.exists():
                names.update(_named_in_code(path))
        if toolkit.nvcc:
            names |= _asked_in_runs(toolkit.nvcc)
        return sorted(names)

    return common.saved(toolkit, ["variables", _FLAGS], measure)


def generate(toolkits: Sequence[Toolkit]) -> None:
    names = {name for path in _host_programs() for name in _named_in_code(path)}
    common.write_table("variables", sorted(names.union(*common.in_parallel(_toolkit_variables, toolkits))))
