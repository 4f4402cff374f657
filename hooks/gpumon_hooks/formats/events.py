"""The constants and the encoding that the hooks need to send events. `gpumon.state.events` defines the schema.

The hooks send each event as one marshalled packet. The monitor stores it as JSON, so non-finite numbers are text.
"""

from __future__ import annotations

import marshal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Final

MAX_BYTES = 128 * 1024

# The `role` column of a "layers" event.
ACTIVATION, GRADIENT, WEIGHT = "activation", "gradient", "weight"

# The disposition of an exception, which is the `fate` field of its event.
ENDED_PROCESS: Final = "ended its process"
ENDED_THREAD: Final = "ended its thread"
ENDED_BLOCK: Final = "ended a notebook cell, or a `with gpumon.watch()` block"
HANDLED_AT_EXIT: Final = "was being handled when the process exited"
EXITED: Final = "is a call of sys.exit with a failing status"
FORWARDED: Final = "was passed to another process"
LOST_MESSAGE: Final = "made a queue drop a message"

RAY_WORKER = "Ray worker"

# The subject of an "unchecked" event when no torch function could be instrumented.
ALL_TRAINING = "losses, gradients, weights, batches and steps; only exceptions and crashes are seen"

# The `occasion` of a position.
STALLED: Final = "stalled"
CALLED: Final = "called"
RAISED: Final = "raised"
LEFT: Final = "left"


def number(value: float) -> float | str:
    """A float that survives JSON. `float()` reads it back."""
    return value if value - value == 0 else repr(value)


def encode(event: dict[str, object]) -> bytes:
    return marshal.dumps(event, 2)
