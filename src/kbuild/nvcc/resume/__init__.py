"""Spares the compilers from parsing the same headers again for each source. Nothing here changes an output.

`paused` keeps cudafe++ and cicc stopped at the end of a prefix of their text, and `precompiled` gives the host compiler
a precompiled header. `prefixes` finds the prefixes, and `shelf` holds and evicts what is kept. If anything is amiss,
they raise `Surprise`, and the step runs plainly. A reader who is not after speed can skip this package.
"""
