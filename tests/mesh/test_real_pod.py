"""Two processes with two devices each, joined into one runtime on loopback."""

import signal
import subprocess
from pathlib import Path

import models
import pod
import pytest
import torch
from harness import assert_same, fit, python
from lightning.pytorch.callbacks import ModelCheckpoint
from meshes import on_mesh, sized

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]
SHORT = {"rows": 48, "limit_val_batches": 0}


def by_hand(index):
    return {"CPU_NUM_DEVICES": "2", "WORLD_SIZE": "2", "RANK": str(index)}


def by_slurm(index):
    counts = dict.fromkeys(("SLURM_NTASKS", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_NUM_NODES", "SLURM_NNODES"), "2")
    places = {
        "SLURM_PROCID": str(index),
        "SLURM_NODEID": str(index),
        "SLURM_LOCALID": "0",
        "SLURM_NTASKS_PER_NODE": "1",
    }
    return {"CPU_NUM_DEVICES": "2", "SLURM_JOB_ID": "7", "SLURM_JOB_NAME": "train", **counts, **places}


def test_under_torchrun_all_layouts_equal_one_cpu():
    meeting = ("--master-addr", "127.0.0.1", "--master-port", pod.free_port())
    script = str(Path(__file__).with_name("real_host.py"))
    command = ("-m", "torch.distributed.run", "--nproc-per-node", "2", *meeting, script, "train")
    python(*command, CPU_NUM_DEVICES="2", GLOO_SOCKET_IFNAME="lo")


def test_under_slurm_checkpoints_move_between_one_host_and_two():
    saver = [ModelCheckpoint(".", "one-host")]
    options = {"sharding": "fsdp", "state_dict_type": "sharded"}
    on_mesh(models.MLP, options, callbacks=saver.copy, enable_checkpointing=True, **SHORT)
    with pod.started("real_host.py", [["save"]] * 2, by_slurm) as hosts:
        assert [host.wait(300) for host in hosts] == [0, 0]
    assert all(path.stat().st_size for path in Path("sharded.ckpt").glob("*.distcp"))
    assert len(list(Path("sharded.ckpt").glob("*.distcp"))) == 2
    expected = fit(sized(models.MLP, 16, 48), "cpu", max_epochs=2, limit_val_batches=0).module.state_dict()
    for name in ("full", "sharded"):
        resumed = on_mesh(models.MLP, options, ckpt_path=f"{name}.ckpt", max_epochs=2, **SHORT)
        assert_same(resumed.module.state_dict(), expected, 5e-5)
    expected = fit(sized(models.MLP, 16, 48), "cpu", max_steps=2, limit_val_batches=0).module.state_dict()
    assert_same(torch.load("requeued/hpc_ckpt_1.ckpt")["state_dict"], expected, 5e-5)


def test_sigterm_to_one_host_saves_and_stops_both():
    with pod.started("real_host.py", [["term", "1"]] * 2, by_hand) as hosts:
        assert len({host.wait(300) for host in hosts} - {1, -signal.SIGTERM, -signal.SIGABRT}) == 1
    saved = torch.load("checkpoints/last-sigterm.ckpt")
    expected = fit(sized(models.MLP, 16, 48), "cpu", max_steps=2, limit_val_batches=0).module.state_dict()
    assert_same(saved["state_dict"], expected, 5e-5)


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_host_ends_the_other_with_an_error(killed):
    with pod.started("real_host.py", [["kill", str(killed)]] * 2, by_hand, stderr=subprocess.PIPE, text=True) as hosts:
        errors = hosts[1 - killed].communicate(timeout=200)[1]
        assert hosts[killed].wait(10) == -signal.SIGKILL and hosts[1 - killed].returncode != 0
    assert "went on to its end" not in errors and ("onnection" in errors or "UNAVAILABLE" in errors), errors


@pytest.mark.parametrize(
    ("variables", "cluster", "expected"),
    [
        ({}, ("gcetpu", 4), {"cluster_detection_method": "gcetpu"}),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, ("gketpu", 2), {"cluster_detection_method": "gketpu"}),
        ({}, ("gcetpu", 1), None),
        ({"TPU_WORKER_HOSTNAMES": "localhost"}, ("gcetpu", 4), None),
        ({"TPU_PROCESS_BOUNDS": "1,1,1"}, ("gcetpu", 4), None),
        (by_slurm(1), None, {"cluster_detection_method": "slurm", "num_processes": 2, "local_device_ids": []}),
    ],
)
def test_how_the_hosts_of_a_tpu_pod_are_found(monkeypatch, variables, cluster, expected):
    from sparkgap.engines.jax import pods, private

    monkeypatch.setattr(private, "pod", lambda: cluster)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert pods._launch("TPU") == expected


def test_a_process_that_has_started_alone_cannot_join(monkeypatch):
    from sparkgap.engines.jax import pods

    on_mesh(models.MLP, {}, max_epochs=0)
    for name, value in {**by_hand(1), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match="has started on its own devices already"):
        pods.join.__wrapped__("CPU")
