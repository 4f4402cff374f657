"""Saves a run's evidence as a bundle, and recovers runs whose monitor was killed."""
