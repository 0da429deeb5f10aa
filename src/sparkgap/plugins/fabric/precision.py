"""The precision plug-in for Fabric."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from typing_extensions import override

from ..namespace import FOR_FABRIC, HalfPrecision
from ..precision import DevicePrecision
from .steps import FabricSteps


class XLAPrecision(DevicePrecision):
    """Train in `"32-true"`, `"bf16-true"` or `"bf16-mixed"`."""

    exported_by = (FOR_FABRIC,)

    def __init__(self, precision: str | int = "32-true") -> None:
        super().__init__(precision)
        # In mixed precision too, Fabric casts a module's inputs down and its outputs back.
        self._edges = self._dtypes if self.precision == "32-true" else HalfPrecision("bf16-true")
        self.steps: FabricSteps | None = None
        """Set by the strategy, which has no other way to see forward and backward passes."""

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

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "steps": None}
