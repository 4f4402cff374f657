"""Derives a verdict from the state of a run: the cause, its consequences and the warnings."""
