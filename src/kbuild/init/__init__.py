"""Helps a project start: entries from loose sources or from a build, and a CI matrix for them."""
