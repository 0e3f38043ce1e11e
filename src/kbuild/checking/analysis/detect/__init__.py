"""Finds the places that may rule out releases: asm, toolkit names, asserts and guards."""
