"""Python's own headers, and pybind11's."""

from __future__ import annotations

import glob
import os
import sys

from kbuild.project.dependencies import packages
from kbuild.project.dependencies.dependency import Dependency

PYTHON = Dependency("python", True, ("Python.h", "structmember.h", "frameobject.h", "datetime.h"), ("Py", "PY_"))
PYBIND11 = Dependency(
    "pybind11",
    True,
    ("pybind11/", *PYTHON.headers),
    ("PYBIND11_", *PYTHON.macros),
    "pip install pybind11",
    models=("PYBIND11_MODULE(name, module, ...) void pybind11_init_##name(pybind11::module_& module)",),
)


def python() -> Dependency:
    """It has no version: a hook and CI seldom run the same Python, and every proof would be stale in one of them."""
    for prefix in (sys.base_prefix, *packages.prefixes()):
        for header in glob.glob(
            os.path.join(glob.escape(prefix), "include", f"python3.{sys.version_info.minor}*", "Python.h")
        ):
            return PYTHON._replace(include_dirs=(os.path.dirname(header),))
    return PYTHON


def pybind11() -> Dependency:
    found = packages.find("pybind11", "pybind11/include/pybind11/pybind11.h")
    if found is None:
        return PYBIND11
    return PYBIND11._replace(
        include_dirs=(os.path.join(found[0], "pybind11", "include"), *python().include_dirs), version=found[1]
    )
