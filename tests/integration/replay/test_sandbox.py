"""A replay changes nothing outside its own directory, reaches no server, and reports what it withheld."""

import socket
import subprocess
import sys
import textwrap

import pytest

from gpumon_replay.sandbox import kernel
from support.harness import TORCH, assert_reproduced

pytestmark = pytest.mark.xdist_group("sandbox")

CAN_UNSHARE = subprocess.run("unshare -Urnm true", shell=True, capture_output=True).returncode == 0
NO_NAMESPACES = "kernel.enter_namespaces = lambda directories: False\n"
NO_LANDLOCK = "kernel.apply_landlock = lambda directories: False\n"
SANDBOXED_SCRIPT = """
import ctypes, errno, io, os, pathlib, shutil, signal, socket, subprocess, sys, threading
from gpumon_replay.sandbox import enter_sandbox, kernel
libc = ctypes.CDLL(None, use_errno=True)
{setup}
JOB = os.path.abspath("job")
os.chdir("scratch")
enter_sandbox([os.getcwd()], "withheld.txt")
"""


def read_tree(directory):
    return {
        str(path): (path.stat().st_mode, path.stat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [directory, *directory.rglob("*")]
    }


def run_sandboxed(workspace, source, setup):
    """Asserts that `source` succeeds and leaves the directory JOB unchanged. Returns the withheld operations."""
    workspace.write_file("old\n", "job/data.txt")
    workspace.write_file("old\n", "job/nested/data.txt")
    (workspace.path / "scratch").mkdir()
    expected = read_tree(workspace.path / "job")
    result = workspace.run_command(
        sys.executable, workspace.write_file(SANDBOXED_SCRIPT.format(setup=setup) + textwrap.dedent(source))
    )
    assert result.returncode == 0, result.stderr
    assert read_tree(workspace.path / "job") == expected
    return (
        (workspace.path / "scratch/withheld.txt").read_text().replace(str(workspace.path / "job"), "JOB").splitlines()
    )


@pytest.fixture(params=["", NO_NAMESPACES + NO_LANDLOCK], ids=["kernel", "audit hook only"])
def setup(request):
    return request.param


@pytest.fixture
def servers():
    """The ports of a TCP and a UDP server on loopback, which must receive nothing."""
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        yield tcp.getsockname()[1], udp.getsockname()[1]
        for server, receive in ((tcp, tcp.accept), (udp, lambda: udp.recv(1))):
            server.setblocking(False)
            with pytest.raises(BlockingIOError):
                receive()


def test_file_operations_succeed_on_shadow_copies(workspace, setup):
    source = """
        data = pathlib.Path(JOB, "data.txt")
        with open(data, "a") as file:
            file.write("new\\n")
        assert data.read_text() == "old\\nnew\\n"
        os.makedirs(f"{JOB}/logs/today")
        pathlib.Path(JOB, "logs/today/a.txt").write_text("a")
        os.replace(f"{JOB}/logs/today/a.txt", data)
        assert (data.read_text(), os.listdir(f"{JOB}/logs/today")) == ("a", [])
        data.chmod(0o600)
        data.unlink()
        assert not data.exists()
        os.symlink(f"{JOB}/nested/data.txt", "symbolic")
        os.link(f"{JOB}/nested/data.txt", "hard")
        for name in ("symbolic", "hard", "../job/relative.txt", "subdirectory/inside.txt", os.devnull):
            pathlib.Path(name).write_text("new")
        shutil.rmtree(f"{JOB}/nested")
        os.remove(f"{JOB}/removed_by_the_job")
    """
    assert run_sandboxed(workspace, source, setup) == [
        "append to JOB/data.txt",
        "create JOB/logs",
        "create JOB/logs/today",
        "write JOB/logs/today/a.txt",
        "move JOB/logs/today/a.txt",
        "write JOB/data.txt",
        "chmod JOB/data.txt",
        "remove JOB/data.txt",
        "write JOB/nested/data.txt",
        "write JOB/relative.txt",
        "remove JOB/nested/data.txt",
        "remove JOB/nested",
        "remove JOB/removed_by_the_job",
    ]


def test_libraries_that_write_files_continue(workspace, setup):
    source = """
        import logging, sqlite3, tempfile, numpy, safetensors.numpy
        logging.basicConfig(filename=f"{JOB}/data.txt")
        logging.error("message")
        with sqlite3.connect(f"{JOB}/metrics.db") as database:
            database.execute("create table metrics (loss)")
        numpy.ones(2).tofile(f"{JOB}/ones.bin")
        safetensors.numpy.save_file({"ones": numpy.ones(2)}, f"{JOB}/ones.safetensors")
        with tempfile.NamedTemporaryFile(dir=JOB) as file:
            file.write(b"new")
        shutil.copy2(f"{JOB}/data.txt", f"{JOB}/nested")
    """
    withheld = run_sandboxed(workspace, source, setup)
    assert {"write JOB/metrics.db", "write JOB/ones.bin", "write JOB/ones.safetensors"} <= set(withheld)


def test_traffic_commands_and_signals_are_skipped(workspace, setup, servers):
    unrelated_process = workspace.start_process("sleep", "600")
    source = f"""
        with socket.create_connection(("127.0.0.1", {servers[0]}), timeout=60) as connection:
            connection.sendall(bytes(4 << 20))
            assert connection.recv(1) == b""
        assert socket.socket(type=socket.SOCK_DGRAM).sendto(b"loss", ("127.0.0.1", {servers[1]})) == 4
        subprocess.run(["tee", f"{{JOB}}/data.txt"], input=bytes(1 << 20), check=True)
        assert os.system(f"rm {{JOB}}/data.txt") == 0
        assert subprocess.check_output(f"TOKEN=secret touch {{JOB}}/new", shell=True) == b""
        os.kill({unrelated_process.pid}, signal.SIGTERM)
        if (child := os.fork()) == 0:
            signal.pause()
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
    """
    assert run_sandboxed(workspace, source, setup) == [
        f"connect to 127.0.0.1:{servers[0]}",
        f"send to 127.0.0.1:{servers[1]}",
        "run tee",
        "run rm",
        "run a shell command",
        f"send signal 15 to pid {unrelated_process.pid}",
    ]
    assert unrelated_process.poll() is None


def test_the_audit_hook_refuses_what_has_no_substitute(workspace, servers):
    source = f"""
        import _socket, pytest
        for operation in (
            lambda: io.FileIO(f"{{JOB}}/data.txt", "w"),
            lambda: os.fchmod(os.open(f"{{JOB}}/nested/data.txt", os.O_RDONLY), 0),
            lambda: os.posix_spawnp("touch", ["touch", f"{{JOB}}/new"], os.environ),
            lambda: _socket.socket().connect(("127.0.0.1", {servers[0]})),
        ):
            with pytest.raises(PermissionError, match="a replay may not"):
                operation()
    """
    expected = ["change JOB/data.txt", "change JOB/nested/data.txt", "run touch", f"send to 127.0.0.1:{servers[0]}"]
    assert run_sandboxed(workspace, source, NO_NAMESPACES + NO_LANDLOCK) == expected


# Without CAP_SYS_ADMIN, as for any user but root. Root keeps CAP_SETFCAP, which it needs to map its uid.
DROP_CAPABILITIES = """
import struct
header, capabilities = struct.pack("Ii", 0x20080522, 0), struct.pack("6I", 1 << 31, 1 << 31, 0, 0, 0, 0)
assert os.geteuid() or libc.capset(header, capabilities) == 0
"""
NEEDS_NAMESPACES = pytest.mark.skipif(not CAN_UNSHARE, reason="needs user namespaces")


@pytest.mark.parametrize(
    "mechanism",
    [
        pytest.param(NO_LANDLOCK, id="namespaces", marks=NEEDS_NAMESPACES),
        pytest.param(NO_LANDLOCK + DROP_CAPABILITIES, id="user namespace", marks=NEEDS_NAMESPACES),
        pytest.param(
            NO_NAMESPACES,
            id="Landlock",
            marks=pytest.mark.skipif(kernel.get_landlock_abi() < 10, reason="needs Landlock with UDP rules"),
        ),
    ],
)
def test_the_kernel_confines_native_code_and_allows_what_cuda_needs(workspace, mechanism, servers):
    workspace.write_file(
        "import subprocess\ndef run_shell(command): return subprocess.call(command, shell=True)",
        "site-packages/compiler.py",
    )
    source = f"""
        assert libc.open(f"{{JOB}}/data.txt".encode(), os.O_WRONLY | os.O_TRUNC) == -1
        assert libc.unlink(f"{{JOB}}/data.txt".encode()) == libc.mkdir(f"{{JOB}}/new".encode(), 0o700) == -1
        for kind, port in zip((socket.SOCK_STREAM, socket.SOCK_DGRAM), {servers}):
            address = socket.AF_INET.to_bytes(2, sys.byteorder) + port.to_bytes(2) + bytes([127, 0, 0, 1]) + bytes(8)
            assert libc.connect(libc.socket(socket.AF_INET, kind, 0), address, len(address)) == -1
        sys.path.append(f"{{JOB}}/../site-packages")
        import compiler, multiprocessing
        assert compiler.run_shell(f"echo new > {{JOB}}/data.txt") != 0
        assert compiler.run_shell("mkdir cache && echo > cache/a && mv cache/a b && echo > /dev/null") == 0
        names = []
        def open_name():
            names.append(libc.open(b"/proc/self/task/%d/comm" % libc.gettid(), os.O_WRONLY | os.O_TRUNC))
        thread = threading.Thread(target=open_name)
        thread.start()
        thread.join()
        assert names[0] >= 0
        multiprocessing.get_context("fork").Lock()  # It creates a file in /dev/shm.
        assert libc.bind(libc.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, 0), b"\\1\\0", 2) == 0
    """
    assert run_sandboxed(workspace, source, mechanism) == []


@pytest.mark.skipif(not kernel.get_landlock_abi(), reason="needs Landlock")
def test_a_move_between_directories_works_under_landlock_abi_1(workspace):
    source = """
        pathlib.Path("staging/kernel.bin").write_text("compiled")
        os.replace("staging/kernel.bin", "kernel.bin")
        assert pathlib.Path("kernel.bin").read_text() == "compiled"
    """
    assert run_sandboxed(workspace, source, NO_NAMESPACES + "kernel.get_landlock_abi = lambda: 1") == []


JOB = """
import ctypes, os, subprocess
from os import remove
OUTPUT = os.path.abspath("output")
os.mkdir(OUTPUT)
class Net(nn.Linear):
    def forward(self, batch):
        {side_effects}
        return super().forward(batch) / batch[:, :1]
model = Net(2, 2)
optimizer = torch.optim.SGD(model.parameters())
model(torch.tensor([[1.0, 1.0], [0.0, 1.0]])).sum().backward()
optimizer.step()
times = {{name: os.stat(f"{{OUTPUT}}/{{name}}").st_mtime_ns for name in sorted(os.listdir(OUTPUT))}}
open("log.txt", "w").write(repr(times))
"""


def assert_output_unchanged(workspace):
    times = {path.name: path.stat().st_mtime_ns for path in sorted((workspace.path / "output").iterdir())}
    assert repr(times) == (workspace.path / "log.txt").read_text()


def test_no_replay_mode_modifies_the_jobs_files(workspace):
    side_effects = """
        with open(f"{OUTPUT}/rows.csv", "a") as file:
            file.write("row")
        torch.save(batch, f"{OUTPUT}/latest.pt")
        assert torch.load(f"{OUTPUT}/latest.pt").equal(batch)
        subprocess.run(["touch", f"{OUTPUT}/marker", f"{OUTPUT}/lock"], check=True)
        remove(f"{OUTPUT}/lock")
    """
    script = JOB.format(side_effects=side_effects.strip())
    outcome = workspace.run_training(script)
    assert_reproduced(outcome, "nonfinite-forward", "/ batch")
    output = workspace.path / "output"
    expected = [f"append to {output}/rows.csv", f"write {output}/latest.pt", "run touch", f"remove {output}/lock"]
    assert outcome.verdict["replay"]["withheld"] == expected
    assert f"withheld from the replay: {expected[0]}" in outcome.stderr

    commands = f"torch.save(args[0], '{output}/from_pdb.pt')\nq\n"
    result = workspace.run_gpumon("replay", "--minimize", "--export", "report", "--pdb", input=commands)
    assert "1 of 2 rows still fails" in result.stdout and "ends with AssertionError" in result.stdout
    assert f"gpumon: withheld: write {output}/from_pdb.pt" in result.stderr

    workspace.write_file(TORCH + script.replace("/ batch[:, :1]", "/ 2"))
    status, verdict = workspace.replay_bundle(outcome.bundles[0], "--source", ".")
    assert (status, verdict["source"]["fault_gone"], verdict["replay"]["withheld"]) == (1, True, expected)
    assert_output_unchanged(workspace)


@pytest.mark.skipif(not (CAN_UNSHARE or kernel.get_landlock_abi()), reason="needs the kernel's enforcement")
def test_a_step_that_needs_a_native_write_is_unavailable(workspace):
    replay = workspace.run_training(
        JOB.format(side_effects='torch.from_file(f"{OUTPUT}/table", True, 4).add_(1)')
    ).verdict["replay"]
    assert replay["outcome"] == "unavailable"
    assert replay["reason"].startswith("with its side effects withheld, the replay raised RuntimeError")
    assert replay["withheld"][0].startswith("an operation in native code")
    assert_output_unchanged(workspace)
