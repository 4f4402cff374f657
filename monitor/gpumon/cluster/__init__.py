"""Combines several nodes into one run. Each node has its own monitor, and they communicate only through files."""
