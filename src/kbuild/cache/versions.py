"""Versions the stored formats, so that one kbuild does not misread what another stored.

Raise a version when the layout or the meaning of its format changes.
"""

from kbuild.version import VERSION

# Users keep results in archives and shared caches, so a change here needs a migration.
RESULTS = "kbuild-cache/1"
PROOFS = "proof/2"
# Steps and notes only save work, so a change simply makes them misses.
STEPS = 3
NOTES = f"{VERSION} 3"
