"""Generates small seeded programs around a statement that CUDA 12.8 rejects on sm_100a.

The statement may or may not end up in the device code, so only nvcc knows whether a program builds. A seed must keep
giving the same program, so the order of the random draws matters. Every argument of `pick` is evaluated, and so draws
its numbers, even if it is not the one picked.
"""

import random
import re
import subprocess
import tempfile
from pathlib import Path

from kbuild.checking.analysis import settings, unit
from kbuild.cuda import releases, targets
from kbuild.project.sources.reader import Reader

TARGET = "sm_100a"
RELEASE = "12.8"
_REJECTION = re.compile(
    "Illegal vector size|Vector type too large|Arguments mismatch for instruction 'max'|double4_32a"
)
_MAX3 = 'asm("max.f32 %0, %1, %2, %3;" : "=f"({}) : "f"((float)n), "f"(1.f), "f"((float)p[9]));'
_RESTRICTED_STATEMENTS = [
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
_RUN_TIME_CONDITIONS = [
    "n", "n > 4", "n < 0", "n == 3", "n & 1", "n % 4 == 5", "n - n", "n * 0", "n > 2 && n < 2", "n > 2 && n < 9", "(unsigned)n < 0",
    "threadIdx.x == 0", "threadIdx.x / 32 == 3", "threadIdx.x > 2000", "blockIdx.x < n", "p[4] > 1", "p[4] != p[4]", "p", "!n",
    "(n | 1) == 0", "(n & 3) > 3", "n + 1 < n", "(unsigned char)n > 300", "min(n, 3) > 5", "(n >> 31) > 0", "n * 2 == 7",
]  # fmt: skip


class _Generator:
    """Builds a program from the inside out.

    Each method that takes `code` is a layer: it wraps that statement, which may use `p` and `n`, and returns a new one.
    Whatever the new statement needs at file scope goes into `declarations`.
    """

    def __init__(self, rng):
        self.rng = rng
        self.declarations = ["#include <type_traits>"]
        self.count = 0

    def new_name(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def pick(self, *choices):
        return self.rng.choice(choices)

    def declare(self, text):
        self.declarations.append(text)

    def number(self):
        return self.pick(0, 1, 2, 4, 8, 8)

    def device_qualifiers(self):
        return "__device__ " + self.pick("", "inline ", "inline ", "__forceinline__ ", "__noinline__ ")

    def constant(self):
        """Returns a constant expression, and declares what it needs."""
        name = self.new_name("K")
        value = self.number()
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
        """Returns a condition on the operand."""
        return self.pick(
            f"{operand}",
            f"{operand} == {self.number()}",
            f"{operand} > {self.number()}",
            f"!({operand})",
            f"{operand} != 8",
        )

    def condition(self):
        """Returns a condition that is constant, known only at run time, or a combination of two conditions."""
        simple = self.pick(
            self.test(self.constant()), self.pick(*_RUN_TIME_CONDITIONS), self.pick(*_RUN_TIME_CONDITIONS[:4])
        )
        return self.pick(simple, simple, f"({simple}) {self.pick('&&', '||')} ({self.pick(*_RUN_TIME_CONDITIONS)})")

    def branch(self, code):
        """Puts the code in a branch, in a loop, or after a jump."""
        condition = self.condition()
        i = self.new_name("i")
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
        """Guards the code with a local variable, which may be changed before it is tested."""
        v = self.new_name("v")
        value = self.pick(self.constant(), "n", "0", "0")
        new_value = self.pick("0", "1", "n")
        self.declare(f"__device__ inline void set_{v}(int& x) {{ x = {new_value}; }}")
        change = self.pick(
            "", "", f"{v} = {new_value};", f"{v} += {new_value};", f"{v}++;", f"{v} *= 0;", f"set_{v}({v});", f"int& r{v} = {v}; r{v} = {new_value};",
            f"int* q{v} = &{v}; *q{v} = {new_value};", f"if ({self.condition()}) {v} = {new_value};", f"{{ int {v} = 8; p[1] = {v}; }}",
            f"if ({self.condition()}) {v} = 0; else {v} = {new_value};", f"[&] {{ {v} = {new_value}; }}();", f"for (int j = 0; j < 2; ++j) {v} += j;",
            f'asm volatile("mov.u32 %0, %%laneid;" : "=r"({v}));', f"p[4] = {new_value}; {v} = p[4];",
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
        """Puts the code in a function, which may or may not be called."""
        f = self.new_name("f")
        qualifiers = self.device_qualifiers()
        value = self.pick(self.constant(), "n")
        plain = f"{qualifiers}void {f}(unsigned* p, int n) {{ {code} }}"
        declaration, use = self.pick(
            (plain, f"{f}(p, n);"),
            (plain, f"{f}(p, {value});"),
            (plain, "p[1] = 1;"),
            (plain, f"{self.condition()} ? {f}(p, n) : (void)0;"),
            (plain, f"(void)sizeof(decltype({f}(p, n))*);"),
            (plain, f"{{ auto g = {f}; {self.pick('g(p, n);', '')} }}"),
            (f"{plain}\n#define CALL_{f}(a, b) a##b(p, n)", f"CALL_{f}(f, {f[1:]});"),
            (f"{qualifiers}bool {f}(unsigned* p, int n) {{ [&] {{ {code} }}(); return true; }}", f"p[1] = ({self.condition()}) {self.pick('&&', '||')} {f}(p, n);"),
            (f"{qualifiers}void {f}(unsigned* p, int n, int w = {self.number()}) {{ if ({self.test('w')}) {{ {code} }} }}", f"{f}(p, n{self.pick('', f', {value}')});"),
            (f"{qualifiers}void {f}(unsigned*, int, int = 8);\n{qualifiers}void {f}(unsigned* p, int n, int w) {{ if (w == 8) {{ {code} }} }}", f"{f}(p, n{self.pick('', ', 1')});"),
            (f"{plain}\ntemplate <void (*F)(unsigned*, int)> __device__ void by_{f}(unsigned* p, int n) {{ F(p, n); }}", f"by_{f}<{f}>(p, n);"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def overload(self, code):
        """Puts the code in one of two overloads, and calls one of them."""
        f = self.new_name("f")
        qualifiers = self.device_qualifiers()
        bodies = [code, "p[1] = 1;"]
        self.rng.shuffle(bodies)
        first, second = self.rng.sample(_TYPES, 2)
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
            prefix = "template <class T> " if "T" in kind else ""
            self.declare(f"{prefix}{qualifiers}void {f}(unsigned* p, int n, {kind}) {{ {body} }}")
        return f"{f}(p, n, {argument});"

    def template(self, code):
        """Puts the code in a template or in a specialisation, and instantiates the template."""
        f = self.new_name("f")
        qualifiers = self.device_qualifiers()
        value = f"(int)({self.constant()})"
        types = ("int", "float", "const int", "int*", "const int*", "double")
        kind = self.pick(*types)
        tested_kind = self.pick(*types)
        keyword = self.pick("if constexpr", "if")
        params = "(unsigned* p, int n)"
        declaration, use = self.pick(
            (f"template <int N> {qualifiers}void {f}{params} {{ {keyword} ({self.test('N')}) {{ {code} }} }}", f"{f}<{value}>(p, n);"),
            (f"template <int N = 8, bool B = (N > 2)> {qualifiers}void {f}{params} {{ {keyword} (B) {{ {code} }} }}", f"{f}{self.pick('', '<>', f'<{value}>', '<8, false>')}(p, n);"),
            (f"template <class T> {qualifiers}void {f}{params} {{ {keyword} (std::is_same<T, {tested_kind}>::value) {{ {code} }} }}", f"{f}<{kind}>(p, n);"),
            (f"template <class T> {qualifiers}void {f}(unsigned* p, int n, T) {{ {keyword} (sizeof(T) == 4) {{ {code} }} }}", f"{f}(p, n, {self.pick(*_ARGUMENTS)});"),
            (f"template <int N> {qualifiers}void {f}{params} {{}}\ntemplate <> {qualifiers}void {f}<8>{params} {{ {code} }}", f"{f}<{value}>(p, n);"),
            (f"template <class T> {qualifiers}void {f}(unsigned* p, int n, T) {{ {code} }}\ntemplate <> {qualifiers}void {f}(unsigned* p, int n, float) {{}}", f"{f}(p, n, {self.pick(*_ARGUMENTS)});"),
            (f"template <class T> struct {f} {{ static __device__ void go{params} {{}} }};\ntemplate <> struct {f}<{tested_kind}> {{ static __device__ void go{params} {{ {code} }} }};", f"{f}<{kind}>::go(p, n);"),
            (f"template <class T> struct {f} {{ static __device__ void go{params} {{ {code} }} }};\ntemplate <class T> struct {f}<T*> {{ static __device__ void go{params} {{}} }};", f"{f}<{kind}>::go(p, n);"),
            (f"template <int N, class T = int> struct {f} {{ __device__ void go{params}; }};\ntemplate <int N, class T> __device__ void {f}<N, T>::go{params} {{ {keyword} (N == 8) {{ {code} }} }}", f"{{ using U = {f}<{value}>; U u; u.go(p, n); }}"),
            (f"template <int N> __device__ std::enable_if_t<(N > 2)> {f}{params} {{ {code} }}\ntemplate <int N> __device__ std::enable_if_t<(N <= 2)> {f}{params} {{}}", f"{f}<{value}>(p, n);"),
            (f"template <int N> {qualifiers}void {f}{params} {{ if constexpr (N == 3) {{ {code} }} else if constexpr (N > 0) {f}<N - 1>(p, n); }}", f"{f}<{self.number()}>(p, n);"),
            (f"template <class... T> {qualifiers}void {f}(unsigned* p, int n, T...) {{ if constexpr (sizeof...(T) == 1) {{ {code} }} }}", f"{f}(p, n{self.pick('', ', 1', ', 1, 2')});"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def member(self, code):
        """Puts the code in a method, a constructor, a destructor or an operator of a struct."""
        s = self.new_name("S")
        params = "(unsigned* p, int n)"
        base = f"struct {s} {{ __device__ void go{params} {{ {code} }} }};"
        hider = self.pick("", f"__device__ void go{params} {{}}", f"using {s}::go; __device__ void go() {{}}")
        declaration, use = self.pick(
            (base, self.pick(f"{s}().go(p, n);", f"{{ {s} s; s.go(p, n); }}", f"{{ {s} s; auto* q = &s; q->go(p, n); }}", f"{{ {s} s; }}")),
            (f"{base} struct D{s} : {s} {{ {hider} }};", f"{{ D{s} d; d.go(p, n); }}"),
            (f"{base} struct D{s} {{ {s} inner; __device__ void go{params} {{ {self.pick('inner.go(p, n);', '')} }} }};", f"D{s}{{}}.go(p, n);"),
            (f"{base} struct O{s} {{ __device__ void go{params} {{}} }}; template <class T> __device__ void on_{s}(T t, unsigned* p, int n) {{ t.go(p, n); }}", f"on_{s}({self.pick('', 'O')}{s}{{}}, p, n);"),
            (f"{base} template <class B> struct D{s} : B {{ __device__ void run{params} {{ this->go(p, n); }} }};", f"D{s}<{s}>().run(p, n);"),
            (f"struct {s} {{ __device__ {s}() {{}} __device__ {s}{params} {{ {code} }} }};", self.pick(f"{{ {s} s(p, n); }}", f"{{ {s} s{{p, n}}; }}", f"{{ {s} s; }}", f"{{ {s}* s = nullptr; }}")),
            (f"struct {s} {{ unsigned* p; int n; __device__ ~{s}() {{ {code} }} }};", f"{{ {s} s{{p, n}}; }}"),
            (f"struct {s} {{ __device__ void operator(){params} const {{ {code} }} }};", self.pick(f"{{ {s} s; s(p, n); }}", f"{s}{{}}(p, n);", f"{{ {s} s; }}")),
            (f"struct {s} {{ unsigned* p; }}; __device__ inline void operator<<({s} s, int n) {{ unsigned* p = s.p; {code} }}", self.pick(f"{s}{{p}} << n;", "p[1] = n << 1;")),
            (f"struct B{s} {{ virtual __device__ void go{params} {{}} }}; struct {s} : B{s} {{ __device__ void go{params} override {{ {code} }} }};", f"{{ {self.pick('', 'B')}{s} s; B{s}& b = s; b.go(p, n); }}"),
            (f"struct {s} {{ bool on = {self.pick('true', 'false')}; __device__ void go{params} {{ if (on) {{ {code} }} }} }};", f"{s}().go(p, n);"),
            (f"struct {s} {{ __device__ void go{params} const {{ {code} }} __device__ void go{params} {{}} }};", f"{{ {self.pick('const ', '')}{s} s{{}}; s.go(p, n); }}"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def namespace(self, code):
        """Puts the code in a function in a namespace, usually beside an empty function of the same name."""
        a = self.new_name("a")
        b = self.new_name("b")
        f = self.new_name("f")
        real_function = f"{self.device_qualifiers()}void {f}(unsigned* p, int n) {{ {code} }}"
        empty_function = f"{self.device_qualifiers()}void {f}(unsigned* p, int n) {{  }}"
        both_namespaces = f"namespace {a} {{ {real_function} }} namespace {b} {{ {empty_function} }}"
        used_namespace = self.pick(a, b)
        declaration, use = self.pick(
            (both_namespaces, f"{used_namespace}::{f}(p, n);"),
            (f"{both_namespaces} using namespace {used_namespace};", f"{f}(p, n);"),
            (both_namespaces, f"{{ using namespace {used_namespace}; {f}(p, n); }}"),
            (both_namespaces, f"{{ using {used_namespace}::{f}; {f}(p, n); }}"),
            (f"{both_namespaces} namespace c{f} = {used_namespace};", f"c{f}::{f}(p, n);"),
            (f"{both_namespaces} namespace c{f} {{ using {used_namespace}::{f}; }}", f"c{f}::{f}(p, n);"),
            (f"{both_namespaces} namespace c{f} {{ using namespace {used_namespace}; }}", f"c{f}::{f}(p, n);"),
            (f"{empty_function} namespace {a} {{ {real_function} __device__ inline void g(unsigned* p, int n) {{ {self.pick('::', '')}{f}(p, n); }} }}", f"{a}::g(p, n);"),
            (f"namespace {a} {{ inline namespace v1 {{ {real_function} }} }}", f"{a}::{self.pick('v1::', '')}{f}(p, n);"),
            (f"namespace {{ {real_function} }}", f"{f}(p, n);"),
            (f"namespace {a} {{ struct T {{}}; __device__ inline void {f}(unsigned* p, int n, T) {{ {code} }} }}", f"{f}(p, n, {a}::T{{}});"),
        )  # fmt: skip
        self.declare(declaration)
        return use

    def closure(self, code):
        """Puts the code in a lambda, which may or may not be called."""
        g = self.new_name("g")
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
        """Returns the outermost definition: a kernel, a kernel template, or a device function that nothing calls."""
        value = f"(int)({self.constant()})"
        params = "(unsigned* p, int n)"
        generic = f"template <int N> __global__ void k{params} {{ if constexpr (N > 1) {{ {code} }} }}\n"
        launch = f"k<{value}><<<1, 1>>>(nullptr, 1);"
        return self.pick(
            *[f"__global__ void k{params} {{ {code} }}"] * 8,
            f'extern "C" __global__ void __launch_bounds__(64) k{params} {{ {code} }}',
            f"static __global__ void k{params} {{ {code} }}",
            f"{self.device_qualifiers()}void unused{params} {{ {code} }}",
            generic,
            f"{generic}template __global__ void k<{value}>(unsigned*, int);",
            f"{generic}{self.pick('', 'static ', 'inline ')}void run() {{ {self.pick('', 'if (false) ')}{launch} }}",
            f"{generic}void* address() {{ return (void*)k<{value}>; }}",
            f"{generic}struct Host {{ void run() {{ {launch} }} }};",
            f"{generic}template <class T> void run() {{ {launch} }}\n{self.pick('', 'int main() { run<int>(); }')}",
            f"{generic}template <int M> struct Host {{ static void run() {{ k<M><<<1, 1>>>(nullptr, 1); }} }};\n{self.pick(f'template struct Host<{value}>;', 'Host<8> host;')}",
        )  # fmt: skip


def program(seed):
    """Returns the source for a seed, and nvcc's flags for it."""
    rng = random.Random(seed)
    generator = _Generator(rng)
    code = rng.choice(_RESTRICTED_STATEMENTS)
    layers = [
        generator.branch,
        generator.variable,
        generator.function,
        generator.overload,
        generator.template,
        generator.member,
        generator.namespace,
        generator.closure,
    ]
    for _ in range(rng.choice([1, 1, 2, 2, 3])):
        wrap = rng.choice(layers)
        code = wrap(code)
    root = generator.root(code)
    return "\n".join([*filter(None, generator.declarations), root, ""]), rng.choice(_FLAGS)


def read(text, flags):
    """Returns whether kbuild's static analysis says that the program builds, or None if it is not certain."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "k.cu").write_text(text)
        variants = [(settings.from_flags(flags, scratch, ()), targets.available(TARGET))]
        findings = unit.analyse(Reader(), f"{scratch}/k.cu", scratch, TARGET, variants)
    assert not findings.problem, findings.problem
    release_set = releases.only(releases.named(RELEASE))
    violations = [requirement for requirement in findings.requirements if requirement.fails_on & release_set]
    if not violations:
        return True
    if all(violation.doubt for violation in violations):
        return None
    return False


def compiled(text, flags, nvcc):
    """Returns whether nvcc builds the program, or None if it fails for a reason other than the restricted statement."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "k.cu").write_text(text)
        command = [nvcc, "-cubin", "-w", targets.gencode(TARGET), *flags, "k.cu"]
        process = subprocess.run(command, cwd=scratch, capture_output=True, text=True)
    if process.returncode == 0:
        return True
    first_error = next((line for line in process.stderr.splitlines() if "error" in line), "")
    return False if _REJECTION.search(first_error) else None
