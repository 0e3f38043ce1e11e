"""Random edits of one unit, each built down the ladder and by nvcc, which must agree.

A facet is one thing about the unit that can reach the output, or must not. An edit gives one of them another value.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zlib
from pathlib import Path
from string import Template
from typing import NamedTuple

from kbuild.cache.steps import StepCache
from kbuild.cache.store import Store
from kbuild.nvcc.cicc import Thrift
from kbuild.nvcc.runner import Ladder
from kbuild.nvcc.step_context import Command
from kbuild.system.processes import Processes

EAGER = Thrift(heavy=0, share=float("inf"))
HEADER = Template(r"""#pragma once
$header_top
$pack
struct $alignment Pair { $members };
#pragma pack()
$unused
$inlining __device__ float helper(float x) { $before return x * $factor; }
${indent}__device__ __forceinline__ int lane() {
  int id; asm $volatility("mov.u32 %0, %%laneid;" : "=r"(id) $clobber); return id; }
__device__ __forceinline__ void twice(float* $aliasing to, float* $aliasing from) { to[4] = *from; to[5] = *from; }
template <int N> __device__ int pick(int x) { return $constant_test; }
""")
SOURCE = Template(r"""#include <cassert>
#include <cstdio>
#include "shared.cuh"
$top
$host_first
$table int table[4] = {$numbers};
template <int N> $linkage __global__ void $bounds
kernel(float* $restrict out, $qualifier float* $restrict in, Pair* pair, int n) {
$indent  __shared__ $shared_alignment float tile[$tile];
$indent  $local
$indent  float $name = $literal; $remark
$gap
  $unroll
  for (int i = 0; i < n; i++) { $hint $name += helper(in[i]) / in[i + 1]; out[i] = $name; }
  tile[threadIdx.x & 31] = $name + lane() + lane();
  __syncthreads();
  if ($likelihood) $branch_hint out[1] = tile[n & 31] + table[n & 3] + pair->b + pick<N>(4);
  twice((float*)pair + 64, (float*)pair + n);
  $check
  $text
}
template <int N> void launch(float* p) { kernel<N><<<1, $block>>>(p, p, nullptr, 1); }
template void launch<2>(float*);
$plain
$host_last
""")
OF_THE_TEXT = {
    "header_top": ["", "// a comment", "\n" * 12, "/* two\nlines */", "#define UNUSED 1", "int declared(int);"],
    "top": ["", "// a comment\n", "\n" * 20, "#pragma nv_diag_suppress 177", "#pragma nv_diag_error 177", "#line 900"],
    "gap": ["", "\n", "/* a comment */", "\n" * 9],
    "indent": ["", "    ", "\t"],
    "remark": ["", "// one", "/* two */"],
    "name": ["sum", "total"],
    "unused": [
        "",
        "static inline __device__ int spare(int x) { return x + 1; }",
        'template <class T> __device__ void never(T x) { printf("%d", x); }',
        '__device__ void visible(int x) { printf("visible %d", x); }',
        "__device__ int visible(int x) { for (int i = 0; i < x; i++) x ^= i; return x; }",
        "static __device__ int idle = 3;",
        "__device__ int exported = 3;",
        "inline int on_the_host(int x) { return x * 2; }",
    ],
    "pack": ["", "#pragma pack(1)", "#pragma pack(2)"],
    "alignment": ["", "__align__(16)", "alignas(8)"],
    "members": ["char a; int b;", "int b; char a;", "char a; int b : 7;", "char a; volatile int b;", "char c; int b;"],
    "inlining": ["", "inline", "static", "__noinline__", "__forceinline__", "__noinline__ __attribute__((const))"],
    "factor": ["2.0f", "2.0", "3.0f", "0x1p1f", "x"],
    "before": ["", "float y = x; x = y;", "float y[2] = {x}; x = y[0];", "if (false) x++;", "do {} while (0);"],
    "volatility": ["", "volatile"],
    "clobber": ["", ':: "memory"'],
    "constant_test": [
        "x + N",
        "x + 2",
        *(f"__builtin_constant_p({asked}) ? {answer} : x" for asked in ("x", "+threadIdx.x") for answer in (1, 2)),
        *(f"__builtin_object_size(&x, 0) == 4 ? {answer} : x" for answer in (1, 2)),
    ],
    "aliasing": ["", "__restrict__"],
    "table": ["__device__", "__constant__", "static __device__", "__device__ const", "__managed__"],
    "numbers": ["1, 2, 3, 4", "1, 2, 3, 5", "1, 2, 3, 2 + 2"],
    "linkage": ["", "static"],
    "bounds": ["", "__launch_bounds__(128)", "__launch_bounds__(256)", "__launch_bounds__(128, 4)"],
    "restrict": ["", "__restrict__"],
    "qualifier": ["", "const", "volatile"],
    "shared_alignment": ["", "__align__(16)", "volatile"],
    "tile": ["32", "64", "16 * 2", "20000"],
    "local": ["", "", "int idle;", "int other;", "int idle; /* set */", "[[maybe_unused]] int idle;", "int x = nope;"],
    "literal": ["0.0f", "-0.0f", "0", "1e-40f"],
    "unroll": ["", "#pragma unroll", "#pragma unroll 1", "#pragma unroll 2", "#pragma unroll 8", '_Pragma("unroll 2")'],
    "hint": [
        "",
        "__builtin_assume(n > 8);",
        "__builtin_assume(n > 0);",
        "__builtin_assume(__isGlobal((void*)in));",
        "if (n % 4) __builtin_unreachable();",
        "if (n % 4) {}",
        "(void)(in[i] + 1);",
        "out = (float*)__builtin_assume_aligned(out, 16);",
        "out = (float*)__builtin_assume_aligned(out, 4);",
    ],
    "likelihood": ["n > 3", "__builtin_expect(n > 3, 0)", "__builtin_expect(n > 3, 1)"],
    "branch_hint": ["", "[[likely]]", "[[unlikely]]"],
    "check": [
        "",
        "",
        "assert(n > 0);",
        "out[2] = __LINE__;",
        "out[2] = __builtin_LINE();",
        "out[2] = __COUNTER__;",
        "printf(__FILE__);",
        "out[2] = [&] { return in[2]; }();",
        "static __device__ int calls; calls += n;",
        'asm volatile("no.such.instruction;");',
        "float spilled[9]; for (int i = 0; i < 9; i++) spilled[i] = in[i]; out[2] = spilled[n];",
        "atomicAdd((int*)&n, 1);",
    ],
    "text": [
        "",
        "",
        'printf(R"(a\n  b)");',
        'printf(R"(a\n\n  b)");',
        'printf(R"(a\nb)");',
        'printf("a  b");',
        *(f'printf("%s%s","ERROR",R"(a\n{indent}b)");' for indent in ("", "  ")),
    ],
    "plain": ["", *(f"__global__ void plain({one}) {{}}" for one in ("int", "unsigned", "Pair", "int* __restrict__"))],
    "block": ["32", "64"],
    "host_first": [
        "",
        "int first() { return 1; }",
        "int first() { return __LINE__; }",
        "int another_name() { return 1; }",
        "namespace { __device__ int hidden; __global__ void touch() { hidden++; } }\nvoid go() { touch<<<1, 1>>>(); }",
        "namespace { __global__ void touch() {} }\ntemplate <int> void go() { touch<<<1, 1>>>(); }\n"
        "template void go<1>();",
    ],
    "host_last": [
        "",
        "int last(int x) { return x + 1; }",
        "int last(int x) { return x + 2; }",
        "int last(unsigned x, int y) { return x < y; } // one",
        "int last(unsigned x, int y) { return x < y; } // two",
        "#ifndef __CUDA_ARCH__\nint last() { return 3; }\n#endif",
        "#if __CUDA_ARCH__ == 900\n__device__ int only_here = 1;\n#endif",
        "#warning look here",
    ],
}
OF_THE_COMMAND = {
    "mode": ["-cubin"] * 4 + ["-ptx", "-c", "-c", "-c", "-dc", "-fatbin"],
    "targets": [
        *["-gencode=arch=compute_80,code=sm_80"] * 3,
        "-arch=sm_90",
        *["-gencode=arch=compute_100a,code=sm_100a"] * 2,  # which has an optimiser of its own
        "-gencode=arch=compute_80,code=sm_86",
        "-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_90,code=sm_90",
    ],
    "debugging": ["", "", "", "", "-lineinfo", "-lineinfo", "-g", "-G"],
    "preprocessor": ["", "-DNDEBUG", "-DUNUSED_TOO", "-std=c++20"],
    "cicc": ["", "--use_fast_math", "-ftz=true", "-fmad=false", "-prec-div=false", "-restrict", "-maxrregcount=24"],
    "ptxas": ["", "", "-Xptxas=-O1", "-Xptxas=-dlcm=cg", "-Xptxas=-warn-lmem-usage", "-Xptxas=-warn-double-usage"],
    "host": ["", "-O2", "-Xcompiler=-fPIC", "-Xcompiler=-Wall", "-Xcompiler=-Wall,-Werror"],
    "warnings": ["", "", "-w", "-Werror=all-warnings", "-diag-suppress=177"],
    "checkout": ["one", "one", "two"],
}
FACETS = OF_THE_TEXT | OF_THE_COMMAND
# They change nothing but lines, so they show a result that wrongly outlives its lines.
_MOVES = ["header_top", "top", "gap", "indent", "remark"]
_RANDOM_ID = re.compile(rb"\d*(_INTERNAL|_GLOBAL__N_|__nv_static_\d+_)\w+")


class Built(NamedTuple):
    status: int
    printed: tuple[bytes, bytes]
    ptx: list[bytes]
    output: bytes | None


class Unit:
    def __init__(self, root, nvcc, dice):
        self.root, self.nvcc, self.dice = root, str(nvcc), dice
        self.scratch = root / "scratch"
        self.state = {name: values[0] for name, values in FACETS.items()}
        self.ladder = Ladder(StepCache(Store(root / "cache")), Processes(600), EAGER)

    @property
    def folder(self):
        return self.root / self.state["checkout"]

    def edit(self):
        name = self.dice.choice(self.dice.choices([list(OF_THE_TEXT), _MOVES, list(OF_THE_COMMAND)], [6, 2, 2])[0])
        self.state[name] = self.dice.choice([value for value in FACETS[name] if value != self.state[name]])
        return name

    def words(self):
        flags = {name: self.state[name] for name in OF_THE_COMMAND if name != "checkout"}
        if flags["mode"] in ("-cubin", "-ptx"):
            flags["targets"] = flags["targets"].split()[0]
        return [self.nvcc, *" ".join(flags.values()).split(), "unit.cu", "-o", str(self.scratch / "output")]

    def _prepare(self):
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True)
        self.folder.mkdir(exist_ok=True)
        for name, template in (("shared.cuh", HEADER), ("unit.cu", SOURCE)):
            (self.folder / name).write_text(text := template.substitute(self.state))
            # Under -lineinfo a cubin may hold this time, so it has to be the same for both sides.
            os.utime(self.folder / name, (0, 10**9 + zlib.crc32(text.encode()) % 10**8))
        return {**os.environ, "TMPDIR": str(self.scratch)}

    def _built(self, status, stdout, stderr):
        if status:
            return Built(status, (stdout, stderr), [], None)
        ptx = [_RANDOM_ID.sub(rb"\1", path.read_bytes()) for path in sorted(self.scratch.glob("*.ptx"))]
        return Built(status, (stdout, stderr), ptx, Path(self.scratch, "output").read_bytes())

    def by_ladder(self):
        result = self.ladder.run(Command(self.words(), str(self.folder), self._prepare(), str(self.scratch)))
        return self._built(*result.finished[:3]), result

    def by_nvcc(self):
        """With --keep, the temporary names that an object holds are the same each time."""
        command = [*self.words(), "--keep", "--keep-dir", self.scratch]
        done = subprocess.run(command, env=self._prepare(), cwd=self.folder, capture_output=True)
        return self._built(done.returncode, done.stdout, done.stderr)

    def compare(self):
        """Returns what came of it, and raises AssertionError where the two differ."""
        (ours, result), theirs = self.by_ladder(), self.by_nvcc()
        varies = ours.output != theirs.output and self.by_nvcc().output != theirs.output
        for name in Built._fields[: -1 if varies else None]:
            assert getattr(ours, name) == getattr(theirs, name), (name, result.rung, self.words(), self.state)
        assert ours.status or not result.unstored or "launch stub" in result.unstored, (result.unstored, self.words())
        return "fails" if ours.status else f"{result.rung or 'compiled'}{', nvcc varies' * varies}"

    def step(self):
        """An edit that breaks the build is taken back, or most would meet only its error."""
        before = dict(self.state)
        name = self.edit()
        if (outcome := self.compare()) == "fails":
            self.state = before
        return name, outcome


# With every rung in use, however light the unit.
_EAGER_LAUNCHER = """
from kbuild import launcher
from kbuild.nvcc.cicc import Thrift
Thrift.__new__.__defaults__ = (0, float("inf"))
launcher.main()
"""
OF_THE_BUILD = {
    "depfile": ["", "-MD", "-MMD -MP", "-MD -MT target -MF out/listed", "-MMD -MF listed"],
    "output": ["-o out/unit.x", "-o unit.o", ""],
    "threads": ["", "", "--threads=2"],
    "spelling": ["directly", "in a file", "absolute"],
    "shadow": [None, None, "#include_next <cstdio>\n__device__ int shadowed;"],
}
_TEMPORARY = re.compile(rb"/\S*?(?:tmpxft_\w+-\d+_|kbuild-[\w-]+/)|tmpxft_\w+-\d+_")


class LaunchedUnit(Unit):
    """Through `kbuild-nvcc`, beside plain nvcc, with kills and damage between the edits."""

    def __init__(self, root, nvcc, dice, is_eager=True):
        """Unless it `is_eager`, it runs the installed program, which takes a rung only where that pays."""
        super().__init__(root, nvcc, dice)
        installed = [os.path.join(os.path.dirname(sys.executable), "kbuild-nvcc")]
        self.launcher = [sys.executable, "-c", _EAGER_LAUNCHER] if is_eager else installed
        self.state |= {name: values[0] for name, values in OF_THE_BUILD.items()}
        self.log = root / "log"

    def words(self):
        nvcc, *flags = super().words()[:-3]
        state, home = self.state, f"{self.folder}/" * (self.state["spelling"] == "absolute")
        flags.append(f"-I{home}first")
        if state["spelling"] == "in a file":
            (self.folder / "options").write_text(" ".join(flags[1:]))
            flags[1:] = ["--options-file", "options"]
        return [
            nvcc,
            *flags,
            *" ".join(state[name] for name in ("depfile", "output", "threads")).split(),
            f"{home}unit.cu",
        ]

    def _start(self, *launcher):
        shutil.rmtree(self.folder, ignore_errors=True)
        environment = {**self._prepare(), "KBUILD_CACHE_DIR": str(self.root / "cache"), "KBUILD_LOG": str(self.log)}
        for name in ("out", "first"):
            (self.folder / name).mkdir()
        if self.state["shadow"]:
            (self.folder / "first/cstdio").write_text(self.state["shadow"])
        command, pipes = [*launcher, *self.words()], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.folder, env=environment, **pipes)

    def _content(self, path):
        """An object is compared without the symbols that name temporary files, and with its table of lines."""
        if (content := path.read_bytes())[:4] != b"\x7fELF" or content[18] == 190:  # EM_CUDA
            return content
        table = subprocess.run(["readelf", "--debug-dump=decodedline", path], capture_output=True).stdout
        subprocess.run(["objcopy", "--strip-unneeded", path], check=True)
        return path.read_bytes(), re.findall(rb"^unit.cu +\d+", table, re.M)

    def _result(self, process):
        printed = [_TEMPORARY.sub(b"", stream) for stream in process.communicate()]
        written = {
            str(one.relative_to(self.folder)): self._content(one) for one in self.folder.rglob("*") if one.is_file()
        }
        # With threads, the steps' messages come in the order in which they end.
        lines = [sorted(stream.splitlines()) if self.state["threads"] else stream for stream in printed]
        return process.returncode, lines, written

    def compare(self):
        self.log.write_text("")
        ours, theirs = self._result(self._start(*self.launcher)), self._result(self._start())
        again = theirs if ours[2] == theirs[2] else self._result(self._start())
        steady = [name for name in theirs[2] if theirs[2][name] == again[2][name]]
        context = (self.words(), self.state, self.log.read_text())
        assert (*ours[:2], sorted(ours[2])) == (*theirs[:2], sorted(theirs[2])), (ours[:2], theirs[:2], context)
        assert not [name for name in steady if ours[2][name] != theirs[2][name]], context
        assert "left to nvcc" not in context[2] or ours[0] or "launch stub" in context[2], context
        outcome = re.findall(r"hit by [\w-]+|left to nvcc", context[2])
        return "fails" if ours[0] else "".join(outcome[-1:] or ["compiled"]) + ", nvcc varies" * (again[2] != theirs[2])

    def _kill(self):
        with self._start(*self.launcher) as process:
            time.sleep(self.dice.uniform(0.05, 2))
            process.send_signal(self.dice.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            process.communicate()

    def _damage(self):
        stored = sorted((path for path in (self.root / "cache").rglob("*") if path.is_file()), key=os.path.getmtime)
        for path in self.dice.sample(stored[-12:], min(len(stored), 4)):
            content = bytearray(path.read_bytes() or b"\0")
            content[position := self.dice.randrange(len(content))] ^= 1 << self.dice.randrange(8)
            path.write_bytes(content[: self.dice.choice([position, len(content)])])

    def edit(self):
        action = self.dice.choices(["edit", "build", "kill", "damage", "nothing"], [10, 4, 1, 2, 1])[0]
        if action == "build":
            action = self.dice.choice(list(OF_THE_BUILD))
            self.state[action] = self.dice.choice(OF_THE_BUILD[action])
        elif action == "damage":
            self._damage()
        elif action != "nothing":
            name = super().edit()
            return name if action == "edit" else self._kill() or action
        return action
