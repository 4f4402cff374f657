"""Rules for CUDA errors: kernel assertions, illegal accesses, memory, forks, the installation and the hardware."""
