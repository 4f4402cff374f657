"""Reports when this process joins and leaves the default process group, and its position when it stalls or fails."""

from __future__ import annotations

import _thread
import os
import sys
import threading
from collections import deque

import torch

from gpumon_hooks.formats import events, frames, mmap_log
from gpumon_hooks.process import exceptions, lifecycle
from gpumon_hooks.process.channel import channel
from gpumon_hooks.process.guard import guarded
from gpumon_hooks.process.rank_watchdog import RankWatchdog
from gpumon_hooks.training import progress
from gpumon_hooks.training.distributed import collectives
from gpumon_hooks.training.instrumentation import CallContext, instrument

_MAX_BATCH_RATE_CHANGES = 100
# Reading the Flight Recorder holds the GIL for some tens of milliseconds.
_RECORDER_AFTER_SECONDS = 2.0
_MAX_REPORT_INTERVAL_SECONDS = 30.0
_FATAL_DISPOSITIONS = (events.ENDED_PROCESS, events.HANDLED_AT_EXIT, events.ENDED_THREAD, events.FORWARDED)


class _Member:
    # Set while this process is in the default process group.
    current: _Member | None = None

    def __init__(self, is_late: bool) -> None:
        """`is_late` is true if the process joined before the hooks were installed.

        Its step numbers then differ from its peers'.
        """
        # The thread that trains.
        self.thread_id = threading.main_thread().ident or 0 if is_late else _thread.get_ident()
        # Pairs of a first step and the number of batches that each step consumed from that step on.
        self._batches_per_step: deque[tuple[int, int]] = deque(maxlen=0 if is_late else _MAX_BATCH_RATE_CHANGES)
        self._batch_count = progress.state.batch_count
        self._last_progress: object = None
        self._stall_seconds, self._reported_stall_seconds = 0.0, 0.0
        self.watchdog = RankWatchdog(guarded(self._on_tick), guarded(self._on_peer_failure))

    def record_step(self) -> None:
        self.thread_id = _thread.get_ident()
        step_batch_count, self._batch_count = progress.state.batch_count - self._batch_count, progress.state.batch_count
        if not self._batches_per_step or self._batches_per_step[-1][1] != step_batch_count:
            self._batches_per_step.append((progress.state.counters[mmap_log.STEP] - 1, step_batch_count))

    def report_position(self, occasion: str, recent: list[list[object]] | None = None) -> None:
        is_current_thread = occasion in (events.RAISED, events.LEFT)
        frame = sys._getframe() if is_current_thread else sys._current_frames().get(self.thread_id)
        # A STALLED position may be dropped, since another follows if the stall continues.
        (channel.offer if occasion == events.STALLED else channel.send)(
            "position",
            occasion=occasion,
            step=progress.state.counters[mmap_log.STEP],
            phase=mmap_log.PHASES[progress.state.counters[mmap_log.PHASE]],
            frames=frames.extract_stack(frame),
            counts=collectives.get_counts(recent or ()),
            recent=recent or [],
            paces=list(self._batches_per_step),
        )

    def _on_tick(self) -> None:
        """Reports a stall after one second, and then with exponential backoff."""
        previous_progress = self._last_progress
        self._last_progress = tuple(progress.state.counters), collectives.get_counts()
        if previous_progress != self._last_progress:
            self._stall_seconds = self._reported_stall_seconds = 0.0
            return
        self._stall_seconds += RankWatchdog.TICK_SECONDS
        if self._stall_seconds >= self._reported_stall_seconds + min(
            self._reported_stall_seconds, _MAX_REPORT_INTERVAL_SECONDS
        ):
            self._reported_stall_seconds = self._stall_seconds
            is_long = self._stall_seconds >= _RECORDER_AFTER_SECONDS
            self.report_position(
                events.STALLED, collectives.get_recent_entries(may_query_device=False) if is_long else None
            )

    def _on_peer_failure(self) -> None:
        self.report_position(events.CALLED)  # The launcher may kill this process before the Flight Recorder is read.
        self.report_position(events.CALLED, collectives.get_recent_entries(may_query_device=False))


class _InitGroupCall(CallContext):
    def __init__(self, init_method: str | None) -> None:
        self._init_method = init_method

    def on_exit(self, result: object, error: BaseException | None) -> None:
        if error is None:
            _report_join(self._init_method)


def install() -> None:
    distributed = torch.distributed
    instrument(distributed.init_process_group, _InitGroupCall, ("init_method",), nested_calls=True)
    instrument(distributed.destroy_process_group, _handle_destroy_group, ("group",), nested_calls=True)
    exceptions.state.before_report.append(_on_exception)
    lifecycle.state.before_exit.append(_report_leave)
    lifecycle.state.after_fork.append(_clear_member)
    lifecycle.state.before_detach.append(_uninstall)
    if distributed.is_initialized():
        _report_join(None, is_late=True)


def _report_join(init_method: str | None, is_late: bool = False) -> None:
    if not channel.is_open or str(torch.distributed.get_backend()) == "fake":
        return
    _clear_member()
    # Ranks may know the store's host by different names, but not its port.
    store = os.environ.get("MASTER_PORT", "") if init_method in (None, "env://") else str(init_method)
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
    channel.send(
        "rank",
        rank=torch.distributed.get_rank(),
        size=torch.distributed.get_world_size(),
        world=store.partition("?")[0].rpartition(":")[2],
        backend=str(torch.distributed.get_backend()),
        restarts=int(restarts) if restarts.isdecimal() else 0,
        is_late=is_late,
    )
    _Member.current = _Member(is_late)
    progress.state.after_step.append(_Member.current.record_step)


def _handle_destroy_group(group: object) -> None:
    if group is None or group is torch.distributed.group.WORLD:
        _report_leave()


def _report_leave() -> None:
    if _Member.current is not None:
        _Member.current.report_position(events.LEFT, guarded(collectives.get_recent_entries)(may_query_device=False))
        _clear_member()


def _on_exception(disposition: str) -> None:
    is_helper = (
        _Member.current is not None
        and disposition == events.ENDED_THREAD
        and _thread.get_ident() != _Member.current.thread_id
    )
    if _Member.current is not None and disposition in _FATAL_DISPOSITIONS and not is_helper:
        _Member.current.report_position(
            events.RAISED, collectives.get_recent_entries(may_query_device=disposition == events.ENDED_PROCESS)
        )
        if disposition == events.ENDED_PROCESS:
            _clear_member()  # Later positions are irrelevant to the failure.


def _clear_member() -> None:
    member, _Member.current = _Member.current, None
    if member is not None:
        progress.state.after_step.remove(member.record_step)
        member.watchdog.stop()


def _uninstall() -> None:
    _clear_member()
    exceptions.state.before_report.remove(_on_exception)
