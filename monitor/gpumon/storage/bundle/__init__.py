"""Reads, validates and signs bundles."""
