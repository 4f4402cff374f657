"""Data sources for the views: a run directory, a bundle, or the local machine."""
