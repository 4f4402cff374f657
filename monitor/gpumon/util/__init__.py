"""Helpers that do not depend on runs: units, atomic file writes and terminal-safe text."""
