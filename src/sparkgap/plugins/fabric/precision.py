"""The precision plug-in for Fabric."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module
from typing_extensions import override

from sparkgap.core import trees

from ..namespace import FOR_FABRIC, HalfPrecision
from ..precision import DevicePrecision

if TYPE_CHECKING:
    from .steps import FabricSteps


class XLAPrecision(DevicePrecision):
    """Train in `"32-true"`, `"bf16-true"` or `"bf16-mixed"`."""

    exported_by = (FOR_FABRIC,)

    def __init__(self, precision: str | int = "32-true") -> None:
        super().__init__(precision)
        # In mixed precision too, Fabric casts a module's inputs down and its outputs back.
        self._edges = self._dtypes if self.precision == "32-true" else HalfPrecision("bf16-true")
        self.steps: FabricSteps | None = None
        """Set by those steps, which have no other way to see forward and backward passes."""

    @override
    def convert_input(self, data: Any) -> Any:
        return self._edges.convert_input(data)

    @override
    def convert_output(self, data: Any) -> Any:
        if self.steps:
            self.steps.watch_for_backward(data)
        return self._edges.convert_output(data)

    @override
    @contextmanager
    def forward_context(self) -> Iterator[None]:
        with self.steps.around_forward() if self.steps else nullcontext(), super().forward_context():
            yield

    def run_forward(self, module: Module, args: Any, kwargs: Any) -> Any:
        """Do what Fabric does with the three methods above, in terms that Dynamo can trace."""
        if self.precision == "32-true":
            return module(*args, **kwargs)
        args, kwargs = _cast((args, kwargs), torch.bfloat16)
        with DevicePrecision.forward_context(self):
            output = module(*args, **kwargs)
        return _cast(output, torch.get_default_dtype())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "steps": None}


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return trees.walk(
        value, lambda x: x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x, _join
    )


def _join(container: Any, items: trees.Items) -> Any:
    """Dynamo cannot copy a dictionary of another class, such as the output of a Hugging Face model."""
    is_subclass = isinstance(container, dict) and type(container) is not dict
    return type(container)(**items) if is_subclass else trees.rebuilt(container, items)
