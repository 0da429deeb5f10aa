"""Softmax and the normalisation layers."""

import math
from functools import partial
from typing import Any

from jax import lax
from jax import numpy as jnp

from sparkgap.engines.jax.arrays import Array
from sparkgap.engines.jax.lowerings.reductions import along, total
from sparkgap.engines.jax.lowerings.table import lowering, table

_sum, _largest = partial(along, jnp.add), partial(along, jnp.maximum)


def _mean(x: Array, dims: tuple[int, ...]) -> Array:
    return _sum(x, dims) / math.prod(x.shape[dim] for dim in dims)


def softmax(x: Array, dim: int, *_: Any) -> Array:
    powers = jnp.exp(x - lax.stop_gradient(_largest(x, dim)))
    return powers / _sum(powers, dim)


def safe_softmax(x: Array, dim: int) -> Array:
    """A row that is all hidden gives zeros."""
    largest = lax.stop_gradient(_largest(x, dim))
    powers = jnp.exp(x - jnp.where(largest == -jnp.inf, 0, largest))
    return powers / jnp.where(largest == -jnp.inf, 1, _sum(powers, dim))


def _log_softmax(x: Array, dim: int, *_: Any) -> Array:
    shifted = x - _largest(x, dim)
    return shifted - jnp.log(_sum(jnp.exp(shifted), dim))


table(
    {
        "_softmax": softmax,
        "_safe_softmax": safe_softmax,
        "_log_softmax": _log_softmax,
        "_softmax_backward_data": lambda grad, y, dim, _: y * (grad - _sum(grad * y, dim)),
        "_log_softmax_backward_data": lambda grad, y, dim, _: grad - jnp.exp(y) * _sum(grad, dim),
    },
    casts="wide",
    needs_dims=True,
)


def _affine(x: Array, weight: Array, bias: Array) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _standardised(x: Array, dims: tuple[int, ...], eps: float) -> tuple[Array, Array, Array]:
    mean = _mean(x, dims)
    scale = lax.rsqrt(_mean(jnp.square(x - mean), dims) + eps)
    return (x - mean) * scale, mean, scale


def _through_standardising(grad: Array, standard: Array, scale: Array, dims: tuple[int, ...]) -> Array:
    return scale * (grad - _mean(grad, dims) - standard * _mean(grad * standard, dims))


def _wanted(mask: list[bool], *grads: Array) -> list[Array]:
    return [grad if is_wanted else None for grad, is_wanted in zip(grads, mask, strict=True)]


@lowering("native_layer_norm", casts="wide")
def _layer_norm(x: Array, shape: list[int], weight: Array, bias: Array, eps: float) -> Any:
    standard, mean, scale = _standardised(x, tuple(range(-len(shape), 0)), eps)
    return _affine(standard, weight, bias), mean, scale


@lowering("native_layer_norm_backward", casts="wide", takes_empty=True)
def _layer_norm_backward(
    grad: Array, x: Array, shape: list[int], mean: Array, scale: Array, weight: Array, bias: Array, mask: list[bool]
) -> Any:
    standard, rows = (x - mean) * scale, list(range(x.ndim - len(shape) + 1))
    of_x = _through_standardising(_affine(grad, weight, None), standard, scale, tuple(range(-len(shape), 0)))
    return _wanted(mask, of_x, total((grad * standard)[None], rows), total(grad[None], rows))


def _by_group(x: Array, samples: int, groups: int, positions: int) -> Array:
    return None if x is None else x.reshape(samples, groups, -1, positions)


@lowering("native_group_norm", casts="wide")
def _group_norm(
    x: Array, weight: Array, bias: Array, samples: int, _: int, positions: int, groups: int, eps: float
) -> Any:
    standard, mean, scale = _standardised(_by_group(x, samples, groups, positions), (2, 3), eps)
    return _affine(standard, _by_group(weight, 1, groups, 1), _by_group(bias, 1, groups, 1)), mean, scale


@lowering("native_group_norm_backward", casts="wide")
def _group_norm_backward(grad: Array, x: Array, mean: Array, scale: Array, weight: Array, *sizes: Any) -> Any:
    samples, _, positions, groups, mask = sizes
    grad, x = (_by_group(each, samples, groups, positions) for each in (grad, x))
    mean, scale = (_by_group(each, samples, groups, 1) for each in (mean, scale))
    standard = (x - mean) * scale
    of_x = _through_standardising(_affine(grad, _by_group(weight, 1, groups, 1), None), standard, scale, (2, 3))
    return _wanted(mask, of_x, (grad * standard).sum((0, 3)), grad.sum((0, 3)))


def _by_channel(x: Array) -> Array:
    """With channels last, sums run over the layout that convolutions produce."""
    return total(x, range(x.ndim - 1))


@lowering("native_batch_norm", casts="wide", lifts=True, changes=("running_mean", "running_var"))
def _batch_norm(
    x: Array, weight: Array, bias: Array, means: Array, variances: Array, training: bool, momentum: Array, eps: Array
) -> Any:
    x, count = jnp.moveaxis(x, 1, -1), x.size // x.shape[1]
    if (means is None) != (variances is None) or (means is None and not training):
        raise NotImplementedError
    mean = _by_channel(x) / count if training else means
    variance = _by_channel(jnp.square(x - mean)) / count if training else variances
    scale = lax.rsqrt(variance + eps)
    result = jnp.moveaxis(_affine(x - mean, _affine(scale, weight, None), bias), -1, 1)
    if not training:
        return result, jnp.zeros(0), jnp.zeros(0), means, variances
    if means is None:
        return result, mean, scale
    unbiased = variance * count / (count - 1)
    return (
        result,
        mean,
        scale,
        momentum * mean + (1 - momentum) * means,
        momentum * unbiased + (1 - momentum) * variances,
    )


@lowering("native_batch_norm_backward", casts="wide", takes_empty=True)
def _batch_norm_backward(
    grad: Array, x: Array, weight: Array, means: Array, variances: Array, mean: Array, scale: Array, *options: Any
) -> Any:
    (training, eps, mask), count = options, x.size // x.shape[1]
    grad, x = jnp.moveaxis(grad, 1, -1), jnp.moveaxis(x, 1, -1)
    mean, scale = (mean, scale) if training else (means, lax.rsqrt(variances + eps))
    of_weight, of_bias = _by_channel(grad * (x - mean)) * scale, _by_channel(grad)
    if training:
        grad = grad - of_bias / count - (x - mean) * (scale * of_weight / count)
    return _wanted(mask, jnp.moveaxis(grad * _affine(scale, weight, None), -1, 1), of_weight, of_bias)
