"""User-facing output: the verdict as text, the dashboard and the exported reports."""
