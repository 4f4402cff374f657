"""The version of gpumon, as in pyproject.toml."""

__version__ = "0.2.0"
