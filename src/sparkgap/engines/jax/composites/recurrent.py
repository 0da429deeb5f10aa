"""nn.RNN, nn.GRU and nn.LSTM. Each layer and direction is one loop in the program, whatever the length."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jax import numpy as jnp
from torch import Tensor

from sparkgap.engines.jax import functions, tensors
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.composites import recurrence

_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _layers(kind: str, x: Tensor, lengths: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    """`x` has the time first."""
    has_biases, count, dropout, training, is_bidirectional = options
    states, directions = list(hidden) if kind == "lstm" else [hidden], 1 + is_bidirectional
    size, finals = len(weights) // (count * directions), []
    for layer in range(count):
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            own = _in_autocast([x, *weights[index * size : (index + 1) * size]])
            operands = [own[0], lengths, *(state[index] for state in states), *own[1:]]
            traits = {"kind": kind, "has_biases": has_biases, "is_reverse": index % directions == 1}
            found = functions.differentiable(recurrence.states, operands, recurrence.gradients, **traits)
            outputs.append(found[0].to(states[0].dtype))
            last = 0 if traits["is_reverse"] else -1
            finals.append([new[last].to(old.dtype) for new, old in zip(found, states, strict=True)])
        x = torch.cat(outputs, -1)
        x = torch.dropout(x, dropout, training) if dropout and layer < count - 1 else x
    return x, *(torch.stack(each) for each in zip(*finals, strict=True))


def _in_autocast(operands: list[Tensor]) -> list[Tensor]:
    if not torch.is_autocast_enabled(tensors.NAME) or operands[0].dtype == torch.float64:
        return operands
    return [each.to(torch.get_autocast_dtype(tensors.NAME)) for each in operands]


def _is_regular(kind: str, x: Tensor, rows: int, hidden: Any, weights: list[Tensor]) -> bool:
    """torch has the messages for the other calls."""
    states = list(hidden) if kind == "lstm" else [hidden]
    operands = [x, *states, *weights]
    dtypes = {each.dtype for each in _in_autocast(operands)}
    is_alike = len(dtypes) == 1 and x.is_floating_point() and len({each.device for each in operands}) == 1
    fits = x.shape[-1] == weights[0].shape[-1] and all(each.dim() == 3 and each.shape[1] == rows for each in states)
    return is_alike and fits and x.numel() > 0 and len(weights[0]) == _GATES[kind] * states[-1].shape[-1]


def _as_on_cpu(kind: str, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """In autocast, a plain RNN's result is that of its products. The gated ones mix in their state."""
    return tuple(_in_autocast(list(results)) if kind.startswith("rnn") else results)


def _padded(kind: str, x: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    *options, is_batch_first = options  # type: ignore[assignment]
    x = x.transpose(0, 1) if is_batch_first else x
    if x.dim() != 3 or not _is_regular(kind, x, x.shape[1], hidden, weights):
        return NotImplemented
    lengths = torch.full((x.shape[1],), len(x), device=x.device)
    output, *finals = _as_on_cpu(kind, _layers(kind, x, lengths, hidden, weights, *options))
    return output.transpose(0, 1) if is_batch_first else output, *finals


def _packed(kind: str, data: Tensor, batch_sizes: Tensor, hidden: Any, weights: list[Tensor], *options: Any) -> Any:
    if data.dim() != 2 or not batch_sizes.is_cpu or not _is_regular(kind, data, int(batch_sizes[0]), hidden, weights):
        return NotImplemented
    positions, lengths = _positions(data, batch_sizes)
    (x,) = functions.differentiable(_rows, [data, positions.to(data.device)], fill=0.0)
    output, *finals = _as_on_cpu(kind, _layers(kind, x, lengths.to(data.device), hidden, weights, *options))
    return _pack(output, lengths, False)[0], *finals


def _positions(data: Tensor, batch_sizes: Tensor, total_length: int = -1) -> tuple[Tensor, Tensor]:
    """For each time and sequence its row in the packed data or else -1, and the lengths."""
    return torch.ops.aten._pad_packed_sequence(
        torch.arange(len(data), device="cpu"), batch_sizes, False, -1, total_length
    )


def _pack(x: Tensor, lengths: Tensor, is_batch_first: bool) -> Any:
    """torch would take a slice for each length. It wants those on the host, and Lightning moves them with the batch."""
    if not x.is_floating_point() or x.dim() < 2 or not x.numel():
        return (
            NotImplemented if lengths.is_cpu else torch.ops.aten._pack_padded_sequence(x, lengths.cpu(), is_batch_first)
        )
    positions = torch.arange(x.shape[:2].numel(), device="cpu").view(x.shape[:2])
    rows, batch_sizes = torch.ops.aten._pack_padded_sequence(positions, lengths.cpu(), is_batch_first)
    return *functions.differentiable(_rows, [x.flatten(0, 1), rows.to(x.device)], fill=None), batch_sizes


def _pad(data: Tensor, batch_sizes: Tensor, is_batch_first: bool, fill: float, total_length: int) -> Any:
    if not data.is_floating_point() or not data.numel() or not batch_sizes.is_cpu:
        return NotImplemented
    positions, lengths = _positions(data, batch_sizes, total_length)
    (padded,) = functions.differentiable(_rows, [data, positions.to(data.device)], fill=float(fill))
    return padded.transpose(0, 1) if is_batch_first else padded, lengths


def _rows(x: Array, rows: Array, fill: float | None) -> list[Array]:
    """With `fill`, that stands where a row is -1."""
    if fill is None:
        return [x[rows]]
    is_padding = (rows < 0).reshape(*rows.shape, *[1] * (x.ndim - 1))
    return [jnp.where(is_padding, jnp.asarray(fill, x.dtype), x[rows])]


def _cell(kind: str, x: Tensor, hidden: Any, *weights: Tensor | None) -> Any:
    """On an added device, torch would call a fused kernel."""
    states = list(hidden) if kind == "lstm" else [hidden]
    of_input, of_state, input_bias, state_bias = (*weights, None, None)[:4]
    from_input = torch.nn.functional.linear(x, of_input, input_bias)  # type: ignore[arg-type]
    from_state = torch.nn.functional.linear(states[0], of_state, state_bias)  # type: ignore[arg-type]
    if from_input.shape != from_state.shape or any(each.shape != states[0].shape for each in states):
        return NotImplemented
    new = functions.differentiable(_one_step, [from_input, from_state, *states], kind=kind)
    return new if kind == "lstm" else new[0]


def _one_step(from_input: Array, from_state: Array, *state: Array, kind: str) -> list[Array]:
    dtype = jnp.result_type(from_input, state[-1])
    wide = [each.astype(jnp.promote_types(dtype, np.float32)) for each in (from_input, from_state, *state)]
    return [each.astype(dtype) for each in recurrence.advance(kind, wide[0], wide[1], wide[2:])]


REPLACEMENTS = {
    "_pack_padded_sequence": _pack,
    "_pad_packed_sequence": _pad,
    **{f"{kind}.input": partial(_padded, kind) for kind in _GATES},
    **{f"{kind}.data": partial(_packed, kind) for kind in _GATES},
    **{f"{kind}_cell": partial(_cell, kind) for kind in ("lstm", "gru")},
}
