"""Stops the replay at the fault, in pdb."""

from __future__ import annotations

import contextlib
import pdb
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import NoReturn

import torch
from torch.distributions import Distribution

from gpumon_hooks.formats import frames
from gpumon_hooks.formats.replay_protocol import DebugResult, ReplayFinding
from gpumon_replay.analysis.finding import describe_tensor
from gpumon_replay.analysis.locations import Location
from gpumon_replay.analysis.observer import Observer
from gpumon_replay.analysis.ops import Op
from gpumon_replay.engine.trial import ReplayContext, Trial
from gpumon_replay.engine.variation import Variation


class _DebuggerExited(BaseException):
    """Ends the replay. As a BaseException, it bypasses the job's `except Exception`."""


class _Pdb(pdb.Pdb):
    def get_stack(
        self, frame: FrameType | None, traceback: TracebackType | None
    ) -> tuple[list[tuple[FrameType, int]], int]:
        """Hides the frames of replay and of torch's dispatcher."""
        stack, _ = super().get_stack(frame, traceback)
        job_frames = [
            entry for entry in stack if frames.get_owner(entry[0].f_code.co_filename) in (frames.USER, frames.LIBRARY)
        ]
        return job_frames or stack, len(job_frames or stack) - 1


class Debugger(Observer):
    def __init__(self, cause: ReplayFinding) -> None:
        self._event_index = cause["event_index"]

    def run(self, context: ReplayContext, variation: Variation) -> DebugResult:
        with contextlib.suppress(_DebuggerExited):
            Trial(context, self, variation).run()
            return {"stopped": False}
        return {"stopped": True}

    def before_op(self, event_index: int, op: Op, get_location: Callable[[], Location], forward: Op | None) -> None:
        if event_index == self._event_index:
            variables: dict[str, object] = {"op": op.overload, "args": op.args, "kwargs": op.kwargs}
            variables |= {"forward_args": forward.args} if forward and forward.args else {}
            self._stop_at(get_location(), variables, "op(*args, **kwargs) runs the op")

    def on_invalid_value(self, event_index: int, value: torch.Tensor | Distribution, location: Location) -> None:
        if event_index == self._event_index:
            self._stop_at(location, {"value": value}, "the step is about to use it")

    def on_error(self, error: BaseException) -> None:
        if self._event_index is None:
            print(f"{type(error).__name__}: {error}")
            self._run_prompt(None, error.__traceback__)

    def _stop_at(self, location: Location, variables: dict[str, object], hint: str) -> None:
        variables |= {"module": location.modules[1]} if location.modules else {}
        for name, value in variables.items():
            print(f"  {name} = {_summarize_value(value)}")
        print(f"{hint}; `up` goes to the live frames of your modules, and `q` ends")
        # A line between modules has no frame in a replay, so a synthetic frame is created for it.
        file, line, function = (frames.find_blamed(location.frames) or ["<torch>", 1, "<module>"])[:3]
        code = compile("\n" * (line - 1) + "_stop()", file, "exec").replace(co_name=function)
        stop = {"_stop": lambda: self._run_prompt(sys._getframe(1), None)}
        exec(code, {"torch": torch, **variables, **stop})

    def _run_prompt(self, frame: FrameType | None, traceback: TracebackType | None) -> NoReturn:
        debugger = _Pdb(nosigint=True, readrc=False)
        debugger.reset()
        debugger.interaction(frame, traceback)
        sys.settrace(None)
        raise _DebuggerExited


def _summarize_value(value: object) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_summarize_value, value[:8]))}{', ...' * (len(value) > 8)}]"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {_summarize_value(item)}' for name, item in value.items())}}}"
    if isinstance(value, torch.nn.Module | Distribution):
        return type(value).__name__
    return describe_tensor(value) if isinstance(value, torch.Tensor) else str(value)
