"""Layers and losses whose backward kernels have no lowering, so that autograd must see how they are computed."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jax import lax
from jax import numpy as jnp
from torch import Tensor

from sparkgap.core import torch_operators, trees
from sparkgap.engines import expectations
from sparkgap.engines.jax import functions, operators, tensors
from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.lazy import bounds, norms

_NARROW = (torch.bfloat16, torch.float16)
_SUM, _MEAN, _MAX = range(3)
_IMPOSSIBLE = -1e30
"""A log-probability whose derivatives, unlike those of -inf, are numbers."""


def _if_valid(name: str, function: Callable[..., Any], /, *args: Any) -> Any:
    """torch has the messages for the other calls. 16-bit floats are computed in float32."""
    try:
        expectations.expected(torch_operators.named(name), args, {})
    except expectations.Objection:
        return NotImplemented
    if not args[0].numel():
        return NotImplemented
    with torch.autocast(tensors.NAME, enabled=False):
        results = function(*trees.map_tensors(args, lambda x: x.float() if x.dtype in _NARROW else x))
    return trees.map_tensors(results, lambda result: result.to(args[0].dtype))


def _reduced(losses: Tensor, reduction: int, is_batch: bool) -> Tensor:
    return losses.mean() if reduction == 1 else losses if reduction == 0 and is_batch else losses.sum()


def _margins(
    x: Tensor, labels: Tensor, power: int = 1, margin: float = 1, weight: Any = None, reduction: int = 1
) -> Tensor:
    x, own = torch.atleast_2d(x), labels.reshape(-1, 1)
    gaps = margin - x.gather(1, own) + x
    gaps = torch.where((gaps > 0) & (torch.arange(x.shape[1], device=x.device) != own), gaps, 0) ** power
    return _reduced((gaps if weight is None else gaps * weight.take(own)).mean(1), reduction, labels.dim() > 0)


def _multilabel_margins(scores: Tensor, labels: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    """A sample's labels end at the first that is negative."""
    x, own = torch.atleast_2d(scores, labels)
    counts = ((own < 0).cumsum(1) == 0)[..., None]
    is_label = (counts & (own[..., None] == torch.arange(x.shape[1], device=x.device))).any(1, keepdim=True)
    gaps = 1 - x.gather(1, own.clamp(min=0))[..., None] + x[:, None]
    losses = torch.where((gaps > 0) & counts & ~is_label, gaps, 0).sum(1).mean(1)
    return _reduced(losses, reduction, scores.dim() == 2), is_label.to(x.dtype).view(labels.shape)


def _sample(images: Tensor, grid: Tensor, *options: Any) -> Tensor:
    """For a place outside, torch's reference takes the first pixel times zero, which is NaN if that is infinite."""
    sample: Any = torch_operators.reference(torch.ops.aten.grid_sampler_2d.default)
    is_first = (torch.arange(images[0, 0].numel(), device=images.device) == 0).view(images.shape[2:])
    share, first = sample(is_first.to(images.dtype).expand_as(images[:, :1]), grid, *options), images[..., :1, :1]
    rest = sample(images.masked_fill(is_first, 0), grid, *options)
    return rest + share * torch.where((share == 0) & ~first.isfinite(), 0, first)


def _max_pool1d(x: Tensor, *options: Any) -> Any:
    """The CPU refuses integers, which torch would pool on any other device."""
    return (
        NotImplemented if x.is_floating_point() else operators.on_host(torch.ops.aten.max_pool1d.default, x, *options)
    )


def _cross_entropy(
    x: Tensor, labels: Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100, smoothing: float = 0.0
) -> Any:
    """For a weighted and smoothed mean, torch would select the labels that count, whose number depends on data."""
    if weight is None or not smoothing or reduction != 1 or labels.dtype != torch.int64:
        return NotImplemented
    total = torch.ops.aten.cross_entropy_loss(x, labels, weight, 2, ignored, smoothing)
    return total / weight.take(labels).masked_fill(labels == ignored, 0).sum()


def _split(x: Tensor, places: Tensor, dim: int = 0) -> Any:
    """torch wants the places on the host."""
    return NotImplemented if places.is_cpu else x.tensor_split(places.cpu(), dim)


def _randomly_leaky(
    x: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> Any:
    if not training or not x.is_floating_point() or lower > upper:
        return NotImplemented if training or lower > upper else torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
    return torch.where(x > 0, x, x * torch.empty_like(x).uniform_(lower, upper, generator=generator))


def _randomly_leaky_(x: Tensor, *options: Any) -> Any:
    result = _randomly_leaky(x.clone(), *options)
    return result if result is NotImplemented else x.copy_(result)


def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Any:
    options += (False, _SUM, False, None, False, None)[len(options) :]
    by_frequency, mode, _, factors, has_end, padding = options
    is_whole = {indices.dtype, offsets.dtype} <= {torch.int32, torch.int64} and indices.dim() == offsets.dim() == 1
    is_usual = is_whole and weight.dim() == 2 and weight.is_floating_point() and weight.numel() and indices.numel()
    fits = factors is None or (mode == _SUM and (factors.shape, factors.dtype) == (indices.shape, weight.dtype))
    if not (is_usual and fits) or by_frequency or len(offsets) <= has_end or indices.is_cpu or offsets.is_cpu:
        return NotImplemented
    is_bad = (offsets[0] != 0) | (offsets[-1] > len(indices))
    bounds.complain_if(is_bad, "embedding_bag", "got offsets that do not start at 0, or that go beyond the indices.")
    padding = -1 if padding is None else padding % len(weight)
    operands = [weight, indices, offsets, *[factors] * (factors is not None)]
    (result,) = functions.differentiable(_bags, operands, mode=mode, has_end=has_end, padding=padding)
    return result, *[indices.new_empty(0)] * 3  # The others serve torch's own backward kernel.


def _bags(
    weight: Array, indices: Array, offsets: Array, *factors: Array, mode: int, has_end: bool, padding: int
) -> Any:
    count, positions = len(offsets) - has_end, jnp.arange(len(indices))
    bags = jnp.where(indices == padding, count, jnp.searchsorted(offsets, positions, "right") - 1)
    rows = weight.at[indices].get(mode="clip").astype(jnp.promote_types(weight.dtype, np.float32))
    sizes = jnp.zeros((count, 1), rows.dtype).at[bags].add(1, mode="drop")
    zeros = jnp.zeros((count, rows.shape[1]), rows.dtype)
    if mode == _MAX:  # The first of equal values gets the gradient.
        largest = (zeros - jnp.inf).at[bags].max(lax.stop_gradient(rows), mode="drop")
        places = jnp.where(rows < largest.at[bags].get(mode="clip"), len(rows), positions[:, None])
        first = jnp.full(zeros.shape, len(rows)).at[bags].min(places, mode="drop")
        return [jnp.where(sizes > 0, jnp.take_along_axis(rows, first, 0, mode="clip"), 0).astype(weight.dtype)]
    sums = zeros.at[bags].add(rows * factors[0][:, None] if factors else rows, mode="drop")
    return [(sums / jnp.maximum(sizes, 1) if mode == _MEAN else sums).astype(weight.dtype)]


def _ctc_loss(scores: Tensor, labels: Tensor, *others: Any) -> Any:
    lengths, label_lengths, blank, reduction, zero_infinity = others + (0, 1, False)[len(others) - 2 :]
    batched = scores if scores.dim() != 2 else scores[:, None]
    sizes = [
        torch.as_tensor(each, device=getattr(each, "device", "cpu")).flatten() for each in (lengths, label_lengths)
    ]
    is_whole = not any(each.is_floating_point() or each.dtype == torch.bool for each in (labels, *sizes))
    if batched.dim() != 3 or scores.dtype not in (torch.float32, torch.float64) or not is_whole or not labels.numel():
        return NotImplemented
    fits = {len(each) for each in sizes} == {batched.shape[1]} and (
        labels.dim() == 1 or labels.shape[:-1] == sizes[0].shape
    )
    if not (fits and scores.numel() and 0 <= blank < scores.shape[-1]):
        return NotImplemented
    labels, lengths, label_lengths = (each.to(scores.device, torch.int64) for each in (labels, *sizes))
    used = label_lengths.sum() if labels.dim() == 1 else label_lengths
    is_bad = (lengths < 0) | (lengths > len(scores)) | (label_lengths < 0) | (used > labels.shape[-1])
    is_bad |= used < len(labels) if labels.dim() == 1 else False
    bounds.complain_if(is_bad, "ctc_loss", "got lengths that do not fit its inputs or its targets.")
    operands = [batched, labels, lengths, label_lengths]
    (losses,) = functions.differentiable(_alignments, operands, blank=blank, zero_infinity=zero_infinity)
    if reduction == 0:
        return losses if scores.dim() == 3 else losses[0]
    return (losses / label_lengths.clamp(min=1)).mean() if reduction == 1 else losses.sum()


def _alignments(scores: Array, labels: Array, lengths: Array, counts: Array, blank: int, zero_infinity: bool) -> Any:
    """The states are the labels, with a blank before, between and after them."""
    if labels.ndim == 1:
        starts = jnp.cumsum(counts) - counts
        labels = labels.at[starts[:, None] + jnp.arange(min(len(labels), len(scores) + 1))].get(mode="clip")
    states = jnp.full((len(labels), 2 * labels.shape[1] + 1), blank).at[:, 1::2].set(labels)
    may_skip = states != jnp.roll(states, 2, 1)

    def shifted(values: Array, by: int) -> Array:
        return jnp.pad(values, ((0, 0), (by, 0)), constant_values=_IMPOSSIBLE)[:, :-by]

    def step(old: Array, inputs: Sequence[Array]) -> tuple[Array, None]:
        time, frame = inputs
        reached = jnp.logaddexp(jnp.logaddexp(old, shifted(old, 1)), jnp.where(may_skip, shifted(old, 2), _IMPOSSIBLE))
        gains = jnp.where(reached <= _IMPOSSIBLE / 2, 0, jnp.take_along_axis(frame, states, 1, mode="clip"))
        new = jnp.maximum(reached + gains, _IMPOSSIBLE)
        return jnp.where(time < lengths[:, None], new, old), None

    start = jnp.full(states.shape, _IMPOSSIBLE, scores.dtype).at[:, 0].set(0)
    last = lax.scan(step, start, (jnp.arange(len(scores)), scores))[0]
    ends = [jnp.take_along_axis(each, 2 * counts[:, None], 1, mode="clip")[:, 0] for each in (last, shifted(last, 1))]
    losses = -jnp.logaddexp(*ends)
    # torch's gradient is that of the logits behind a log-softmax, which adds the probabilities.
    mass = jnp.where((jnp.arange(len(scores))[:, None] < lengths)[..., None], jnp.exp(scores), 0).sum((0, 2))
    nothing = jnp.nan_to_num(mass - lax.stop_gradient(mass))
    is_impossible = (losses > -_IMPOSSIBLE / 2) | (2 * counts >= states.shape[1])
    return [jnp.where(is_impossible, 0 if zero_infinity else jnp.inf, losses + nothing)]


_CHECKED: dict[str, Any] = {
    "grid_sampler_2d": _sample,
    "multi_margin_loss": _margins,
    "multilabel_margin_loss_forward": _multilabel_margins,
}
REPLACEMENTS = {
    **{name: partial(_if_valid, name, function) for name, function in _CHECKED.items()},
    "max_pool1d": _max_pool1d,
    **dict.fromkeys(("embedding_bag", "embedding_bag.padding_idx"), _embedding_bag),
    **dict.fromkeys(("ctc_loss.IntList", "ctc_loss.Tensor"), _ctc_loss),
    "tensor_split.tensor_indices_or_sections": _split,
    "cross_entropy_loss": _cross_entropy,
    "_weight_norm": norms.weight_norm,
    "rrelu": _randomly_leaky,
    "rrelu_": _randomly_leaky_,
}
