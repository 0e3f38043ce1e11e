"""Reads source files, and finds the files that each may include."""
