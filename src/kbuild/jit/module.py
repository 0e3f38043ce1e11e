"""Loads an entry's cubins on one GPU."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from kbuild.cuda import signatures
from kbuild.errors import KbuildError
from kbuild.jit import driver
from kbuild.jit.kernel import Kernel
from kbuild.jit.lookup import Binary
from kbuild.jit.names import KernelIndex, is_marker
from kbuild.jit.parameters import Parameter


def index_of(binary: Binary, symbols: Sequence[Sequence[str]] | None = None) -> KernelIndex:
    """Indexes a binary's kernels by name. `symbols` has a list for each cubin, and defaults to the recorded symbols."""
    about = binary._about or [("", ())] * len(binary.cubins)
    if not symbols:
        symbols = [list(signatures.parse(text)) for text, _ in about]
    instances = [expressions for _, expressions in about]
    return KernelIndex(binary.name, zip(symbols, instances, strict=True))


def _types_or_unknown(types: Sequence[str] | None, count: int) -> Sequence[str | None]:
    """Returns `types` if it has `count` items, and otherwise None for each parameter."""
    return types if types and len(types) == count else [None] * count


def parameters_of(binary: Binary, index: KernelIndex, symbol: str, sizes: Sequence[int]) -> list[Parameter]:
    """Describes a kernel's parameters by their sizes, their recorded PTX types and their demangled C++ types."""
    ptx_types = signatures.parse("\n".join(text for text, _ in binary._about)).get(symbol)
    cpp_types = index.signature_by_symbol[symbol].parameters if symbol in index.signature_by_symbol else None
    count = len(sizes)
    return list(
        map(Parameter.from_types, sizes, _types_or_unknown(ptx_types, count), _types_or_unknown(cpp_types, count))
    )


class Module:
    """Holds an entry's kernels, which stay loaded on one GPU for the life of the process."""

    def __init__(
        self, binary: Binary, device: driver.Device, recompile: Callable[[Sequence[str]], Binary] | None = None
    ) -> None:
        """Loads the binary's cubins on the device.

        `recompile` compiles the entry with more kernels instantiated. That makes the compiler report the C++ parameter
        types of an `extern "C"` kernel, whose symbol lacks them.
        """
        self.binary = binary
        self._recompile = recompile
        self._context = driver.InContext(device.context, device.ordinal)
        self._module_by_symbol: dict[str, Any] = {}
        self._symbols: list[list[str]] = []  # a list for each cubin
        self._kernels: dict[str, Kernel] = {}
        self._typed_binaries: dict[tuple[str, ...], Binary | None] = {}
        self._lock = threading.Lock()
        with self._context:
            for cubin in binary.cubins:
                module = driver.call("cuModuleLoadData", cubin)
                count = driver.call("cuModuleGetFunctionCount", module)
                functions = driver.call("cuModuleEnumerateFunctions", count, module) if count else []
                symbols = [driver.call("cuFuncGetName", function).decode() for function in functions]
                self._symbols.append(symbols)
                self._module_by_symbol.update(dict.fromkeys(symbols, module))

    @property
    def names(self) -> list[str]:
        """Returns the kernels' symbols, sorted."""
        return sorted(symbol for symbol in self._module_by_symbol if not is_marker(symbol))

    @functools.cached_property
    def _index(self) -> KernelIndex:
        return index_of(self.binary, self._symbols)

    def _compile_with_types(self, symbols: tuple[str, ...]) -> Binary | None:
        """Returns a binary that records the C++ types of these kernels, or None if it cannot be compiled."""
        if symbols not in self._typed_binaries:
            self._typed_binaries[symbols] = None
            if self._recompile:
                with contextlib.suppress(KbuildError):
                    self._typed_binaries[symbols] = self._recompile(symbols)
        return self._typed_binaries[symbols]

    def _c_kernels_beside(self, symbol: str) -> tuple[str, ...]:
        """Returns the `extern "C"` kernels of the cubin that has this symbol, sorted."""
        cubin_symbols = next(symbols for symbols in self._symbols if symbol in symbols)
        kernels = [name for name in cubin_symbols if name in self._index.signature_by_symbol]
        return tuple(sorted(name for name in kernels if not name.startswith("_Z")))

    def _describe(self, symbol: str, sizes: Sequence[int]) -> list[Parameter]:
        """Finds the types of a kernel's parameters, and compiles again if the kernel's symbol lacks them."""
        if self._index.signature_by_symbol[symbol].parameters is None:
            c_kernels = self._c_kernels_beside(symbol)
            with self._lock:
                # One compile serves all the C kernels of the cubin, but fails if any of them is out of scope.
                typed_binary = self._compile_with_types(c_kernels) or self._compile_with_types((symbol,))
            if typed_binary:
                typed_index = index_of(typed_binary)
                if symbol in typed_index.signature_by_symbol:
                    return parameters_of(typed_binary, typed_index, symbol, sizes)
        return parameters_of(self.binary, self._index, symbol, sizes)

    def __getitem__(self, name: str) -> Kernel:
        """Returns a kernel by its name in the source, such as "gemm::tile<7>", or by its symbol."""
        if name not in self._kernels:
            symbol = self._index.symbol(name)
            if symbol not in self._kernels:
                with self._context:
                    function = driver.call("cuModuleGetFunction", self._module_by_symbol[symbol], symbol.encode())
                    kernel = Kernel(name, function, self._context, functools.partial(self._describe, symbol))
                # The shared-memory limit belongs to the function, so all its names share one Kernel.
                self._kernels.setdefault(symbol, kernel)
            self._kernels[name] = self._kernels[symbol]
        return self._kernels[name]
