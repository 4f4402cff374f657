"""The formats that the hooks, the monitor and replay share. Standard library only."""
