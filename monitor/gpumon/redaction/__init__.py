"""Finds and masks secrets in text, source code and pickles."""
