"""Reads a source and finds what it requires of the CUDA release. Nothing here runs a compiler or prints."""
