"""The state of a run, built from its events."""
