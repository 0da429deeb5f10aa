"""What the commands keep off the terminal."""

import logging
import warnings


def quieten_lightning() -> None:
    """Hide advice that is meant for the author of a training script, which here is sparkgap."""
    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="(pytorch_)?lightning")
