"""The job receives each signal once, and the caller sees the status that the unmonitored job would return."""

import os
import resource
import signal
import sys

import psutil
import pytest

from gpumon.launch.signals import FORWARDED_SIGNALS
from support.harness import GPUMON, wait_until

# Signals are forwarded in order, so SIGRTMAX arrives after any duplicate of an earlier signal.
COUNTING_JOB = """
    import os, signal, sys, time
    received = []
    for number in (*map(int, sys.argv[1:]), signal.SIGRTMAX):
        signal.signal(number, lambda number, _: (received.append(number), os.write(1, b"%d\\n" % number)))
    print(os.getpid(), flush=True)
    while signal.SIGRTMAX not in received:
        time.sleep(0.01)
    """


def start_job(workspace, *command):
    monitor = workspace.start_gpumon("run", "--", *command)
    job = psutil.Process(int(monitor.stdout.readline()))
    workspace.wait_for_event("job_start")
    return monitor, job


def read_remaining_signals(monitor):
    monitor.send_signal(signal.SIGRTMAX)
    numbers = sorted(map(int, monitor.stdout.read().split()))
    assert (numbers.pop(), monitor.wait()) == (signal.SIGRTMAX, 0)
    return numbers


def select_pids(selection, monitor, job):
    """The pids that a sender would select, limited to this test's processes."""
    tree = [psutil.Process(monitor.pid), *psutil.Process(monitor.pid).children(recursive=True)]
    if selection.startswith("pkill -f "):
        return [process.pid for process in tree if selection.removeprefix("pkill -f ") in " ".join(process.cmdline())]
    return {
        "monitor": [monitor.pid],
        "group": [-monitor.pid],
        "monitor, then job": [monitor.pid, job.pid],
        "job, then monitor": [job.pid, monitor.pid],
        "every pid": [process.pid for process in tree],
    }[selection]


SELECTIONS = ["monitor", "group", "every pid", "pkill -f train.py", "pkill -f -m gpumon"]


@pytest.mark.parametrize(
    ("selection", "flags"),
    [
        *((selection, ["-I"]) for selection in SELECTIONS),
        *((selection, []) for selection in ["group", "monitor, then job", "job, then monitor"]),
    ],
)
def test_a_signal_arrives_once(workspace, selection, flags):
    """`-I` disables the hooks, as for a job that is not Python."""
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1]
    monitor, job = start_job(workspace, sys.executable, *flags, workspace.write_file(COUNTING_JOB), *map(int, numbers))
    pids = select_pids(selection, monitor, job)
    for number in numbers:
        for pid in pids:
            os.kill(pid, number)
    assert read_remaining_signals(monitor) == sorted(numbers)


def test_every_forwarded_signal_reaches_the_job_each_time(workspace):
    numbers = sorted(FORWARDED_SIGNALS - {signal.SIGRTMAX})
    assert {signal.SIGALRM, signal.SIGXCPU, signal.SIGTSTP, signal.SIGRTMIN} <= set(numbers)
    monitor, _ = start_job(workspace, sys.executable, workspace.write_file(COUNTING_JOB), *map(int, numbers))
    # The kernel discards pending stop signals when SIGCONT is sent, and the reverse.
    batches = [[number for number in numbers if number != signal.SIGCONT], [signal.SIGCONT]]
    for batch in batches * 2:
        for number in batch:
            monitor.send_signal(number)
        assert sorted(int(monitor.stdout.readline()) for _ in batch) == batch
    assert read_remaining_signals(monitor) == []


def test_a_group_signal_reaches_a_job_that_has_made_its_own_group(workspace):
    script = workspace.write_file("\n    import os; os.setpgid(0, 0)" + COUNTING_JOB)
    monitor, _ = start_job(workspace, sys.executable, script, int(signal.SIGTERM))
    os.killpg(monitor.pid, signal.SIGTERM)
    assert read_remaining_signals(monitor) == [signal.SIGTERM]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL, signal.SIGPIPE, signal.SIGSEGV])
def test_gpumon_dies_of_the_signal_that_killed_the_job_without_a_core(workspace, number):
    def enable_core_dumps():
        resource.setrlimit(resource.RLIMIT_CORE, (resource.getrlimit(resource.RLIMIT_CORE)[1],) * 2)

    monitor = workspace.start_gpumon(
        "run", "--", "sh", "-c", f"ulimit -c 0; kill -{int(number)} $$", preexec_fn=enable_core_dumps
    )
    result = os.waitid(os.P_PID, monitor.pid, os.WEXITED | os.WNOWAIT)
    assert (result.si_code, result.si_status) == (os.CLD_KILLED, number)


@pytest.mark.parametrize("signal_number", [signal.SIGCONT, signal.SIGKILL])
def test_gpumon_stops_and_continues_with_the_job(workspace, signal_number):
    monitor, job = start_job(workspace, sys.executable, workspace.write_file(COUNTING_JOB), int(signal.SIGCONT))
    job.suspend()
    wait_until(lambda: psutil.Process(monitor.pid).status() == psutil.STATUS_STOPPED)
    job.send_signal(signal_number)
    wait_until(lambda: psutil.Process(monitor.pid).status() != psutil.STATUS_STOPPED)
    if signal_number == signal.SIGKILL:
        assert monitor.wait() == -signal.SIGKILL
    else:
        assert read_remaining_signals(monitor) == [signal.SIGCONT]


def test_the_job_inherits_ignored_and_blocked_signals(workspace):
    def change_signals():
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGCHLD):
            signal.signal(number, signal.SIG_IGN)

    command = ("grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status")
    baseline, monitored = (
        workspace.run_command(*prefix, *command, preexec_fn=change_signals) for prefix in ((), (*GPUMON, "run", "--"))
    )
    assert (monitored.stdout, monitored.returncode) == (baseline.stdout, 0)


def test_the_hooks_are_invisible_to_the_jobs_signal_handlers(workspace):
    script = workspace.write_file(
        """
        import signal, traceback
        def handle(number, frame):
            print([entry.name for entry in traceback.extract_stack()], frame.f_code.co_name)
        print(signal.signal(signal.SIGUSR1, handle), signal.getsignal(signal.SIGUSR1) is handle)
        print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)
        signal.raise_signal(signal.SIGUSR1)
        for action in (lambda: signal.raise_signal(signal.SIGINT), lambda: signal.signal(signal.SIGKILL, handle)):
            try:
                action()
            except BaseException:
                print(traceback.format_exc())
        """
    )
    assert (
        workspace.run_monitored(sys.executable, script).stdout == workspace.run_command(sys.executable, script).stdout
    )


def test_the_job_survives_a_killed_parent_and_keeps_its_status(workspace):
    monitor, job = start_job(workspace, sys.executable, workspace.write_file(COUNTING_JOB))
    job.parent().kill()
    assert read_remaining_signals(monitor) == []
