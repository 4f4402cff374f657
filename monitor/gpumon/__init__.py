"""The monitor: runs beside the job, and never imports torch. docs/architecture.md describes its layers."""

from __future__ import annotations

import os

from gpumon.util.version import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpumon.api import Crash
    from gpumon.attach.in_process_start import WatchHandle

__all__ = ["__version__", "load", "watch"]


def load(path: str | os.PathLike[str] | None = None) -> Crash:
    """Open a bundle, a run directory, or by default the newest bundle under .gpumon. Raises errors.BadInput."""
    from gpumon.api import Crash

    return Crash(path)


def watch(
    dir: str | os.PathLike[str] = ".gpumon",
    *,
    light: bool = False,
    max_weights: int = 2 << 30,
    hang_after: float | None = None,
) -> WatchHandle:
    """Install the hooks in this process and start a monitor process. `gpumon attach` then shows the dashboard."""
    from gpumon.attach import in_process_start

    return in_process_start.start_monitoring(
        {"root": os.fspath(dir), "light": light, "max_weights": max_weights, "hang_after": hang_after}
    )
