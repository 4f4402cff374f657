"""Installs the hooks in a job that is already running."""
