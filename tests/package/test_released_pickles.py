"""What commit 5f4aa5a pickled still loads, and trains. tests/fixtures/released/write.py wrote the files."""

import json
import os
import pickle
from importlib import import_module
from pathlib import Path

import harness
import pytest
import torch
from fixtures.released.write import HERE, MADE, PACKAGES, STAND_INS, USED, train
from harness import assert_same, in_new_process

import sparkgap


def load(name):
    return pickle.loads((HERE / f"{name}.pickle").read_bytes())


def check(kind, namespace):
    """Load each file of one kind of process. A strategy must train as the CPU does."""
    expected = train(namespace, None)
    for name, arguments in MADE[kind].items():
        for suffix in ("", "-used") if name in USED else ("",):
            loaded, label = load(f"{namespace}/{name}{suffix}"), f"{namespace}.{name}{suffix}"
            assert type(loaded) is getattr(import_module(namespace), name), label
            is_xla = kind in ("xla", "mesh")
            given = {key: value for key, value in arguments.items() if key != "device"} if is_xla or not suffix else {}
            assert {key: getattr(loaded, key) for key in given} == given, label
            assert type(pickle.loads(pickle.dumps(loaded))) is type(loaded), label
            if name not in USED or not (is_xla or suffix):
                continue
            is_replayed = is_xla and "fabric" not in namespace
            if is_replayed:
                assert loaded.report().replayed_steps == (3 if suffix else 0), label
            assert_same(train(namespace, loaded), expected, 2e-5, label)
            if is_replayed:
                assert loaded.report().replayed_steps == (6 if suffix else 3), label
            loaded.teardown()


@pytest.mark.xla
@pytest.mark.parametrize("namespace", PACKAGES)
def test_one_xla_device(namespace):
    check("xla", namespace)


@pytest.mark.parametrize("kind", [pytest.param("mesh", marks=pytest.mark.xla), "hpu", "torch_tpu"])
def test_what_needs_a_process_of_its_own(kind):
    vendor = [] if kind == "mesh" else [STAND_INS / f"for_{kind}", STAND_INS]
    folders = [Path(__file__).parent, Path(harness.__file__).parent, *vendor, os.environ.get("PYTHONPATH")]
    in_new_process(
        f"""
        from {Path(__file__).stem} import PACKAGES, check
        for namespace in PACKAGES:
            check({kind!r}, namespace)
        """,
        PYTHONPATH=os.pathsep.join(map(str, filter(None, folders))),
        CPU_NUM_DEVICES="4",
        STAND_IN_DEVICES="1",
    )


@pytest.mark.xla
def test_loaded_plugins_serve_a_new_strategy():
    plugins = [load(f"sparkgap/{name}") for name in ("XLAAccelerator", "XLACheckpointIO", "XLAPrecision")]
    strategy = sparkgap.SingleDeviceXLAStrategy(0, *plugins)
    run = harness.fit(harness.Net, strategy=strategy)
    run.trainer.save_checkpoint("last.ckpt")
    assert (run.steps, run.trainer.precision) == ((12, 0), "bf16-mixed")
    assert_same(torch.load("last.ckpt")["state_dict"], run.module.state_dict())


def test_the_collate_function_pads():
    assert load("PadToBuckets")([{"ids": torch.tensor([1, 2, 3])}])["ids"].tolist() == [[7, 1, 2, 3]]


def test_the_report_prints():
    report = load("Report")
    assert (report.replayed_steps, report.traced_steps, report.compile_events[0].seconds) == (5, 2, 0.5)
    assert "train.py:12 reads a tensor. Log it instead." in str(report)
    assert json.loads(report.to_json())["host_reads"] == {"train.py:12": 2}


def test_the_preflight_result_prints():
    result = load("Preflight")
    assert (result.tpu, result.fits, result.hbm_bytes) == ("v5e-8", True, 1000)
    assert "Not replayed: train.py:12 reads a tensor" in str(result)
    assert json.loads(result.to_json())["global_batch_size"] == 32
