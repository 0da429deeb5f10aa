"""A Fabric loop on an engine that does not replay."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from sparkgap.engines.base import Engine

from ..run import Run


class PlainSteps:
    """Ends a lazy graph before each forward pass and around each update."""

    def __init__(self, run: Run, is_lazy: bool) -> None:
        self._run, self._is_lazy = run, is_lazy

    def adopt(self, module: Module, precision: Any) -> None:
        """Find a way to see the module's forward passes."""
        if self._is_lazy:
            # Overriding `backward` instead would make Fabric refuse a plain `loss.backward()`.
            self._run.cleanup.callback(module.register_forward_pre_hook(partial(_flush, self._run.engine)).remove)

    def optimizer_step(self, optimizer: Optimizer, stock: Callable[[], Any], has_closure: bool) -> Any:
        def step(hold: Callable[[], None]) -> Any:
            hold()
            self._run.engine.flush()
            return stock()

        return self._run.update(step)


def _flush(engine: Engine, *_: Any) -> None:
    engine.flush()
