"""Implements `check`: runs the analysis and the rules over a selection, in parallel and through a cache of results."""
