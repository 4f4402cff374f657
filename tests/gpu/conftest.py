"""These tests use the machine's GPU if it has one, and the CUDA emulator otherwise."""

import pytest
import torch

from support.cuda_emulator import emulate


def pytest_runtest_setup(item):
    if item.get_closest_marker("needs_gpu") and not torch.cuda.is_available():
        pytest.skip("the emulator has no cuDNN, Triton, CUDA graphs, NCCL or NVML")


@pytest.fixture(scope="session")
def emulator_environment():
    return emulate.get_environment() or pytest.skip("the emulator needs a torch that is built for CUDA 13")


@pytest.fixture
def workspace(workspace, request):
    """A test marked `needs_emulator` uses the emulator even on a machine with a GPU."""
    if request.node.get_closest_marker("needs_emulator") or not torch.cuda.is_available():
        workspace.env |= request.getfixturevalue("emulator_environment")
    return workspace
