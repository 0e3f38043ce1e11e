"""Implements `--emit so`: builds shared libraries, and manages the folder that holds them."""
