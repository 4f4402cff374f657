"""The CUDA emulator's own tests, which need a process that it has been loaded into."""

import sys
from pathlib import Path

import pytest

SELF_TEST = Path(__file__).parents[1] / "support" / "cuda_emulator" / "self_test.py"


@pytest.mark.needs_emulator
def test_the_emulator_passes_its_own_tests(workspace):
    result = workspace.run_command(
        sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--noconftest", SELF_TEST
    )
    assert result.returncode == 0, result.stdout[-3000:]
