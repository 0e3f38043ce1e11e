"""Tracks what a result depends on: its key before the compile, and its evidence afterwards."""
