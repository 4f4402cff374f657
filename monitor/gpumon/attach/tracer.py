"""Queues code in a running CPython on x86-64. This script reads a JSON request and prints a JSON reply.

Each call runs in a signal frame, so the kernel saves and restores the thread's state. The thread takes no lock of the C
library, and resumes correctly even if this process is killed.
"""

from __future__ import annotations

import ctypes
import errno
import json
import os
import signal
import struct
import sys
import time
from typing import TypedDict

_CONT, _SINGLESTEP, _GETREGS, _SETREGS, _DETACH, _SYSCALL = 7, 9, 12, 13, 17, 24
_SEIZE, _INTERRUPT, _LISTEN, _TRACESYSGOOD = 0x4206, 0x4207, 0x4208, 1
_WAIT_ALL, _SYSCALL_STOP = 0x40000000, signal.SIGTRAP | 0x80
_MMAP, _SIGACTION, _FUTEX, _TGKILL = 9, 13, 202, 234
_READ_WRITE, _PRIVATE_ANONYMOUS = 3, 0x22
# Indices into user_regs_struct.
_R10, _R9, _R8, _RAX, _RCX, _RDX, _RSI, _RDI, _ORIG_RAX, _RIP, _RSP = 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 19
_ARGUMENT_REGISTERS = (_RDI, _RSI, _RDX, _RCX, _R8, _R9)
_MINUS_ONE, _RESTART = (1 << 64) - 1, (1 << 64) - 512  # -ERESTARTSYS
# glibc installs a handler for this signal when the first thread is created, and ignores it from any other process.
_SETXID = 33
# SA_RESETHAND, SA_RESTART and SA_RESTORER: the kernel removes the handler when it delivers the signal.
_HANDLER_FLAGS = 0x80000000 | 0x10000000 | 0x04000000
# mov $15, %rax; syscall
_SIGRETURN = bytes.fromhex("48c7c00f0000000f05")
_RETURN = b"\xc3"
_SYSCALL_OFFSET, _RED_ZONE = 7, 128

_LIBC_NAMES = (b"/libc.", b"/libc-", b"/ld-musl")

_libc = ctypes.CDLL(None, use_errno=True)


type _Registers = ctypes.Array[ctypes.c_ulong]


class _Request(TypedDict):
    pid: int
    code: str
    symbols: dict[str, int]
    # The address of `_PyRuntime.initialized`.
    initialized_address: int


class _Reply(TypedDict, total=False):
    """Exactly one key is present. `pause` is the seconds for which the target was stopped."""

    pause: float
    error: str
    errno: int | None


class TraceError(Exception):
    """The target is in a state in which code cannot be queued safely."""


class Tracee:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._memory = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        self._signal, self._restorer = _SETXID, 0
        if not self._read_signal_mask("SigCgt") >> (_SETXID - 1) & 1:
            used_mask = (
                self._read_signal_mask("SigCgt") | self._read_signal_mask("SigIgn") | self._read_signal_mask("SigBlk")
            )
            unused_signals = [
                number for number in (signal.SIGURG, signal.SIGWINCH) if not used_mask >> (number - 1) & 1
            ]
            if not unused_signals:
                raise TraceError("it has no signal that is safe to borrow")
            self._signal, self._restorer = unused_signals[0], self._find_in_libc(_SIGRETURN)
            self._handler = self._find_in_libc(_RETURN)

    def queue_code(self, code: bytes, symbols: dict[str, int], initialized_address: int) -> None:
        self._ptrace(_SEIZE, _TRACESYSGOOD)
        self._ptrace(_INTERRUPT)
        if self._wait_for_stop() != signal.SIGTRAP:
            raise TraceError("it is stopped, or was being sent a signal")
        blocked_registers = self._read_registers()
        self._call_function(symbols["mmap"], 0, len(code), _READ_WRITE, _PRIVATE_ANONYMOUS, _MINUS_ONE, 0)
        if (page := self._wait_for_system_call(_MMAP, len(code))) >> 63:
            raise TraceError("it has no memory to spare")
        os.pwrite(self._memory, code, page)
        if os.pread(self._memory, 4, initialized_address) != struct.pack("i", 1):
            raise TraceError("its interpreter is starting or shutting down")
        self._call_function(
            symbols["Py_AddPendingCall"], symbols["PyRun_SimpleString"], page, blocked_registers=blocked_registers
        )
        self._ptrace(_DETACH)

    def _call_function(self, function: int, *arguments: int, blocked_registers: _Registers | None = None) -> None:
        """Leave the thread stopped at the entry of `function`, with the signal frame's return address on its stack."""
        if self._restorer:
            self._install_temporary_handler()
        else:
            self._send_signal()
        self._run_until_signal(_CONT, self._signal)
        if blocked_registers is not None:
            self._interrupt_futex_wait(blocked_registers)
        self._ptrace(_SINGLESTEP, self._signal)
        if self._wait_for_stop() != signal.SIGTRAP or (registers := self._read_registers())[_RDI] != self._signal:
            raise TraceError("it did not take the signal")
        registers[_RIP] = function
        for register, value in zip(_ARGUMENT_REGISTERS, arguments, strict=False):
            registers[register] = value
        self._ptrace(_SETREGS, registers)

    def _interrupt_futex_wait(self, blocked_registers: _Registers) -> None:
        """Make a futex wait return EINTR instead of restarting, so Python runs the queued code and waits again."""
        registers = self._read_registers()
        was_waiting = (blocked_registers[_ORIG_RAX], blocked_registers[_RAX]) == (_FUTEX, _RESTART)
        is_rewound = (registers[_RIP] + 2, registers[_RSP], registers[_RAX]) == (
            blocked_registers[_RIP],
            blocked_registers[_RSP],
            _FUTEX,
        )
        if was_waiting and (is_rewound or (registers[_ORIG_RAX], registers[_RAX]) == (_FUTEX, _RESTART)):
            registers[_RIP], registers[_RAX] = registers[_RIP] + 2 * is_rewound, -errno.EINTR
            self._ptrace(_SETREGS, registers)

    def _install_temporary_handler(self) -> None:
        """Install a one-shot handler in a process that has never had a second thread, and so has none from glibc.

        This takes one system call, for which the tracer itself saves and restores the registers.
        """
        saved_registers, registers = self._read_registers(), self._read_registers()
        action_address = saved_registers[_RSP] - _RED_ZONE - 64
        os.pwrite(self._memory, struct.pack("4Q", self._handler, _HANDLER_FLAGS, self._restorer, 0), action_address)
        call = {_RAX: _SIGACTION, _RDI: self._signal, _RSI: action_address, _RDX: 0, _R10: 8, _ORIG_RAX: _MINUS_ONE}
        for register, value in (call | {_RIP: self._restorer + _SYSCALL_OFFSET}).items():
            registers[register] = value
        self._ptrace(_SETREGS, registers)
        try:
            self._wait_for_system_call(_SIGACTION, action_address)
            self._send_signal()  # With a signal pending, the kernel restarts a system call that the thread was in.
        finally:
            self._ptrace(_SETREGS, saved_registers)

    def _wait_for_system_call(self, system_call: int, second_argument: int) -> int:
        """Run until `system_call` returns, and return its result. A signal handler of the job may make others first."""
        has_entered = False
        while True:
            self._run_until_signal(_SYSCALL, _SYSCALL_STOP)
            registers = self._read_registers()
            if (registers[_ORIG_RAX], registers[_RSI]) == (system_call, second_argument):
                if has_entered:
                    return int(registers[_RAX])
                has_entered = True

    def _run_until_signal(self, request: int, expected_signal: int) -> None:
        forwarded_signal = 0
        while True:
            self._ptrace(request, forwarded_signal)
            _, status = os.waitpid(self._pid, _WAIT_ALL)
            while os.WIFSTOPPED(status) and status >> 16 and os.WSTOPSIG(status) != signal.SIGTRAP:
                self._ptrace(_LISTEN)  # After Ctrl-Z, the target stays stopped until SIGCONT.
                _, status = os.waitpid(self._pid, _WAIT_ALL)
            if not os.WIFSTOPPED(status):
                raise TraceError("it has ended")
            if not status >> 16 and os.WSTOPSIG(status) == expected_signal:
                return
            forwarded_signal = 0 if status >> 16 else os.WSTOPSIG(status)

    def _wait_for_stop(self) -> int:
        _, status = os.waitpid(self._pid, _WAIT_ALL)
        if os.WIFSTOPPED(status) and not status >> 16 and os.WSTOPSIG(status) != signal.SIGTRAP:
            self._ptrace(_DETACH, os.WSTOPSIG(status))
        return os.WSTOPSIG(status) if os.WIFSTOPPED(status) else 0

    def _send_signal(self) -> None:
        _libc.syscall(_TGKILL, self._pid, self._pid, int(self._signal))

    def _read_registers(self) -> _Registers:
        registers = (ctypes.c_ulong * 27)()
        self._ptrace(_GETREGS, registers)
        return registers

    def _ptrace(self, request: int, data: int | _Registers = 0) -> None:
        if _libc.ptrace(request, self._pid, None, ctypes.c_ulong(data) if isinstance(data, int) else data) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def _read_signal_mask(self, name: str) -> int:
        with open(f"/proc/{self._pid}/status", "rb") as status:
            return next(int(line.split()[1], 16) for line in status if line.startswith(name.encode()))

    def _find_in_libc(self, code: bytes) -> int:
        with open(f"/proc/{self._pid}/maps", "rb") as maps:
            address_ranges = [
                line.split()[0].split(b"-") for line in maps if b" r-xp " in line and any(map(line.count, _LIBC_NAMES))
            ]
        for start, end in ((int(start, 16), int(end, 16)) for start, end in address_ranges):
            if (offset := os.pread(self._memory, end - start, start).find(code)) >= 0:
                return start + offset
        raise TraceError("its C library is not one that gpumon knows")


def _handle_request(request: _Request) -> _Reply:
    try:
        target, start_time = Tracee(request["pid"]), time.perf_counter()
        target.queue_code(request["code"].encode() + b"\0", request["symbols"], request["initialized_address"])
    except TraceError as error:
        return {"error": str(error)}
    except OSError as error:
        return {"errno": error.errno}
    return {"pause": time.perf_counter() - start_time}


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    print(json.dumps(_handle_request(json.load(sys.stdin))))
