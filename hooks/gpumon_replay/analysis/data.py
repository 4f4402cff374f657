"""Non-finite values that were already in a tensor when the step received it."""

from __future__ import annotations

import torch

from gpumon_hooks.formats import tape
from gpumon_hooks.formats.tape_records import BatchRecord
from gpumon_hooks.training import numerics
from gpumon_replay.analysis.finding import Finding, find_first_nonfinite, format_element, format_number
from gpumon_replay.analysis.inspector import Inspector
from gpumon_replay.analysis.locations import CallContext, Location
from gpumon_replay.analysis.origins import Origin


def check_loaded_tensor(
    inspector: Inspector, tensor: object, role: str, name: str | None, batch: BatchRecord | None, call: CallContext
) -> None:
    """Records `tensor` as an origin of non-finite values, if it has any."""
    if not isinstance(tensor, torch.Tensor) or (defect := numerics.find_nonfinite(tensor)) is None:
        return
    tensor = tensor.detach()
    element, nonfinite_count = find_first_nonfinite(tensor), int((~tensor.isfinite()).sum())
    value_text = f"{format_number(tensor[element])}{format_element(tensor.shape, element)}"
    count_text = f", and {nonfinite_count - 1} more non-finite values" if nonfinite_count > 1 else ""
    finding = Finding("nonfinite-data", Location(call.frames, None, call.batch))
    if role == tape.INPUT:
        samples = batch["samples"] if batch else None
        if samples and tensor.dim() and len(tensor) == len(samples):
            finding.sample = samples[element[0]]
        subject = f"batch{batch['field']}" if batch else "an input of this line"
        finding.summary = "non-finite value in the step's input data"
        finding.evidence = [f"{subject} already holds {value_text}{count_text}"]
        finding.advice = (
            f"fix or drop sample {finding.sample} of the dataset, or the transform that made it"
            if finding.sample is not None
            else "check the code that made this tensor: it ran before the step, or outside torch"
        )
    else:
        subject = "the optimizer's state" if role == tape.OPTIMIZER_STATE else name or "a weight"
        finding.summary = "non-finite value in the model before the step began"
        finding.evidence = [f"{subject} already holds {value_text}{count_text}"]
        finding.advice = "check the initialisation, the checkpoint, and anything but the optimizer that writes to it"
    is_mask = role != tape.INPUT or not tensor.dim() or bool(((tensor == 0) | tensor.isneginf()).all())
    inspector.record_invalid_value(tensor, finding)
    inspector.origins.set(tensor, Origin(finding, is_intentional=defect == "infinite" and is_mask))
