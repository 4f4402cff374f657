"""Runs `gpumon_replay` on a bundle in a child process, and merges its findings into the verdict."""
