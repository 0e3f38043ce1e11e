"""Keeps what another kbuild stored from being misread. Raise a version when its layout or meaning changes."""

from kbuild.version import VERSION

# Results, which users keep in archives and shared caches. A change here needs a migration.
RESULTS = "kbuild-cache/1"
PROOFS = "proof/2"
# Steps and notes only save work, so a change simply makes them misses.
STEPS = 2
NOTES = f"{VERSION} 2"
