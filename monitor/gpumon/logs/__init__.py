"""Parses the logs of a job that ran without gpumon, and converts them to the events of a run."""
