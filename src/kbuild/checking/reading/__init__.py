"""Runs the static analysis on all cores, and caches its findings.

"Reading" is the project's word for this analysis, as opposed to "proof", which runs a real compiler.
"""
