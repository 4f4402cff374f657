"""Hooks for any Python process, with or without torch: lifecycle events, exceptions and the channel to the monitor."""
