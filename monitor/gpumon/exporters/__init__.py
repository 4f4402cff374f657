"""Exports a run to other tools: Prometheus metrics, an event log, and a command that runs on failure."""
