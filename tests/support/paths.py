"""The directories that tests read from."""

from pathlib import Path

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
JOBS = TESTS / "support" / "jobs"
FAKE_NVML = TESTS / "support" / "fake_nvml"
BUNDLES = TESTS / "data" / "bundles"
LOGS = TESTS / "data" / "logs"
