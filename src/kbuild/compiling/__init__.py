"""Compiles manifest entries: plans their jobs, computes cache keys, looks results up, and runs the compilers.

These terms are used throughout the package:

- A *job* is one run of one compiler on one source.
- A *key* is a digest of everything that is known about a job before it runs.
- *Evidence* is what is known only afterwards: the files that the compiler read, and the paths where it looked and found
  nothing. A cached result is used only while its evidence still matches the disk. See `kbuild.cache.evidence`.
- A *gap* is a reason why a job's inputs cannot all be tracked, such as `__TIME__`. It makes the job uncacheable.
- A *rung* is the stage at which a compile matched an earlier one, and so could stop. See `kbuild.nvcc.rungs`.
"""
