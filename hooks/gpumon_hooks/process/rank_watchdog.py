"""A thread that reports for a process whose own threads are blocked, or are about to be killed."""

from __future__ import annotations

import _thread
import os
import select

from gpumon_hooks.process.channel import Channel, channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


class RankWatchdog:
    TICK_SECONDS = 1.0

    def __init__(self, on_tick: Callable[[], object], on_peer_failure: Callable[[], object]) -> None:
        """`on_peer_failure` runs when the monitor reports a failure in another process."""
        self._on_tick, self._on_peer_failure, self._pid = on_tick, on_peer_failure, os.getpid()
        # A separate connection: closing one that has unread requests would make the monitor lose its last events.
        self._channel, self._callback_lock = Channel.create_secondary(), _thread.RLock()
        self._channel.offer("on_call")
        _thread.start_new_thread(self._poll_monitor, ())  # The job could list and join a threading.Thread.

    def stop(self) -> None:
        """Waits for a running callback, since the job may be about to destroy the process group that it reads."""
        self._channel.disable()
        if self._callback_lock.acquire(timeout=self.TICK_SECONDS if os.getpid() == self._pid else 0):
            self._callback_lock.release()

    def _poll_monitor(self) -> None:
        while channel.is_open and (descriptor := self._channel.get_descriptor()) is not None:
            poller = select.poll()
            poller.register(descriptor, select.POLLIN)
            has_request = bool(poller.poll(1000 * self.TICK_SECONDS))
            if has_request and not self._channel.receive():
                break
            with self._callback_lock:
                if self._channel.is_open:
                    (self._on_peer_failure if has_request else self._on_tick)()
        self.stop()
