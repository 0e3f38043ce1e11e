"""Makes random edits to one source, and checks that kbuild's step cache and plain nvcc build each edit alike.

A facet is one detail of the source or of its command. Some facets affect the output, and others must not. An edit gives
one facet another value.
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
from kbuild.nvcc.cicc import ProbePolicy
from kbuild.nvcc.runner import CachingNvcc
from kbuild.nvcc.step_context import Command
from kbuild.system.processes import Processes

EAGER = ProbePolicy(min_compile_ratio=0, max_probe_share=float("inf"))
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
# The source reaches the same system headers at any depth, so a paused compiler has read them through other files.
WRAPPERS = {"inner.h": Template("#include <cassert>\n#include <cstdio>\n"), "outer.h": Template('#include "inner.h"\n')}
SOURCE = Template(r"""$includes
#include "shared.cuh"
#define PLACED(test) \
  (test ? void(0) : __assert_fail (#test, __builtin_FILE (), __builtin_LINE (), __extension__ __PRETTY_FUNCTION__))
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
TEXT_FACETS = {
    "includes": ["#include <cassert>\n#include <cstdio>", '#include "inner.h"', '#include "outer.h"'],
    "header_top": ["", "// a comment", "\n" * 12, "/* two\nlines */", "#define UNUSED 1", "int declared(int);"],
    "top": [
        "",
        "#include <cuda/std/utility>",
        "// a comment\n",
        "\n" * 20,
        "#pragma nv_diag_suppress 177",
        "#pragma nv_diag_error 177",
        "#line 900",
    ],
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
        "inline __device__ void warns_in_the_header() { int idle; }",
        "namespace { __device__ int hidden_in_the_header; }",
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
        *(f"__builtin_constant_p(x) ? {answer} : x" for answer in (1, 2)),
        *(f"__builtin_constant_p(+threadIdx.x) ? {answer} : x" for answer in (1, 2)),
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
        "PLACED(n);",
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
    "plain": [
        "",
        *(f"__global__ void plain({kind}) {{}}" for kind in ("int", "unsigned", "Pair", "int* __restrict__")),
    ],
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
        *(f"void checks(int x) {{{start}x++,{end}PLACED(x); }}" for start, end in (("\n", ""), ("", "\n"))),
        "#warning look here",
        "const char* where() { return __FILE__; }",
        "int length() { return sizeof __FILE__; }",
    ],
}
COMMAND_FACETS = {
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
    "file": ["unit.cu", "unit.cu", "a-longer_name.cu"],
    "checkout": ["one", "one", "two", "a third"],
}
FACETS = TEXT_FACETS | COMMAND_FACETS
# These facets change only the layout, so they expose a cached result that is reused with stale line numbers.
_LAYOUT_FACETS = ["header_top", "top", "gap", "indent", "remark"]
_RANDOM_ID = re.compile(rb"\d*(_INTERNAL|_GLOBAL__N_|__nv_static_\d+_)\w+")


class BuildResult(NamedTuple):
    """Holds everything about a build that is compared: its exit status, its messages, its PTX and its output."""

    status: int
    printed: tuple[bytes, bytes]
    ptx: list[bytes]
    output: bytes | None


def _write_dated(path, text):
    """Writes a file with a time that follows from its text, since a cubin with line numbers may hold that time."""
    path.write_text(text)
    os.utime(path, (0, 10**9 + zlib.crc32(text.encode()) % 10**8))


class Unit:
    """Holds a source with its header and its command. `state` has the current value of each facet."""

    def __init__(self, root, nvcc, rng):
        self.root = root
        self.nvcc = str(nvcc)
        self.rng = rng
        self.scratch = root / "scratch"
        self.state = {name: values[0] for name, values in FACETS.items()}
        self.ladder = CachingNvcc(StepCache(Store(root / "cache")), Processes(600), EAGER)

    @property
    def folder(self):
        return self.root / self.state["checkout"]

    def edit(self):
        """Gives a random facet another value, and returns the facet's name."""
        (group,) = self.rng.choices([list(TEXT_FACETS), _LAYOUT_FACETS, list(COMMAND_FACETS)], [6, 2, 2])
        name = self.rng.choice(group)
        self.state[name] = self.rng.choice([value for value in FACETS[name] if value != self.state[name]])
        return name

    def words(self):
        """Returns nvcc's command line."""
        flags = {name: self.state[name] for name in COMMAND_FACETS if name not in ("file", "checkout")}
        if flags["mode"] in ("-cubin", "-ptx"):
            flags["targets"] = flags["targets"].split()[0]
        return [self.nvcc, *" ".join(flags.values()).split(), self.state["file"], "-o", str(self.scratch / "output")]

    def _prepare(self):
        """Writes the source and the header, empties the scratch folder, and returns the environment for a build."""
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir(parents=True, exist_ok=True)  # a paused compiler may still write there
        self.folder.mkdir(exist_ok=True)
        for name, template in {**WRAPPERS, "shared.cuh": HEADER, self.state["file"]: SOURCE}.items():
            _write_dated(self.folder / name, template.substitute(self.state))
        return {**os.environ, "TMPDIR": str(self.scratch)}

    def _collect_result(self, status, stdout, stderr):
        if status:
            return BuildResult(status, (stdout, stderr), [], None)
        ptx = [_RANDOM_ID.sub(rb"\1", path.read_bytes()) for path in sorted(self.scratch.glob("*.ptx"))]
        return BuildResult(status, (stdout, stderr), ptx, Path(self.scratch, "output").read_bytes())

    def by_ladder(self):
        """Builds through the step cache. Returns the BuildResult, and the cache's own report of the run."""
        result = self.ladder.run(Command(self.words(), str(self.folder), self._prepare(), str(self.scratch)))
        return self._collect_result(*result.finished[:3]), result

    def by_nvcc(self):
        """Builds with plain nvcc. With --keep, the temporary names that an object holds are the same each time."""
        command = [*self.words(), "--keep", "--keep-dir", self.scratch]
        process = subprocess.run(command, env=self._prepare(), cwd=self.folder, capture_output=True)
        return self._collect_result(process.returncode, process.stdout, process.stderr)

    def compare(self):
        """Builds both ways, and asserts that they agree. Returns "fails", "compiled" or the rung that hit."""
        actual, result = self.by_ladder()
        expected = self.by_nvcc()
        nvcc_varies = actual.output != expected.output and self.by_nvcc().output != expected.output
        for name in BuildResult._fields:
            if name == "output" and nvcc_varies:
                continue
            assert getattr(actual, name) == getattr(expected, name), (name, result.rung, self.words(), self.state)
        if actual.status:
            return "fails"
        assert not result.unstored_reason or re.search("launch stub|may have moved", result.unstored_reason), (
            result.unstored_reason,
            self.words(),
        )
        outcome = f"{result.rung or 'compiled'}"
        return f"{outcome}, nvcc varies" if nvcc_varies else outcome

    def step(self):
        """Makes one edit and compares the builds. Returns the edit's name and the outcome.

        An edit that breaks the build is undone, because most later edits would only hit the same error.
        """
        previous_state = dict(self.state)
        name = self.edit()
        outcome = self.compare()
        if outcome == "fails":
            self.state = previous_state
        return name, outcome


# Runs the launcher so that it tries every rung of the cache, however small the source is.
_EAGER_LAUNCHER = """
from kbuild import launcher
from kbuild.nvcc.cicc import ProbePolicy
ProbePolicy.__new__.__defaults__ = (0, float("inf"))
launcher.main()
"""
BUILD_FACETS = {
    "depfile": ["", "-MD", "-MMD -MP", "-MD -MT target -MF out/listed", "-MMD -MF listed"],
    "output": ["-o out/unit.x", "-o unit.o", ""],
    "threads": ["", "", "--threads=2"],
    "spelling": ["directly", "in a file", "absolute", "absolute", "absolute, in a file"],
    "build": ["", "", "build", "deeper/build"],
    "keep": ["", "", "", "", "--keep", "--keep --keep-dir=out", "--objdir-as-tempdir", "-odir out"],
    "shadow": [None, None, "#include_next <cstdio>\n__device__ int shadowed;"],
}
_TEMPORARY = re.compile(rb"/\S*?(?:tmpxft_\w+-\d+_|kbuild-[\w-]+/)|tmpxft_\w+-\d+_")
_EM_CUDA = 190  # the ELF machine type of a cubin


class LaunchResult(NamedTuple):
    """Holds a build's exit status, its stdout and stderr, and the content of each file in its folder."""

    status: int
    messages: list
    files: dict


class LaunchedUnit(Unit):
    """Compares `kbuild-nvcc` with plain nvcc, and also kills builds and damages the cache between the edits."""

    def __init__(self, root, nvcc, rng, is_eager=True):
        """Sets up the unit. Unless `is_eager`, it runs the installed program, which skips rungs that do not pay."""
        super().__init__(root, nvcc, rng)
        installed = [os.path.join(os.path.dirname(sys.executable), "kbuild-nvcc")]
        self.launcher = [sys.executable, "-c", _EAGER_LAUNCHER] if is_eager else installed
        self.state |= {name: values[0] for name, values in BUILD_FACETS.items()}
        self.log = root / "log"

    @property
    def cwd(self):
        return self.folder / self.state["build"]

    def words(self):
        """Returns nvcc's command line, and writes the options file if the command uses one."""
        nvcc, *flags = super().words()[:-3]  # without the source and the output
        source, generated = self.folder / self.state["file"], self.cwd / "first"
        if "absolute" not in self.state["spelling"]:
            source, generated = (os.path.relpath(path, self.cwd) for path in (source, generated))
        flags.append(f"-I{generated}")
        if "in a file" in self.state["spelling"]:
            (self.cwd / "options").write_text(" ".join([*flags[1:-1], f'-I"{generated}"']))
            flags[1:] = ["--options-file", "options"]
        for name in ("depfile", "output", "threads", "keep"):
            flags += self.state[name].split()
        return [nvcc, *flags, str(source)]

    def _start(self, *launcher):
        """Starts a build in a clean folder, through the launcher if one is given."""
        shutil.rmtree(self.folder, ignore_errors=True)
        environment = {**self._prepare(), "KBUILD_CACHE_DIR": str(self.root / "cache"), "KBUILD_LOG": str(self.log)}
        for name in ("out", "first"):
            (self.cwd / name).mkdir(parents=True)
        if self.state["shadow"]:
            _write_dated(self.cwd / "first/cstdio", self.state["shadow"])
        command = [*launcher, *self.words()]
        return subprocess.Popen(command, cwd=self.cwd, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def _comparable_content(self, path):
        """Returns a file's bytes. A host object is stripped of temporary names, and paired with its line table."""
        content = path.read_bytes()
        is_host_object = content.startswith(b"\x7fELF") and content[18] != _EM_CUDA
        if not is_host_object:
            return content
        table = subprocess.run(["readelf", "--debug-dump=decodedline", path], capture_output=True).stdout
        subprocess.run(["objcopy", "--strip-unneeded", path], check=True)
        return path.read_bytes(), re.findall(rb"^(?:unit|a-longer_name).cu +\d+", table, re.M)

    def _build(self, *launcher):
        """Runs a build to its end, through the launcher if one is given."""
        process = self._start(*launcher)
        messages = [_TEMPORARY.sub(b"", stream) for stream in process.communicate()]
        files = {}
        for path in self.folder.rglob("*"):
            if path.is_file():
                files[str(path.relative_to(self.folder))] = self._comparable_content(path)
        if self.state["threads"]:
            # With threads, the steps' messages come in the order in which the steps end.
            messages = [sorted(stream.splitlines()) for stream in messages]
        return LaunchResult(process.returncode, messages, files)

    def compare(self):
        """Builds both ways, and asserts that they agree. Returns "fails" or what the launcher did."""
        self.log.write_text("")
        actual = self._build(*self.launcher)
        expected = self._build()
        # A file that differs between two runs of nvcc cannot be compared.
        second_run = expected if actual.files == expected.files else self._build()
        stable_names = [name for name in expected.files if expected.files[name] == second_run.files[name]]
        log = self.log.read_text()
        context = (self.words(), self.state, log)
        details = ((actual.status, actual.messages), (expected.status, expected.messages), context)
        assert actual.status == expected.status, details
        if actual.status and self.state["threads"]:
            # With threads, nvcc also reports the errors of whichever other steps had started.
            assert set(actual.messages[1]) <= set(expected.messages[1]), details
            return "fails"
        assert actual.messages == expected.messages, details
        assert sorted(actual.files) == sorted(expected.files), details
        assert not [name for name in stable_names if actual.files[name] != expected.files[name]], context
        if actual.status:
            return "fails"
        assert "left to nvcc" not in log or re.search("launch stub|may have moved|--keep leaves", log), context
        events = re.findall(r"hit by [\w-]+|left to nvcc", log)
        outcome = events[-1] if events else "compiled"
        return f"{outcome}, nvcc varies" if second_run.files != expected.files else outcome

    def _kill(self):
        """Starts a build through the launcher, and ends it with a random signal at a random time."""
        with self._start(*self.launcher) as process:
            time.sleep(self.rng.uniform(0.05, 2))
            process.send_signal(self.rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
            process.communicate()

    def _damage(self):
        """Flips a bit in a few of the newest cache files, or truncates them."""
        cache_files = [path for path in (self.root / "cache").rglob("*") if path.is_file()]
        cache_files.sort(key=os.path.getmtime)
        for path in self.rng.sample(cache_files[-12:], min(len(cache_files), 4)):
            content = bytearray(path.read_bytes() or b"\0")
            position = self.rng.randrange(len(content))
            content[position] ^= 1 << self.rng.randrange(8)
            length = self.rng.choice([position, len(content)])
            path.write_bytes(content[:length])

    def edit(self):
        """Takes one random action. Returns the name of the facet that it changed, or else the action's name."""
        (action,) = self.rng.choices(["edit", "build", "move", "kill", "damage", "nothing"], [9, 3, 5, 1, 1, 1])
        if action == "edit":
            return super().edit()
        if action in ("build", "move"):
            name = self.rng.choice(list(BUILD_FACETS) if action == "build" else ["checkout", "build", "file"])
            self.state[name] = self.rng.choice((FACETS | BUILD_FACETS)[name])
            return name
        if action == "kill":
            super().edit()
            self._kill()
        elif action == "damage":
            self._damage()
        return action
