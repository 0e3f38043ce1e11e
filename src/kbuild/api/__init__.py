"""Defines the functions that `kbuild` exports. Their results have the fields of the commands' JSON."""
