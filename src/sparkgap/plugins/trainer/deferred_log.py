"""Hold back `self.log` calls while a step is recorded, and make them once its values exist."""

from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from sparkgap.backends.base import Runtime

from .. import lightning_private
from ..namespace import LightningModule


class DeferredLog:
    def __init__(self, module: LightningModule) -> None:
        self._module = module
        self.calls: list[tuple[str, Any, tuple[Any, ...], dict[str, Any]]] = []
        self._accepted: dict[tuple[str, str], dict[str, Any]] = {}

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Stands in for `self.log`. Dynamo traces it as part of the step."""
        # The copy is the value at this line, whatever the step or the optimizer does to the tensor later.
        self.calls.append((name, value.detach().clone() if isinstance(value, Tensor) else value, args, kwargs))

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self.calls = []
        attributes = vars(self._module)
        if "log" in attributes or type(self._module).log is not LightningModule.log:
            yield  # The user's own `log` belongs to the step, so it must run in place.
            return
        attributes["log"] = self.log
        try:
            yield
        finally:
            del attributes["log"]

    def flush(self, hook: str, runtime: Runtime | None) -> None:
        """Make the calls. Given a runtime, first fetch all values in one transfer, so that logging is host work."""
        calls, self.calls = self.calls, []
        values = [value for _, value, _, _ in calls]
        if runtime:
            remote = [value for value in values if isinstance(value, Tensor) and not value.is_cpu]
            fetched = dict(zip(map(id, remote), runtime.download(remote), strict=True)) if remote else {}
            values = [_on_host(fetched.get(id(value), value)) for value in values]
        with lightning_private.inside_hook(self._module, hook):
            for (name, _, args, kwargs), value in zip(calls, values, strict=True):
                self._log(hook, name, value, args, kwargs)

    def _log(self, hook: str, name: str, value: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args or not (isinstance(value, Tensor) and value.is_cpu and value.dim() == 0):
            self._module.log(name, value, *args, **kwargs)
            return
        options = {**kwargs, "batch_size": None}
        if self._accepted.get((hook, name)) != options or not lightning_private.log_again(
            self._module.trainer, hook, name, value, kwargs.get("batch_size")
        ):
            self._module.log(name, value, **kwargs)
            self._accepted[hook, name] = options


def _on_host(value: Any) -> Any:
    # Lightning would put a Python number on the module's device.
    if isinstance(value, Number):
        return torch.tensor(value, dtype=torch.promote_types(torch.get_default_dtype(), torch.float32), device="cpu")
    return value
