"""Reads a user's project: its manifests, configuration, sources, dependencies, lock file and changes."""
