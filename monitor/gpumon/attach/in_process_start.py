"""`gpumon.watch()`: the job starts its own monitor, and needs no tracing."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from gpumon.errors import BadInput


class WatchHandle:
    """The result of `gpumon.watch()`.

    As a context manager, it treats an exception that propagates out of the block as a failure, even in a notebook.
    """

    def __init__(self, run_path: Path, monitor_pid: int | None) -> None:
        self.folder, self._monitor_pid = run_path, monitor_pid

    def __repr__(self) -> str:
        return f"<gpumon is watching, in {self.folder}>"

    def __enter__(self) -> WatchHandle:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        from gpumon_hooks.formats import events
        from gpumon_hooks.process import exceptions

        if self._monitor_pid is not None:
            exceptions.report_exception(error, events.ENDED_BLOCK)
        self.stop()

    def stop(self) -> None:
        """Uninstall the hooks, and return once any bundle is saved. Under `gpumon run` this does nothing."""
        import signal

        from gpumon.storage.run_directory import RunDirectory
        from gpumon_hooks import startup
        from gpumon_hooks.process import lifecycle

        monitor_pid, self._monitor_pid = self._monitor_pid, None
        if monitor_pid is not None:
            lifecycle.flush_thread()
            startup.uninstall()
            if RunDirectory(self.folder).is_live():
                os.kill(monitor_pid, signal.SIGTERM)
            while RunDirectory(self.folder).is_live():
                time.sleep(0.02)


def start_monitoring(options: dict[str, object]) -> WatchHandle:
    from gpumon_hooks import late_install, settings
    from gpumon_hooks.process.channel import channel

    if channel.is_monitor_reachable():
        return WatchHandle(Path(settings.config.socket_path).with_name("run").resolve(), None)
    command = [sys.executable, "-m", "gpumon.cli.in_process_monitor", str(os.getpid()), json.dumps(options)]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True
    ) as launcher:
        reply = json.loads(launcher.communicate()[0] or '{"error": "the monitor did not start"}')
    if "error" in reply:
        raise BadInput(reply["error"])
    late_install.install_hooks(reply["settings"], from_outside=False)
    return WatchHandle(Path(reply["folder"]), reply["monitor"])
