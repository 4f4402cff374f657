import subprocess

import pytest

pytest.register_assert_rewrite("support")

from support.harness import Workspace  # noqa: E402
from support.paths import FAKE_NVML  # noqa: E402


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path)
    yield workspace
    workspace.close()


@pytest.fixture
def fake_nvml(workspace):
    """The CUDA emulator has no NVML. Card 0 reports the Xid that the job writes to the file `xid`."""
    source = FAKE_NVML / "nvml.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", workspace.path / "libnvidia-ml.so.1", source], check=True)
    workspace.env |= {"LD_LIBRARY_PATH": str(workspace.path), "FAKE_XID_FILE": str(workspace.path / "xid")}
