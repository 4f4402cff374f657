"""`python -m gpumon_replay REQUEST.json`, as the monitor runs it. The request names the result's file."""

from __future__ import annotations

import faulthandler
import json
import os
import runpy
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # The module needs Python 3.12, and `main` must report an older version.
    from gpumon_hooks.formats.replay_protocol import ChildResult, ReplayRequest


def main() -> None:
    request: ReplayRequest = json.loads(Path(sys.argv[1]).read_text())
    faulthandler.enable(os.open(request["crash"], os.O_WRONLY | os.O_CREAT, 0o600))

    def save_result(result: ChildResult) -> None:
        Path(request["result"]).write_text(json.dumps(result))

    # Checked before the imports below, which need Python 3.12. Bytecode is specific to a minor version.
    recorded_version, running_version = request["python_version"], "{}.{}".format(*sys.version_info)
    if recorded_version != running_version:
        reason = f"the model's code is bytecode of Python {recorded_version}, and this is {running_version}"
        save_result(
            {
                "outcome": "unavailable",
                "reason": f"{reason}: give a Python {recorded_version} that has torch to --python",
            }
        )
        return

    from gpumon_replay.sandbox import enter_sandbox

    enter_sandbox([os.getcwd(), *filter(None, [request.get("output_directory")])], request["withheld"])
    if request.get("task") == "run_script":
        runpy.run_path(request["script"], run_name="__main__")
        return

    from gpumon_replay.tools import tasks  # It imports torch, which starts threads.

    save_result(tasks.run_request(request, save_result))
    sys.stdout.flush()
    # Skips finalization, because destroying the step's objects after a device fault can abort the process.
    os._exit(0)


main()
