"""Runs a project's build, and notes what it asks of its compilers."""
