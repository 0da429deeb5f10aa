"""The strategy for one XLA device."""

import copy
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from typing_extensions import override

from sparkgap.backends.base import Runtime
from sparkgap.replay.report import Report

from . import hooks, lightning_private, placement
from .accelerator import XLAAccelerator
from .batches import upload_batch
from .checkpoint_io import XLACheckpointIO
from .lightning_private import WrappingCheckpointIO
from .namespace import (
    Accelerator,
    CheckpointIO,
    MisconfigurationException,
    Precision,
    SingleDeviceStrategy,
    Trainer,
    rank_zero_info,
)
from .precision import XLAPrecision
from .training import TrainingSteps


class SingleDeviceXLAStrategy(SingleDeviceStrategy):
    """Train on one XLA device, replaying the training step as one compiled program.

    Args:
        device: An index, a string such as `"xla:1"`, or a `torch.device`. By default `Trainer(devices=...)` decides.
        accelerator: An `XLAAccelerator` (the default) or a `TPUAccelerator`.
        checkpoint_io: An `XLACheckpointIO` (the default), or a wrapper such as `AsyncCheckpointIO`.
        precision_plugin: An `XLAPrecision`. By default `Trainer(precision=...)` decides.
        debug: Print torch_xla's analysis of each compile and execution.
        replay: `True` replays where that is sound and traces elsewhere, `False` always traces, and `"require"`
            raises instead of tracing.
    """

    strategy_name = "single_xla"

    def __init__(
        self,
        device: int | str | torch.device | None = None,
        accelerator: Accelerator | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        debug: bool = False,
        replay: bool | Literal["require"] = True,
    ) -> None:
        if not isinstance(replay, bool) and replay != "require":
            raise ValueError(f"replay={replay!r} is not valid. Pass True, False or 'require'.")
        self.debug = debug
        self.replay = replay
        self._chosen_index = _parse_device(device)
        self._trainer_precision = XLAPrecision()
        self._default_checkpoint_io = XLACheckpointIO()
        self._report = Report()
        self._runtime: Runtime | None = None
        self._steps: TrainingSteps | None = None
        self._cleanup = ExitStack()
        accelerator = _check_accelerator(accelerator or XLAAccelerator())
        XLAAccelerator.backend.require()
        if self._chosen_index is not None and self._chosen_index >= (count := XLAAccelerator.auto_device_count()):
            raise ValueError(f"device={device!r} cannot be used: this host has {count} XLA device(s), from index 0.")
        super().__init__(torch.device("xla", self._chosen_index or 0), accelerator, None, precision_plugin)
        self.checkpoint_io = checkpoint_io

    def report(self) -> Report:
        """Say how many training batches were replayed and traced, why, and how many programs were compiled."""
        report = copy.deepcopy(self._report)
        if self._runtime:
            report.compiles += self._runtime.compiles()
        return report

    # A Trainer ignores `precision=` and `devices=` if the strategy seems to hold its own. So that the next Trainer's
    # count too, what a Trainer chose is kept out of its sight.

    @property
    @override
    def accelerator(self) -> Accelerator | None:
        return self._accelerator

    @accelerator.setter
    def accelerator(self, accelerator: Accelerator) -> None:
        self._accelerator = _check_accelerator(accelerator)

    @property
    @override
    def precision_plugin(self) -> Precision:
        return self._precision_plugin or self._trainer_precision

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        flag = lightning_private.precision_flag()
        if flag and not self._precision_plugin:
            self._trainer_precision = XLAPrecision(flag)
        elif flag not in (None, "32-true", self.precision_plugin.precision):
            raise MisconfigurationException(
                f"The strategy has precision {self.precision_plugin.precision!r} and the Trainer has "
                f"precision={flag!r}. Pass only one."
            )
        elif plugin is None or isinstance(plugin, XLAPrecision):
            self._precision_plugin = plugin
        else:
            raise TypeError(
                f"{type(self).__name__} can only work with the `XLAPrecision` plugin, found {plugin!r}. "
                "Pass Trainer(precision=...) or sparkgap.XLAPrecision(...)."
            )

    @property
    def parallel_devices(self) -> list[torch.device]:
        return []

    @parallel_devices.setter
    def parallel_devices(self, devices: list[torch.device]) -> None:
        index = devices[0].index if devices else 0
        if self._chosen_index is None:
            self._root_device = torch.device("xla", index)
        elif index not in (0, self._chosen_index):
            raise MisconfigurationException(
                f"The strategy has device={self._chosen_index} and the Trainer has devices=[{index}]. Pass only one."
            )
        if XLAAccelerator.backend.kind() == "TPU":
            # Lightning recognises only its own accelerator, and is about to warn that the TPU is idle.
            self._cleanup.enter_context(_hiding_idle_tpu_warning())

    @property
    @override
    def checkpoint_io(self) -> CheckpointIO:
        return self._checkpoint_io or self._default_checkpoint_io

    @checkpoint_io.setter
    def checkpoint_io(self, io: CheckpointIO | None) -> None:
        inner = io
        while isinstance(inner, WrappingCheckpointIO):
            if inner.checkpoint_io is None:
                inner.checkpoint_io = self._default_checkpoint_io
            inner = inner.checkpoint_io
        if io is not None and not isinstance(io, XLACheckpointIO | WrappingCheckpointIO):
            raise TypeError(
                f"{type(self).__name__} can only work with the `XLACheckpointIO` plugin, found {io!r}. "
                "Subclass sparkgap.XLACheckpointIO, or use a wrapper such as AsyncCheckpointIO."
            )
        self._checkpoint_io = io

    @override
    def setup_environment(self) -> None:
        super().setup_environment()
        self._start()

    @override
    def setup(self, trainer: Trainer) -> None:
        runtime = self._start()
        self._cleanup.enter_context(lightning_private.without_inference_mode(trainer))
        super().setup(trainer)
        if trainer.state.fn == "fit":
            self._cleanup.enter_context(lightning_private.accepting_finished_steps(trainer))
            self._steps = TrainingSteps(trainer, SingleDeviceXLAStrategy, runtime, self.replay, self._report)
            self._cleanup.callback(self._steps.release)

    @override
    def model_to_device(self) -> None:
        assert self.model is not None
        placement.to_device(self.model, self._start())

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        # Weights are drawn on the host, so that a seed gives the same model as on the CPU.
        with super().tensor_init_context(empty_init), torch.device("cpu"):
            yield

    @override
    def teardown(self) -> None:
        try:
            if self._runtime and self.lightning_module is not None:
                placement.to_host(self.lightning_module, self.optimizers, self._runtime)
            super().teardown()
        finally:
            self._report = self.report()
            self._runtime = self._steps = None
            self._cleanup.close()

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        module = self.lightning_module
        if self._runtime and module is not None and device is None and not hooks.batch_transfer(module.trainer):
            uploaded = upload_batch(batch, self._runtime)
            if uploaded is not None:
                return lightning_private.after_batch_transfer(module, uploaded, dataloader_idx)
        return super().batch_to_device(batch, device, dataloader_idx)

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        assert self._steps
        self._steps.start_batch()

    @override
    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        plain_step = partial(super().training_step, *args, **kwargs)
        return self._steps.training_step(args, plain_step) if self._steps and not kwargs else plain_step()

    @override
    def backward(self, closure_loss: Tensor, optimizer: Optimizer | None, *args: Any, **kwargs: Any) -> Tensor:
        assert self._steps and self.lightning_module is not None
        if self._steps.backward(closure_loss):
            closure_loss = self.precision_plugin.post_backward(closure_loss, self.lightning_module)
            self.post_backward(closure_loss)
        else:
            closure_loss = super().backward(closure_loss, optimizer, *args, **kwargs)
        self._steps.after_backward()
        return closure_loss

    @override
    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any) -> Any:
        assert self._steps
        return self._steps.optimizer_step(optimizer, closure, **kwargs)

    @override
    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().validation_step, args, kwargs)

    @override
    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().test_step, args, kwargs)

    @override
    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluate(super().predict_step, args, kwargs)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: str | Path, storage_options: Any = None) -> None:
        if self._runtime:
            self._runtime.cut()
            # A wrapper may write from another thread, by when the device's buffers have been donated.
            checkpoint = placement.host_copy(checkpoint, self._runtime.download)
        super().save_checkpoint(checkpoint, filepath, storage_options)

    @classmethod
    @override
    def register_strategies(cls, strategy_registry: Any) -> None:
        strategy_registry.register(cls.strategy_name, cls, description=cls.__name__, override=True)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_runtime": None, "_steps": None, "_cleanup": ExitStack()}

    def _start(self) -> Runtime:
        if self._runtime is None:
            assert isinstance(self.accelerator, XLAAccelerator)
            backend = self.accelerator.backend
            runtime = backend.start(self.root_device.index)
            self._cleanup.enter_context(runtime.activated(self.debug))
            self._runtime = runtime
            rank_zero_info(f"sparkgap: using {runtime.device} ({backend.kind()}), 1 of {backend.count()} XLA device(s)")
        return self._runtime

    def _evaluate(self, step: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert self._runtime and self.lightning_module is not None
        self._runtime.cut()
        output = step(*args, **kwargs)
        self._runtime.cut()
        lightning_private.fetch_step_values(self.lightning_module.trainer, self._runtime.download)
        return output


def _parse_device(device: Any) -> int | None:
    parsed = device
    if isinstance(device, str):
        try:
            parsed = int(device) if device.strip().isdecimal() else torch.device(device.strip())
        except RuntimeError:
            parsed = device
    if isinstance(parsed, torch.device) and parsed.type == "xla":
        return parsed.index
    if parsed is None or (type(parsed) is int and parsed >= 0):
        return parsed
    raise ValueError(f"device={device!r} is not an XLA device. Pass an index such as 0, or 'xla:0'.")


def _check_accelerator(accelerator: Accelerator) -> Accelerator:
    if not isinstance(accelerator, XLAAccelerator):
        raise TypeError(
            f"SingleDeviceXLAStrategy cannot run on {type(accelerator).__module__}.{type(accelerator).__name__}. "
            "Leave the accelerator out, or pass sparkgap.XLAAccelerator() or sparkgap.TPUAccelerator()."
        )
    return accelerator


@contextmanager
def _hiding_idle_tpu_warning() -> Iterator[None]:
    warnings.filterwarnings("ignore", message="TPU available but not used")
    entry = warnings.filters[0]
    try:
        yield
    finally:
        if entry in warnings.filters:
            warnings.filters.remove(entry)  # type: ignore[attr-defined]
