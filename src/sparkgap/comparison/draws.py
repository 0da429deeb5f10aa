"""Random draws that are the same on every device.

A draw is a hash of each element's position and of the number of elements. It has no state, which a replayed step would
freeze, and so it is the same in a program, in a recomputed region and on the CPU. In return, every step gets the same
draws, and so do two calls of one size. That suits a comparison, but not real training.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sparkgap.core import torch_modes, torch_operators
from sparkgap.core.torch_operators import Operator

Arguments = dict[str, Any]

MAX_DRAWS = 100_000
"""For one batch. A loop that draws until it likes the result would never end."""
_RANGE = 2**31


class Endless(RuntimeError):
    pass


class SameDraws:
    def __init__(self) -> None:
        self._count = 0

    def in_force(self) -> AbstractContextManager[None]:
        kernels: dict[str, Callable[..., Any]] = {
            **{name: partial(self._draw, values) for names, values in _VALUES.items() for name in names.split()},
            **dict.fromkeys(("dropout", "dropout_", "native_dropout"), _dropout),
            **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _layer_by_layer),
            "scaled_dot_product_attention": _attention,
        }
        return torch_modes.intercepting(
            {operator: kernel for name, kernel in kernels.items() for operator in torch_operators.overloads(name)}
        )

    def start_batch(self) -> None:
        self._count = 0

    def _draw(self, values: Callable[[Tensor, Arguments], Tensor], operator: Operator, given: Arguments) -> Any:
        self._count += 1
        if self._count > MAX_DRAWS:
            raise Endless(f"it calls {operator.name()} without end when each call gives the same numbers")
        name = operator.name().removeprefix("aten::").partition(".")[0]
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        device = given.get("device") or (tensors[0].device if tensors else "cpu")
        if torch.device(device).type == "meta":
            return NotImplemented
        with torch.no_grad():
            drawn = values(_bits(_shape(given), device), given)
        if given.get("out") is not None:
            return given["out"].resize_(drawn.shape).copy_(drawn)
        if name.endswith("_"):
            return given["self"].copy_(drawn)
        is_index = name in ("randint", "randperm", "multinomial")
        usual = torch.int64 if is_index else tensors[0].dtype if tensors else torch.get_default_dtype()
        return drawn.to(given["dtype"] if isinstance(given.get("dtype"), torch.dtype) else usual)


def _shape(given: Arguments) -> Sequence[int]:
    if given.get("replacement"):
        return [*given["self"].shape[:-1], given["num_samples"]]
    if "size" in given or "n" in given:
        return list(given["size"]) if "size" in given else [given["n"]]
    names = ("self",) if "self" in given else ("mean", "std")
    return list(torch.broadcast_shapes(*(given[name].shape for name in names if isinstance(given[name], Tensor))))


def _bits(shape: Sequence[int], device: Any) -> Tensor:
    """Integers below 2**31, of which no two are equal. No product overflows."""
    count = math.prod(shape)
    bits = torch.arange(count, device=device) + (count * 7919 + 12345) % _RANGE
    for factor in (1_597_334_677, 739_982_445, 1_103_515_245):
        bits = (bits * factor) & (_RANGE - 1)
        bits = bits ^ bits.div(2**15, rounding_mode="floor")
    return bits.reshape(shape)


def _unit(bits: Tensor) -> Tensor:
    """Strictly between 0 and 1, and exact in float32."""
    return ((bits & (2**23 - 1)).float() + 0.5) * 2.0**-23


def _normal(bits: Tensor, given: Arguments) -> Tensor:
    angle = bits.div(2**23, rounding_mode="floor").float() * (2 * math.pi / 2**8) + 0.01
    return (-2 * _unit(bits).log()).sqrt() * angle.cos() * given.get("std", 1) + given.get("mean", 0)


def _integers(bits: Tensor, given: Arguments) -> Tensor:
    low: int = given.get("low") or given.get("from") or 0
    end = given.get("high", given.get("to"))
    if end is None:
        dtype = given["self"].dtype
        end = 2 if dtype == torch.bool else 2**11 if dtype.is_floating_point else torch.iinfo(dtype).max
    return bits % (end - low) + low


def _choices(bits: Tensor, given: Arguments) -> Tensor:
    weights = given["self"].float()
    if not given["replacement"]:
        return (weights / -_unit(bits).log()).topk(given["num_samples"]).indices
    sums = weights.cumsum(-1)
    return (sums.unsqueeze(-2) < (_unit(bits) * sums[..., -1:]).unsqueeze(-1)).sum(-1)


_VALUES: dict[str, Callable[[Tensor, Arguments], Tensor]] = {
    "rand rand_like": lambda bits, _: _unit(bits),
    "uniform uniform_": lambda bits, given: _unit(bits) * (given["to"] - given["from"]) + given["from"],
    "randn randn_like normal normal_ normal_functional": _normal,
    "log_normal_": lambda bits, given: _normal(bits, given).exp(),
    "bernoulli bernoulli_": lambda bits, given: _unit(bits) < given["p" if "p" in given else "self"],
    "exponential_": lambda bits, given: -_unit(bits).log() / given["lambd"],
    "randint randint_like random random_": _integers,
    "randperm": lambda bits, _: bits.argsort(),
    "multinomial": _choices,
}


def _thinned(x: Tensor, p: float, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    kept = _unit(_bits(shape, x.device)) >= p
    return x * (kept.to(x.dtype) * (1 / (1 - p) if p < 1 else 0)), kept


def _dropout(operator: Operator, given: Arguments) -> Any:
    x = given["self" if "self" in given else "input"]
    if given["train"] is False or not 0 < given["p"] <= 1:
        return NotImplemented
    result, kept = _thinned(x, given["p"], x.shape)
    if "self" in given:
        return x.copy_(result)
    return (result, kept) if "native" in operator.name() else result


def _attention(operator: Operator, given: Arguments) -> Any:
    """All queries drop the same keys. That can be done to the values, so the device's own attention still runs."""
    if not 0 < given["dropout_p"] <= 1:
        return NotImplemented
    value = _thinned(given["value"], given["dropout_p"], [*given["value"].shape[:-1], 1])[0]
    return operator(**{**given, "value": value, "dropout_p": 0.0})


def _layer_by_layer(operator: Operator, given: Arguments) -> Any:
    """Each device drops between the layers in a layout of its own."""
    layers, p = given["num_layers"], given["dropout"]
    if not (given["train"] and p and layers > 1):
        return NotImplemented
    name = "input" if "input" in given else "data"
    x, hidden, weights, finals = given[name], given["hx"], given["params"], []
    size = len(weights) // layers
    for layer in range(layers):
        state = hidden.chunk(layers)[layer] if isinstance(hidden, Tensor) else [h.chunk(layers)[layer] for h in hidden]
        own = {"hx": state, "params": weights[layer * size : (layer + 1) * size], "num_layers": 1, "dropout": 0.0}
        x, *final = operator(**{**given, **own, name: _thinned(x, p, x.shape)[0] if layer else x})
        finals.append(final)
    return x, *(torch.cat(each) for each in zip(*finals, strict=True))
