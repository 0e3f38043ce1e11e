"""Runs the steps of one nvcc command, and spares those whose result is stored. It knows nothing of manifests."""
