"""Rules for common errors whose message is accurate and that have a standard fix."""

from __future__ import annotations

import re

from gpumon.diagnosis.rule import Rule, RuleMatch
from gpumon.diagnosis.rule_context import RuleContext

# The names in the order of TensorFlow's DataType enum, which starts at 1.
_TENSORFLOW_TYPES = (
    "float32", "float64", "int32", "uint8", "int16", "int8", "string", "complex64", "int64", "bool", "qint8", "quint8",
    "qint32", "bfloat16", "qint16", "quint16", "uint16", "complex128", "float16", "resource", "variant", "uint32",
    "uint64",
)  # fmt: skip


def _check_unsupported_dtype(context: RuleContext) -> RuleMatch:
    match = re.search(r"Unhandled data type: (\d{1,2})\b", context.text)
    name = dict(enumerate(_TENSORFLOW_TYPES, 1)).get(int(match[1])) if match else None
    return RuleMatch([f"TensorFlow's data type {match[1]} is {name}"] if match and name else [])


RULES = (
    Rule(
        "device-mismatch",
        "exception",
        "An op is given tensors on two devices.",
        "None known.",
        "move the inputs to the model's device, and register the model's own tensors as buffers",
        r"Expected all tensors to be on the same device|Input type \(torch\.[\w.]+\) and weight type \(torch\.cuda",
    ),
    Rule(
        "dtype-mismatch",
        "exception",
        "An op is given tensors of two dtypes.",
        "None known.",
        "cast the input to the weights' dtype; NumPy makes float64 by default",
        r"must have the same dtype|to have the same dtype|[Ee]xpected scalar type \w+ but found"
        r"|Found dtype \w+ but exp",
    ),
    Rule(
        "dtype-unsupported",
        "exception",
        "An op of torch or TensorFlow has no kernel for a dtype.",
        "None known.",
        "cast the tensor to a common dtype, such as float32 or int64, before this op",
        r"Unhandled data type|\" not implemented for '\w+'",
        _check_unsupported_dtype,
    ),
    Rule(
        "shape-mismatch",
        "exception",
        "An op is given shapes that do not fit.",
        "None known.",
        "print the shapes on this line; if it fails late in an epoch, look at the last, smaller batch",
        r"shapes cannot be multiplied|must match the size of tensor|is invalid for input of size"
        r"|stack expects each tensor to be equal size|Sizes of tensors must match|Incompatible shapes"
        r"|must have same reduction dim|to have \d+ channels, but got",
    ),
    Rule(
        "batch-of-one",
        "exception",
        "Batch normalisation is given one value for each channel while training.",
        "The model may be in training mode by mistake.",
        "pass drop_last=True to the DataLoader",
        r"Expected more than 1 value per channel",
    ),
    Rule(
        "modified-in-place",
        "exception",
        "Autograd finds that a tensor it saved was changed.",
        "None known.",
        "use the out-of-place op, and do not step an optimizer between a forward pass and its backward pass",
        r"modified by an inplace operation",
    ),
    Rule(
        "backward-twice",
        "exception",
        "backward() reaches a graph that was already freed.",
        "None known.",
        "detach what you carry from step to step, such as a hidden state",
        r"backward through the graph a second time",
    ),
    Rule(
        "checkpoint-damaged",
        "exception",
        "torch.load or safetensors cannot read a file's structure.",
        "The file may be a Git LFS pointer, or in another format.",
        "use an earlier checkpoint; write to a temporary name and rename it when it is whole",
        r"PytorchStreamReader failed|Error while deserializing header|pickle data was truncated|invalid load key",
        likely="the file was cut short while it was written or copied",
    ),
    Rule(
        "checkpoint-mismatch",
        "exception",
        "load_state_dict finds other keys or shapes than the model's.",
        "None known.",
        'build the model as it was saved, and strip a "module." or "_orig_mod." prefix from the keys',
        r"Error\(s\) in loading state_dict",
    ),
    Rule(
        "missing-module",
        "exception",
        "An import finds no such module.",
        "None known.",
        "check that the job runs in the environment that has it",
        r"^(?:ModuleNotFoundError|ImportError): No module named",
    ),
)
