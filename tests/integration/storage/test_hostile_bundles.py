"""An untrusted bundle executes no code, and a damaged or malicious one is rejected with little memory and CPU time."""

import json
import pickle
import platform
import random
import resource
import sys
import zipfile

import pytest

import gpumon
from gpumon.errors import BadInput
from gpumon.forensics import sharing
from gpumon.storage.bundle.reader import Bundle
from support.harness import rewrite_bundle
from support.screens import RECORDED_BUNDLE

COMMANDS = [["show", "--json"], ["replay", "--trust"], ["share"], ["add-core", RECORDED_BUNDLE]]


def write_with_replaced_member(path, name, chunks, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(RECORDED_BUNDLE) as source, zipfile.ZipFile(path, "w", method, compresslevel=1) as target:
        for other in set(source.namelist()) - {name}:
            target.writestr(source.getinfo(other), source.read(other))
        with target.open(name, "w") as member:
            member.writelines(chunks)


def write_with_extra_members(path, names):
    path.write_bytes(RECORDED_BUNDLE.read_bytes())
    with zipfile.ZipFile(path, "a") as archive:
        for name in names:
            archive.writestr(name, "")


def write_with_flipped_bit(path):
    data = bytearray(RECORDED_BUNDLE.read_bytes())
    data[data.index(b"tensors/weights.safetensors") + 3000] ^= 1
    path.write_bytes(data)


MEBIBYTE = b" " * (1 << 20)
MALFORMED_BUNDLES = {
    "cut": (lambda path: path.write_bytes(RECORDED_BUNDLE.read_bytes()[:30_000]), "cut short"),
    "flipped": (write_with_flipped_bit, "damaged"),
    "long document": (lambda path: write_with_replaced_member(path, "verdict.json", [MEBIBYTE] * 17), "over 16 MiB"),
    "many values": (
        lambda path: write_with_replaced_member(path, "verdict.json", [b"[", b"[]," * 1_000_000, b"0]"]),
        "values",
    ),
    "bomb": (
        lambda path: write_with_replaced_member(path, "objects/0.pickle", [MEBIBYTE * 16] * 28),
        "unpack to 448 MiB",
    ),
    "other method": (
        lambda path: write_with_replaced_member(path, "manifest.json", [MEBIBYTE], zipfile.ZIP_BZIP2),
        "deflate",
    ),
    "many members": (
        lambda path: write_with_extra_members(path, (f"{number:01000}" for number in range(5000))),
        "directory",
    ),
    "deep": (
        lambda path: write_with_replaced_member(path, "verdict.json", [b"[" * 100_000, b"]" * 100_000]),
        "damaged",
    ),
    "nearly as deep": (
        lambda path: write_with_replaced_member(path, "verdict.json", [b"[" * 900, b"]" * 900]),
        "nested",
    ),
    "escaping": (lambda path: write_with_extra_members(path, ["objects/../../x\x1b[2J"]), "leads out"),
    "absolute": (lambda path: write_with_extra_members(path, ["/tmp/x"]), "leads out"),
    "twins": (lambda path: write_with_extra_members(path, ["tape.json"]), "share a name"),
    "newer": (lambda path: write_with_replaced_member(path, "manifest.json", [b'{"format": 2}']), "upgrade"),
}


def limit_resources():
    resource.setrlimit(resource.RLIMIT_AS, (400 << 20, 400 << 20))
    resource.setrlimit(resource.RLIMIT_CPU, (5, 5))


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("case", MALFORMED_BUNDLES)
def test_a_malformed_bundle_is_rejected_in_one_line_within_memory_and_cpu_limits(workspace, case):
    (write_bundle, reason), path = MALFORMED_BUNDLES[case], workspace.path / "bad.zip"
    write_bundle(path)
    for command in COMMANDS if case in ("cut", "many values", "bomb", "deep", "escaping") else COMMANDS[:1]:
        result = workspace.run_gpumon(*command, path, preexec_fn=limit_resources)
        assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), (command, result.stderr)
        assert reason in result.stderr and "\x1b" not in result.stderr, command
    with pytest.raises(BadInput, match=reason):
        gpumon.load(path)
    assert [file.name for file in workspace.path.iterdir()] == ["bad.zip"]


def test_documents_of_the_wrong_shape_are_shared_or_refused(tmp_path):
    generator, outcomes = random.Random(0), set()

    def corrupt_value(value):
        if generator.random() < 0.002:
            return generator.choice([None, 0, -1, 1e300, "", "text", [], {}])
        if isinstance(value, dict):
            return {name: corrupt_value(item) for name, item in value.items()}
        return list(map(corrupt_value, value)) if isinstance(value, list) else value

    def corrupt_member(name, data):
        return json.dumps(corrupt_value(json.loads(data))) if name.endswith(".json") else data

    for _ in range(40):
        try:
            copied = sharing.build_shared_members(
                Bundle(rewrite_bundle(RECORDED_BUNDLE, tmp_path / "bad.zip", corrupt_member)), with_output=True
            )
            outcomes.add(frozenset(copied) == frozenset(sharing.MEMBER_DESCRIPTIONS))
        except BadInput:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


class FileCreatingPickle:
    def __reduce__(self):
        return open, (self.path, "w")


def test_only_replay_with_trust_executes_code_from_a_bundle(workspace):
    payload, marker_path = FileCreatingPickle(), workspace.path / "sprung"
    payload.path = str(marker_path)
    python = workspace.write_file(f"#!/bin/sh\ntouch {marker_path}-python\n", "python")
    python.chmod(0o700)

    def insert_payload(name, data):
        if name == "environment.json":
            return json.dumps(json.loads(data) | {"python": str(python)})
        if name == "tape.json":
            tape = json.loads(data)
            tape["fault"]["python_version"] = platform.python_version()
            return json.dumps(tape)
        return pickle.dumps(payload) if name.endswith(".pickle") else data

    path = rewrite_bundle(RECORDED_BUNDLE, workspace.path / "armed.zip", insert_payload)
    for command in (["show", "--text", "--html=a", "--markdown=b"], ["show", "--json"], ["share"]):
        assert workspace.run_gpumon(*command, path).returncode == 0
    crash = gpumon.load(path)
    assert crash.batches and crash.weights and crash.distributions and repr(crash)
    for flags in ([], ["--minimize", "--export", "out", "--pdb"], ["--device", "both"]):
        result = workspace.run_gpumon("replay", path, *flags)
        assert (result.returncode, "not made by you" in result.stderr, "--trust" in result.stderr) == (2, True, True)
    assert not list(workspace.path.glob("sprung*"))
    _, verdict = workspace.replay_bundle(path, "--trust", "--python", sys.executable)
    assert (verdict["replay"]["withheld"], list(workspace.path.glob("sprung*"))) == ([f"write {marker_path}"], [])


def test_an_empty_key_produces_no_signature(workspace):
    workspace.write_file("", "state/gpumon/key")
    assert workspace.run_script("raise ValueError").read_member("manifest.json")["signature"] is None
