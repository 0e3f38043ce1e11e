"""Formats in, entries out; selecting; edits that keep every other byte."""
