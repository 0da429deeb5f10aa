"""Compile a function of tensors with the vendor's backend, and call the result."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from sparkgap.core import matmul, torch_tracing
from sparkgap.core.torch_private import storage_id, without_global_hooks
from sparkgap.engines.base import TensorFunction, Uncompilable
from sparkgap.engines.lazy import bounds
from sparkgap.engines.vendor_compile import tracing


class Compiler:
    """A vendor's backend. Variants of a step often have equal graphs, which it is given only once."""

    def __init__(self, backend: str, changes_inputs: bool) -> None:
        """`changes_inputs`: whether its programs write to their inputs. Otherwise torch would, one by one."""
        self.backend, self.changes_inputs = backend, changes_inputs
        self.seconds: list[float] = []
        self._known: dict[Any, Callable[..., Sequence[Tensor]]] = {}

    def compile(self, graph: fx.Graph, examples: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        module = fx.GraphModule(torch.nn.Module(), graph)
        forms = tuple((tensor.shape, tensor.stride(), tensor.dtype) for tensor in examples)
        key = module.code, forms, matmul.precision(), torch.get_default_dtype()
        if key not in self._known:
            started = time.perf_counter()
            try:
                with without_global_hooks():
                    self._known[key] = torch_tracing.compile_graph(self.backend, module, examples)
            except Exception as error:
                raise Uncompilable(f"{self.backend} raised {type(error).__name__}: {error}") from error
            self.seconds.append(time.perf_counter() - started)
        return self._known[key]


class Program:
    """A compiled graph holds for one layout of its inputs, and takes each to have memory of its own.

    An input that lies otherwise is copied for the call, so that a slice which moves compiles nothing.
    """

    def __init__(
        self, function: TensorFunction, inputs: Sequence[Tensor], device: torch.device, compiler: Compiler
    ) -> None:
        self._checked, self._device = bounds.Carrying(function), device
        traced = tracing.trace(self._checked, inputs, device)
        self._strides, self._constants, self._mutated = traced.strides, traced.constants, traced.mutated
        self._returned, self._hands_back = traced.returned, not compiler.changes_inputs
        self._always_copied = {position for position, t in enumerate(inputs) if t.is_cpu or t.is_complex()}
        self._compiled, self._unchecked = None, traced.shapes
        if self._hands_back:
            _return_changes(traced.graph, self._mutated)
        if self._mutated or any(self._returned):
            with torch.no_grad():
                examples = [tensor.detach() for tensor in self._fitted(inputs)[0]]
            self._compiled = compiler.compile(traced.graph, examples + self._constants)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        if self._compiled is None:
            return self._checked.deliver([None] * len(self._returned))
        # The compiler's graphs are modules too, to which the user's hooks for all modules must not apply.
        with torch.no_grad(), torch_tracing.without_autocast(), without_global_hooks():
            arguments, copied = self._fitted(inputs)
            results = list(self._compiled(*arguments, *self._constants))
            if self._unchecked:
                self._check(results)
            if self._hands_back:
                changed, values = self._mutated, results[len(results) - len(self._mutated) :]
            else:
                changed = sorted(copied.intersection(self._mutated))
                values = [arguments[position] for position in changed]
            if changed:  # Through `.data`, as the caller decides whose version rises.
                torch_tracing.copy_each([inputs[position].data for position in changed], values)
        found = iter(results)
        return self._checked.deliver([next(found) if is_tensor else None for is_tensor in self._returned])

    def _check(self, results: list[Tensor]) -> None:
        """Results are cut up by the shapes that torch has promised, which a vendor's kernel may not keep to."""
        for shape, result in zip(self._unchecked, results, strict=False):
            if result.shape != shape:
                raise RuntimeError(
                    f"The vendor's compiler has returned a tensor of shape {list(result.shape)}, where torch expects "
                    f"{list(shape)}. Pass replay=False, and please report this."
                )
        self._unchecked = []

    def _fitted(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], set[int]]:
        """The arguments of the graph, and the positions of those that are copies."""
        arguments, odd = list(inputs), set(self._always_copied)
        if list(map(Tensor.stride, inputs)) != self._strides or any(map(Tensor.storage_offset, inputs)):
            odd.update(i for i, t in enumerate(inputs) if t.storage_offset() or t.stride() != self._strides[i])
        storages = list(map(storage_id, inputs))
        if len(set(storages)) < len(storages):
            holders = {storage: position for position, storage in enumerate(storages)}
            odd.update(position for position, storage in enumerate(storages) if holders[storage] != position)
        for position in odd:
            tensor = inputs[position]
            copy = torch.empty_strided(tensor.shape, self._strides[position], dtype=tensor.dtype, device=self._device)
            arguments[position] = copy.copy_(tensor)
        return arguments, odd


def _return_changes(graph: fx.Graph, mutated: Sequence[int]) -> None:
    """Have the graph change copies of those inputs, and return them after its other results."""
    arguments, output = graph.find_nodes(op="placeholder"), graph.output_node()
    copies = []
    for argument in map(arguments.__getitem__, mutated):
        users = list(argument.users)
        with graph.inserting_after(arguments[-1]):
            copies.append(graph.call_function(torch.ops.aten.clone.default, (argument,)))
        for user in users:
            user.replace_input_with(argument, copies[-1])
    output.args = ((*output.args[0], *copies),)  # type: ignore[misc]
