"""The job that `gpumon demo` runs. It is a script for the job's Python, which the monitor never imports."""
