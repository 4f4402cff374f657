"""Checks each op of the replayed step, traces an invalid value to the op that produced it, and explains why."""
