"""Compile a function of tensors with the vendor's backend, and call the result."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, fx

from sparkgap.core import torch_tracing
from sparkgap.core.torch_private import storage_id, without_global_hooks
from sparkgap.engines.base import TensorFunction, Uncompilable
from sparkgap.engines.lazy import bounds
from sparkgap.engines.vendor_compile import tracing


class Compiler(NamedTuple):
    backend: str
    """Its name for `torch.compile`."""
    changes_inputs: bool
    """Whether its programs write to their inputs. Otherwise torch would, with one operator for each."""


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
        self._compiled = None
        if self._hands_back:
            _return_changes(traced.graph, self._mutated)
        if self._mutated or any(self._returned):
            with torch.no_grad():
                examples = [tensor.detach() for tensor in self._fitted(inputs)[0]]
            try:
                module = fx.GraphModule(torch.nn.Module(), traced.graph)
                with without_global_hooks():
                    self._compiled = torch_tracing.compile_graph(compiler.backend, module, examples + self._constants)
            except Exception as error:
                raise Uncompilable(f"{compiler.backend} raised {type(error).__name__}: {error}") from error

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        if self._compiled is None:
            return self._checked.deliver([None] * len(self._returned))
        # The compiler's graphs are modules too, to which the user's hooks for all modules must not apply.
        with torch.no_grad(), torch_tracing.without_autocast(), without_global_hooks():
            arguments, copied = self._fitted(inputs)
            results = list(self._compiled(*arguments, *self._constants))
            if self._hands_back:
                changed, values = self._mutated, results[len(results) - len(self._mutated) :]
            else:
                changed = sorted(copied.intersection(self._mutated))
                values = [arguments[position] for position in changed]
            if changed:  # Through `.data`, as the caller decides whose version rises.
                torch_tracing.copy_each([inputs[position].data for position in changed], values)
        found = iter(results)
        return self._checked.deliver([next(found) if is_tensor else None for is_tensor in self._returned])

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
