"""The Trainer's steps on an engine that does not replay. Each method is given Lightning's own way as `stock`."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..namespace import Trainer
from ..run import Run

Stock = Callable[..., Any]


class PlainSteps:
    """Compiles the module's steps if asked to, and ends a lazy graph after backward, the update and each evaluation."""

    def __init__(self, run: Run, trainer: Trainer, compile: Callable[[Any], Any] | None = None) -> None:
        self._run, self._trainer, self._compile = run, trainer, compile
        self.training: Any = self
        """What has the methods from `start_batch` to `end_batch`."""
        self._compiled: dict[str, dict[str, Any]] = {}

    def upload(self, batch: Any, dataloader_idx: int, stock: Stock) -> Any:
        return stock()

    def step(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], stock: Stock) -> Any:
        """Run the module's method `name`."""
        if self._compile is None:
            output = stock()
        else:
            module = self._trainer.lightning_module
            if name not in self._compiled:
                logging = {method: torch.compiler.disable(getattr(module, method)) for method in ("log", "log_dict")}
                self._compiled[name] = {name: self._compile(getattr(module, name)), **logging}
            # For this call alone, so that the module can still be copied and pickled.
            with mock.patch.multiple(module, **self._compiled[name]):
                output = stock()
        if output is None or name != "training_step":
            self._run.engine.flush()
        return output

    def start_batch(self) -> None:
        """A training batch begins."""

    def backward(self, loss: Tensor, stock: Stock) -> Tensor:
        loss = stock()
        self._run.engine.flush()
        return loss

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], stock: Stock, options: Any) -> Any:
        return self._run.update(lambda hold: stock(optimizer, then(closure, hold), **options))

    def end_batch(self, next_is_batch: Callable[[], bool]) -> None:
        """`next_is_batch` says whether another training batch comes next, with nothing in between."""

    def end_training(self) -> None:
        """The fit's last epoch is over."""


def then(closure: Callable[[], Any], action: Callable[[], None]) -> Callable[[], Any]:
    def both() -> Any:
        loss = closure()
        action()
        return loss

    return both
