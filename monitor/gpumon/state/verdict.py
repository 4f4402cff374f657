"""The verdict, as `--json` prints it. A field that is not known is None."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from gpumon_hooks.formats import frames

Json = dict[str, Any]

# These prefixes mark the lines of evidence that are not proof.
LIKELY_PREFIX, UNSEEN_PREFIX = "likely: ", "not seen: "
_MAX_LISTED_NUMBERS = 8
_REQUIRED_KEYS = {"cause", "consequences", "warnings", "replay"}


def format_numbers(numbers: Iterable[int]) -> str:
    ordered = sorted(set(numbers))
    return ", ".join(map(str, ordered[:_MAX_LISTED_NUMBERS])) + (", ..." if len(ordered) > _MAX_LISTED_NUMBERS else "")


@dataclasses.dataclass
class Finding:
    kind: str
    summary: str
    evidence: list[str] = dataclasses.field(default_factory=list)
    advice: str | None = None
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str | None = None
    op: str | None = None
    module: str | None = None
    step: int | None = None
    sample: int | None = None
    pid: int | None = None
    rank: int | None = None
    thread: str | None = None
    # The name of the matching rule in the catalogue.
    rule: str | None = None
    # The log file and line in which `gpumon explain` found it.
    log: str | None = None
    log_line: int | None = None

    def set_location(self, stack: Sequence[frames.Frame], stdlib: str = frames.STDLIB) -> None:
        blamed_frame = frames.find_blamed(stack, stdlib)
        if blamed_frame is None:
            return
        self.file, self.line, self.function = blamed_frame[:3]
        self.source = next(iter(blamed_frame[3:]), self.source)  # A printed traceback quotes the line.
        library_frame = frames.find_innermost(stack[stack.index(blamed_frame) + 1 :], frames.LIBRARY, stdlib)
        if library_frame is not None:
            self.evidence.append(
                f"in {library_frame[0].rpartition('-packages/')[2]}:{library_frame[1]} ({library_frame[2]})"
            )

    def to_json(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, data: object) -> Finding:
        """Raises ValueError if `data` is not a finding."""
        return _convert(data, cls)


@dataclasses.dataclass
class Replay:
    outcome: str
    reason: str | None = None
    exact: bool | None = None
    weights: str | None = None
    device: str | None = None
    # The differences between the machine that recorded the step and the one that replayed it.
    differences: list[str] = dataclasses.field(default_factory=list)
    # The result of replaying on both the GPU and the CPU.
    comparison: str | None = None
    # The step's side effects that the sandbox prevented.
    withheld: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Job:
    # The node on which the cause occurred.
    node: str | None = None
    nodes: int | None = None
    world_size: int | None = None
    restarts: int | None = None
    slurm_job: str | None = None
    slurm_step: str | None = None
    # In seconds.
    time_limit: int | None = None
    # One line for each group of ranks in the same state.
    ranks: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class Verdict:
    cause: Finding | None = None
    consequences: list[Finding] = dataclasses.field(default_factory=list)
    warnings: list[Finding] = dataclasses.field(default_factory=list)
    replay: Replay | None = None
    job: Job | None = None
    # The checks that a fallback skipped, each with its reason.
    unchecked: list[str] = dataclasses.field(default_factory=list)

    def get_findings(self) -> list[Finding]:
        return [*filter(None, [self.cause]), *self.consequences, *self.warnings]

    def to_json(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, data: object) -> Verdict:
        """Raises ValueError if `data` is not a verdict. Unknown fields are ignored."""
        if not isinstance(data, dict) or not data.keys() >= _REQUIRED_KEYS:
            raise ValueError("the value is not a verdict")
        return _convert(data, cls)


def _convert[T](data: object, record: type[T]) -> T:
    import msgspec  # Imported lazily, because `gpumon list` loads this module and parses no verdict.

    return msgspec.convert(data, record)
