"""What holds with no vendor library, and what a missing or broken one is told."""

import importlib
import importlib.metadata
import sys

import engine_kits
import lightning as L
import pytest
import torch
from harness import in_new_process
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from vendors import BACKENDS

import sparkgap
from sparkgap.engines.torch_xla import loader


def test_import_loads_no_library_and_changes_nothing():
    in_new_process("""
        import os, sys
        environment = dict(os.environ)
        import sparkgap
        assert not {"torch", "torch_xla", "jax", "lightning"} & set(sys.modules)

        import torch, lightning
        environment, clip = dict(os.environ), torch.nn.utils.clip_grad_norm_
        for name in sparkgap.__all__:
            getattr(sparkgap, name)
        assert not [name for name in sys.modules if name.startswith(("torch_xla", "_XLAC", "jax"))]
        assert (dict(os.environ), torch.nn.utils.clip_grad_norm_) == (environment, clip)
        assert lightning.pytorch.accelerators.AcceleratorRegistry["tpu"]["accelerator"].__module__.startswith("light")
    """)


def test_an_unknown_name_is_an_attribute_error():
    assert set(sparkgap.__all__) <= set(dir(sparkgap))
    with pytest.raises(AttributeError, match="'XLA'"):
        sparkgap.XLA  # noqa: B018


def test_without_an_engine_the_error_names_both_ways(monkeypatch):
    engine_kits.uninstall(monkeypatch)
    for accelerator in (sparkgap.XLAAccelerator, sparkgap.TPUAccelerator):
        assert (accelerator.is_available(), accelerator.auto_device_count()) == (False, 0)
    with pytest.raises(ModuleNotFoundError, match=r"not installed.*`jax` extra.*`xla` extra"):
        sparkgap.SingleDeviceXLAStrategy()


@pytest.fixture
def import_fails_with(monkeypatch):
    def arrange(error, version="2.9.0"):
        def import_module(name):
            raise error

        engine_kits.uninstall(monkeypatch)
        monkeypatch.delitem(sys.modules, "torch_xla")
        monkeypatch.setattr(loader.importlib, "import_module", import_module)
        monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
        monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")

    sparkgap.XLAAccelerator  # noqa: B018  Loaded while imports still work.
    return arrange


@pytest.mark.parametrize(
    ("error", "version", "message"),
    [
        (ImportError("libpython3.11.so.1.0: cannot open"), "2.9.0", r"apt install libpython.*LD_LIBRARY_PATH"),
        (ImportError("_XLAC.so: undefined symbol: _ZN3c10"), "2.9.0", r"undefined symbol.*same minor version"),
        (AssertionError("must not be imported"), "2.8.1", r"needs torch_xla 2\.9 and found 2\.8\.1.*pip install"),
        (AssertionError("must not be imported"), "2.0", r"old XRT runtime.*pip install"),
    ],
)
@pytest.mark.xla
@pytest.mark.engine("torch_xla")
def test_a_broken_install_is_unavailable_and_names_the_fix(import_fails_with, error, version, message):
    import_fails_with(error, version)
    for accelerator in (sparkgap.XLAAccelerator, sparkgap.TPUAccelerator):
        assert (accelerator.is_available(), accelerator.auto_device_count()) == (False, 0)
    with pytest.raises(ImportError, match=message):
        sparkgap.SingleDeviceXLAStrategy()


@pytest.mark.xla
@pytest.mark.engine("torch_xla")
def test_another_torch_is_named_before_the_import_can_crash(import_fails_with, monkeypatch):
    import_fails_with(AssertionError("must not be imported"))
    monkeypatch.setattr(torch, "__version__", "2.13.0+cpu")
    with pytest.raises(ImportError, match=r"needs torch 2\.9 and found 2\.13\.0\+cpu.*'torch==2\.9\.\*'"):
        sparkgap.XLAAccelerator()


@pytest.mark.xla
@pytest.mark.engine("torch_xla")
def test_xrt_settings_name_their_replacement(import_fails_with, monkeypatch):
    import_fails_with(AssertionError("must not be imported"))
    monkeypatch.delenv("PJRT_DEVICE")
    monkeypatch.setenv("XRT_TPU_CONFIG", "localservice;0;localhost:51011")
    with pytest.raises(RuntimeError, match=r"XRT_TPU_CONFIG='localservice.*set PJRT_DEVICE=TPU"):
        sparkgap.XLAAccelerator()


@pytest.mark.parametrize(("name", "package"), [("hpu", "habana_frameworks"), ("torch_tpu", "torch_tpu")])
def test_an_absent_vendor_is_unavailable_and_named(name, package):
    names = BACKENDS[name]
    accelerator = getattr(sparkgap, names.accelerator)()
    assert (accelerator.is_available(), accelerator.auto_device_count()) == (False, 0)
    assert (accelerator.get_device_name(), accelerator.get_device_stats(0)) == ("", {})
    for strategy in (names.single, names.ddp):
        with pytest.raises(ModuleNotFoundError, match=f"needs {package}, which is not installed. Install"):
            getattr(sparkgap, strategy)()
    with pytest.raises(MisconfigurationException, match=f"needs {package}"):
        L.Trainer(accelerator=accelerator)


def test_a_vendor_that_fails_to_load_is_unavailable(monkeypatch, tmp_path):
    (tmp_path / "torch_tpu.py").write_text("raise AssertionError('built for another torch')")
    monkeypatch.syspath_prepend(tmp_path)
    assert not sparkgap.TorchTPUAccelerator.is_available()
    with pytest.raises(ImportError, match=r"torch_tpu does not load.*built for another torch"):
        sparkgap.SingleTorchTPUStrategy()
