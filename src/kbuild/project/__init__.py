"""What a user's project holds: manifests, configuration, sources, dependencies, the lock, and its changes."""
