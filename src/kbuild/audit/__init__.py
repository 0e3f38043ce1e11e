"""Reads built binaries: where they run, and what changed. Nothing in them is ever run or loaded."""
