"""The store of compiler outputs."""
