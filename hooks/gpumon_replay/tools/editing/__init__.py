"""Replays a step against edited source, without ever running the script itself."""
