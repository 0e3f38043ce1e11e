"""Turns a selector such as `"build.json#entry"` into loaded kernels that Python can launch."""
