"""Jobs of several processes. This file runs first, while the test process holds no device."""

import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from harness import child_environment, in_new_process, python

pytestmark = pytest.mark.eager
JOB, REPLAYED, SHARDED = (str(Path(__file__).with_name(f"job{kind}.py")) for kind in ("", "_replayed", "_sharded"))
BOTH = ("hpu", "torch_tpu")


def claims():
    return [path.read_text() for path in sorted(Path().glob("done-*"))]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_ddp_has_the_result_of_one_cpu_and_resumes(backend, request):
    if request.config.getoption("hardware"):
        python(JOB, backend.name, "all", "auto")
        assert claims()
    else:
        python(JOB, backend.name, "all", "2", HABANA_VISIBLE_MODULES="3,1,2", HLS_MODULE_ID="2")
        assert claims() == (["claim:3", "claim:1"] if backend.name == "hpu" else ["claim:0", "claim:1"])


def test_replay_under_ddp_has_the_result_of_one_cpu(backend, request):
    python(REPLAYED, backend.name, "all", "auto" if request.config.getoption("hardware") else "2")
    assert len(claims()) >= 2


def test_fsdp_has_the_result_of_one_cpu_and_resumes_anywhere(backend, request):
    is_real = request.config.getoption("hardware")
    python(SHARDED, backend.name, "all", "auto" if is_real else "2")
    assert len(claims()) >= 2 and Path("full.ckpt").is_file() and Path("sharded.ckpt").is_dir()
    if is_real:
        return
    python(SHARDED, backend.name, "resume", "4")
    assert len(claims()) == 4
    in_new_process(
        """
        import sparkgap
        from harness import assert_same, fit
        from models import Stacked

        expected = fit(Stacked, "cpu", max_epochs=2).module.state_dict()
        for path in ("full.ckpt", "sharded.ckpt"):
            for way, flags in (("cpu", {"plugins": [sparkgap.XLACheckpointIO()]}), ("require", {})):
                run = fit(Stacked, way, ckpt_path=path, seed=1, max_epochs=2, **flags)
                assert_same(run.module.state_dict(), expected, 1e-4)
        """,
        PYTHONPATH=str(Path(__file__).parents[1]),
        STAND_IN=None,
    )


@pytest.mark.stand_in("torch_tpu")
def test_seeding_before_the_launch_starts_the_script_again(backend):
    assert "starts again under torchrun" in python(JOB, backend.name, "seeded", "2").stderr
    assert claims() == ["claim:0", "claim:1"]


@pytest.mark.stand_in("hpu")
def test_run_reaches_every_rank_with_the_listed_modules(backend):
    python("-m", "sparkgap", "run", JOB, backend.name, "unchanged", "2,0")
    assert claims() == ["claim:2", "claim:0"]


@pytest.mark.stand_in(*BOTH)
def test_two_nodes(backend):
    """Gaudi's are started as SLURM would, and TorchTPU's as torchrun would."""
    port = free_port()
    slurm = {"SLURM_NTASKS": "2", "SLURM_NTASKS_PER_NODE": "1", "SLURM_NODELIST": "127.0.0.1", "SLURM_LOCALID": "0"}
    torchrun = {"TORCHELASTIC_RUN_ID": "7", "WORLD_SIZE": "2", "LOCAL_RANK": "0", "MASTER_ADDR": "127.0.0.1"}
    nodes = []
    for rank in "01":
        if backend.name == "hpu":
            variables = {**slurm, "SLURM_PROCID": rank, "SLURM_NODEID": rank}
        else:
            variables = {**torchrun, "RANK": rank, "GROUP_RANK": rank, "TPU_WORKER_HOSTNAMES": "localhost,localhost"}
            variables["TORCH_TPU_TOPOLOGY"] = "2,1,1"
        environment = child_environment(MASTER_PORT=port, **variables)
        nodes.append(subprocess.Popen([sys.executable, JOB, backend.name, "parity", "1", "2"], env=environment))
    try:
        assert [node.wait(300) for node in nodes] == [0, 0] and claims() == ["claim:0", "claim:0"]
    finally:
        for node in nodes:
            node.kill()


@pytest.mark.stand_in("hpu")
def test_sigterm_to_one_rank_stops_all_with_a_checkpoint(backend):
    result = python(JOB, backend.name, "sigterm", "2", check=False)
    # Lightning 2.6.6 exits with 0, and its main branch with the shell's code for the signal.
    assert result.returncode in (0, 128 + signal.SIGTERM), result.stderr
    assert result.stderr.count("To resume") == 1
    checkpoint = torch.load("checkpoints/last-sigterm.ckpt", weights_only=True)
    assert (checkpoint["global_step"], len(checkpoint["sparkgap"]["ranks"])) == (3, 2)


@pytest.mark.parametrize(
    "scenario",
    [
        pytest.param("child fails", marks=pytest.mark.stand_in("torch_tpu")),
        pytest.param("parent fails", marks=pytest.mark.stand_in("torch_tpu")),
        pytest.param("parent is killed", marks=pytest.mark.stand_in("hpu")),
    ],
)
def test_the_end_of_one_rank_ends_the_job(backend, scenario):
    result = python(JOB, backend.name, scenario, "2", check=False)
    assert result.returncode != 0 and ("killed" in scenario or "this rank's own error" in result.stderr)
    pids = [int(path.name.removeprefix("pid-")) for path in Path().glob("pid-*")]
    assert len(pids) == 2
    # A process that is killed closes its output a moment before it ends.
    deadline = time.monotonic() + 10
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, pids))


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
