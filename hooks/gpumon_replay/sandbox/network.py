"""Discards what the step sends through Python's sockets. It reads an end of file in reply."""

from __future__ import annotations

import os
import socket
import threading
from collections.abc import Buffer, Callable

from gpumon_replay.sandbox.patching import patch_function, patch_method
from gpumon_replay.sandbox.policy import Policy, SocketAddress, format_address


def discard_traffic(policy: Policy) -> None:
    def connect(original: Callable[..., object], connection: socket.socket, address: SocketAddress) -> object:
        if policy.allows_address(address):
            return original(connection, address)
        policy.record_withheld(f"connect to {format_address(address)}")
        _connect_to_sink(connection)
        return 0 if original.__name__ == "connect_ex" else None

    def send_datagram(
        original: Callable[..., object], connection: socket.socket, data: Buffer, *args: SocketAddress
    ) -> object:
        if policy.allows_address(args[-1]):
            return original(connection, data, *args)
        policy.record_withheld(f"send to {format_address(args[-1])}")
        return memoryview(data).nbytes

    def skip_lookup(
        _: object, host: object, port: object, family: int = 0, type: int = 0, proto: int = 0, flags: int = 0
    ) -> object:
        return [(family or socket.AF_INET, type or socket.SOCK_STREAM, proto, "", (host, port))]

    for name in ("connect", "connect_ex"):
        patch_method(socket.socket, name, connect)
    patch_method(socket.socket, "sendto", send_datagram)
    patch_function(socket, "getaddrinfo", skip_lookup)


def _connect_to_sink(connection: socket.socket) -> None:
    client, sink = socket.socketpair()
    with client:
        client.setblocking(os.get_blocking(connection.fileno()))
        os.dup2(client.fileno(), connection.fileno(), inheritable=False)
    sink.shutdown(socket.SHUT_WR)
    threading.Thread(target=_drain_socket, args=(sink,), daemon=True).start()


def _drain_socket(sink: socket.socket) -> None:
    with sink:
        sink.setblocking(True)
        while sink.recv(1 << 16):
            pass
