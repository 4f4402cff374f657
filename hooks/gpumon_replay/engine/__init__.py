"""Rebuilds the recorded step from the bundle alone, and runs it."""
