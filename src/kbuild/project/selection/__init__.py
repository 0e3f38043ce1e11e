"""Turns a command's arguments into the entries to work on. Every command selects through this package."""
