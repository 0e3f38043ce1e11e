"""Turns manifest entries into jobs for a CUDA release."""
