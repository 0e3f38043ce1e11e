"""Reads each manifest format into entries, and edits manifests without disturbing their other bytes."""
