"""Finds the headers of Python and of pybind11."""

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
    """Finds Python's headers.

    The result has no version. A hook and CI seldom run the same Python, so every proof would be stale in one of them.
    """
    for prefix in (sys.base_prefix, *packages.prefixes()):
        pattern = os.path.join(glob.escape(prefix), "include", f"python3.{sys.version_info.minor}*", "Python.h")
        if headers := glob.glob(pattern):
            return PYTHON._replace(include_dirs=(os.path.dirname(headers[0]),))
    return PYTHON


def pybind11() -> Dependency:
    """Finds pybind11's headers, and adds Python's."""
    package = packages.find("pybind11", "pybind11/include/pybind11/pybind11.h")
    if package is None:
        return PYBIND11
    site, version = package
    include_dirs = (os.path.join(site, "pybind11", "include"), *python().include_dirs)
    return PYBIND11._replace(include_dirs=include_dirs, version=version)
