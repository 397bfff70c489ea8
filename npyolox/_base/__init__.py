"""Helpers for all other folders: argument checks, optional imports, the CPU count and file I/O."""
