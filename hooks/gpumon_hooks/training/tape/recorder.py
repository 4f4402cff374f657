"""One thread's recorder, which decides when the tape records, when it sleeps, and when a segment ends."""

from __future__ import annotations

import _thread
import itertools
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpumon_hooks.formats import disk_budget, mmap_log
from gpumon_hooks.process import guard, lifecycle
from gpumon_hooks.process.channel import channel
from gpumon_hooks.settings import config
from gpumon_hooks.training import process_state, progress, thread_state
from gpumon_hooks.training.cuda.staging import Staging
from gpumon_hooks.training.tape import catalogue, disk_space, weights
from gpumon_hooks.training.tape.segment import Segment
from gpumon_hooks.training.thread_state import ThreadSlot

# The limits for one process on concurrently recording threads, and on tapes sealed after a failure.
_MAX_RECORDERS, _MAX_SEALED = 8, 3
# More consecutive module calls without gradients indicate a rollout or evaluation, which is too costly to record.
_MAX_IDLE_CALLS = 16


class RaisedError(NamedTuple):
    serial: int
    call_index: int
    # Not the exception itself, which would keep its frames' tensors alive.
    error_identity: tuple[int, type]

    def matches_any(self, errors: Sequence[BaseException]) -> bool:
        return any((id(error), type(error)) == self.error_identity for error in errors)


class _RecorderPool(process_state.ProcessState):
    def reset(self) -> None:
        self.serials = itertools.count()
        self.recorder_count = self.sealed_count = 0
        self.idle: list[Recorder] = []
        self.is_stopped = False
        self.unsealed: weakref.WeakSet[Recorder] = weakref.WeakSet()
        # The mapped space file, once there is a recorder.
        self.space: Any = None


_pool = _RecorderPool()
recorder_slot: ThreadSlot[Recorder] = ThreadSlot()


class Recorder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.segment: Segment | None = None
        self.recent: deque[Segment] = deque(maxlen=mmap_log.SEGMENTS)
        self.raised: RaisedError | None = None
        self.is_awake = False
        self._ring: dict[int, tuple[mmap_log.Log, Staging]] = {}
        self._snapshots = weights.Snapshots(f"{config.log_directory}/{name}", _pool.space)
        self._opened_count = self._idle_call_count = self._overflow_count = 0
        self._first_gradient_serial: int | None = None
        self._is_usable = True
        _pool.unsealed.add(self)

    @property
    def has_gradient_work(self) -> bool:
        return self._first_gradient_serial is not None

    def wake(self) -> None:
        if not self.is_awake:
            weights.invalidate_layouts()  # The job may have replaced weights while the recorder slept.
        self._idle_call_count = 0
        self.is_awake = self._is_usable and not _pool.is_stopped and self._overflow_count < mmap_log.SEGMENTS
        if not self.is_awake:
            self.segment = None

    def handle_module_call(self, with_gradients: bool) -> None:
        if with_gradients:
            self.wake()
            return
        self._idle_call_count += 1
        if self._idle_call_count > _MAX_IDLE_CALLS:
            self._sleep()

    def mark_gradient_work(self) -> None:
        """Marks the current segment as the latest one at which replay of the next update can start."""
        if self._first_gradient_serial is None and self.segment is not None:
            self._first_gradient_serial = self.segment.serial

    def get_writable_segment(self) -> Segment | None:
        segment = self.segment
        if not self.is_awake:
            return None
        if not thread_state.are_tensors_real():
            if segment is not None:
                segment.has_unrecorded_call = True
            return None
        if segment is not None:
            if not segment.is_full:
                return segment
            # A step that overflows the entire ring cannot be replayed, so the recorder sleeps until the next step.
            self._overflow_count += 1
            self.segment = None
            if self._idle_call_count > 1 or self._overflow_count >= mmap_log.SEGMENTS:
                self._sleep()
                return None
        return self._open_segment()

    def end_step(self) -> None:
        self.segment = self._first_gradient_serial = None
        self._overflow_count = 0
        self.wake()

    def record_exception(self, segment: Segment, call_index: int, error: BaseException) -> None:
        self.raised = RaisedError(segment.serial, call_index, (id(error), type(error)))
        if self._is_usable:
            guard.guarded(segment.log.append)(("raised", type(error).__name__))

    def take_snapshot(self, urgent: bool) -> None:
        if (
            self._is_usable
            and self.recent
            and (urgent or (self.recent[-1].large_groups and self._snapshots.may_be_due()))
        ):
            latest = self.recent[-1]
            # A step that failed early, or that has several optimizers, has used only some of the weights.
            segments = self.recent if urgent else [latest]
            groups = list({id(group): group for segment in segments for group in segment.large_groups}.values())
            if groups:
                self._snapshots.take(latest.serial, progress.state.counters[mmap_log.STEP], groups, urgent)

    def seal(self) -> str:
        """Stops writing to this tape's files, so that the monitor can read them.

        The thread's next step starts a new tape.
        """
        if self._is_usable:
            catalogue.get_catalogue().refresh_numerics(urgent=True)
        _pool.unsealed.discard(self)
        for _, staging in self._ring.values():
            staging.publish()
        self._disable()
        _pool.recorder_count -= 1
        _pool.sealed_count += 1
        if recorder_slot.local.value is self:
            recorder_slot.local.value = None
        return self.name

    def abort_recording(self, error: Exception) -> None:
        """Stops this tape after an internal error, since a tape with a gap could mislead replay."""
        if self.segment is not None:
            guard.guarded(self.segment.log.append)(("gap",))
        guard.report_internal_error(error)
        self._disable()

    def remove_files(self) -> None:
        self._disable()
        for log, _ in list(self._ring.values()):
            log.remove()
        self._snapshots.remove_files()

    def drop_references(self) -> None:
        self.recent.clear()
        self.segment = self.raised = None

    def _disable(self) -> None:
        self._is_usable = self.is_awake = False
        self.segment = None

    def _sleep(self) -> None:
        self.is_awake = False
        self.segment = None

    def _open_segment(self) -> Segment | None:
        if _pool.space[disk_budget.SHED_REQUEST]:
            _shed_tapes()
            return None
        slot = self._opened_count % mmap_log.SEGMENTS
        self._opened_count += 1
        if slot not in self._ring:
            self._ring[slot] = mmap_log.Log(f"{config.log_directory}/{self.name}.segment{slot}"), Staging()
        log, staging = self._ring[slot]
        log.clear()
        staging.clear()
        serial = next(_pool.serials)
        log.append(
            (
                "segment",
                serial,
                progress.state.counters[mmap_log.STEP],
                serial if self._first_gradient_serial is None else self._first_gradient_serial,
            )
        )
        catalogue.get_catalogue().refresh_numerics()
        if self.recent:
            self.recent[-1].earlier = ()
        self.segment = Segment(
            log, staging, serial, progress.state.counters[mmap_log.STEP], list(self.recent)[1 - mmap_log.SEGMENTS :]
        )
        self.recent.append(self.segment)
        return self.segment


def get_recorder() -> Recorder | None:
    """Returns this thread's recorder, and starts one if the limits allow."""
    if recorder_slot.local.value is None and not _pool.is_stopped and _pool.sealed_count < _MAX_SEALED:
        if _pool.idle:
            recorder_slot.local.value = _pool.idle.pop()
        elif _pool.recorder_count < _MAX_RECORDERS:
            _pool.recorder_count += 1
            progress.map_to_file()
            _pool.space = _pool.space or disk_space.map_space_file()
            recorder_slot.local.value = Recorder(f"{channel.process}.tape{next(_pool.serials)}")
        else:
            return None
        thread_state.threads.recording_thread_ids.add(_thread.get_ident())
        for hook in thread_state.threads.on_recording_start:
            hook()
        channel.send(
            "tape_start",
            tape=recorder_slot.local.value.name,
            thread=lifecycle.get_thread_name(),
            ident=_thread.get_ident(),
        )
    return recorder_slot.local.value


def release_recorder() -> None:
    """Returns the recorder of a thread that is ending to the pool, so that another thread can reuse its files."""
    thread_state.threads.recording_thread_ids.discard(_thread.get_ident())
    if (recorder := recorder_slot.local.value) is not None:
        recorder_slot.local.value = None
        recorder.end_step()
        recorder.drop_references()
        _pool.idle.append(recorder)


def freeze_recorder() -> None:
    """Called after a device failure: later steps must not overwrite the failing step in the ring."""
    if recorder_slot.local.value is not None:
        recorder_slot.local.value._disable()


def _shed_tapes(error: OSError | None = None) -> None:
    """Removes every tape that holds no failure: one that lacks a segment or its catalogue records could mislead."""
    stop_recording()
    for recorder in list(_pool.unsealed):
        recorder.remove_files()
    disk_space.report_shed(disk_budget.TAPE, error)


mmap_log.Log.default_on_failure = _shed_tapes


def stop_recording() -> None:
    _pool.is_stopped = True
