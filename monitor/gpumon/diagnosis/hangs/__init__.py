"""Decides whether a job without progress is hung, and finds the thread that blocks it."""
