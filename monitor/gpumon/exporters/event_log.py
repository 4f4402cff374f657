"""--events: writes each event as a line of JSON. Unlike the journal, the file is append-only and masked."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from gpumon.errors import BadInput
from gpumon.redaction.masker import Masker
from gpumon.state.events import Event
from gpumon.util.files import to_json

# Most events have these types, which contain only numbers and layer names, and so need no masking.
_UNMASKED_EVENT_TYPES = ("steps", "layers")


class EventLog:
    def __init__(self, path: Path, masker: Masker) -> None:
        try:
            self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK, 0o600)
        except OSError as error:
            raise BadInput(f"cannot write events to {path}: {error.strerror}") from error
        if not stat.S_ISREG(os.fstat(self._descriptor).st_mode):
            raise BadInput(f"cannot write events to {path}: it is not a regular file")
        self._masker = masker

    def append(self, event: Event) -> None:
        with contextlib.suppress(OSError):
            os.write(
                self._descriptor,
                to_json(event if event["type"] in _UNMASKED_EVENT_TYPES else self._masker.mask_json(event)),
            )
