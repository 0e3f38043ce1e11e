"""Defines the rules, which turn entries and their requirements into diagnostics."""
