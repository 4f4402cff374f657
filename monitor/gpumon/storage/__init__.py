"""Runs on disk: run directories, the journal, the hooks' mmap logs and bundles."""
