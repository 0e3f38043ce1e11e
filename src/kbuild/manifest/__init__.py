"""Formats in, entries out; selecting; byte-preserving edits."""
