"""Writes and updates a project's manifest, from loose sources or from the commands of its build."""
