"""The settings that the monitor passes to the hooks, in environment variables that child processes inherit."""

from __future__ import annotations

import os

DEFAULT_MAX_WEIGHTS = 2 << 30
BOOT_DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "boot")


class Settings:
    """The settings of this process. They are loaded at import and again each time the hooks are installed."""

    def __init__(self) -> None:
        # Whether the process was already running when the hooks were installed.
        self.is_late_install = False
        self.load()

    def load(self) -> None:
        self.socket_path = os.environ.get("GPUMON_SOCKET", "")
        self.log_directory = os.environ.get("GPUMON_FLIGHT", "")
        self.cloudpickle_path = os.environ.get("GPUMON_CLOUDPICKLE", "")
        self.stops_on_nan = bool(os.environ.get("GPUMON_STOP_ON_NAN"))
        self.max_weight_bytes = int(os.environ.get("GPUMON_MAX_WEIGHTS", DEFAULT_MAX_WEIGHTS))
        self.monitor_pid = int(os.environ.get("GPUMON_MONITOR", 0))
        is_light = bool(os.environ.get("GPUMON_LIGHT"))
        # Whether the torch function mode is enabled, and the tape records more than the inputs of module calls.
        self.records_calls = not is_light
        # Whether the tape stores what replay restores: pickled objects, weights, activations and RNG states.
        self.stores_replay_state = not is_light
        # Whether the finite check synchronizes with the device before each update, or reads its values later.
        self.waits_for_device = not is_light

    def fall_back_to_light(self) -> None:
        """Behave as with GPUMON_LIGHT until the next `load`: after a handler fails to install, and on detach."""
        self.records_calls = self.stores_replay_state = self.waits_for_device = False


config = Settings()


def build_environment(
    *, socket: str, flight: str, light: bool, stop: bool, max_weights: int, cloudpickle: str
) -> dict[str, str]:
    return {
        "GPUMON_SOCKET": socket,
        "GPUMON_FLIGHT": flight,
        "GPUMON_LIGHT": "1" if light else "",
        "GPUMON_STOP_ON_NAN": "1" if stop else "",
        "GPUMON_MAX_WEIGHTS": str(max_weights),
        "GPUMON_CLOUDPICKLE": cloudpickle,
        "GPUMON_MONITOR": str(os.getpid()),
    }


def build_python_path() -> dict[str, str]:
    return {"PYTHONPATH": os.pathsep.join([BOOT_DIRECTORY, *_get_job_python_path()])}


def remove_from_environment() -> None:
    """Child processes that start after this call do not load the hooks."""
    for name in build_environment(socket="", flight="", light=False, stop=False, max_weights=0, cloudpickle=""):
        os.environ.pop(name, None)
    if entries := _get_job_python_path():
        os.environ["PYTHONPATH"] = os.pathsep.join(entries)
    else:
        os.environ.pop("PYTHONPATH", None)


def _get_job_python_path() -> list[str]:
    path = os.environ.get("PYTHONPATH")
    return [entry for entry in path.split(os.pathsep) if entry != BOOT_DIRECTORY] if path else []
