"""Preprocesses a source: follows its directives, expands its macros, and knows the predefined ones."""
