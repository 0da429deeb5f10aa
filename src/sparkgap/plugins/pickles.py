"""Open strategies that sparkgap 0.1.0 has pickled, as libraries do that save their Trainer's arguments with a model."""

import sys
from typing import Any

from sparkgap.cluster import hosts
from sparkgap.report.record import Report

sys.modules.setdefault("sparkgap.hosts", hosts)  # A pickle loads the strategy's class before what it holds.


def migrate(strategy: Any) -> None:
    """Move what the strategy knew of its devices into a topology."""
    state = vars(strategy)
    topology = strategy._topology = strategy._topology_class(strategy)
    topology.position = getattr(state.get("_root_device"), "index", None) or 0
    topology.index, topology.unit = state.pop("_chosen_index", None), state.pop("_unit", None)
    state.setdefault("_report", Report())
    if state.get("_launcher"):
        strategy._configure_launcher()
