"""Runs the monitor's request. Each task has its own process, since a step may corrupt the process's state."""

from __future__ import annotations

from gpumon_hooks.formats import bundle
from gpumon_hooks.formats.replay_protocol import ChildResult, ReplayRequest, SaveResult
from gpumon_replay.analysis.observer import Observer
from gpumon_replay.engine.trial import ReplayContext, ReplayUnavailable, Trial
from gpumon_replay.engine.variation import Variation
from gpumon_replay.tools import minimizing
from gpumon_replay.tools.debugging import Debugger
from gpumon_replay.tools.editing.edits import Edits
from gpumon_replay.tools.exporting import Exporter


def run_request(request: ReplayRequest, save: SaveResult) -> ChildResult:
    try:
        context = ReplayContext(request)
    except ReplayUnavailable as error:
        return {"outcome": bundle.UNAVAILABLE, "reason": str(error)}
    variation = Variation()
    if edited_sources := request.get("source"):
        try:
            variation = Edits(context.recording, edited_sources)
        except SyntaxError as error:
            return {"bad_input": f"{error.filename}:{error.lineno} is not valid Python: {error.msg}"}
    elif selection := request.get("rows"):
        variation = minimizing.RowSubset(selection["size"], selection["rows"])
    match request.get("task"):
        case "minimize":
            return minimizing.minimize_batch(context)
        case "debug":
            return Debugger(request["cause"]).run(context, variation)
        case "export":
            return Exporter(request["cause"], request["output_directory"]).run(context, variation)
    result = Trial(context, Observer(), variation, save).run()
    if isinstance(variation, Edits):
        result["edits"] = variation.get_edit_statuses()
    return result
