"""A copy of a bundle without data, weights or source. It is built from an allow-list of members and fields."""

from __future__ import annotations

from gpumon.forensics.quoted_source import remove_source
from gpumon.forensics.shared_fields import MEMBER_FILTERS
from gpumon.redaction.masker import Masker
from gpumon.state.run import RunState
from gpumon.state.verdict import Finding, Verdict
from gpumon.storage.bundle.reader import Bundle
from gpumon.util.files import to_json, to_json_compatible
from gpumon_hooks.formats import bundle

# A description of the information that each member of the copy discloses.
MEMBER_DESCRIPTIONS = {
    bundle.VERDICT: "error messages, file names, line numbers, the sample's index and the values at fault",
    bundle.EVENTS: "commands, error messages, the names of layers, and figures such as the loss and memory",
    bundle.STACKS: "file names, line numbers and the names of functions",
    bundle.ENVIRONMENT: "the command, the host's name, paths, versions, and CUDA, NCCL and torch variables",
    bundle.CUDA: "the GPUs' names, UUIDs and readings, and the processes on them",
    bundle.OUTPUT: "the end of the job's output, with whatever data or source it printed",
}
_SHARED_WARNING = "this is a shared copy: it holds no batches, weights, locals or source"
_MAX_OUTPUT_BYTES = 4 << 20


def build_shared_members(original: Bundle, with_output: bool) -> dict[str, bytes]:
    """Returns the members of the copy, masked again with the secrets in the current environment."""
    masker = Masker()
    with original.guard_values():
        documents: dict[str, object] = {
            bundle.VERDICT: _add_shared_warning(original.read_verdict()).to_json(),
            bundle.EVENTS: original.read_events(),
            bundle.STACKS: original.read_stacks(),
            bundle.ENVIRONMENT: original.read_environment(),
            bundle.CUDA: original.read_cuda(),
        }
        output = (
            original.read_text(bundle.OUTPUT, _MAX_OUTPUT_BYTES) if with_output and bundle.OUTPUT in original else None
        )
        masker.learn_sources(original.read_sources().values())
        masker.learn_secrets([documents, output])
        shared = remove_source({name: MEMBER_FILTERS[name](document) for name, document in documents.items()})
        shared[bundle.ENVIRONMENT]["shared"] = True
        RunState(shared[bundle.EVENTS])  # Raises if the copy could not be opened.
        copied = {name: to_json(masker.mask_json(item), indent=name != bundle.EVENTS) for name, item in shared.items()}
    return copied if output is None else copied | {bundle.OUTPUT: to_json_compatible(masker.mask_text(output)).encode()}


def _add_shared_warning(verdict: Verdict) -> Verdict:
    if (warning := Finding("gpumon", _SHARED_WARNING)) not in verdict.warnings:
        verdict.warnings.append(warning)
    return verdict
