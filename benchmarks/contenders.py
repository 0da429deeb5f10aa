"""The ways of training that are compared. Importing this module keeps torch_xla off the metadata host."""

import logging
import os
import warnings
from typing import Any

os.environ.update(TPU_SKIP_MDS_QUERY="1", TPU_ACCELERATOR_TYPE="none", PJRT_DEVICE="CPU")

import lightning as L

import sparkgap


def trainer(contender: str, callback: L.Callback) -> L.Trainer:
    """A Trainer for one epoch, without logger, bar or checkpoints."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    options: dict[str, Any]
    if contender == "sparkgap":
        options = {"strategy": sparkgap.SingleDeviceXLAStrategy(replay="require")}
    elif contender == "stock":
        from lightning.fabric.accelerators import XLAAccelerator

        # Stock Lightning insists on a TPU. This changes the whole process, so each contender has its own.
        XLAAccelerator.auto_device_count = staticmethod(lambda: 1)
        XLAAccelerator.is_available = staticmethod(lambda: True)
        options = {"accelerator": "tpu", "devices": 1}
    else:
        options = {"accelerator": "cpu"}
    return L.Trainer(
        **options,
        callbacks=[callback],
        max_epochs=1,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
