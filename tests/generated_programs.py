"""Seeded small programs around something that CUDA 12.8 rejects on sm_100a. Only nvcc knows whether it counts."""

import random
import re
import subprocess
import tempfile
from pathlib import Path

from kbuild.checking.analysis import settings, unit
from kbuild.cuda import releases, targets
from kbuild.project.sources.reader import Reader

TARGET, RELEASE = "sm_100a", "12.8"
_REJECTION = re.compile(
    "Illegal vector size|Vector type too large|Arguments mismatch for instruction 'max'|double4_32a"
)
_MAX3 = 'asm("max.f32 %0, %1, %2, %3;" : "=f"({}) : "f"((float)n), "f"(1.f), "f"((float)p[9]));'
_CORES = [
    *['asm volatile("st.global.v8.b32 [%0], {%1,%1,%1,%1,%1,%1,%1,%1};" :: "l"(p), "r"(n));'] * 6,
    "{ double4_32a v; v.x = n; p[3] = v.x; }",
    f"{{ float m; {_MAX3.format('m')} p[3] = m; }}",
    f"{{ float m; {_MAX3.format('m')} float other = m + 1; }}",
]
_FLAGS = [*[()] * 8, ("-O3",), ("-rdc=true",), ("-G",), ("-std=c++20",)]
_TYPES = ["int", "unsigned", "float", "double", "long", "short", "bool", "unsigned char"]
_ARGUMENTS = [
    "1",
    "1u",
    "1.f",
    "1.0",
    "1L",
    "n",
    "p[1]",
    "(short)n",
    "n > 1",
    "'a'",
    "n * 2.f",
    "p[1] - p[2]",
    "-n",
    "(char)n + 1",
]
_AT_RUN_TIME = [
    "n", "n > 4", "n < 0", "n == 3", "n & 1", "n % 4 == 5", "n - n", "n * 0", "n > 2 && n < 2", "n > 2 && n < 9", "(unsigned)n < 0",
    "threadIdx.x == 0", "threadIdx.x / 32 == 3", "threadIdx.x > 2000", "blockIdx.x < n", "p[4] > 1", "p[4] != p[4]", "p", "!n",
    "(n | 1) == 0", "(n & 3) > 3", "n + 1 < n", "(unsigned char)n > 300", "min(n, 3) > 5", "(n >> 31) > 0", "n * 2 == 7",
]  # fmt: skip


class _Program:
    """It grows outwards: each layer wraps the statement so far, which may use `p` and `n`."""

    def __init__(self, dice):
        self.dice, self.declarations, self.count = dice, ["#include <type_traits>"], 0

    def name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def pick(self, *choices):
        return self.dice.choice(choices)

    def declare(self, text):
        self.declarations.append(text)

    def number(self):
        return self.pick(0, 1, 2, 4, 8, 8)

    def device(self):
        return "__device__ " + self.pick("", "inline ", "inline ", "__forceinline__ ", "__noinline__ ")

    def constant(self):
        name, value = self.name("K"), self.number()
        declaration, use = self.pick(
            ("", f"{value}"),
            ("", f"({value} {self.pick('+', '-', '*', '/', '%', '<<', '&')} {self.pick(1, 2, '3u')})"),
            ("", f"sizeof({self.pick(*_TYPES, 'int*', 'float2', 'int[2]')})"),
            ("", self.pick("(~0u >> 29)", "(-1 < 0u)", "(unsigned char)264", "(-7 / 2 + 3)", "(1 ? 8 : 2)", "(0 or 1)")),
            (f"#define {name} {value}", name),
            (f"#define {name} {value} + 1", f"{name} * 2"),
            (f"#define {name}(x) ((x) * {value})", f"{name}(1)"),
            (f"constexpr {self.pick('int', 'bool', 'unsigned', 'auto')} {name} = {value};", name),
            (f"static const int {name}_a = 3, {name} = {value};", name),
            (f"enum {{ {name}_a = {value}, {name} }};", name),
            (f"enum class {name} {{ a, b = {value} }};", f"(int){name}::b"),
            (f"struct {name} {{ static constexpr int v = {value}; }};", f"{name}::v"),
            (f"struct {name}_b {{ enum {{ v = {value} }}; }}; struct {name} : {name}_b {{}};", f"{name}::v"),
            (f"namespace {name}_a {{ constexpr int v = 8; }} namespace {name} {{ constexpr int v = {value}; }}", f"{name}::v"),
            (f"template <int N> constexpr int {name} = N / 2; template <> constexpr int {name}<4> = 8;", f"{name}<{value}>"),
            (f"template <int N> struct {name} {{ static const int v = N; }}; template <> struct {name}<2> {{ static const int v = 0; }};", f"{name}<{value}>::v"),
            (f"__host__ __device__ constexpr int {name}(int x) {{ return x * 2; }}", f"{name}({value})"),
            (f"__host__ __device__ constexpr int {name}(int x) {{ if (x > 2) return 0; return x; }}", f"{name}({value})"),
            (f"using {name} = {self.pick('int', 'const int', 'int&', 'unsigned', 'int*')};", f"std::is_same_v<{name}, int>"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def test(self, operand):
        return self.pick(
            f"{operand}",
            f"{operand} == {self.number()}",
            f"{operand} > {self.number()}",
            f"!({operand})",
            f"{operand} != 8",
        )

    def condition(self):
        simple = self.pick(self.test(self.constant()), self.pick(*_AT_RUN_TIME), self.pick(*_AT_RUN_TIME[:4]))
        return self.pick(simple, simple, f"({simple}) {self.pick('&&', '||')} ({self.pick(*_AT_RUN_TIME)})")

    def branch(self, code):
        condition, i = self.condition(), self.name("i")
        return self.pick(
            f"if ({condition}) {{ {code} }}",
            f"if ({condition}) p[1] = 1; else {{ {code} }}",
            f"if constexpr ({self.test(self.constant())}) {{ {code} }} else p[1] = 2;",
            f"{{ if ({condition}) return; {code} }}",
            f"{{ if ({condition}) {{ p[2] = 1; }} else {{ __trap(); }} {code} }}",
            f"{{ __builtin_assume({self.pick('n > 5', 'n == 0')}); {code} }}",
            f"do {{ if ({condition}) break; {code} }} while (0);",
            f"while ({condition}) {{ {code} break; }}",
            f"switch ({self.pick(f'(int)({self.constant()})', 'n', 'n & 1')}) {{ case 1: p[1] = 1; {self.pick('break;', '')} case 8: {{ {code} }} break; default: p[2] = 1; }}",
            f"for (int {i} = 0; {i} < {self.pick(self.constant(), 'n')}; ++{i}) {{ {code} }}",
            f"\n#pragma unroll\nfor (int {i} = 0; {i} < {self.number()}; {i} += {self.pick(1, 2)}) {{ if ({self.test(i)}) {{ {code} }} }}",
            f"for (int {i} = 0; {i} < 4; {i}++) {{ if ({i} == 1) {self.pick('break', 'continue', 'return')}; if ({i} == {self.pick(0, 1, 2)}) {{ {code} }} }}",
            f"\n#if {self.pick('__CUDA_ARCH__ >= 900', '__CUDACC_VER_MINOR__ > 8', 'defined(UNSET)', '__GNUC__ > 4')}\n{code}\n#endif\n",
            f"{{ if ({condition}) goto {i}; {{ {code} }} {i}: p[1] = 1; }}",
        )  # fmt: skip

    def variable(self, code):
        v, value, other = self.name("v"), self.pick(self.constant(), "n", "0", "0"), self.pick("0", "1", "n")
        self.declare(f"__device__ inline void set_{v}(int& x) {{ x = {other}; }}")
        change = self.pick(
            "", "", f"{v} = {other};", f"{v} += {other};", f"{v}++;", f"{v} *= 0;", f"set_{v}({v});", f"int& r{v} = {v}; r{v} = {other};",
            f"int* q{v} = &{v}; *q{v} = {other};", f"if ({self.condition()}) {v} = {other};", f"{{ int {v} = 8; p[1] = {v}; }}",
            f"if ({self.condition()}) {v} = 0; else {v} = {other};", f"[&] {{ {v} = {other}; }}();", f"for (int j = 0; j < 2; ++j) {v} += j;",
            f'asm volatile("mov.u32 %0, %%laneid;" : "=r"({v}));', f"p[4] = {other}; {v} = p[4];",
        )  # fmt: skip
        declared = self.pick(f"int {v} = {value};", f"int a{v} = 1, {v} = {value};", f"int {v}({value});")
        return self.pick(
            f"{{ {declared} {change} if ({self.test(v)}) {{ {code} }} }}",
            f"{{ {declared} {change} if ({self.test(v)}) {{ {code} }} }}",
            f"{{ {declared} for (int j = 0; j < {self.number()}; ++j) {{ if ({self.test(v)}) {{ {code} }} {change} }} }}",
            f"{{ int {v}[2] = {{{self.number()}, 0}}; if ({v}[{self.pick(0, 1)}]) {{ {code} }} }}",
            f"{{ struct {{ int x; }} {v} = {{{self.number()}}}; if ({v}.x) {{ {code} }} }}",
        )

    def function(self, code):
        f, head, value = self.name("f"), self.device(), self.pick(self.constant(), "n")
        plain = f"{head}void {f}(unsigned* p, int n) {{ {code} }}"
        declaration, use = self.pick(
            (plain, f"{f}(p, n);"),
            (plain, f"{f}(p, {value});"),
            (plain, "p[1] = 1;"),
            (plain, f"{self.condition()} ? {f}(p, n) : (void)0;"),
            (plain, f"(void)sizeof(decltype({f}(p, n))*);"),
            (plain, f"{{ auto g = {f}; {self.pick('g(p, n);', '')} }}"),
            (f"{plain}\n#define CALL_{f}(a, b) a##b(p, n)", f"CALL_{f}(f, {f[1:]});"),
            (f"{head}bool {f}(unsigned* p, int n) {{ [&] {{ {code} }}(); return true; }}", f"p[1] = ({self.condition()}) {self.pick('&&', '||')} {f}(p, n);"),
            (f"{head}void {f}(unsigned* p, int n, int w = {self.number()}) {{ if ({self.test('w')}) {{ {code} }} }}", f"{f}(p, n{self.pick('', f', {value}')});"),
            (f"{head}void {f}(unsigned*, int, int = 8);\n{head}void {f}(unsigned* p, int n, int w) {{ if (w == 8) {{ {code} }} }}", f"{f}(p, n{self.pick('', ', 1')});"),
            (f"{plain}\ntemplate <void (*F)(unsigned*, int)> __device__ void by_{f}(unsigned* p, int n) {{ F(p, n); }}", f"by_{f}<{f}>(p, n);"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def overload(self, code):
        f, head = self.name("f"), self.device()
        bodies = [code, "p[1] = 1;"]
        self.dice.shuffle(bodies)
        first, second = self.dice.sample(_TYPES, 2)
        kinds, argument = self.pick(
            ((first, second), f"({self.pick(first, second)})n"),
            ((first, "T"), self.pick(*_ARGUMENTS)),
            ((f"const {first}&", "T&&"), self.pick(*_ARGUMENTS)),
            (("int", "double"), self.pick("1", "1.f", "n", "'a'", "n > 1", "n * 2.f", "(short)n")),
            (("unsigned*", "const unsigned*"), self.pick("p", "p + 1", "&p[2]", "(const unsigned*)p")),
            (("T*", "T"), self.pick("p", "n", "*p")),
            (("void*", "bool"), self.pick("p", "n > 1")),
            ((f"A{f}", f"B{f}"), self.pick(f"A{f}{{}}", f"B{f}()", f"C{f}{{}}")),
        )
        self.declare(f"struct A{f} {{}}; struct B{f} {{}}; struct C{f} : A{f} {{}};")
        for kind, body in zip(kinds, bodies, strict=True):
            self.declare(
                f"{'template <class T> ' if 'T' in kind else ''}{head}void {f}(unsigned* p, int n, {kind}) {{ {body} }}"
            )
        return f"{f}(p, n, {argument});"

    def template(self, code):
        f, head, value = self.name("f"), self.device(), f"(int)({self.constant()})"
        kind, other = (self.pick("int", "float", "const int", "int*", "const int*", "double") for _ in range(2))
        keyword = self.pick("if constexpr", "if")
        sign = "(unsigned* p, int n)"
        declaration, use = self.pick(
            (f"template <int N> {head}void {f}{sign} {{ {keyword} ({self.test('N')}) {{ {code} }} }}", f"{f}<{value}>(p, n);"),
            (f"template <int N = 8, bool B = (N > 2)> {head}void {f}{sign} {{ {keyword} (B) {{ {code} }} }}", f"{f}{self.pick('', '<>', f'<{value}>', '<8, false>')}(p, n);"),
            (f"template <class T> {head}void {f}{sign} {{ {keyword} (std::is_same<T, {other}>::value) {{ {code} }} }}", f"{f}<{kind}>(p, n);"),
            (f"template <class T> {head}void {f}(unsigned* p, int n, T) {{ {keyword} (sizeof(T) == 4) {{ {code} }} }}", f"{f}(p, n, {self.pick(*_ARGUMENTS)});"),
            (f"template <int N> {head}void {f}{sign} {{}}\ntemplate <> {head}void {f}<8>{sign} {{ {code} }}", f"{f}<{value}>(p, n);"),
            (f"template <class T> {head}void {f}(unsigned* p, int n, T) {{ {code} }}\ntemplate <> {head}void {f}(unsigned* p, int n, float) {{}}", f"{f}(p, n, {self.pick(*_ARGUMENTS)});"),
            (f"template <class T> struct {f} {{ static __device__ void go{sign} {{}} }};\ntemplate <> struct {f}<{other}> {{ static __device__ void go{sign} {{ {code} }} }};", f"{f}<{kind}>::go(p, n);"),
            (f"template <class T> struct {f} {{ static __device__ void go{sign} {{ {code} }} }};\ntemplate <class T> struct {f}<T*> {{ static __device__ void go{sign} {{}} }};", f"{f}<{kind}>::go(p, n);"),
            (f"template <int N, class T = int> struct {f} {{ __device__ void go{sign}; }};\ntemplate <int N, class T> __device__ void {f}<N, T>::go{sign} {{ {keyword} (N == 8) {{ {code} }} }}", f"{{ using U = {f}<{value}>; U u; u.go(p, n); }}"),
            (f"template <int N> __device__ std::enable_if_t<(N > 2)> {f}{sign} {{ {code} }}\ntemplate <int N> __device__ std::enable_if_t<(N <= 2)> {f}{sign} {{}}", f"{f}<{value}>(p, n);"),
            (f"template <int N> {head}void {f}{sign} {{ if constexpr (N == 3) {{ {code} }} else if constexpr (N > 0) {f}<N - 1>(p, n); }}", f"{f}<{self.number()}>(p, n);"),
            (f"template <class... T> {head}void {f}(unsigned* p, int n, T...) {{ if constexpr (sizeof...(T) == 1) {{ {code} }} }}", f"{f}(p, n{self.pick('', ', 1', ', 1, 2')});"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def member(self, code):
        s, sign = self.name("S"), "(unsigned* p, int n)"
        base = f"struct {s} {{ __device__ void go{sign} {{ {code} }} }};"
        hider = self.pick("", f"__device__ void go{sign} {{}}", f"using {s}::go; __device__ void go() {{}}")
        declaration, use = self.pick(
            (base, self.pick(f"{s}().go(p, n);", f"{{ {s} s; s.go(p, n); }}", f"{{ {s} s; auto* q = &s; q->go(p, n); }}", f"{{ {s} s; }}")),
            (f"{base} struct D{s} : {s} {{ {hider} }};", f"{{ D{s} d; d.go(p, n); }}"),
            (f"{base} struct D{s} {{ {s} inner; __device__ void go{sign} {{ {self.pick('inner.go(p, n);', '')} }} }};", f"D{s}{{}}.go(p, n);"),
            (f"{base} struct O{s} {{ __device__ void go{sign} {{}} }}; template <class T> __device__ void on_{s}(T t, unsigned* p, int n) {{ t.go(p, n); }}", f"on_{s}({self.pick('', 'O')}{s}{{}}, p, n);"),
            (f"{base} template <class B> struct D{s} : B {{ __device__ void run{sign} {{ this->go(p, n); }} }};", f"D{s}<{s}>().run(p, n);"),
            (f"struct {s} {{ __device__ {s}() {{}} __device__ {s}{sign} {{ {code} }} }};", self.pick(f"{{ {s} s(p, n); }}", f"{{ {s} s{{p, n}}; }}", f"{{ {s} s; }}", f"{{ {s}* s = nullptr; }}")),
            (f"struct {s} {{ unsigned* p; int n; __device__ ~{s}() {{ {code} }} }};", f"{{ {s} s{{p, n}}; }}"),
            (f"struct {s} {{ __device__ void operator(){sign} const {{ {code} }} }};", self.pick(f"{{ {s} s; s(p, n); }}", f"{s}{{}}(p, n);", f"{{ {s} s; }}")),
            (f"struct {s} {{ unsigned* p; }}; __device__ inline void operator<<({s} s, int n) {{ unsigned* p = s.p; {code} }}", self.pick(f"{s}{{p}} << n;", "p[1] = n << 1;")),
            (f"struct B{s} {{ virtual __device__ void go{sign} {{}} }}; struct {s} : B{s} {{ __device__ void go{sign} override {{ {code} }} }};", f"{{ {self.pick('', 'B')}{s} s; B{s}& b = s; b.go(p, n); }}"),
            (f"struct {s} {{ bool on = {self.pick('true', 'false')}; __device__ void go{sign} {{ if (on) {{ {code} }} }} }};", f"{s}().go(p, n);"),
            (f"struct {s} {{ __device__ void go{sign} const {{ {code} }} __device__ void go{sign} {{}} }};", f"{{ {self.pick('const ', '')}{s} s{{}}; s.go(p, n); }}"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def namespace(self, code):
        a, b, f = self.name("a"), self.name("b"), self.name("f")
        one, other = (f"{self.device()}void {f}(unsigned* p, int n) {{ {body} }}" for body in (code, ""))
        both, which = f"namespace {a} {{ {one} }} namespace {b} {{ {other} }}", self.pick(a, b)
        declaration, use = self.pick(
            (both, f"{which}::{f}(p, n);"),
            (f"{both} using namespace {which};", f"{f}(p, n);"),
            (both, f"{{ using namespace {which}; {f}(p, n); }}"),
            (both, f"{{ using {which}::{f}; {f}(p, n); }}"),
            (f"{both} namespace c{f} = {which};", f"c{f}::{f}(p, n);"),
            (f"{both} namespace c{f} {{ using {which}::{f}; }}", f"c{f}::{f}(p, n);"),
            (f"{both} namespace c{f} {{ using namespace {which}; }}", f"c{f}::{f}(p, n);"),
            (f"{other} namespace {a} {{ {one} __device__ inline void g(unsigned* p, int n) {{ {self.pick('::', '')}{f}(p, n); }} }}", f"{a}::g(p, n);"),
            (f"namespace {a} {{ inline namespace v1 {{ {one} }} }}", f"{a}::{self.pick('v1::', '')}{f}(p, n);"),
            (f"namespace {{ {one} }}", f"{f}(p, n);"),
            (f"namespace {a} {{ struct T {{}}; __device__ inline void {f}(unsigned* p, int n, T) {{ {code} }} }}", f"{f}(p, n, {a}::T{{}});"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def closure(self, code):
        g = self.name("g")
        self.declare(f"template <class F> __device__ void with_{g}(F f) {{ {self.pick('f();', 'f();', '')} }}")
        return self.pick(
            f"[&] {{ {code} }}();",
            f"{{ auto {g} = [&]() {{ {code} }}; {self.pick(f'{g}();', '', f'if ({self.condition()}) {g}();')} }}",
            f"{{ auto {g} = [=](int w) mutable -> void {{ if (w) {{ {code} }} }}; {g}({self.number()}); }}",
            f"{{ auto {g} = [&](int n) {{ {code} }}; {g}({self.number()}); }}",
            f"{{ auto {g} = [&](auto w) {{ if constexpr (sizeof(w) == 4) {{ {code} }} }}; {g}({self.pick('1', '1.0')}); }}",
            f"with_{g}([&] {{ {code} }});",
        )

    def root(self, code):
        value, sign = f"(int)({self.constant()})", "(unsigned* p, int n)"
        generic = f"template <int N> __global__ void k{sign} {{ if constexpr (N > 1) {{ {code} }} }}\n"
        launch = f"k<{value}><<<1, 1>>>(nullptr, 1);"
        return self.pick(
            *[f"__global__ void k{sign} {{ {code} }}"] * 8,
            f'extern "C" __global__ void __launch_bounds__(64) k{sign} {{ {code} }}',
            f"static __global__ void k{sign} {{ {code} }}",
            f"{self.device()}void unused{sign} {{ {code} }}",
            generic,
            f"{generic}template __global__ void k<{value}>(unsigned*, int);",
            f"{generic}{self.pick('', 'static ', 'inline ')}void run() {{ {self.pick('', 'if (false) ')}{launch} }}",
            f"{generic}void* address() {{ return (void*)k<{value}>; }}",
            f"{generic}struct Host {{ void run() {{ {launch} }} }};",
            f"{generic}template <class T> void run() {{ {launch} }}\n{self.pick('', 'int main() { run<int>(); }')}",
            f"{generic}template <int M> struct Host {{ static void run() {{ k<M><<<1, 1>>>(nullptr, 1); }} }};\n{self.pick(f'template struct Host<{value}>;', 'Host<8> host;')}",
        )  # fmt: skip


def program(seed):
    """The source, and nvcc's flags for it."""
    dice = random.Random(seed)
    made, code = _Program(dice), dice.choice(_CORES)
    layers = [
        made.branch,
        made.variable,
        made.function,
        made.overload,
        made.template,
        made.member,
        made.namespace,
        made.closure,
    ]
    for _ in range(dice.choice([1, 1, 2, 2, 3])):
        code = dice.choice(layers)(code)
    root = made.root(code)
    return "\n".join([*filter(None, made.declarations), root, ""]), dice.choice(_FLAGS)


def read(text, flags):
    """Whether reading says that it builds; None if it is not certain."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "k.cu").write_text(text)
        variants = [(settings.of_flags(flags, scratch, ()), targets.available(TARGET))]
        found = unit.analyse(Reader(), f"{scratch}/k.cu", scratch, TARGET, variants)
    assert not found.problem, found.problem
    failing = [one for one in found.requirements if one.fails_on & releases.only(releases.named(RELEASE))]
    return False if any(not one.doubt for one in failing) else None if failing else True


def compiled(text, flags, nvcc):
    """Whether nvcc builds it; None if the program is ill-formed for some other reason."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "k.cu").write_text(text)
        command = [nvcc, "-cubin", "-w", targets.gencode(TARGET), *flags, "k.cu"]
        done = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    first_error = next((line for line in done.stderr.splitlines() if "error" in line), "")
    return True if done.returncode == 0 else False if _REJECTION.search(first_error) else None
