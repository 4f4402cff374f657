"""Writes the ops that lead to the fault as a script that needs only torch."""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

import torch
from torch.distributions import Distribution

from gpumon_hooks.formats import bundle, frames
from gpumon_hooks.formats.replay_protocol import ExportedFiles, ReplayFinding, TaskFailure
from gpumon_hooks.training.handlers.distributions import get_parameters
from gpumon_replay.analysis.locations import Location
from gpumon_replay.analysis.observer import Observer
from gpumon_replay.analysis.ops import Op
from gpumon_replay.engine.trial import ReplayContext, Trial
from gpumon_replay.engine.variation import Variation
from gpumon_replay.tools.trace import Line, Trace, UntraceableValue

_HEADER = """\
{about}
#
# These are the ops of one training step that lead to the fault, as torch {version} ran them on {device}.
{libraries}
from pathlib import Path

import torch
from torch import ops

DEVICE = torch.device({chosen})
saved = torch.load(Path(__file__).with_name("{tensors}"), weights_only=True)
"""
_CHECK_FINITE = """\
for tensor in result if isinstance(result, (list, tuple)) else [result]:
    assert tensor is None or tensor.isfinite().all(), {message!r}"""
_SYNCHRONIZE = 'if DEVICE.type == "cuda":\n    torch.cuda.synchronize()'


class _ExportFinished(BaseException):
    """Ends the replay. As a BaseException, it bypasses the job's `except Exception`."""


class Exporter(Observer):
    def __init__(self, cause: ReplayFinding, output_directory: str) -> None:
        self._cause, self._output_directory, self._trace = cause, Path(output_directory), Trace()
        self._result: ExportedFiles | TaskFailure = {"reason": "the fault did not come again"}
        self._check_finite = _CHECK_FINITE.format(message=cause["summary"])

    def run(self, context: ReplayContext, variation: Variation) -> ExportedFiles | TaskFailure:
        self._device = context.devices.main
        with contextlib.suppress(_ExportFinished):
            Trial(context, self, variation).run()
        return self._result

    def before_op(self, event_index: int, op: Op, get_location: Callable[[], Location], forward: Op | None) -> None:
        self._comment = _describe_location(get_location(), is_backward=forward is not None)
        try:
            self._call = self._trace.format_call(op)
        except UntraceableValue as error:
            self._result = {"reason": f"the step uses {error}"}
            raise _ExportFinished from error
        if event_index != self._cause["event_index"]:
            return
        text, used_names = self._call
        if not self._cause["kind"].startswith("nonfinite"):
            self._write_script(f"{text}\n{_SYNCHRONIZE}", used_names, op.get_inputs())
        written_tensors = op.get_written_tensors()
        text = (
            f"{text}\nresult = {self._trace.format_value(written_tensors, used_names)}"
            if written_tensors
            else f"result = {text}"
        )
        self._write_script(f"{text}\n{self._check_finite}", used_names, op.get_inputs())

    def after_op(self, op: Op, result: object) -> None:
        self._trace.add_op(op, self._call, result, self._comment)

    def on_invalid_value(self, event_index: int, value: torch.Tensor | Distribution, location: Location) -> None:
        if event_index != self._cause["event_index"]:
            return
        self._comment, used_names = _describe_location(location, is_backward=False), set[str]()
        if isinstance(value, torch.Tensor):
            self._write_script(
                f"result = {self._trace.format_value(value, used_names)}\n{self._check_finite}", used_names, [value]
            )
        torch_class = next(base for base in type(value).__mro__ if base.__module__.startswith("torch.distributions"))
        parameters = get_parameters(value)
        arguments = "".join(
            f"{name}={self._trace.format_value(tensor, used_names)}, " for name, tensor in parameters.items()
        )
        self._write_script(
            f"torch.distributions.{torch_class.__name__}({arguments}validate_args=True)",
            used_names,
            [*parameters.values()],
        )

    def _write_script(self, final_statement: str, used_names: set[str], operands: list[torch.Tensor]) -> NoReturn:
        lines = self._trace.select_dependencies(used_names, operands)
        body, last_comment = [], ""
        for line in [*lines, Line(final_statement, f"The fault. {self._comment}", set(), set(), set(), set())]:
            if line.comment and line.comment != last_comment:
                body.append(f"\n{_format_comment(last_comment := line.comment)}")
            body.append(line.text)
        library_namespaces = sorted(
            name for name in self._trace.namespaces - {"aten"} if f"ops.{name}." in "".join(body)
        )
        header = _HEADER.format(
            about="\n".join(
                map(_format_comment, [self._cause["summary"] or self._cause["kind"], *self._cause["evidence"]])
            ),
            version=torch.__version__,
            device=self._device,
            libraries="".join(
                f"# First import the library that registers torch.ops.{name}.\n" for name in library_namespaces
            ),
            chosen='"cpu"' if self._device.type == "cpu" else '"cuda" if torch.cuda.is_available() else "cpu"',
            tensors=bundle.EXPORTED_TENSORS,
        )
        needed_names = {name for line in lines for name in line.defines}
        saved = {name: tensor for name, tensor in self._trace.saved_tensors.items() if name in needed_names}
        torch.save(saved, self._output_directory / bundle.EXPORTED_TENSORS)
        (self._output_directory / bundle.EXPORTED_SCRIPT).write_text(header + "\n".join(body) + "\n", encoding="utf-8")
        self._result = {"ops": sum("ops." in line.text for line in lines) + 1, "tensors": len(saved)}
        raise _ExportFinished


def _describe_location(location: Location, is_backward: bool) -> str:
    if (frame := frames.find_blamed(location.frames)) is None:
        return ""
    source = linecache.getline(frame[0], frame[1]).strip()
    return f"{'backward of ' * is_backward}{Path(frame[0]).name}:{frame[1]}  {source}"


def _format_comment(text: str) -> str:
    return "# " + "".join(character if character.isprintable() else " " for character in text)
