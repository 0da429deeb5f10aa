"""Every private name of Lightning that sparkgap uses. tests/test_contracts.py pins their behaviour."""

import functools
import inspect
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any, Literal
from unittest import mock

from torch import Tensor
from torch.optim import Optimizer

from sparkgap.core import torch_private

from .namespace import IMPORTS, LightningModule, SIGTERMException, Trainer, fabric, pytorch

Closure = pytorch.loops.optimization.automatic.Closure
ClosureResult = pytorch.loops.optimization.automatic.ClosureResult
WrappingCheckpointIO = import_module(f"{pytorch.__name__}.plugins.io.wrapper")._WrappingCheckpointIO
TrainerConnector = import_module(f"{pytorch.__name__}.trainer.connectors.accelerator_connector")._AcceleratorConnector
_IndexRecorder = import_module(f"{pytorch.__name__}.overrides.distributed")._IndexBatchSamplerWrapper
FabricConnector = fabric.connector._Connector

FabricModule = fabric.wrappers._FabricModule


@dataclass
class FinishedStep:
    """The output of a training step whose loss is already divided by the accumulation count, and differentiated."""

    loss: Tensor
    output: Any


class _Result(ClosureResult):
    @classmethod
    def from_training_step_output(cls, training_step_output: Any, normalize: int = 1) -> ClosureResult:
        if not isinstance(training_step_output, FinishedStep):
            return ClosureResult.from_training_step_output(training_step_output, normalize)
        output = training_step_output.output
        extra = {key: value for key, value in output.items() if key != "loss"} if isinstance(output, Mapping) else {}
        result = ClosureResult(None, extra=extra)
        result.closure_loss = result.loss = training_step_output.loss
        return result


@contextmanager
def accepting_finished_steps(trainer: Trainer) -> Iterator[None]:
    """Lightning divides and clones every loss, which would be a second program in each step."""
    with mock.patch.object(trainer.fit_loop.epoch_loop.automatic_optimization, "output_result_cls", _Result):
        yield


@contextmanager
def reading_signature_once(trainer: Trainer) -> Iterator[None]:
    """Lightning inspects `training_step` before every batch, to learn whether it takes `batch_idx`."""
    loop = trainer.fit_loop.epoch_loop
    build = loop._build_kwargs

    @functools.lru_cache(1)
    def takes_index(_: Any) -> bool:
        return "batch_idx" in build(OrderedDict(), None, 0)

    def build_quickly(kwargs: Any, batch: Any, batch_idx: int) -> Any:
        kwargs["batch"] = batch
        if takes_index(trainer.lightning_module.training_step):
            kwargs["batch_idx"] = batch_idx
        return kwargs

    with mock.patch.object(loop, "_build_kwargs", build_quickly):
        yield


@contextmanager
def without_inference_mode(trainer: Trainer) -> Iterator[None]:
    """Make validate, test and predict use `no_grad`. Lazy tensors fail under `inference_mode`."""
    with (
        mock.patch.object(trainer.validate_loop, "inference_mode", False),
        mock.patch.object(trainer.test_loop, "inference_mode", False),
        mock.patch.object(trainer.predict_loop, "inference_mode", False),
    ):
        yield


def translate_choices(connector: Any, choose: Callable[[Any, Any, Any, Any], tuple[Any, Any]]) -> None:
    """Pass each `strategy=` and `accelerator=` through `choose`. No public hook comes early enough.

    `choose` is also given `devices=` and `num_nodes=`.
    """
    check = connector._check_config_and_set_final_flags

    @functools.wraps(check)
    def check_chosen(self: Any, strategy: Any, accelerator: Any, **others: Any) -> None:
        given = sys._getframe(1).f_locals
        check(self, *choose(strategy, accelerator, given["devices"], given["num_nodes"]), **others)

    connector._check_config_and_set_final_flags = check_chosen


def is_interactive() -> bool:
    return bool(fabric.utilities.imports._IS_INTERACTIVE)


def accelerator_being_checked() -> Any:
    """The accelerator of the Trainer or Fabric that is asking right now whether it is available."""
    return getattr(_running_connector("_set_parallel_devices_and_init_accelerator"), "accelerator", None)


def has_accelerator(strategy: Any) -> bool:
    return getattr(strategy, "_accelerator", None) is not None


def package_being_configured() -> str | None:
    """The package of the Trainer or Fabric that is checking its arguments right now."""
    connector = _running_connector("_check_config_and_set_final_flags", "_lazy_init_strategy")
    return next((name for name in IMPORTS if type(connector).__module__.startswith(f"{name}.")), None)


def precision_flag(held: Any) -> str | None:
    """The `precision=` of the Trainer or Fabric that is handing its choices to a strategy, which holds `held`.

    Only the stack tells the stock plug-in that stands for the flag from one that the user chose.
    """
    connector = _running_connector("_lazy_init_strategy")
    if isinstance(connector, TrainerConnector) and connector._precision_plugin_flag in (None, held):
        return connector._precision_flag
    if isinstance(connector, FabricConnector) and connector._precision_instance in (None, held):
        return connector._precision_input
    return None


def _running_connector(*methods: str) -> Any:
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return next((frame.f_locals["self"] for frame in frames if frame.f_code.co_name in methods), None)


def fabric_checkpoint(strategy: Any, state: dict[str, Any], filters: Any) -> dict[str, Any]:
    """Replace modules, optimizers and the like with their state dicts."""
    return strategy._convert_stateful_objects_in_state(state, filter=filters or {})


@contextmanager
def stopping_between_steps(trainer: Trainer, end_batch: Callable[[Callable[[], bool]], None]) -> Iterator[None]:
    """Call `end_batch` once a batch is counted, and make SIGTERM wait for accumulated gradients to be applied.

    `end_batch` is given a function that says whether another training batch comes next, with nothing in between.
    """
    loop = trainer.fit_loop.epoch_loop
    finish = loop.on_advance_end

    def finish_batch(fetcher: Any) -> None:
        end_batch(lambda: not (loop._is_training_done or trainer.should_stop or loop._should_check_val_fx(fetcher)))
        try:
            finish(fetcher)
        except SIGTERMException:  # It is raised last, and again after the next batch.
            if not (is_accumulating(trainer) and trainer.lightning_module.automatic_optimization):
                raise

    with mock.patch.object(loop, "on_advance_end", finish_batch):
        yield


@contextmanager
def noting_sigterm(trainer: Trainer, note: Callable[[], None]) -> Iterator[None]:
    """Have SIGTERM call `note` and nothing else. Lightning's handler starts a collective, amid whichever is running."""
    with (
        mock.patch.object(trainer._signal_connector, "_sigterm_notifier_fn", lambda *_: note()),
        mock.patch.object(trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
    ):
        yield


def act_on_sigterm(trainer: Trainer) -> None:
    """Make the loops stop at their next chance."""
    trainer._signal_connector.received_sigterm = True


def intercept_launch(launcher: Any, before: Callable[[], None], popen: Callable[..., Any]) -> None:
    """Have Lightning's script launcher call `before`, and then start each further rank with `popen`."""
    launcher._call_children_scripts = functools.partial(_start_children, launcher, before, popen)


def _start_children(launcher: Any, before: Callable[[], None], popen: Callable[..., Any]) -> None:
    before()
    with mock.patch.object(sys.modules[type(launcher).__module__], "subprocess", SimpleNamespace(Popen=popen)):
        type(launcher)._call_children_scripts(launcher)


class WithoutDeviceIds:
    """Comes before either `DDPStrategy` in the bases. With device ids, those open a CUDA stream.

    They also pass `device_id` to `init_process_group`, which Gaudi's replacement of that function does not take.
    """

    _timeout: Any
    _process_group_backend: Any

    def determine_ddp_device_ids(self) -> None:
        return None

    _determine_ddp_device_ids = determine_ddp_device_ids

    def setup_distributed(self) -> None:
        getattr(self, "set_world_ranks" if hasattr(self, "set_world_ranks") else "_set_world_ranks")()
        self.join_group(self._process_group_backend, self._timeout)

    _setup_distributed = setup_distributed

    def _configure_launcher(self) -> None:
        super()._configure_launcher()  # type: ignore[misc]
        self.adapt_launcher()

    def join_group(self, backend: str, timeout: Any) -> None:
        raise NotImplementedError

    def adapt_launcher(self) -> None:
        raise NotImplementedError


class _WholeIndexRecorder(_IndexRecorder):  # type: ignore[misc,valid-type]
    """For a host that reads a part of each batch, and predicts all of it."""

    def __iter__(self) -> Any:
        self.seen_batch_indices: list[Any] = []
        return self._batch_sampler.own_parts(self.seen_batch_indices.append)


def noting_indices(loader: Any, change: Callable[[Any], Any]) -> Any:
    """Pass a loader through `change`. One for predict still records the indices of the batches that it then gives."""
    if not isinstance(getattr(loader, "batch_sampler", None), _IndexRecorder):
        return change(loader)
    changed = change(torch_private.with_batch_sampler(loader, loader.batch_sampler._batch_sampler, 1))
    inner = getattr(changed, "__wrapped__", changed)
    if hasattr(inner.batch_sampler, "own_parts"):
        vars(inner)["batch_sampler"] = _WholeIndexRecorder(inner.batch_sampler)
    elif inner is changed:  # Otherwise this host does not know the others' indices, and Lightning says so.
        vars(inner)["batch_sampler"] = _IndexRecorder(inner.batch_sampler)
    return changed


def splits_loaders(trainer: Trainer) -> bool:
    return trainer._accelerator_connector.use_distributed_sampler


def training_loaders(trainer: Trainer) -> list[Any]:
    loaders = trainer.fit_loop._combined_loader
    return loaders.flattened if loaders is not None else []


def position_in_epoch(trainer: Trainer) -> Literal["within", "before_validation", "end"]:
    """Say whether batches of this epoch are left, only its validation, or nothing."""
    loop = trainer.fit_loop.epoch_loop
    progress: Any = loop.batch_progress.current
    if not loop._num_ready_batches_reached() or progress.processed < progress.ready:
        return "within"
    fetcher = trainer.fit_loop._data_fetcher
    is_due = progress.completed < progress.processed and fetcher is not None and loop._should_check_val_fx(fetcher)
    return "before_validation" if is_due else "end"


@contextmanager
def starting_next_epoch_afresh(
    trainer: Trainer, rewind: Callable[[], None], validation_was_due: bool
) -> Iterator[None]:
    """Call `rewind`, then begin the next epoch of a resumed fit as an unbroken fit would.

    Left alone, Lightning keeps an iterator that it made before the fit began, and may skip the epoch's start hooks.
    """
    fit_loop, epoch_loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
    start_epoch = fit_loop.on_advance_start
    is_pending = True

    def start_epoch_afresh() -> None:
        nonlocal is_pending
        progress: Any = fit_loop.epoch_progress
        if is_pending and progress.total.processed == progress.total.started:  # Otherwise it closes the old one first.
            is_pending = False
            rewind()
            if validation_was_due:  # This skips the validation, but draws its loader's seed.
                epoch_loop.val_loop.increment_progress_to_evaluation_end()
            if epoch_loop.restarted_on_train_batch_end:
                epoch_loop.batch_progress.increment_completed()
                epoch_loop._batches_that_stepped += 1
            for tracker in (progress.total, progress.current):
                tracker.completed = tracker.processed
            for loop in (fit_loop, epoch_loop, epoch_loop.val_loop):
                loop.on_iteration_done()
            if interval := trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
                fit_loop._last_train_dl_reload_epoch = (trainer.current_epoch - 1) // interval * interval
        start_epoch()

    with mock.patch.object(fit_loop, "on_advance_start", start_epoch_afresh):
        yield


class Stoppable:
    """The closure of one optimizer step, which its training step can bring to an early end."""

    def __init__(self, trainer: Trainer, closure: Any) -> None:
        self._trainer, self._closure = trainer, closure
        self.is_plain = type(closure) is Closure
        """Whether it is Lightning's own: the step, `zero_grad` and the backward pass, with nothing added."""
        self._skipped: tuple[Any, Any] | None = None

    @property
    def has_stopped(self) -> bool:
        return self._skipped is not None

    def run(self) -> Any:
        try:
            return self._closure()
        finally:
            if self._skipped:  # A hook may run the closure again.
                self._closure._zero_grad_fn, self._closure._backward_fn = self._skipped

    def stop_after_step(self) -> None:
        """Count `zero_grad` and the backward pass of a plain closure as done."""
        closure = self._closure
        self._skipped = closure._zero_grad_fn, closure._backward_fn
        closure._zero_grad_fn = closure._backward_fn = None
        progress = self._trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.zero_grad
        progress.increment_ready()
        progress.increment_started()
        progress.increment_completed()


def skips_backward(trainer: Trainer) -> bool:
    """True in the epoch in which StochasticWeightAveraging only updates batch norm."""
    return trainer.fit_loop.epoch_loop.automatic_optimization._skip_backward


def is_accumulating(trainer: Trainer) -> bool:
    return trainer.fit_loop._should_accumulate()


def before_optimizer_step(module: LightningModule, optimizer: Optimizer) -> None:
    """Call the `on_before_optimizer_step` hooks, then clip."""
    module.trainer.precision_plugin._after_closure(module, optimizer)


@contextmanager
def inside_hook(module: LightningModule, name: str) -> Iterator[None]:
    """Make `self.log` behave as it does in the hook `name`."""
    attributes = vars(module)
    previous, attributes["_current_fx_name"] = attributes["_current_fx_name"], name
    try:
        yield
    finally:
        attributes["_current_fx_name"] = previous


def log_again(trainer: Trainer, hook: str, name: str, value: Tensor, batch_size: int | None) -> bool:
    """Repeat a `self.log` call of a host scalar without its checks, which take longer than a small model's step.

    The caller knows that a call with the same options has passed them. Returns False if the full call is needed.
    """
    results, connector = trainer._results, trainer._logger_connector
    if results is None or results.dataloader_idx is not None or connector.should_reset_tensors(hook):
        return False
    key = f"{hook}.{name}"
    metric = results.get(key)
    if metric is None or not metric.is_tensor or not metric.value.is_cpu:
        return False
    results.update_metrics(key, value, results._extract_batch_size(metric, batch_size, metric.meta))
    connector._current_fx = hook
    return True


class TrainingValues:
    """The values that a fit's training batches have logged."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._results, self._connector = trainer.fit_loop.epoch_loop._results, trainer._logger_connector

    @property
    def batch(self) -> tuple[Any, Any]:
        """The batch by which new values are weighed, and its size once that is known."""
        return self._results.batch, self._results.batch_size

    @batch.setter
    def batch(self, batch: tuple[Any, Any]) -> None:
        self._results.batch, self._results.batch_size = batch

    def are_first(self) -> bool:
        """Whether this is an epoch's first batch, or nothing has been logged yet."""
        return self._connector._first_loop_iter is not False or not self._results

    def go_to_loggers(self) -> bool:
        """Whether the loggers get the values of the batch that is starting."""
        return bool(self._trainer.loggers and self._connector.should_update_logs)

    @contextmanager
    def wrapping(self, read: Callable[..., Any], end_batch: Callable[..., None]) -> Iterator[None]:
        """Wrap each read of the values, and the end of each batch. A wrapper's first argument is the stock function."""
        wrappers = [
            (self._results, "metrics", read),
            (self._connector, "epoch_end_reached", read),
            (self._connector, "on_batch_end", end_batch),
        ]
        with ExitStack() as stack:
            for owner, name, wrapper in wrappers:
                stack.enter_context(mock.patch.object(owner, name, functools.partial(wrapper, getattr(owner, name))))
            yield


@contextmanager
def timing_fetches(trainer: Trainer, start: Callable[[], None], end: Callable[[], None]) -> Iterator[None]:
    """Call `start` and `end` around each wait for a batch."""

    def calling_both(ours: Callable[[], None], stock: Callable[[], None]) -> None:
        ours()
        stock()

    training = trainer.fit_loop.epoch_loop
    with ExitStack() as stack:
        for loop in (training, training.val_loop, trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            for name, ours in (("_on_before_fetch", start), ("_on_after_fetch", end)):
                both = functools.partial(calling_both, ours, getattr(loop, name))
                stack.enter_context(mock.patch.object(loop, name, both))
        yield


def forward_without_hooks(_: str, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The forward pass of a module that Fabric has wrapped, in a form that Dynamo can trace."""
    return wrapper._strategy.precision.run_forward(wrapper._forward_module, args, kwargs)


def unwrapped_optimizer(optimizer: Any) -> Optimizer | None:
    """The optimizer within Fabric's wrapper, or None if a callback is told of its steps."""
    if not isinstance(optimizer, fabric.wrappers._FabricOptimizer):
        return optimizer
    is_watched = any(hasattr(callback, "on_after_optimizer_step") for callback in optimizer._callbacks)
    return None if is_watched else optimizer.optimizer


def transfer_hook_owner(trainer: Trainer) -> Any:
    """The module or data module whose `transfer_batch_to_device` applies."""
    selector = trainer._data_connector._datahook_selector
    return selector.get_instance("transfer_batch_to_device") if selector else trainer.lightning_module


def after_batch_transfer(module: LightningModule, batch: Any, dataloader_idx: int) -> Any:
    return module._call_batch_hook("on_after_batch_transfer", batch, dataloader_idx)


def fetch_step_values(trainer: Trainer, download: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
    """Fetch this step's progress-bar values together. Lightning reads each from the device, several times."""
    results = trainer._results
    metrics = [
        metric
        for metric in (results.values() if results else ())
        if metric.meta.prog_bar and isinstance(metric._forward_cache, Tensor) and not metric._forward_cache.is_cpu
        if not metric.meta.enable_graph
    ]
    if metrics:
        for metric, value in zip(metrics, download([metric._forward_cache for metric in metrics]), strict=True):
            metric._forward_cache = value
