"""Finds, identifies and installs compilers."""
