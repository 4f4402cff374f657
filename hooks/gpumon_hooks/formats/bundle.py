"""The members of a bundle. docs/bundle-format.md describes them."""

from __future__ import annotations

FORMAT = 1

MANIFEST = "manifest.json"
VERDICT = "verdict.json"
EVENTS = "events.json"
STACKS = "stacks.json"
OUTPUT = "output.txt"
ENVIRONMENT = "environment.json"
CUDA = "cuda.json"
SOURCES = "sources.json"
TAPE = "tape.json"
MEMORY_SNAPSHOT = "memory_snapshot.pickle"
# The directory of each rank's inputs.
RANKS = "ranks/"

# The files that `replay --export` writes.
EXPORTED_SCRIPT, EXPORTED_TENSORS = "reproduce.py", "tensors.pt"

# The values of `kind` in the tape's `fault`.
NONFINITE, EXCEPTION, SIGNAL = "nonfinite", "exception", "signal"

# The outcomes of a replay, with the exit status of each.
REPRODUCED, CLEAN, DIVERGED, UNAVAILABLE = "reproduced", "clean", "diverged", "unavailable"
EXIT_STATUS = {REPRODUCED: 0, CLEAN: 1, DIVERGED: 3, UNAVAILABLE: 4}


def get_tensors_member(role: str) -> str:
    return f"tensors/{role}.safetensors"


def get_pickle_member(pickle_id: int) -> str:
    return f"objects/{pickle_id}.pickle"


def get_rank_member(rank: int) -> str:
    return f"{RANKS}{rank}/input.safetensors"
