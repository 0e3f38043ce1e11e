"""From `"build.json#entry"` to kernels that launch."""
