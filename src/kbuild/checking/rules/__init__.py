"""Entries and requirements in, diagnostics out."""
