"""Reads a bundle's tape, tensors and pickles."""
