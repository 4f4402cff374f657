"""The third-party imports of each package. import-linter checks the internal layers (see pyproject.toml)."""

import ast
import sys

import pytest

from support.paths import ROOT


def iter_imports(directory):
    paths = list((ROOT / directory).rglob("*.py"))
    assert paths, f"{directory} does not exist or contains no Python files"
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("directory", "allowed_packages"),
    [
        ("hooks/gpumon_hooks", {"torch", "gpumon_hooks"}),
        ("hooks/gpumon_hooks/formats", {"gpumon_hooks"}),
        ("hooks/gpumon_hooks/process", {"gpumon_hooks"}),
        ("hooks/gpumon_replay", {"torch", "gpumon_hooks", "gpumon_replay"}),
    ],
)
def test_the_hooks_import_only_the_standard_library_and_torch(directory, allowed_packages):
    assert {name.partition(".")[0] for name in iter_imports(directory)} - sys.stdlib_module_names <= allowed_packages


PRINT_LOADED_PACKAGES = "import sys\nprint(*{name.partition('.')[0] for name in sys.modules})"


def get_packages_loaded_by_hooks(workspace, source):
    hooked = set(workspace.run_script(source + PRINT_LOADED_PACKAGES).stdout.split())
    baseline = set(workspace.run_command(sys.executable, "train.py").stdout.split())
    return hooked - baseline - {"gpumon_hooks", "sitecustomize"}


def test_a_training_job_loads_nothing_more_from_outside_the_standard_library(workspace):
    source = """import torch
model = torch.nn.Linear(2, 2)
model(torch.ones(2)).sum().backward()
torch.optim.SGD(model.parameters()).step()
"""
    assert get_packages_loaded_by_hooks(workspace, source) <= sys.stdlib_module_names


def test_a_python_without_torch_loads_only_a_few_light_modules(workspace):
    assert get_packages_loaded_by_hooks(workspace, "") <= {
        "__future__",
        "_socket",
        "atexit",
        "faulthandler",
        "importlib",
        "warnings",
    }


def test_the_monitor_never_imports_torch(workspace):
    workspace.write_file(
        """
        import importlib, pkgutil, sys, gpumon
        for module in pkgutil.walk_packages(gpumon.__path__, "gpumon."):
            if not module.name.startswith(("gpumon.__main__", "gpumon.demo.")):
                importlib.import_module(module.name)
        print(sorted({"torch", "numpy", "textual"} & set(sys.modules)))
        """
    )
    assert workspace.run_command(sys.executable, "train.py").stdout == "['textual']\n"
