"""The types of a bundle's tape.json. `tape` lists the value tags, and docs/bundle-format.md describes each field.

A JSON array of fixed length is typed as a tuple. The hooks write plain tuples, and do not import this module.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NotRequired, TypedDict

if TYPE_CHECKING:
    from gpumon_hooks.formats.frames import Frame

# A scalar, or a sequence that starts with a tag.
type TapeValue = bool | int | float | str | Sequence[TapeValue] | None
# The state of a random generator is keyed by the generator's name, and every other tensor by a number.
type TensorKey = int | str
# The fields of `tensors.Spec`: key, dtype, shape, stride, device and requires_grad.
type SpecFields = tuple[TensorKey, str, list[int], list[int], str, bool]
# Whether gradients were enabled, alone or with the autocast dtype of each device type.
type CallFlags = bool | tuple[bool, dict[str, str]]


class CallRecord(TypedDict):
    record: Literal["call"]
    site: int
    flags: CallFlags
    args: list[TapeValue]
    kwargs: dict[str, TapeValue] | None


class RaisedRecord(TypedDict):
    """The preceding call raised an exception whose type name is `error`."""

    record: Literal["raised"]
    error: str


class GapRecord(TypedDict):
    """The hooks failed here, and the rest of the step is missing."""

    record: Literal["gap"]


class TensorsRecord(TypedDict):
    record: Literal["tensors"]
    role: str
    specs: list[SpecFields]
    # For each spec, the tensor's name in the role's safetensors member, or None if its bytes were not stored.
    names: list[str | None]
    needed: bool


class ObjectRecord(TypedDict):
    record: Literal["object"]
    key: int
    pickle: int
    # The value of each persistent id in the pickle.
    tensors: list[TapeValue]


class AttributesRecord(TypedDict):
    record: Literal["attributes"]
    key: int
    # The submodule index, name and value of each attribute that has changed since the object was pickled.
    changes: list[tuple[int, str, TapeValue]]


class BatchRecord(TypedDict):
    """The input tensor `key` came from a DataLoader."""

    record: Literal["batch"]
    key: TensorKey
    # The tensor's path in the batch, such as "['labels']".
    field: str
    # The dataset index of each row.
    samples: list[int] | None


class DistributionRecord(TypedDict):
    record: Literal["distribution"]
    name: str
    site: int | None
    parameters: dict[str, TensorKey]


type TapeRecord = (
    CallRecord
    | RaisedRecord
    | GapRecord
    | TensorsRecord
    | ObjectRecord
    | AttributesRecord
    | BatchRecord
    | DistributionRecord
)


class TapeSegment(TypedDict):
    """The records from one optimizer step to the next."""

    record: Literal["segment"]
    serial: int
    step: int
    # The serial of the earliest segment whose gradients were still pending when this segment began.
    first: int
    records: list[TapeRecord]


class TapeSnapshot(TypedDict):
    """The weights that are too large to copy in every segment."""

    record: Literal["snapshot"]
    serial: int
    step: int
    records: list[TensorsRecord]


class CallSite(TypedDict):
    record: Literal["site"]
    id: int
    target: str
    # Each frame is [file, line, function, span], and a span is [line, end line, column, end column] or None.
    frames: list[Frame]


class PickleEntry(TypedDict):
    record: Literal["pickle"]
    id: int
    name: str
    # The state dict name, if any, of each item in `ObjectRecord.tensors`.
    names: list[str | None]


class NumericsSettings(TypedDict):
    """The torch settings that affect results. A value that the job's torch could not report is None."""

    default_dtype: str
    default_device: str | None
    current_device: NotRequired[int | None]
    # Bundles of gpumon 0.1.0 lack these two.
    matmul_precision: NotRequired[str | None]
    cudnn_tf32: NotRequired[bool | None]
    threads: int
    deterministic: bool
    validate_distributions: bool
    backends: dict[str, bool | str | None]
    attention: dict[str, bool | None]


class TapeFault(TypedDict):
    """The failure to reproduce. The stored object also has fields of the failure context that replay does not read."""

    # `bundle.NONFINITE`, `bundle.EXCEPTION` or `bundle.SIGNAL`.
    kind: str
    # The serial of the failing segment.
    serial: int
    python_version: str
    # The names of the objects whose attributes had changed since they were pickled.
    outdated: NotRequired[list[str] | None]

    # For NONFINITE. A non-finite loss is stored as a string.
    losses: NotRequired[list[float | str]]
    checksum: NotRequired[int | None]
    # Whether the job updates its weights without an optimizer.
    by_hand: NotRequired[bool]
    # Whether GradScaler skipped the update.
    is_skipped: NotRequired[bool]

    # For EXCEPTION. `call` is the index of the call that raised, and `exceptions` has the type names of the chain.
    call: NotRequired[int | None]
    exceptions: NotRequired[list[str]]
    # The step's non-finite results that the traceback's frames held.
    suspects: NotRequired[list[TapeValue] | None]
    device_lost: NotRequired[bool]
    # The name of the diagnosis rule that matched a kernel assert.
    rule: NotRequired[str]

    # For SIGNAL. Both are None for a hang.
    signal: NotRequired[int | None]
    line: NotRequired[int | None]


class TapeDocument(TypedDict):
    fault: TapeFault
    numerics: NumericsSettings
    sites: list[CallSite]
    pickles: list[PickleEntry]
    segments: list[TapeSegment]
    snapshot: TapeSnapshot | None


def get_tensor_key(value: TapeValue) -> TensorKey | None:
    """Returns the key of a `["tensor", key]` value, and None for any other value."""
    match value:
        case ["tensor", int() | str() as key]:
            return key
    return None
