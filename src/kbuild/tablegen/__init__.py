"""Asks the real compilers and writes `kbuild/cuda/data`. Run `python -m kbuild.tablegen`."""
