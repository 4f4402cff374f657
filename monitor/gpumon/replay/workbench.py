"""The --source, --minimize, --export and --pdb options of `gpumon replay`. Results are as `--json` prints them."""

from __future__ import annotations

import shutil
from pathlib import Path

from gpumon.errors import BadInput
from gpumon.replay.child import create_scratch_directory
from gpumon.replay.edited_sources import find_edited_files
from gpumon.replay.report import format_edit_location
from gpumon.replay.runner import Replayer
from gpumon.state.verdict import Verdict
from gpumon_hooks.formats import bundle
from gpumon_hooks.formats.replay_protocol import (
    ChildResult,
    ExportResult,
    MinimizeResult,
    ReplayFinding,
    ReplayResult,
    RowSelection,
    TaskFailure,
    TaskOptions,
    ToolResult,
)

_NOT_REPRODUCED = "the fault was not reproduced"
_NOT_IN_OP = "the fault is not in one of torch's ops, inputs or distributions"


class ReplayTools:
    def __init__(self, replayer: Replayer, source: Path | None) -> None:
        self._replayer = replayer
        with replayer.bundle.guard_decoding():
            self._edited_sources = (
                find_edited_files(replayer.bundle.read_json(bundle.SOURCES), source)
                if source and bundle.SOURCES in replayer.bundle
                else None
            )
        self.verdict: Verdict = replayer.replay(self._edited_sources)
        self._result: ReplayResult = replayer.result or {"outcome": None, "reason": None}
        self._cause = self._result.get("cause")
        self._rows: RowSelection | None = None

    def evaluate_edits(self) -> ToolResult:
        """Changes the outcome to UNAVAILABLE if the step still fails and an edit was not applied."""
        edits, replay = self._result.get("edits", []), self.verdict.replay
        assert replay is not None
        if replay.outcome == bundle.REPRODUCED and (
            skipped_edit := next((edit for edit in edits if edit["obstacle"]), None)
        ):
            location = format_edit_location(skipped_edit)
            replay.outcome = bundle.UNAVAILABLE
            replay.reason = f"the step still fails, but without the edit at {location}"
        has_applied = any(not edit["obstacle"] for edit in edits)
        is_fault_gone = {bundle.CLEAN: True if has_applied else None, bundle.REPRODUCED: False}.get(replay.outcome)
        return {"fault_gone": is_fault_gone, "edits": edits}

    def minimize_batch(self) -> MinimizeResult | TaskFailure:
        if self._cause is None:
            return {
                "reason": self._explain_missing_cause(
                    "only a fault that replay can locate can be distinguished from another"
                )
            }
        result = self._run_task({"task": "minimize"}, self._cause)
        if "rows" not in result:
            return _to_failure(result)
        self._cause, self._rows = result.pop("cause"), {"size": result["size"], "rows": result["rows"]}
        return result

    def export_script(self, output_directory: Path) -> ExportResult | TaskFailure:
        if self._cause is None or self._cause["event_index"] is None:
            return {"reason": self._explain_missing_cause(_NOT_IN_OP)}
        with create_scratch_directory(None) as scratch_directory:
            result = self._run_task({"task": "export", "output_directory": scratch_directory}, self._cause)
            if "ops" not in result:
                return _to_failure(result)
            script = Path(scratch_directory, bundle.EXPORTED_SCRIPT)
            script_run = self._replayer.run_task({"task": "run_script", "script": str(script)})
            try:
                output_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
                for name in (bundle.EXPORTED_SCRIPT, bundle.EXPORTED_TENSORS):
                    Path(scratch_directory, name).chmod(0o600)
                    shutil.move(Path(scratch_directory, name), output_directory / name)
            except OSError as error:
                raise BadInput(f"cannot write to {output_directory}: {error.strerror}") from error
        error_lines = [line for line in script_run.output.splitlines() if "Error" in line and not line.startswith(" ")]
        error_line = (error_lines or [f"status {script_run.status}"])[-1][:300] if script_run.status else None
        return {**result, "script": str(output_directory / script.name), "error": error_line}

    def run_debugger(self) -> str | None:
        """Runs pdb at the fault. Returns None, or the reason that the debugger did not stop."""
        if self._cause is None:
            return self._explain_missing_cause(_NOT_IN_OP)
        result = self._run_task({"task": "debug"}, self._cause)
        return None if result.get("stopped") else _to_failure(result)["reason"]

    def _run_task(self, options: TaskOptions, cause: ReplayFinding) -> ChildResult:
        process_result = self._replayer.run_task(
            {**options, "cause": cause, "source": self._edited_sources, "rows": self._rows}
        )
        last_line = next(reversed(process_result.output.strip().splitlines()), f"status {process_result.status}")
        return process_result.result or {"reason": f"the replay could not run: {last_line[:300]}"}

    def _explain_missing_cause(self, reason_if_reproduced: str) -> str:
        return reason_if_reproduced if self._result.get("outcome") == bundle.REPRODUCED else _NOT_REPRODUCED


def _to_failure(result: ChildResult) -> TaskFailure:
    reason = result["reason"] if "reason" in result else None
    return {"reason": reason or "the fault did not come again"}


def check_export_directory(output_directory: Path) -> None:
    if output_directory.exists() and not output_directory.is_dir():
        raise BadInput(f"cannot write to {output_directory}: it is not a directory")
    for name in (bundle.EXPORTED_SCRIPT, bundle.EXPORTED_TENSORS):
        if (output_directory / name).exists():
            raise BadInput(f"{output_directory / name} exists already: choose another directory")
