"""Exports the report as an HTML or Markdown file."""
