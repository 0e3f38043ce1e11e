"""Gives every layer its access to the machine: files, processes, locks, folders and limits."""
