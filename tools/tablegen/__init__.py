"""Generates the tables in `kbuild/cuda/data` by asking the real compilers. Run `python -m tablegen`."""
