"""Records each step in the mmap logs, so that it can be replayed."""
