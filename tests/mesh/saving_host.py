"""One of two hosts that save and resume: `saving_host.py INDEX`. Each error must reach both, or the other hangs."""

import errno
import os
import resource
import shutil
import sys
from pathlib import Path

import lightning as L
import pod
import pytest
import torch
from harness import Net, trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import distributed

import sparkgap.fabric
from sparkgap.cluster.hosts import Hosts

INDEX, OWN = int(sys.argv[1]), f"disk-{sys.argv[1]}"
backend = sparkgap.XLAAccelerator.backend
if pod.IS_REAL:
    pod.join(INDEX, [[0, 1], [2, 3]])
    HOSTS = backend.join_hosts()[0]
else:  # Each host has a whole runtime. No step runs here.
    HOSTS, devices = Hosts(INDEX, 2, distributed.FileStore(os.path.abspath("store"), 2)), backend.join_hosts()[1]
    type(backend).join_hosts = lambda _: (HOSTS, devices)


def fit(ckpt_path=None, **options):
    strategy = sparkgap.XLAStrategy(**options)
    fitter = trainer(strategy=strategy, max_epochs=0, enable_checkpointing=True, callbacks=[ModelCheckpoint(OWN)])
    fitter.fit(Net(), ckpt_path=ckpt_path)
    return fitter


def fabric_with_state(**options):
    fabric, module = L.Fabric(strategy=sparkgap.fabric.XLAStrategy(**options)), Net()
    fabric.launch()
    wrapped, optimizer = fabric.setup(module, module.configure_optimizers())
    return fabric, {"module": wrapped, "optimizer": optimizer}


def put(name, checkpoint):
    os.makedirs(OWN, exist_ok=True)
    torch.save(checkpoint, f"{OWN}/{name}")


os.makedirs("mine", exist_ok=True)
Path("mine/notes.txt").write_text("mine")
for kind in ("sharded", "full"):
    fitter = fit(state_dict_type=kind)
    fabric, state = fabric_with_state(state_dict_type=kind)
    with pytest.raises(OSError, match=r"'mine' is a directory that holds 'notes\.txt'"):
        fitter.save_checkpoint("mine")
    with pytest.raises(OSError, match=r"'mine' is a directory that holds 'notes\.txt'"):
        fabric.save("mine", state)
    fitter.save_checkpoint(f"trainer-{kind}")
    fabric.save(f"fabric-{kind}", state)
    fabric.load(f"fabric-{kind}", state)

    # The disk is full for one host alone.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if INDEX == 0:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    with pytest.raises(OSError, match=f"'fabric-{kind}' could not be written") as error:
        fabric.save(f"fabric-{kind}", {name: torch.zeros(2**20) for name in "ab"})
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert error.value.errno == errno.EFBIG

    if kind == "sharded":
        with pytest.raises(RuntimeError, match="do not all see the same directory"):
            fabric.save(f"{OWN}/apart", state)
    fabric.strategy.teardown()
HOSTS.gather(None)
assert os.listdir("mine") == ["notes.txt"] and not list(Path().rglob("*.partial"))

# One host alone finds "last", whichever it is. Then both do, at other steps, from other runs, and alike.
saved, unlike = torch.load("trainer-full"), "would not resume from the same checkpoint: "
for finder, text in enumerate(("rank 0 has '.*last.ckpt' at step 0, and rank 1 has none", "rank 0 has none")):
    shutil.rmtree(OWN, ignore_errors=True)
    if finder == INDEX:
        put("last.ckpt", saved)
    with pytest.raises(RuntimeError, match=unlike + text):
        fit("last")
with pytest.raises(FileNotFoundError, match=r"disk-0/last\.ckpt"):
    fit(f"{OWN}/last.ckpt")
put("last.ckpt", {**saved, "global_step": INDEX})
with pytest.raises(RuntimeError, match=unlike + ".* at step 0, .* at step 1"):
    fit("last")
put("last.ckpt", {**saved, "state_dict": {name: value + INDEX for name, value in saved["state_dict"].items()}})
with pytest.raises(RuntimeError, match=unlike):
    fit("last")
put("last.ckpt", saved)
assert fit("last").ckpt_path.endswith("last.ckpt")

fabric, state = fabric_with_state()
put("fabric", {**torch.load("fabric-full"), "step": INDEX})
with pytest.raises(RuntimeError, match=unlike):
    fabric.load(f"{OWN}/fabric", state)
with pytest.raises(FileNotFoundError, match="absent"):
    fabric.load(["fabric-full", "absent"][INDEX])
