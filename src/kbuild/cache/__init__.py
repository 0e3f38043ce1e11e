"""Stores compiled results by key: on disk, in a shared store, and in archives."""
