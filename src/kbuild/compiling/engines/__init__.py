"""Runs a job: with nvcc, ptxas, NVRTC or the host compiler, here or on Dask."""
