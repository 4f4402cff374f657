"""Reads the machine and other processes: NVML, psutil, stacks, core files and crash dumps."""
