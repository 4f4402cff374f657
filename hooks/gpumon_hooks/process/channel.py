"""Sends events to the monitor. It never blocks: an event that does not fit is spilled to a file, or counted."""

from __future__ import annotations

import _socket
import os
import sys
import time

from gpumon_hooks.formats import events
from gpumon_hooks.settings import config

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

_MAX_SPILL_BYTES = 4 << 20
# Buffers events while the monitor is busy. The kernel caps the size at net.core.wmem_max.
_BUFFER_BYTES = 1 << 20


class Channel:
    def __init__(self) -> None:
        self._socket: _socket.socket | None = None
        self._inode = 0
        self._on_monitor_exit: Callable[[], object] | None = None
        self.reset()

    @classmethod
    def create_secondary(cls) -> Channel:
        """Returns a second connection to the same monitor."""
        other = cls()
        other._on_monitor_exit = other.close
        return other

    @property
    def is_open(self) -> bool:
        return self._on_monitor_exit is not None

    def open(self, on_monitor_exit: Callable[[], object]) -> None:
        """Calls `on_monitor_exit` once the socket is removed.

        A killed monitor leaves its socket, so events are spilled.
        """
        config.load()
        self.reset()
        self._on_monitor_exit = on_monitor_exit

    def disable(self) -> None:
        self._on_monitor_exit = None
        self.close()

    def is_monitor_reachable(self) -> bool:
        return self._try_send(self._encode_packet("hello", {}))

    def reset(self) -> None:
        """Take a new process id and drop the connection. A forked child must not share either with its parent."""
        self.close()
        self.process = f"{os.getpid()}-{time.time_ns():x}"
        self.dropped_count = 0
        self._spilled_bytes = 0

    def close(self) -> None:
        connection, self._socket = self._socket, None
        if connection is not None:
            if self._owns_descriptor(connection):
                connection.close()
            else:
                connection.detach()

    def get_log_path(self, suffix: str) -> str:
        return f"{config.log_directory}/{self.process}.{suffix}"

    def send(self, event_type: str, **fields: object) -> None:
        """Send an event that must not be lost. It goes to the spill file if the socket does not accept it."""
        packet = self._encode_packet(event_type, fields)
        if not self._try_send(packet) and self.is_open:
            self._spill_packet(packet)

    def offer(self, event_type: str, **fields: object) -> None:
        """Send a routine event, which is dropped if the socket does not accept it."""
        if not self._try_send(self._encode_packet(event_type, fields)):
            self.dropped_count += 1

    def send_descriptor(self, descriptor: int, event_type: str, **fields: object) -> None:
        """Send an event with an open file, which then outlives this process."""
        rights = (_socket.SOL_SOCKET, _socket.SCM_RIGHTS, descriptor.to_bytes(4, sys.byteorder))
        try:
            self._get_connection().sendmsg([self._encode_packet(event_type, fields)], [rights], _socket.MSG_NOSIGNAL)
        except OSError:
            self.dropped_count += 1

    def get_descriptor(self) -> int | None:
        """Returns the descriptor to poll, or None if there is no connection."""
        connection = self._socket
        return connection.fileno() if connection is not None and self._owns_descriptor(connection) else None

    def receive(self) -> bytes:
        """Returns one byte, or no bytes if the connection is closed."""
        connection = self._socket
        try:
            return connection.recv(1) if connection is not None and self._owns_descriptor(connection) else b""
        except OSError:
            return b""

    def _encode_packet(self, event_type: str, fields: dict[str, object]) -> bytes:
        return events.encode({"type": event_type, "time": time.time(), "process": self.process, **fields})

    def _try_send(self, packet: bytes) -> bool:
        if not self.is_open or len(packet) > events.MAX_BYTES:
            return False
        try:
            return self._get_connection().send(packet, _socket.MSG_NOSIGNAL) > 0
        except ConnectionError:
            was_connected = self._socket is not None
            self.close()
            return was_connected and self._try_send(packet)
        except FileNotFoundError:
            on_exit, self._on_monitor_exit = self._on_monitor_exit, None
            if on_exit is not None:
                on_exit()
        except OSError:
            pass
        return False

    def _get_connection(self) -> _socket.socket:
        if self._socket is None or not self._owns_descriptor(self._socket):
            self.close()
            connection = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET | _socket.SOCK_NONBLOCK)
            try:
                connection.setblocking(False)  # The job may have set a default timeout.
                connection.setsockopt(_socket.SOL_SOCKET, _socket.SO_SNDBUF, _BUFFER_BYTES)
                connection.connect(config.socket_path)
                # After a run has ended, another user could bind a socket at the same path.
                peer = connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
                if int.from_bytes(peer[4:8], sys.byteorder) != os.geteuid():
                    raise PermissionError
            except OSError:
                connection.close()
                raise
            self._socket, self._inode = connection, os.fstat(connection.fileno()).st_ino
        return self._socket

    def _owns_descriptor(self, connection: _socket.socket) -> bool:
        """A job that closes every descriptor may have reused this descriptor's number for a socket of its own."""
        try:
            return os.fstat(connection.fileno()).st_ino == self._inode
        except OSError:
            return False

    def _spill_packet(self, packet: bytes) -> None:
        self._spilled_bytes += len(packet)
        if self._spilled_bytes > _MAX_SPILL_BYTES:
            self.dropped_count += 1
            return
        try:
            descriptor = os.open(self.get_log_path("spill"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            try:
                os.write(descriptor, len(packet).to_bytes(4, "little") + packet)
            finally:
                os.close(descriptor)
        except OSError:
            self.dropped_count += 1


channel = Channel()
