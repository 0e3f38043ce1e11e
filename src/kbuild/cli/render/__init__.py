"""Turns results into text, with one module for each format."""
