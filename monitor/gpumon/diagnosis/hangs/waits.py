"""Infers from a thread's stack what the thread is waiting for."""

from __future__ import annotations

import dataclasses
import enum
import re
from functools import cached_property
from pathlib import Path

from gpumon.state.events import TorchEvent
from gpumon.state.process import Process
from gpumon.state.records import Frame, ThreadStack
from gpumon.state.source_files import get_line, read_source
from gpumon_hooks.formats import frames


class WaitTarget(enum.Enum):
    """What a thread waits for. Each value completes the phrase "it waits for"."""

    USER_INPUT = "a person"
    WORK = "work"
    LOADER = "a batch from its DataLoader"
    RANKS = "the other ranks"
    PROCESS = "another process"
    THREAD = "a queue, an event or a thread"
    GPU = "the GPU"
    LOCK = "a lock"
    SLEEP = "a sleep to end"
    UNKNOWN = "nothing that its stack shows"


# These patterns are matched in order against the "file:function" of the frames below the innermost user frame.
_FRAME_PATTERNS = {
    WaitTarget.WORK: r"_utils/worker\.py:_worker_loop\n\S*multiprocessing/queues"
    r"|multiprocessing/pool\.py:worker\n\S*queues"
    r"|futures/process\.py:_process_worker\n\S*queues|futures/thread\.py:_worker$|resource_tracker\.py:main$"
    r"|forkserver\.py:main\n\S*selectors|(?:vec_env|vector)/\w+\.py:\w*worker\n\S*connection"
    r"|ray/_private/worker\.py:main_loop$",
    WaitTarget.LOADER: r"dataloader\.py:_(?:try_get_data|get_data|shutdown_workers)",
    WaitTarget.RANKS: r"torch/distributed/(?!elastic|launch|run\.py)|torch/nn/parallel/distributed\.py"
    r"|torch/distributed/elastic/\S*:_(?:exit_barrier|rendezvous)\b",
    WaitTarget.PROCESS: r"multiprocessing/(?:connection|pool|queues|popen_\w+|managers|spawn)\.py|/subprocess\.py"
    r"|torch/distributed/elastic|ray/_private/worker\.py:(?:get|wait)",
    WaitTarget.THREAD: r"/threading\.py:(?:wait|join|_shutdown|_wait_for_tstate_lock)|/queue\.py",
    WaitTarget.GPU: r"torch/(?:cuda|accelerator)/\w+\.py:synchronize$",
    WaitTarget.SLEEP: r"/socketserver\.py:serve_forever\n\S*/selectors\.py:select$",
    WaitTarget.LOCK: r"multiprocessing/synchronize\.py|logging/__init__\.py:(?:acquire|_acquireLock)$|filelock/",
}
# Blocking built-in calls have no frame, so these patterns are matched against the innermost source line.
_LINE_PATTERNS = {
    WaitTarget.USER_INPUT: r"\b(?:input|getpass)\(|stdin\.read",
    WaitTarget.SLEEP: r"\b(?:sleep|signal\.pause)\(",
    WaitTarget.LOCK: r"(?i)\.acquire\(|^\s*with\b[^#(]*(?:lock|mutex|semaphore)\w*\s*[:,]|^\s*with [\w.]+:",
    WaitTarget.PROCESS: r"\bos\.(?:wait|system)",
}
# On CPU tensors these return at once, so a thread that stays on such a line waits for the device.
_DEVICE_READ_PATTERN = r"\.(?:item|cpu|tolist|synchronize)\("
_DEVICE_CALL_PATTERN = r"^cu(?:da)?(?:\w*Synchronize|Memcpy|LaunchKernel)"
_PROMPT_PATTERN = (
    r"/(?:bdb|i?pdb|getpass)\.py:|/(?:pudb|_pyrepl|prompt_toolkit)/|pydevd\.py:_?do_wait_suspend|:_input_request"
)
_IDLE_NOTEBOOK_PATTERN = r"(?s)^(?!.*:run_code).*ipykernel/kernelapp\.py"
_COMPILE_OR_SAVE_PATTERN = (
    r"torch/(?:_dynamo/(?:convert_frame|output_graph)|_inductor/|serialization|distributed/checkpoint)"
)
_COMPILE_OR_SAVE_PATTERN += r"|torch/utils/cpp_extension|/triton/|/safetensors/"
_SLOW_FUNCTION_PATTERN = r"(?im):\w*(?:save|checkpoint|ckpt|eval|valid|compile|upload)\w*$"


@dataclasses.dataclass
class Stack:
    process: Process
    thread: ThreadStack
    # Whether this rank has started a collective that another rank has not, or the reverse.
    is_ahead: bool = False
    is_behind: bool = False

    @property
    def is_main(self) -> bool:
        return bool(self.thread["thread"] == "MainThread")

    @cached_property
    def user_frame(self) -> Frame | None:
        innermost = frames.find_innermost(self.frames_since_start, frames.USER, self.process.start["stdlib"])
        return next((frame for frame in self.frames_since_start if frame is innermost), None)

    @cached_property
    def call_path(self) -> str:
        """The stack's functions without line numbers, which are constant while the thread stays in one loop."""
        return _format_call_path(self.frames_since_start)

    @cached_property
    def wait_target(self) -> WaitTarget:
        stack = self.frames_since_start
        if re.search(_PROMPT_PATTERN, self.call_path) or (
            self.is_main and re.search(_IDLE_NOTEBOOK_PATTERN, self.call_path)
        ):
            return WaitTarget.USER_INPUT
        if not stack:
            return (
                WaitTarget.USER_INPUT if self.is_main and len(self.process.start["command"]) == 1 else WaitTarget.WORK
            )
        library_call_path = _format_call_path(stack[stack.index(self.user_frame) + 1 :] if self.user_frame else stack)
        line = get_line(read_source(self.process, stack[-1][0]), stack[-1][1])
        by_frame = (target for target, pattern in _FRAME_PATTERNS.items() if re.search(pattern, library_call_path))
        by_line = (target for target, pattern in _LINE_PATTERNS.items() if re.search(pattern, line))
        return next(by_frame, None) or next(
            by_line, WaitTarget.GPU if self._is_waiting_for_device(line) else WaitTarget.UNKNOWN
        )

    def _is_waiting_for_device(self, line: str) -> bool:
        if (torch := self.process.get_latest_event(TorchEvent)) is None or not torch["cuda"]["initialised"]:
            return False
        is_in_driver = any(re.search(_DEVICE_CALL_PATTERN, frame[2]) for frame in self.thread.get("native", ()))
        return bool(self.thread.get("is_in_hooks") or is_in_driver or re.search(_DEVICE_READ_PATTERN, line))

    @property
    def is_in_backward(self) -> bool:
        return self.call_path.endswith((":_engine_run_backward", "autograd/__init__.py:backward"))

    @property
    def is_compiling_or_saving(self) -> bool:
        return bool(re.search(_COMPILE_OR_SAVE_PATTERN, self.call_path))

    @property
    def has_slow_function_name(self) -> bool:
        stdlib = self.process.start["stdlib"]
        non_stdlib_frames = [
            frame
            for frame in self.frames_since_start
            if frames.get_owner(frame[0], stdlib) in (frames.USER, frames.LIBRARY)
        ]
        return bool(re.search(_SLOW_FUNCTION_PATTERN, _format_call_path(non_stdlib_frames)))

    @property
    def thread_label(self) -> str:
        name = self.process.role or "the process"
        return name if self.is_main else f"thread {self.thread['thread']}".replace("thread thread", "thread")

    @property
    def location(self) -> str:
        frame = (
            frames.find_blamed(self.frames_since_start, self.process.start["stdlib"])
            or [*self.frames_since_start, None][-2:][0]
        )
        return f"{Path(frame[0]).name}:{frame[1]} in {frame[2]}" if frame else "a line that was not seen"

    @cached_property
    def frames_since_start(self) -> list[Frame]:
        """The frames after a worker's bootstrap. Earlier frames belong to its parent or to the import of the script."""
        stack = self.thread["frames"]
        bootstrap_indices = [
            index for index, frame in enumerate(stack) if frame[2] == "_bootstrap" and "process.py" in frame[0]
        ]
        return stack[bootstrap_indices[-1] + 1 :] if bootstrap_indices else stack


def build_stacks(process: Process, threads: list[ThreadStack]) -> list[Stack]:
    """On CUDA, backward runs on an autograd thread. Its frames continue those of the thread that waits for it."""
    stacks = [Stack(process, thread) for thread in threads]
    callers = [stack for stack in stacks if stack.is_in_backward and not stack.thread.get("is_autograd")]
    workers = [stack for stack in stacks if stack.thread.get("is_autograd") and stack.thread["frames"]]
    if len(callers) != 1 or not workers:
        return stacks
    caller, worker = callers[0].thread, workers[0].thread
    merged_thread = worker | {
        "thread": caller["thread"],
        "tid": caller["tid"],
        "frames": caller["frames"] + worker["frames"],
    }
    return [Stack(process, merged_thread if thread is caller else thread) for thread in threads if thread is not worker]


def _format_call_path(stack: list[Frame]) -> str:
    return "\n".join(f"{frame[0]}:{frame[2]}" for frame in stack)
