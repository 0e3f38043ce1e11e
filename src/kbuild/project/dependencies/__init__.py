"""Holds all that kbuild knows about other projects: the libraries that kernels depend on, and the cake loader."""
