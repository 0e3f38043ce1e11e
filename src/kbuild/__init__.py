"""Check which CUDA releases your kernels build on, prove it, and compile them."""

__version__ = "0.1.0"
__all__ = ["__version__"]
