"""Reads and writes `kbuild.lock`, which records the compilers' verdicts. Reading it needs no toolkit.

A proof is the result of really compiling an entry on some releases. It is fresh while the fingerprint of the entry's
inputs equals the recorded one, and stale otherwise.
"""
