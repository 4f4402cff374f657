"""The job's parent process, and a second process that stays in the monitor's process group.

Run as a script, without site-packages: /proc/self/fd/SCRIPT CONTROL COMMAND...
Both processes start with every signal blocked, and report each one that they receive. From these reports the monitor
infers whether the job has received it too. The parent also reports the job's stops and its exit status, and leads the
job's session if it has one of its own. It outlives the monitor.
"""

import _signal as signals  # type: ignore[import-not-found]  # Importing `signal` would delay the job by several ms.
import _thread
import fcntl
import marshal
import os
import select
import sys
import termios
import time

# Each report is a line with one of these types and an integer.
STARTED, START_FAILED, STOPPED, EXITED = "started", "start_failed", "stopped", "exited"
PARENT_SIGNAL, GROUP_SIGNAL = "parent_signal", "group_signal"

_REPORTED_SIGNALS = signals.valid_signals() - {signals.SIGCHLD}
_RESUME_INTERVAL_SECONDS, _PARENT_POLL_SECONDS = 0.05, 1.0


def run_sentinel(control: int) -> None:
    monitor_pid = os.getppid()
    # Python has changed the dispositions of SIGINT, SIGPIPE and SIGXFSZ, and `waitpid` fails while SIGCHLD is ignored.
    job_dispositions = {
        signals.SIGINT: signals.SIG_IGN if signals.getsignal(signals.SIGINT) == signals.SIG_IGN else signals.SIG_DFL,
        signals.SIGPIPE: signals.SIG_DFL,
        signals.SIGXFSZ: signals.SIG_DFL,
        signals.SIGCHLD: signals.signal(signals.SIGCHLD, signals.SIG_DFL),
    }
    os.set_inheritable(control, False)
    os.close(int(os.path.basename(sys.argv[0])))
    with open(control, "rb", closefd=False) as requests:
        command, environment, original_mask, has_own_session = marshal.load(requests)
    group_sentinel_pid = _start_group_sentinel(control)
    if has_own_session:
        os.setsid()
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    error_reader, error_writer = os.pipe()
    if (job_pid := os.fork()) == 0:
        try:
            if has_own_session:
                os.setpgid(0, 0)
                os.tcsetpgrp(0, os.getpid())
            for number, disposition in job_dispositions.items():
                signals.signal(number, disposition)
            signals.pthread_sigmask(signals.SIG_SETMASK, original_mask)
            os.execvpe(command[0], command, environment)
        except OSError as error:
            os.write(error_writer, b"%d" % (error.errno or 0))
        finally:
            os._exit(1)
    os.close(error_writer)
    if not has_own_session:
        os.setsid()
    while signals.sigtimedwait(_REPORTED_SIGNALS, 0):  # These were sent to the group, or before the job existed.
        pass
    if error_number := os.read(error_reader, 16):
        _send_report(control, START_FAILED, int(error_number))
    else:
        _send_report(control, STARTED, job_pid)
        _close_descriptors(control, start=int(has_own_session))
        _thread.start_new_thread(_report_signals, (control, PARENT_SIGNAL))
        _report_status_changes(control, job_pid, monitor_pid)
    os.kill(group_sentinel_pid, signals.SIGKILL)
    os.waitpid(group_sentinel_pid, 0)
    if has_own_session:
        os.tcsetpgrp(0, os.getpid())  # The exit of a session leader sends SIGHUP to the foreground process group.


def _start_group_sentinel(control: int) -> int:
    parent_pid = os.getpid()
    if (pid := os.fork()) == 0:
        _close_descriptors(control)
        _thread.start_new_thread(_report_signals, (control, GROUP_SIGNAL))
        while os.getppid() == parent_pid:  # If the parent is killed, the monitor needs end-of-file on `control`.
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(0)
    return pid


def _close_descriptors(control: int, start: int = 0) -> None:
    """A reader or writer of the job's pipes must see them close when the job closes them."""
    os.closerange(start, control)
    os.closerange(control + 1, os.sysconf("SC_OPEN_MAX"))


def _report_signals(control: int, report_type: str) -> None:
    while True:
        _send_report(control, report_type, signals.sigwait(_REPORTED_SIGNALS))


def _report_status_changes(control: int, job_pid: int, monitor_pid: int) -> None:
    """The monitor stops itself for each STOPPED report, and acknowledges it with one byte when it runs again."""
    is_stopped = has_exited = False
    while not has_exited:
        _, status = os.waitpid(job_pid, os.WUNTRACED | os.WCONTINUED)
        if has_exited := os.WIFEXITED(status) or os.WIFSIGNALED(status):
            _send_report(control, EXITED, os.waitstatus_to_exitcode(status))
        if is_stopped:
            _resume_monitor(control, monitor_pid)
        if is_stopped := os.WIFSTOPPED(status):
            _send_report(control, STOPPED, os.WSTOPSIG(status))


def _resume_monitor(control: int, monitor_pid: int) -> None:
    poller = select.poll()
    poller.register(control, select.POLLIN)
    try:
        while not poller.poll(_RESUME_INTERVAL_SECONDS * 1000):
            _send_report(control, PARENT_SIGNAL, signals.SIGCONT)  # Stops the monitor from forwarding it.
            os.kill(monitor_pid, signals.SIGCONT)
        os.read(control, 1)
    except OSError:  # The monitor has exited.
        pass


def _send_report(control: int, report_type: str, value: int) -> None:
    try:  # noqa: SIM105
        os.write(control, f"{report_type} {value}\n".encode())
    except OSError:  # The monitor has exited.
        pass


if __name__ == "__main__":
    run_sentinel(int(sys.argv[1]))
