"""Starts the job with the hooks installed, forwards signals to it, and copies its output."""
