"""The workloads as an expert would write them in JAX, with no framework: the fastest peer on XLA.

A step is one jitted function that donates its state. Weights lie as XLA likes them, and the schedule is in the program.
"""

import functools
import math
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from contenders import Tick
from jax import lax
from jax import numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from torch import nn
from workloads import GPT, Block, Workload

SETTINGS: tuple[dict[str, Any], ...] = (
    {},
    *({"xla_cpu_experimental_ynn_fusion_type": kinds} for kinds in ("", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT")),
)
"""A trial, in which they take turns at each step, picks the fastest for each workload."""
Tree = Any
_best: dict[str, dict[str, Any]] = {}


def _weights(module: nn.Module) -> Tree:
    own = {name: value.detach().numpy() for name, value in module.named_parameters(recurse=False)}
    if isinstance(module, nn.Linear | nn.Conv2d):
        own["weight"] = np.moveaxis(own["weight"], (0, 1), (-1, -2))
    return own | {name: _weights(child) for name, child in module.named_children()}


def _forward(module: nn.Module, w: Tree, x: Any, moments: list[Any]) -> Any:
    """The module only gives the structure. Each batch norm appends its mean and variance to `moments`."""

    def child(name: str, value: Any) -> Any:
        return _forward(getattr(module, name), w[name], value, moments)

    match module:
        case nn.Sequential():
            return functools.reduce(lambda value, name: child(name, value), dict(module.named_children()), x)
        case GPT():
            return child("head", child("norm", child("blocks", w["tokens"]["weight"][x] + w["positions"])))
        case Block():
            qkv = child("qkv", child("attention_norm", x)).reshape(*x.shape[:2], 3, module.heads, -1)
            q, k, v = jnp.transpose(qkv, (2, 0, 3, 1, 4))
            scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), q @ k.mT * q.shape[-1] ** -0.5, -jnp.inf)
            x = x + child("projection", jnp.swapaxes(jax.nn.softmax(scores) @ v, 1, 2).reshape(x.shape))
            return x + child("mlp", child("mlp_norm", x))
        case nn.Linear():
            return (x.reshape(-1, x.shape[-1]) @ w["weight"] + w.get("bias", 0)).reshape(*x.shape[:-1], -1)
        case nn.Conv2d():
            names = ("NHWC", "HWIO", "NHWC")
            return lax.conv_general_dilated(x, w["weight"], module.stride, [(1, 1)] * 2, dimension_numbers=names)
        case nn.BatchNorm2d():
            mean, variance, count = x.mean((0, 1, 2)), x.var((0, 1, 2)), x.size // x.shape[-1]
            moments.append(jnp.stack([mean, variance * count / (count - 1)]))
            return (x - mean) * lax.rsqrt(variance + module.eps) * w["weight"] + w["bias"]
        case nn.LayerNorm():
            return jax.nn.standardize(x, epsilon=module.eps) * w["weight"] + w["bias"]
    plain = {
        nn.ReLU: jax.nn.relu,
        nn.GELU: partial(jax.nn.gelu, approximate=False),
        nn.AdaptiveAvgPool2d: lambda value: value.mean((1, 2)),
        nn.Flatten: lambda value: value,
    }
    return plain[type(module)](x)


def _step(model: nn.Module, steps: int, state: Tree, x: Any, labels: Any) -> tuple[Tree, Any]:
    def objective(weights: Tree) -> tuple[Any, list[Any]]:
        moments: list[Any] = []
        logits = _forward(model, weights, jnp.moveaxis(x, 1, -1) if x.ndim == 4 else x, moments)
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1).mean(), moments

    (loss, moments), grads = jax.value_and_grad(objective, has_aux=True)(state["weights"])
    rate, count = 5e-4 * (1 + jnp.cos(math.pi * state["count"] / steps)), state["count"] + 1
    means = jax.tree.map(lambda mean, grad: mean + 0.1 * (grad - mean), state["means"], grads)
    squares = jax.tree.map(lambda square, grad: square + 1e-3 * (grad**2 - square), state["squares"], grads)
    size, correction = rate / (1 - 0.9**count), lax.rsqrt(1 - 0.999**count)

    def moved(weight: Any, mean: Any, square: Any) -> Any:
        return weight * (1 - 0.01 * rate) - size * mean / (jnp.sqrt(square) * correction + 1e-8)

    weights = jax.tree.map(moved, state["weights"], means, squares)
    running = [old + 0.1 * (new - old) for old, new in zip(state["running"], moments, strict=True)]
    return {"weights": weights, "means": means, "squares": squares, "running": running, "count": count}, loss


def _losses(workload: Workload, sharding: str | None, options: dict[str, Any]) -> Iterator[Any]:
    model, weights = workload.model, _weights(workload.model)
    norms = [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]
    running = [np.stack([each.running_mean, each.running_var]) for each in norms]
    zeros = jax.tree.map(np.zeros_like, weights)
    state = {"weights": weights, "means": zeros, "squares": zeros, "running": running, "count": np.float32(0)}
    layouts, placement = None, {}
    if sharding:
        mesh = Mesh(np.array(jax.devices()), ("data",))

        def lying(is_split: bool) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec("data") if is_split else PartitionSpec())

        layouts = jax.tree.map(lambda x: lying(sharding == "fsdp" and x.ndim > 1), state)
        placement = {"in_shardings": (layouts, lying(True), lying(True)), "out_shardings": (layouts, lying(False))}
    state = jax.device_put(jax.tree.map(np.array, state), layouts)
    step = _jitted(
        workload.name, partial(_step, model, len(workload.batches)), len(workload.batches), options, placement
    )
    for x, labels in workload.batches:
        state, loss = step(state, x.numpy(), labels.numpy())
        yield loss


_steps: dict[str, Callable[..., Any]] = {}


def _jitted(name: str, step: Callable[..., Any], steps: int, options: dict[str, Any], placement: Any) -> Any:
    """Later runs of a workload compile nothing."""
    jitted = jax.jit(step, donate_argnums=0, compiler_options=options, **placement)
    return _steps.setdefault(repr((name, steps, options)), jitted)


def hand_written(sharding: str | None, workload: Workload, tick: Tick) -> None:
    if workload.name not in _best:
        trials, times = [_losses(workload, sharding, options) for options in SETTINGS], []
        for _ in workload.batches:
            times.append([timeit.timeit(lambda trial=trial: next(trial).item(), number=1) for trial in trials])
        _best[workload.name] = SETTINGS[np.median(times, 0).argmin()]
    for loss in _losses(workload, sharding, _best[workload.name]):
        tick(loss)


CONTENDERS = {
    "jax": partial(hand_written, None),
    "mesh-jax-data": partial(hand_written, "data"),
    "mesh-jax-fsdp": partial(hand_written, "fsdp"),
}
