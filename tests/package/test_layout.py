"""The shape of the source. import-linter, which `make lint` runs, checks the direction of imports."""

import pkgutil
from importlib import import_module

import pytest
from harness import in_new_process

import sparkgap


def test_the_top_of_the_package_holds_only_public_modules():
    modules = {module.name for module in pkgutil.iter_modules(sparkgap.__path__) if not module.ispkg}
    assert modules == {"__main__", "fabric", "padding"}


@pytest.mark.parametrize("namespace", ["sparkgap", "sparkgap.fabric"])
def test_a_strategy_inherits_only_from_its_front_end_and_the_shared_base(namespace):
    names = [name for name in import_module(namespace).__all__ if name.endswith("Strategy")]
    ancestors = {
        tuple(
            cls.__name__ for cls in getattr(import_module(namespace), name).__mro__[1:] if "sparkgap" in cls.__module__
        )
        for name in names
    }
    assert ancestors == {("LoopStrategy" if "fabric" in namespace else "TrainerStrategy", "DeviceStrategy")}


def test_naming_an_eager_strategy_loads_nothing_of_dynamos():
    in_new_process("""
        import sys, lightning, pytorch_lightning
        by_lightning = set(sys.modules)
        import sparkgap, sparkgap.fabric, sparkgap.standalone.fabric

        for ours in (sparkgap, sparkgap.fabric, sparkgap.standalone, sparkgap.standalone.fabric):
            for vendor in ("HPU", "TorchTPU"):
                for name in (f"Single{vendor}", f"{vendor}DDP", f"{vendor}FSDP"):
                    getattr(ours, f"{name}Strategy")
        sparkgap.register()
        loaded = set(sys.modules) - by_lightning
        assert not [name for name in loaded if name.startswith(("torch._dynamo", "sparkgap.replay.capture"))]
    """)
