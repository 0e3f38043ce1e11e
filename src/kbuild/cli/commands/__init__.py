"""Holds one module for each command. None imports another."""
