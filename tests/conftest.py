import gc
import logging
import os
import platform
import sys
from pathlib import Path

import pytest
from operators.engines import QUICK_COMPILES

XLA_IS_EXPECTED = sys.platform == "linux" and platform.machine() == "x86_64"
STAND_INS = Path(__file__).parent / "stand_ins"


def pytest_addoption(parser):
    names = ("xla", "tpu", "hpu", "torch_tpu")
    parser.addoption(
        "--device", default="xla", choices=names, help="the accelerator for tests/conformance, and for replay"
    )
    parser.addoption("--hardware", choices=names, help="the same, but on the real device")
    parser.addoption("--mesh", action="store_true", help="run tests/mesh, which puts the process in SPMD mode for good")
    parser.addoption("--torchvision", action="store_true", help="also run the tests that need torchvision")
    parser.addoption("--libraries", action="store_true", help="run tests/libraries, which needs those libraries")
    parser.addoption("--tpu-compiler", action="store_true", help="run tests/dry_run with libtpu, not its stand-in")


def pytest_ignore_collect(collection_path, config):
    options = {"mesh": "mesh", "test_tpu_compiler.py": "tpu_compiler", "test_torchvision.py": "torchvision"}
    option = {**options, "libraries": "libraries"}.get(collection_path.name)
    return True if option and not config.getoption(option) else None


def pytest_configure(config):
    """This comes before anything imports torch, and child processes inherit it."""
    if config.getoption("hardware"):
        config.option.device = config.getoption("hardware")
        return
    # No test may ask the metadata host.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="none", PJRT_DEVICE="CPU")
    os.environ.setdefault("XLA_FLAGS", QUICK_COMPILES)
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Tests count compiles, so no earlier run may help them.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Each child would compile the package again.
    if config.getoption("mesh"):
        os.environ["CPU_NUM_DEVICES"] = "4"
    if (vendor := STAND_INS / f"for_{config.getoption('device')}").is_dir():
        sys.path[:0] = folders = [str(vendor), str(STAND_INS)]
        os.environ.update(PYTHONPATH=os.pathsep.join(folders), STAND_IN=config.getoption("device"))


def pytest_collection_finish():
    # With a handler of pytest's on this logger, Dynamo would write out each graph and guard.
    logging.getLogger("torch.__trace").addHandler = lambda handler: None
    gc.freeze()  # Otherwise each full collection walks the objects of all imported libraries.


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("xla"):
        import engine_kits

        only = metafunc.definition.get_closest_marker("engine")
        names = [kit.name for kit in engine_kits.installed()] or list(engine_kits.KITS)
        metafunc.parametrize("engine", [name for name in names if not only or name in only.args], indirect=True)


@pytest.fixture(autouse=True)
def engine(request):
    """The kit of the engine that a test with the mark `xla` runs on."""
    import engine_kits

    if request.node.get_closest_marker("xla") and not engine_kits.installed():
        pytest.skip("No XLA engine is installed")
    if kit := engine_kits.KITS.get(getattr(request, "param", None)):
        from sparkgap.backends.xla import library

        library()  # It sets XLA's flags, which is too late once a test has started the runtime by itself.
    elif kit := engine_kits.STAND_INS.get(getattr(request, "param", None)):
        from sparkgap.backends import catalogue

        catalogue.backend(kit.name).load()  # After a backward pass on the CPU, autograd takes no further device.
    return kit


def pytest_itemcollected(item):
    if item.path.parent.name == "contracts":
        item.add_marker("contract")


def pytest_collection_modifyitems(config, items):
    """A test for one engine alone is not skipped under another, but left out."""
    absent = [item for item in items if item.get_closest_marker("engine") and item.get_closest_marker("skip")]
    config.hook.pytest_deselected(items=absent)
    items[:] = [item for item in items if item not in absent]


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
    if launches := sys.modules.get("sparkgap.engines.jax.launches"):
        launches._on_host.clear()  # A small tensor that an earlier test has left would be sent amid this one's steps.


@pytest.fixture
def runtime():
    """The engine of one device, in the state that it has during a run."""
    from sparkgap.backends.xla import XLABackend

    runtime = XLABackend().start(0)
    with runtime.activated():
        yield runtime


@pytest.fixture
def same_on_both(runtime):
    """Checks that a function of random tensors has the CPU's values and gradients on XLA."""
    import torch
    from harness import assert_same

    def results(function, shapes, device):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).to(device).requires_grad_() for shape in shapes]
        output = function(*inputs)
        weights = torch.randn(output.shape).to(device)
        grads = torch.autograd.grad(output, inputs, weights) if output.requires_grad else None
        runtime.flush()
        return output, grads

    return lambda function, *shapes: assert_same(
        results(function, shapes, runtime.device), results(function, shapes, "cpu"), 2e-5
    )
