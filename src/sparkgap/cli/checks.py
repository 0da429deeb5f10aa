"""The comparisons on one device behind `sparkgap doctor`."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from sparkgap.cli.probe import Result, difference, fit, judged
from sparkgap.plugins.accelerator import class_of
from sparkgap.plugins.trainer.choices import CHOICES

_REPEATED = torch.tensor([[0, 0, 2, 2], [3, 1, 3, 3]])
_OPERATORS: dict[str, list[Callable[[Tensor, Tensor], Tensor]]] = {
    "gather": [lambda x, index: x.gather(1, index), lambda x, index: x[index % 2], lambda x, index: x[:, index[0]]],
    "scatter at repeated indices": [
        lambda x, index: x.scatter(1, index, 1.5),  # Which of several values stays is undefined, so these are equal.
        lambda x, index: x.scatter_add(1, index, x.cos()),
        lambda x, index: x.scatter_reduce(1, index, x.cos() - 2, "amax"),
        lambda x, index: x.scatter_reduce(1, index, x.cos() + 2, "amin"),
    ],
    "resizing": [
        lambda x, _: F.interpolate(x[None, None], scale_factor=2.5, mode="nearest"),
        lambda x, _: F.interpolate(x[None, None], size=(5, 3), mode="bilinear"),
        lambda x, _: F.interpolate(x[None, None], size=(3, 9), mode="bilinear", align_corners=True),
    ],
}
"""A TPU has other kernels for these than XLA's CPU backend."""


def run_all(accelerator: str) -> Iterator[Result]:
    backend = class_of(accelerator).backend
    ways = _ways(backend)
    torch.set_float32_matmul_precision("highest")
    strategies = {way: partial(CHOICES.single, class_of(accelerator)(), **ways[way]) for way in ways}
    usual = [way for way in ways if way not in ("traced", "compiled")]
    checks: list[tuple[str, Callable[[], float], float]] = [
        *((f"32-true, {way}", partial(_against_cpu, strategies[way], "32-true"), 1e-2) for way in ways),
        *((f"bf16-mixed, {way}", partial(_against_cpu, strategies[way], "bf16-mixed"), 0.25) for way in usual),
        *((f"resume, {way}", partial(_resumed_against_unbroken, strategies[way]), 1e-4) for way in usual),
        *((name, partial(_operators_against_cpu, backend, cases), 1e-4) for name, cases in _OPERATORS.items()),
    ]
    for check in checks:
        yield judged(*check)


def _ways(backend: Any) -> dict[str, dict[str, Any]]:
    """The strategy's arguments for each way in which the device can train."""
    replayed = {"replayed": {"replay": "require"}} if backend.can_replay else {}
    if backend.always_compiles:
        return {**replayed, "traced": {"replay": False}}
    return {"lazy": {}} if backend.is_lazy() else {"eager": {}, "compiled": {"compile": True}, **replayed}


def _operators_against_cpu(backend: Any, cases: list[Callable[[Tensor, Tensor], Tensor]]) -> float:
    """The largest error in a result or its gradient, as a share of its norm."""

    def results(x: Tensor, index: Tensor) -> list[Tensor]:
        values = [case(x.requires_grad_(), index) for case in cases]
        grads = [torch.autograd.grad(value.square().sum(), x)[0] for value in values]
        return [tensor.detach().cpu() for tensor in (*values, *grads)]

    inputs = [torch.linspace(-4, 5, 8).view(2, 4), _REPEATED]
    device = backend.start()
    with device.activated():
        pairs = zip(results(*device.upload(inputs)), results(*inputs), strict=True)
    return torch.stack([(expected - actual).norm() / expected.norm() for actual, expected in pairs]).max().item()


def _against_cpu(strategy: Callable[[], Any], precision: str) -> float:
    on_cpu = fit(accelerator="cpu", precision=precision)
    return difference(on_cpu, fit(strategy=strategy(), precision=precision))


def _resumed_against_unbroken(strategy: Callable[[], Any]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "first.ckpt"
        fit(0.2, strategy=strategy(), epochs=1).save_checkpoint(path)
        resumed = fit(0.2, strategy=strategy(), resume_from=path)
    return difference(resumed, fit(0.2, strategy=strategy()))
