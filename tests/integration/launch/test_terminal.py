"""The dashboard in a real terminal: a pseudo-terminal, and tmux."""

import contextlib
import os
import pty
import re
import select
import shlex
import shutil
import signal
import sys
import termios

import psutil
import pytest

from support.harness import GPUMON, wait_until
from support.screens import MARKUP, RECORDED_BUNDLE


class Terminal:
    def __init__(self, workspace, *arguments, program=GPUMON):
        self.pid, self._master = pty.fork()
        if self.pid == 0:
            os.chdir(workspace.path)
            termios.tcsetwinsize(0, (24, 80))
            for number in (signal.SIGINT, signal.SIGTSTP):
                signal.signal(number, signal.SIG_DFL)
            os.execvpe(program[0], [*program, *map(str, arguments)], workspace.env | {"TERM": "xterm-256color"})
        self._unmatched_output = self.output = b""

    def expect(self, text):
        def has_received_text():
            with contextlib.suppress(OSError):
                while select.select([self._master], [], [], 0)[0]:
                    data = os.read(self._master, 1 << 16)
                    self._unmatched_output, self.output = self._unmatched_output + data, self.output + data
            return text.encode() in re.sub(rb"\x1b\[[0-9;]*m", b"", self._unmatched_output)

        wait_until(has_received_text)
        self._unmatched_output = self._unmatched_output.partition(text.encode())[2]

    def send_keys(self, keys):
        os.write(self._master, keys.encode())

    def wait_for_exit(self):
        pid, self.pid = self.pid, None
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    def close(self):
        if self.pid:
            for process in psutil.Process(self.pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    process.kill()
            os.killpg(self.pid, signal.SIGKILL)
            self.wait_for_exit()
        os.close(self._master)


PROMPTING_JOB = "import sys\nprint('terminal', sys.stdout.isatty())\nprint('got', input())"
ignore_fork_warning = pytest.mark.filterwarnings("ignore:This process.*multi-threaded")


@ignore_fork_warning
def test_closing_the_dashboard_connects_the_terminal_to_the_job(workspace):
    with contextlib.closing(
        Terminal(workspace, "run", "--", sys.executable, workspace.write_file(PROMPTING_JOB))
    ) as terminal:
        terminal.expect("terminal True")
        terminal.send_keys("q")
        terminal.expect("The job is still running")
        terminal.send_keys("q")
        terminal.expect("\x1b[?1049l")
        terminal.expect("terminal True")
        terminal.send_keys("keys\n")
        terminal.expect("got keys")
        assert terminal.wait_for_exit() == 0


@ignore_fork_warning
def test_the_job_can_be_stopped_from_the_dashboard(workspace):
    with contextlib.closing(
        Terminal(workspace, "run", "--", sys.executable, workspace.write_file(PROMPTING_JOB))
    ) as terminal:
        terminal.expect("terminal True")
        terminal.send_keys("q")
        terminal.expect("The job is still running")
        terminal.send_keys("s")
        terminal.expect("KeyboardInterrupt")
        assert (terminal.wait_for_exit(), workspace.read_outcome().bundles) == (-signal.SIGINT, [])


def close_dashboard(terminal, key="q"):
    terminal.expect("ready")
    terminal.send_keys("q")
    terminal.expect("The job is still running")
    terminal.send_keys(key)
    terminal.expect("\x1b[?1049l")
    terminal.expect("ready")


def format_run_command(workspace, source, *flags):
    return shlex.join([*GPUMON, "run", *flags, "--", sys.executable, str(workspace.write_file(source))])


@ignore_fork_warning
def test_after_the_dashboard_echo_follows_the_job_and_input_is_not_logged(workspace):
    source = """
        import getpass, sys
        print("password length", len(getpass.getpass("ready: ")))
        print("input length", len(sys.stdin.read()))
        """
    with contextlib.closing(Terminal(workspace, "run", "--", sys.executable, workspace.write_file(source))) as terminal:
        close_dashboard(terminal)
        terminal.send_keys("hidden-text\n")
        terminal.expect("password length 11")
        terminal.send_keys("visible-text\nab\x7fc\n\x04")
        terminal.expect("input length 16")
        assert (
            terminal.wait_for_exit(),
            b"hidden-text" in terminal.output,
            terminal.output.count(b"visible-text"),
        ) == (0, False, 1)
    assert "-text" not in next(workspace.path.glob(".gpumon/*/output.log")).read_text()


@ignore_fork_warning
def test_under_the_dashboard_the_job_has_a_controlling_terminal(workspace):
    source = """
        print("ready", file=open("/dev/tty", "w"), flush=True)
        print("got", open("/dev/tty").readline())
        """
    with contextlib.closing(Terminal(workspace, "run", "--", sys.executable, workspace.write_file(source))) as terminal:
        close_dashboard(terminal)
        terminal.send_keys("answer\n")
        terminal.expect("got answer")
        assert terminal.wait_for_exit() == 0


@ignore_fork_warning
@pytest.mark.parametrize("flags", [(), ("--headless",)], ids=["dashboard", "headless"])
def test_ctrl_z_stops_the_job_and_returns_the_keyboard_to_the_shell(workspace, flags):
    with contextlib.closing(Terminal(workspace, "--norc", "+o", "history", "-i", program=["bash"])) as terminal:
        terminal.send_keys(format_run_command(workspace, "print('ready')\nprint('got', input())", *flags) + "\n")
        terminal.expect("ready") if flags else close_dashboard(terminal)
        job = psutil.Process(workspace.wait_for_event("job_start")["pid"])
        terminal.send_keys("\x1a")
        terminal.expect("Stopped")
        assert job.status() == psutil.STATUS_STOPPED
        terminal.send_keys("echo status $?\n")
        terminal.expect(f"status {128 + signal.SIGTSTP}")
        for index in range(10):
            terminal.send_keys(f"echo result $(({index} * 2))\n")
            terminal.expect(f"result {index * 2}")
        terminal.send_keys("fg; exit $?\n")
        wait_until(lambda: job.status() != psutil.STATUS_STOPPED)
        terminal.send_keys("keys\n")
        terminal.expect("got keys")
        assert terminal.wait_for_exit() == 0


@ignore_fork_warning
def test_ctrl_z_without_a_shell_does_not_leave_the_job_stopped(workspace):
    source = """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTSTP])
        print("ready")
        signal.sigwait([signal.SIGTSTP])
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTSTP])
        signal.raise_signal(signal.SIGTSTP)
        print("continued")
        """
    with contextlib.closing(Terminal(workspace, "run", "--", sys.executable, workspace.write_file(source))) as terminal:
        close_dashboard(terminal)
        terminal.send_keys("\x1a")
        terminal.expect("continued")
        assert terminal.wait_for_exit() == 0


@ignore_fork_warning
@pytest.mark.parametrize("mode", ["headless", "after the dashboard", "in the dashboard"])
def test_ctrl_c_stops_a_shell_loop(workspace, mode):
    command = format_run_command(workspace, "print('ready')\ninput()", *["--headless"] * (mode == "headless"))
    script = f"for index in 1 2; do touch started-$index; {command}; done"
    with contextlib.closing(Terminal(workspace, "-c", script, program=["bash"])) as terminal:
        if mode == "in the dashboard":
            close_dashboard(terminal, key="s")
        else:
            terminal.expect("ready") if mode == "headless" else close_dashboard(terminal)
            terminal.send_keys("\x03")
        terminal.expect("KeyboardInterrupt")
        assert (terminal.wait_for_exit(), (workspace.path / "started-2").exists()) == (-signal.SIGINT, False)


@ignore_fork_warning
def test_the_dashboard_closes_for_a_background_job_which_survives_the_terminal(workspace):
    workspace.write_file("import os, time\nwhile not os.path.exists('go'): time.sleep(0.02)\nraise ValueError('late')")
    arguments = ("run", "--", "sh", "-c", '"$0" train.py &', sys.executable)
    try:
        with contextlib.closing(Terminal(workspace, *arguments)) as terminal:
            terminal.expect("continues in the background")
            assert terminal.wait_for_exit() == 0
    finally:
        (workspace.path / "go").touch()
    verdict = workspace.wait_for_event("verdict", lambda event: event["final"])["verdict"]
    assert verdict["cause"]["summary"] == "ValueError: late"


@ignore_fork_warning
def test_a_headless_job_has_a_terminal_when_gpumon_has_one(workspace):
    with contextlib.closing(
        Terminal(workspace, "run", "--headless", "--", sys.executable, workspace.write_file(PROMPTING_JOB))
    ) as terminal:
        terminal.expect("terminal True")
        terminal.send_keys("keys\n")
        terminal.expect("got keys")
        assert terminal.wait_for_exit() == 0


@ignore_fork_warning
@pytest.mark.parametrize(("variables", "is_coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_no_color_is_honoured(workspace, variables, is_coloured):
    workspace.env = {name: value for name, value in workspace.env.items() if name != "NO_COLOR"} | variables
    with contextlib.closing(Terminal(workspace, "show", RECORDED_BUNDLE)) as terminal:
        terminal.expect("quit")
        codes = {
            code for parameters in re.findall(rb"\x1b\[([0-9;]*)m", terminal.output) for code in parameters.split(b";")
        }
        # Reset, bold, faint, reverse, and the default foreground and background colours.
        assert bool(codes - {b"", b"0", b"1", b"2", b"7", b"39", b"49"}) == is_coloured


@pytest.fixture
def tmux(workspace):
    def run_tmux(*arguments):
        result = workspace.run_command("tmux", "-u", "-S", "tmux.socket", "-f", os.devnull, *arguments)
        assert result.returncode == 0, result.stderr
        return result.stdout

    yield run_tmux
    run_tmux("kill-server")


@pytest.mark.skipif(not shutil.which("tmux"), reason="needs tmux")
def test_a_post_mortem_survives_tmux_and_resizing_and_restores_the_screen(tmux):
    def wait_for_text(*texts):
        wait_until(lambda: all(text in tmux("capture-pane", "-p") for text in texts))

    def is_rendered_at_size(width, height):
        lines = tmux("capture-pane", "-p").splitlines()
        return len(lines) == height and "quit" in lines[-1] and {len(line) for line in lines[2:-1]} == {width}

    command = shlex.join([*GPUMON, "show", str(RECORDED_BUNDLE)])
    tmux("new-session", "-d", "-x", "80", "-y", "24", f"echo before; {command}; echo status $?; sleep 600")
    wait_for_text("FAILED", "[Cause]")
    wait_until(lambda: is_rendered_at_size(80, 24))
    column = tmux("capture-pane", "-p").splitlines()[1].index("Output") + 1
    tmux("send-keys", "-l", f"\x1b[<0;{column};2M\x1b[<0;{column};2m")  # An SGR mouse click.
    wait_for_text(MARKUP, "[7 Output]")
    for width, height in ((200, 50), (60, 18)):
        tmux("resize-window", "-x", width, "-y", height)
        wait_until(lambda width=width, height=height: is_rendered_at_size(width, height))
    tmux("resize-window", "-x", "30", "-y", "12")
    wait_for_text("enlarge for more")
    tmux("resize-window", "-x", "120", "-y", "40")
    tmux("send-keys", "Tab", "Right", "Right", "Right")
    wait_for_text("»NaN«")
    tmux("send-keys", "q")
    wait_for_text("before", "sample 363 of the dataset", "status 0")
