"""Seeded fuzzing of the readers of the socket, the mmap logs and the journal. ROUNDS=50 fuzzes for longer."""

import json
import os
import random
import shutil
import socket
import sys
import tempfile
from pathlib import Path
from typing import get_args

import psutil
import pytest

from gpumon.forensics import recovery
from gpumon.redaction.masker import Masker
from gpumon.session.collector import Collector
from gpumon.state.events import TYPE_NAMES, HookEvent
from gpumon.storage.bundle.reader import Bundle
from gpumon.storage.mmap_logs import MmapLogs
from gpumon.storage.run_directory import RunDirectory
from gpumon_hooks.formats import events
from support.fuzzing import ROUNDS, corrupt_bytes, corrupt_value
from support.harness import MONITOR_PID, TORCH, Workspace, wait_until

# The job kills its own monitor, and so leaves its mmap logs and a spilled exception behind.
JOB = f"""
import os, time
model = nn.Linear(2, 2)
optimizer = torch.optim.Adam(model.parameters())
for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(8, 2), 2)):
    if step == 3:
        time.sleep(1)
        os.kill({MONITOR_PID}, 9)
        time.sleep(0.2)
    torch.distributions.Normal(model(batch), 1.0).log_prob(batch[:, :1] if step < 3 else torch.ones(7)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(scope="module")
def abandoned_run(tmp_path_factory):
    workspace = Workspace(tmp_path_factory.mktemp("abandoned"))
    workspace.run_gpumon("run", "--", sys.executable, workspace.write_file(TORCH + JOB))
    (path,) = workspace.path.glob(".gpumon/*/")
    wait_until(
        lambda: (
            not psutil.pid_exists(pid := RunDirectory(path).read_metadata()["pid"])
            or psutil.Process(pid).status() == "zombie"
        )
    )
    original = shutil.copytree(path, workspace.path / "original")
    workspace.run_gpumon("list")
    return original


def recover_modified_run(abandoned_run, tmp_path, name, change):
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    run = RunDirectory(shutil.copytree(abandoned_run, tmp_path / "run"))
    (run.path / name).write_bytes(change((run.path / name).read_bytes()))
    recovery.recover_run(run)
    return run


def test_a_run_with_a_corrupted_mmap_log_gets_a_readable_bundle(abandoned_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    generator, tape_presence = random.Random(0), set()
    for name in sorted(path.relative_to(abandoned_run) for path in abandoned_run.glob("flight/*.*")) * 10 * ROUNDS:
        run = recover_modified_run(abandoned_run, tmp_path, name, lambda data: corrupt_bytes(data, generator))
        assert "ended" in run.read_metadata(), name
        if name.suffix != ".spill":  # The spill file holds the only record of the failure.
            assert Bundle(run.bundle_path).read_verdict().cause is not None
            tape_presence.add("tape.json" in Bundle(run.bundle_path))
    assert tape_presence == {True, False}


def test_a_damaged_journal_gives_no_traceback_and_no_unreadable_bundle(abandoned_run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    generator = random.Random(0)

    def corrupt_journal(data):
        lines = data.splitlines()
        index = generator.randrange(len(lines))
        invalid_line = json.dumps(corrupt_value(json.loads(lines[index]), generator), default=repr).encode()
        lines[index] = generator.choice([invalid_line, corrupt_bytes(lines[index], generator)])
        return b"\n".join(lines) + b"\n"

    runs = (recover_modified_run(abandoned_run, tmp_path, "events.jsonl", corrupt_journal) for _ in range(40 * ROUNDS))
    causes = [Bundle(run.bundle_path).read_verdict().cause for run in runs if run.bundle_path.exists()]
    assert causes and all(causes)


@pytest.fixture
def running_collector(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        address = Path(directory, "socket")
        collector = Collector(address, MmapLogs(tmp_path), tmp_path / "events.jsonl", Masker({}))
        collector.start()
        yield collector, address
        collector.stop(timeout=0)
        collector.close_sockets()


def connect_to_collector(address):
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.settimeout(30)
    connection.connect(str(address))
    return connection


def encode_signal_sent(pid):
    return events.encode({"type": "signal_sent", "time": 1.0, "process": "last", "pid": pid, "signal": 1})


def has_received_signal_event(collector: Collector, pid):
    return any(event["type"] == "signal_sent" and event["pid"] == pid for event in collector.snapshot().to_events())


def test_the_collector_survives_any_packet_and_leaks_no_descriptor(abandoned_run, running_collector):
    (collector, address), generator = running_collector, random.Random(0)
    journal = map(json.loads, (abandoned_run / "events.jsonl").read_text().splitlines())
    spilled = MmapLogs(shutil.copytree(abandoned_run / "flight", address.with_name("flight"))).drain_spilled_events()
    hook_types = {TYPE_NAMES[record] for record in get_args(HookEvent)}
    valid_events = [event for event in (*journal, *spilled) if event["type"] in hook_types]
    assert {"process_start", "steps", "distribution", "exception"} <= {event["type"] for event in valid_events}
    with connect_to_collector(address) as connection:
        connection.send(encode_signal_sent(1 << 40))
        wait_until(lambda: has_received_signal_event(collector, 1 << 40))
        descriptor_count = psutil.Process().num_fds()
        for event in valid_events + generator.choices(valid_events, k=3000 * ROUNDS):
            packet = generator.choice(
                [events.encode(corrupt_value(event, generator)), corrupt_bytes(events.encode(event), generator)]
            )
            socket.send_fds(connection, [packet or b"?"], [0])
        connection.send(encode_signal_sent(1 << 41))
        wait_until(lambda: has_received_signal_event(collector, 1 << 41))
        assert psutil.Process().num_fds() < descriptor_count + 10


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_the_collector_closes_a_connection_from_another_user(workspace, running_collector):
    collector, address = running_collector
    for path in (address.parent, address):
        path.chmod(0o777)  # Otherwise the file permissions would reject the client before the collector does.
    client_source = f"""
        import contextlib, os, socket
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        os.setuid(65534)
        connection.connect({str(address)!r})
        with contextlib.suppress(ConnectionError):
            connection.send({encode_signal_sent(7)!r})
            assert connection.recv(1) == b""
    """
    assert workspace.run_command(sys.executable, workspace.write_file(client_source)).returncode == 0
    assert not has_received_signal_event(collector, 7)
