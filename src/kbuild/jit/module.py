"""An entry's cubins, loaded on one GPU."""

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
from kbuild.jit.names import Index, is_marker
from kbuild.jit.parameters import Parameter


def index_of(binary: Binary, symbols: Sequence[Sequence[str]] | None = None) -> Index:
    """`symbols` are those of each cubin. By default, they are the ones that were recorded with it."""
    about = binary._about or [("", ())] * len(binary.cubins)
    listed = symbols or [list(signatures.parse(text)) for text, _ in about]
    return Index(binary.name, zip(listed, (instances for _, instances in about), strict=True))


def parameters_of(binary: Binary, index: Index, symbol: str, sizes: Sequence[int]) -> list[Parameter]:
    recorded = signatures.parse("\n".join(text for text, _ in binary._about)).get(symbol)
    spelled = index.readable[symbol].parameters if symbol in index.readable else None
    ptx, cpp = (
        listed if listed and len(listed) == len(sizes) else [None] * len(sizes) for listed in (recorded, spelled)
    )
    return list(map(Parameter.of, sizes, ptx, cpp))


class Module:
    """An entry's kernels, loaded on one GPU for the life of the process."""

    def __init__(
        self, binary: Binary, on: driver.Device, again: Callable[[Sequence[str]], Binary] | None = None
    ) -> None:
        """`again` compiles the entry with more instances, which is how a compiler tells the C++ types of a C kernel."""
        self.binary = binary
        self._again = again
        self._context = driver.InContext(on.context, on.ordinal)
        self._homes: dict[str, Any] = {}
        self._symbols: list[list[str]] = []
        self._kernels: dict[str, Kernel] = {}
        self._with_types: dict[tuple[str, ...], Binary | None] = {}
        self._guard = threading.Lock()
        with self._context:
            for cubin in binary.cubins:
                module = driver.call("cuModuleLoadData", cubin)
                count = driver.call("cuModuleGetFunctionCount", module)
                functions = driver.call("cuModuleEnumerateFunctions", count, module) if count else []
                self._symbols.append([driver.call("cuFuncGetName", function).decode() for function in functions])
                self._homes.update(dict.fromkeys(self._symbols[-1], module))

    @property
    def names(self) -> list[str]:
        """The kernels' symbols."""
        return sorted(symbol for symbol in self._homes if not is_marker(symbol))

    @functools.cached_property
    def _index(self) -> Index:
        return index_of(self.binary, self._symbols)

    def _compiled_again(self, symbols: tuple[str, ...]) -> Binary | None:
        if symbols not in self._with_types:
            self._with_types[symbols] = None
            with contextlib.suppress(KbuildError):
                self._with_types[symbols] = self._again(symbols) if self._again else None
        return self._with_types[symbols]

    def _describe(self, symbol: str, sizes: Sequence[int]) -> list[Parameter]:
        """Finds a kernel's types. One compile serves all the C kernels of its cubin, unless one is out of scope."""
        if self._index.readable[symbol].parameters is None:
            neighbours = next(listed for listed in self._symbols if symbol in listed)
            untyped = sorted(one for one in neighbours if one in self._index.readable and not one.startswith("_Z"))
            with self._guard:
                other = self._compiled_again(tuple(untyped)) or self._compiled_again((symbol,))
            if other and symbol in (index := index_of(other)).readable:
                return parameters_of(other, index, symbol, sizes)
        return parameters_of(self.binary, self._index, symbol, sizes)

    def __getitem__(self, name: str) -> Kernel:
        """By its name in the source, as in "gemm::tile<7>", or by its symbol."""
        if name not in self._kernels:
            symbol = self._index.symbol(name)
            if symbol not in self._kernels:
                with self._context:
                    function = driver.call("cuModuleGetFunction", self._homes[symbol], symbol.encode())
                    kernel = Kernel(name, function, self._context, functools.partial(self._describe, symbol))
                # One function has one limit of shared memory, so it has one Kernel under all its names.
                self._kernels.setdefault(symbol, kernel)
            self._kernels[name] = self._kernels[symbol]
        return self._kernels[name]
