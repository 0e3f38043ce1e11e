"""All that kbuild knows of other projects: the libraries that kernels depend on, and the cake loader."""
