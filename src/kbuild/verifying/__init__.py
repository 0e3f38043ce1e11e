"""Implements `verify`, which tests each entry's declared range with the real compilers.

A trial is one attempt to build one entry with one CUDA release. A case holds an entry's trials, together with the
results of the static analysis that `check` runs.
"""
