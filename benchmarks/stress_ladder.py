"""Builds generated edits through the step cache and with nvcc. Status, diagnostics, PTX and output must be the same.

usage: stress_ladder.py [--launcher | --installed] EDITS SEED NVCC...

The edits are shared among the compilers. Where two runs of nvcc give different outputs, the rest is compared.
With --launcher they go through `kbuild-nvcc`, with depfiles, files of options, kills and damage to the cache.
That tries every rung of the cache, however small the source. --installed runs the installed program instead, which
tries a rung only where that is likely to save time.
"""

import collections
import functools
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import common  # noqa: F401  (it puts the tests' generators on the path)
from generated_edits import LaunchedUnit, Unit


def main(make_unit: Callable[..., Unit], edits: int, seed: int, nvccs: list[str]) -> None:
    total: collections.Counter[str] = collections.Counter()
    for index, nvcc in enumerate(nvccs):
        with tempfile.TemporaryDirectory() as folder:
            unit = make_unit(Path(folder), nvcc, random.Random(seed * len(nvccs) + index))
            unit.compare()
            for number in range(edits // len(nvccs)):
                name, outcome = unit.step()
                total[outcome] += 1
                print(f"{index}.{number} {name}: {outcome}", flush=True)
    print(f"{total.total()} edits, all as nvcc builds them: {dict(total.most_common())}")


if __name__ == "__main__":
    unit_by_option = {"--launcher": LaunchedUnit, "--installed": functools.partial(LaunchedUnit, is_eager=False)}
    edits, seed, *nvccs = (word for word in sys.argv[1:] if word not in unit_by_option)
    main(unit_by_option.get(sys.argv[1], Unit), int(edits), int(seed), nvccs)
