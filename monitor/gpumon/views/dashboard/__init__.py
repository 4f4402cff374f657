"""The Textual dashboard. It reads a run from disk, so closing it cannot affect the job."""
