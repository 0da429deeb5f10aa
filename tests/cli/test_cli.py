import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import engine_kits
import psutil
import pytest
from engine_kits import DEVICE
from harness import child_environment, python

from sparkgap.cli import main

xla = pytest.mark.xla


def run(script, *arguments, before=()):
    Path("project").mkdir(exist_ok=True)
    Path("project/train.py").write_text(script)
    return python("-m", "sparkgap", "run", *before, "project/train.py", *arguments, check=False)


def test_run_is_like_python_itself():
    Path("project").mkdir()
    Path("project/sibling.py").write_text("CODE = 7")
    script = "import sys, sibling\nprint(__name__, sys.argv, 'torch' in sys.modules)\nsys.exit(sibling.CODE)"
    arguments = ("--accelerator", "x", "--", "-h", "--version", "a b")
    ours, plain = run(script, *arguments), python("project/train.py", *arguments, check=False)
    assert (ours.returncode, ours.stdout) == (plain.returncode, plain.stdout) and ours.returncode == 7
    failed = run("raise KeyError('own')")
    assert failed.returncode == 1 and failed.stderr.endswith("KeyError: 'own'\n")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_run_passes_signals(number):
    Path("wait.py").write_text("import time\nprint(flush=True)\ntime.sleep(100)")
    with subprocess.Popen(
        [sys.executable, "-m", "sparkgap", "run", "wait.py"],
        env=child_environment(),
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as child:
        child.stdout.readline()
        child.send_signal(number)
    assert child.returncode == -number


@xla
@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_run_gives_an_unchanged_script_the_accelerator(package):
    script = f"""
import {package} as L, torch

class Model(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

trainer = L.Trainer(max_epochs=1, barebones=True)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(3, 2)))
other = L.Trainer(accelerator="cpu")
print(trainer.strategy.root_device, trainer.strategy.report().replayed_steps, other.strategy.root_device)
"""
    result = run(script, before=("--accelerator", "xla"))
    assert result.stdout == f"{DEVICE}:0 3 cpu\n", result.stderr


@pytest.mark.parametrize(("arguments", "message"), [([], "no script"), (["absent.py"], "'absent.py' is not a file")])
def test_run_without_a_script(capsys, arguments, message):
    assert main(["run", *arguments]) == 2
    assert message in capsys.readouterr().err


@xla
def test_devices(capsys):
    assert main(["devices", "--json"]) == 0
    found = {entry.pop("name"): entry for entry in json.loads(capsys.readouterr().out)}
    assert (found["tpu"]["usable"], found["tpu"]["count"]) == (False, 0) and "No TPU chip" in found["tpu"]["reason"]
    assert found["xla"] == {
        "usable": True,
        "reason": None,
        "count": 1,
        "kind": "CPU",
        "memory_bytes": psutil.virtual_memory().total,
        "memory_is_hosts": True,
    }
    main(["devices"])
    assert "xla        usable: 1 x CPU" in capsys.readouterr().out


@xla
def test_doctor_passes_and_keeps_secrets(engine):
    variables = {"TPU_API_KEY": "hunter2", "HOME_TOWN": "Ulm", "XLA_FLAGS": None, "CPU_NUM_DEVICES": "2"}
    output = python("-m", "sparkgap", "doctor", **variables).stdout
    assert output.count("\n  ok ") == 8 and output.endswith("All checks passed.\n")
    assert "ok      fsdp, on 2 devices" in output
    assert engine.name in output and "PJRT_DEVICE=CPU" in output and "hunter2" not in output and "Ulm" not in output


@xla
def test_doctor_fails_on_a_device_that_computes_wrongly(engine, monkeypatch, capsys):
    engine.spoil_uploads(monkeypatch, lambda tensor: tensor + 0.1 if tensor.is_floating_point() else tensor)
    monkeypatch.setattr("sparkgap.cli.output.quieten_lightning", lambda: None)
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "FAILED  32-true, replayed" in report
    assert all(f"FAILED  {name}" in report for name in ("gather", "scatter at repeated indices", "resizing"))


@xla
@pytest.mark.parametrize(("visible", "count", "one", "every"), [("", 4, "0", "0,1,2,3"), ("2", 1, "2", None)])
def test_one_host_of_a_pod_waits_for_no_other(engine, monkeypatch, capsys, visible, count, one, every):
    """Notes the variables that libtpu would read as it starts, here and in the doctor's subprocess."""
    from sparkgap.cli import all_devices

    def start(*_, env=os.environ, **__):
        starts.append(
            [env.get(f"TPU_{name}") for name in ("VISIBLE_CHIPS", "CHIPS_PER_PROCESS_BOUNDS", "PROCESS_BOUNDS")]
        )
        raise RuntimeError("the chips are busy")

    starts, pod = [], {"TPU_ACCELERATOR_TYPE": "v5litepod-16", "TPU_PROCESS_BOUNDS": "2,2,1", "PJRT_DEVICE": "TPU"}
    for name, value in {**pod, "TPU_VISIBLE_CHIPS": visible, "XLA_PERSISTENT_CACHE_PATH": ""}.items():
        monkeypatch.setenv(name, value)
    engine.attach(monkeypatch, 4, pod["TPU_ACCELERATOR_TYPE"])
    engine.unstart(monkeypatch, start)
    monkeypatch.setattr(all_devices, "subprocess", SimpleNamespace(run=start))
    alone = [[one, "1,1,1", "1,1,1"]] * 2  # Once as "tpu", and once as "xla".
    assert main(["devices", "--json"]) == 0 and starts == alone
    assert json.loads(capsys.readouterr().out)[0]["count"] == count
    starts.clear()
    assert main(["doctor"]) == 1 and starts == [[every, "2,2,1", "1,1,1"]] * bool(every) + alone
    assert os.environ["TPU_PROCESS_BOUNDS"] == "2,2,1"


def test_doctor_without_a_device_says_why(monkeypatch, capsys):
    engine_kits.uninstall(monkeypatch)
    assert main(["doctor"]) == 1
    assert "`xla` extra" in capsys.readouterr().out
