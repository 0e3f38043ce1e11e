"""Runs the steps of one nvcc command, and skips each step whose result is cached. It knows nothing of manifests."""
