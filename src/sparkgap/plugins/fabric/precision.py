"""The precision plug-in for Fabric."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module
from typing_extensions import override

from sparkgap.core import trees

from ..namespace import FOR_FABRIC, FabricPrecision, HalfPrecision, fabric
from ..precision import DevicePrecision
from ..private import wrappers

if TYPE_CHECKING:
    from .steps import FabricSteps

_WITHIN_A_STEP = ("convert_input", "convert_output", "forward_context", "main_params", "unscale_gradients")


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
        return _forward(self, module, args, kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "steps": None}


def is_stock(precision: Any) -> bool:
    """Whether a plug-in converts, and chooses what to clip, as `forward_without_hooks` and a step's program do."""
    known = (XLAPrecision, fabric.plugins.MixedPrecision, HalfPrecision, FabricPrecision)
    base = next(cls for cls in known if isinstance(precision, cls))
    is_bfloat = precision.precision in ("32-true", "bf16-true", "bf16-mixed")
    return is_bfloat and all(getattr(type(precision), name) is getattr(base, name) for name in _WITHIN_A_STEP)


def forward_without_hooks(_: str, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The forward pass of a module that Fabric has wrapped, in terms that Dynamo can trace."""
    precision, module = wrappers.precision_and_module(wrapper)
    if isinstance(precision, XLAPrecision):
        return precision.run_forward(module, args, kwargs)
    return _forward(precision, module, args, kwargs)


def autocast_without_hooks(_: str, owner: Any, /) -> AbstractContextManager[Any]:
    """`fabric.autocast()`, likewise."""
    precision = owner.strategy.precision
    return nullcontext() if precision.precision == "32-true" else _context(precision)


def _forward(precision: Any, module: Module, args: Any, kwargs: Any) -> Any:
    if precision.precision == "32-true":
        return module(*args, **kwargs)
    args, kwargs = _cast((args, kwargs), torch.bfloat16)
    with _context(precision):
        output = module(*args, **kwargs)
    return _cast(output, torch.get_default_dtype())


def _context(precision: Any) -> AbstractContextManager[Any]:
    is_ours = isinstance(precision, XLAPrecision)
    return DevicePrecision.forward_context(precision) if is_ours else precision.forward_context()


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return trees.walk(
        value, lambda x: x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x, _join
    )


def _join(container: Any, items: trees.Items) -> Any:
    """Dynamo cannot copy a dictionary of another class, such as the output of a Hugging Face model."""
    is_subclass = isinstance(container, dict) and type(container) is not dict
    return type(container)(**items) if is_subclass else trees.rebuilt(container, items)
