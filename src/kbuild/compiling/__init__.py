"""Entries in, compiled results out: plan, key, look up, run."""
