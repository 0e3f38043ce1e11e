"""Runs the analysis over units, on all cores, and keeps its findings."""
