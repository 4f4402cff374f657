"""Copies tensors to the host without synchronizing, and reads the state of the GPU."""
