"""One short fit. On a device, each step is held against the CPU's, and then goes on from the CPU's weights.

Otherwise rounding would grow from step to step, until it could not be told from a fault.
"""

import random
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sparkgap.comparison import gaps
from sparkgap.comparison.draws import SameDraws
from sparkgap.comparison.gaps import Gap, State, Tensors
from sparkgap.comparison.probes import Probes


def seed() -> None:
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def copies(named: Iterable[tuple[str, Tensor | None]]) -> Tensors:
    return {
        name: tensor.detach().to_dense().to("cpu", copy=True)
        for name, tensor in named
        if tensor is not None and not tensor.is_meta and not nn.parameter.is_lazy(tensor)
    }


def weights_of(module: nn.Module) -> list[tuple[str, Tensor]]:
    return [*module.named_parameters(), *module.named_buffers()]


class _Finished(Exception):
    """Ends a fit before the hooks of an epoch's end, which may want validation's results or write files."""


class Run:
    """The hooks of a Callback. `fit` makes it one of the Trainer's namespace."""

    def __init__(self, steps: int, same_draws: bool = False, probes_last: bool = False) -> None:
        self.seconds: list[float] = []
        self.probes = Probes()
        self.random_states: list[Tensor] = []
        """Of the host's generator, at the start and after each step."""
        self._steps, self._probes_last = steps, probes_last
        self._draws = SameDraws() if same_draws else None
        self._for_fit, self._for_batch = ExitStack(), ExitStack()

    def fit(self, lightning: Any, module: Any, data: dict[str, Any], **flags: Any) -> None:
        names = [name for name in dir(self) if name.startswith("on_")]
        callback = type("Comparison", (lightning.Callback,), {name: getattr(self, name) for name in names})()
        own = module.configure_callbacks

        def without_checkpoints() -> list[Any]:
            found = own() or []
            found = found if isinstance(found, list | tuple) else [found]
            return [each for each in found if not isinstance(each, lightning.callbacks.Checkpoint)]

        module.configure_callbacks = without_checkpoints
        trainer = lightning.Trainer(
            max_epochs=1,
            limit_val_batches=0,
            callbacks=[callback],
            logger=lightning.loggers.logger.DummyLogger(),
            **dict.fromkeys(("enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False),
            **flags,
        )
        with suppress(_Finished), self._for_fit, self._for_batch:
            trainer.fit(module, **data)
        if len(self.seconds) < self._steps:
            raise ValueError(f"it stopped after {len(self.seconds)} of {self._steps} steps")

    def on_train_start(self, _: Any, module: nn.Module) -> None:
        seed()
        self.random_states.append(torch.get_rng_state())
        if self._draws:
            self._for_fit.enter_context(self._draws.in_force())

    def on_train_batch_start(self, _: Any, module: nn.Module, *__: Any, **___: Any) -> None:
        if self._draws:
            self._draws.start_batch()
        if self._probes_last and len(self.seconds) == self._steps - 1:
            self._for_batch.enter_context(self.probes.attached(module))
        self._started = time.perf_counter()

    def on_train_batch_end(self, _: Any, module: nn.Module, outputs: Any, *__: Any, **___: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        trained = [weight for weight in module.parameters() if weight.requires_grad]
        copies(("", weight) for weight in sorted(trained, key=torch.numel)[:1])  # This waits for the device.
        self.seconds.append(time.perf_counter() - self._started)
        self._for_batch.close()
        gradients = copies((name, weight.grad) for name, weight in module.named_parameters())
        loss = loss.detach().cpu() if isinstance(loss, Tensor) else None
        self._end_step(module, State(loss, gradients, copies(weights_of(module))))
        self.random_states.append(torch.get_rng_state())
        if len(self.seconds) == self._steps:
            raise _Finished

    def _end_step(self, module: nn.Module, state: State) -> None:
        raise NotImplementedError


class Reference(Run):
    """On the CPU."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.states: list[State] = []
        """At the start, and after each step."""
        self.applied: list[dict[str, Tensor]] = [{}]
        """For each step, the gradients that its optimizers saw. Manual optimization may leave none behind."""

    def on_train_start(self, _: Any, module: nn.Module) -> None:
        self.states.append(State(None, {}, copies(weights_of(module))))
        super().on_train_start(_, module)

    def on_before_optimizer_step(self, _: Any, module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        started = time.perf_counter()
        own = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        self.applied[-1].update(copies((name, p.grad) for name, p in module.named_parameters() if id(p) in own))
        self._started += time.perf_counter() - started

    def _end_step(self, module: nn.Module, state: State) -> None:
        self.states.append(state)
        self.applied.append({})


class Follower(Run):
    """On the device."""

    def __init__(self, reference: Reference, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.reference = reference
        self.gaps: list[Gap] = []

    def _end_step(self, module: nn.Module, state: State) -> None:
        step = len(self.seconds)
        before, expected = self.reference.states[step - 1 : step + 1]
        self.gaps += gaps.of_step(step, state, expected, before.weights, self.reference.applied[step - 1])
        with torch.no_grad():
            for name, weight in weights_of(module):
                if name in expected.weights and expected.weights[name].shape == weight.shape:
                    weight.copy_(expected.weights[name])
