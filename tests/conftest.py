import importlib.util
import logging
import os
import platform
import sys

import pytest

# Set before anything imports torch_xla, and inherited by child processes: no test may ask the metadata host.
os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="none", PJRT_DEVICE="CPU")

XLA_IS_EXPECTED = sys.platform == "linux" and platform.machine() == "x86_64"


def pytest_runtest_setup(item):
    if item.get_closest_marker("xla") and importlib.util.find_spec("torch_xla") is None:
        pytest.skip("torch_xla is not installed; it has wheels for Linux x86-64 only")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and XLA_IS_EXPECTED and item.get_closest_marker("xla"):
        report.outcome = "failed"
        report.longrepr = f"An XLA test must not be skipped on Linux x86-64: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, caplog):
    import torch

    monkeypatch.chdir(tmp_path)
    torch.set_num_threads(1)  # The suite runs one worker per core.
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [caplog.handler])
