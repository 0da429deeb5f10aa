"""Trace a function of tensors, with its backward passes and its changes in place, into one graph of ATen's operators.

A tensor is known by its memory and layout, and not as an object. So `tensor.data = value` needs no operator.
"""

import operator as operators
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from sparkgap.core import torch_operators, torch_tracing
from sparkgap.core.torch_operators import Operator
from sparkgap.core.torch_private import storage_id
from sparkgap.core.torch_tracing import has_data
from sparkgap.core.trees import leaves, map_tensors, tensors_in
from sparkgap.engines.base import HostRoundTrip, TensorFunction

aten: Any = torch.ops.aten
_active: list["_Tracer"] = []


class Traced(NamedTuple):
    graph: fx.Graph
    """It takes the inputs and then the constants. It returns the tensors among the results, each in new memory."""
    strides: list[tuple[int, ...]]
    """Those that the inputs must have. Each must also begin at the start of its memory."""
    constants: list[Tensor]
    returned: list[bool]
    mutated: list[int]
    shapes: list[torch.Size]
    """Of the tensors that the graph returns."""


def trace(function: TensorFunction, inputs: Sequence[Tensor], device: torch.device) -> Traced:
    """The function runs on stand-ins, and spends no random numbers. Raises HostRoundTrip."""
    strides = [torch.empty_like(tensor, device="meta").stride() for tensor in inputs]
    with torch_tracing.without_data():
        stand_ins = [
            torch.empty_strided(tensor.shape, stride, dtype=tensor.dtype, device=device)
            for tensor, stride in zip(inputs, strides, strict=True)
        ]
        tracer, places = _Tracer(stand_ins, device), list(map(_place, stand_ins))
        _active.append(tracer)
        try:
            with tracer:
                results = function(stand_ins)
        finally:
            _active.pop()
        if places != list(map(_place, stand_ins)):
            raise RuntimeError("a tensor changes its shape or its memory in place")
        tracer.finish([result for result in results if result is not None])
    mutated = [position for position, tensor in enumerate(stand_ins) if storage_id(tensor) in tracer.changed]
    returned, shapes = [each is not None for each in results], [each.shape for each in results if each is not None]
    return Traced(tracer.graph, strides, tracer.constants, returned, mutated, shapes)


def is_tracing() -> bool:
    return bool(_active)


def drawing_once() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """Blocks for the two passes of a checkpointed region. A graph cannot rewind a generator, so it keeps the draws."""
    draws: list[Any] = []
    return _Pass(_active[-1], draws, is_first=True), _Pass(_active[-1], draws, is_first=False)


class _Pass:
    def __init__(self, tracer: "_Tracer", draws: list[Any], is_first: bool) -> None:
        self._tracer, self._draws, self._is_first = tracer, draws, is_first

    def __enter__(self) -> None:
        self._outer = self._tracer.keeps, self._tracer.repeats
        self._tracer.keeps, self._tracer.repeats = (self._draws, None) if self._is_first else (None, iter(self._draws))

    def __exit__(self, *_: Any) -> None:
        self._tracer.keeps, self._tracer.repeats = self._outer


class _Use(NamedTuple):
    """The memory that an operation reads, and that it writes."""

    reads: set[int]
    writes: set[int]


class _Tracer(torch_tracing.DispatchMode):
    def __init__(self, inputs: Sequence[Tensor], device: torch.device) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self.constants: list[Tensor] = []
        self.changed: set[int] = set()
        self.keeps: list[Any] | None = None
        self.repeats: Iterator[Any] | None = None
        self._device = device
        self._nodes: dict[Any, fx.Node] = {}
        self._uses: dict[fx.Node, _Use] = {}
        self._memory: list[Any] = []  # Freed memory would pass its number on.
        self._outer: set[int] = set()
        self._arguments: list[fx.Node] = []
        for tensor in inputs:
            self._add_argument(tensor)

    def __torch_dispatch__(self, operator: Operator, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.namespace == "prim":  # A question about a tensor, such as for its device.
            return operator(*args, **kwargs)
        tensors, target = tensors_in((args, kwargs)), kwargs.get("device")
        draws = torch.Tag.nondeterministic_seeded in operator.tags
        if any(isinstance(each, torch.Generator) for each in leaves((args, kwargs))):
            raise HostRoundTrip("a random number generator")
        if all(map(_is_on_host, tensors)) and (target is None or target.type != self._device.type):
            if draws:
                raise HostRoundTrip("a random number generator")
            with torch_tracing.outside_modes():
                return operator(*args, **kwargs)
        written = tensors_in(torch_operators.written(operator, args, kwargs))
        is_download = target is not None and target.type != self._device.type
        if is_download or any(map(has_data, written)) or torch.Tag.data_dependent_output in operator.tags:
            raise HostRoundTrip(operator.name())
        if any(map(has_data, tensors)):
            args, kwargs = map_tensors((args, kwargs), lambda t: self._add_constant(t) if has_data(t) else t)
        if draws and self.repeats:
            kept = next(self.repeats)
            return self._add(aten.copy_.default, written[0], kept) if written else self._copies(kept)
        result = self._add(operator, *args, **kwargs)
        if draws and self.keeps is not None:
            self.keeps.append(self._copies(result))
        return result

    def finish(self, results: list[Tensor]) -> None:
        outputs, taken = [], set(self._outer)
        for result in results:
            result = self._add_constant(result) if has_data(result) else result
            is_plain = result.is_contiguous() and not (result.is_conj() or result.is_neg())
            if storage_id(result) in taken or not is_plain or result.nbytes != result.untyped_storage().nbytes():
                result = self._add(aten.clone.default, result, memory_format=torch.contiguous_format)
            taken.add(storage_id(result))
            outputs.append(self._nodes[_place(result)])
        self.graph.output(tuple(outputs))
        needed = self._needed(taken, keeps_draws=False)
        if any(map(_draws, needed)):  # A piece's backward program must then follow the stream of its forward one.
            needed = self._needed(taken, keeps_draws=True)
        for node in reversed(self.graph.nodes):
            if node not in needed:
                self.graph.erase_node(node)

    def _needed(self, lasting: set[int], keeps_draws: bool) -> set[fx.Node]:
        """A piece's backward program traces the forward pass again, of which it needs little."""
        needed: set[fx.Node] = set()
        memory = set(lasting)
        for node in reversed(self.graph.nodes):
            use = self._uses.get(node, _Use(set(), set()))
            has_effect = node.op != "call_function" or _has_effect(node) or (keeps_draws and _draws(node))
            if has_effect or use.writes & memory or not needed.isdisjoint(node.users):
                needed.add(node)
                memory |= use.reads
        return needed

    def _add(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        given = tensors_in((args, kwargs))
        writes = set(map(storage_id, tensors_in(torch_operators.written(operator, args, kwargs))))
        sources, options = map_tensors((args, kwargs), lambda tensor: self._nodes[_place(tensor)])
        if torch.Tag.inplace_view in operator.tags:  # Other tensors may share the node, and must keep their layout.
            sources, writes = (self.graph.call_function(aten.alias.default, sources[:1]), *sources[1:]), set()
        try:
            result = operator(*args, **kwargs)
        except torch_tracing.NEEDS_VALUES as error:
            raise HostRoundTrip(operator.name()) from error
        node = self.graph.call_function(operator, tuple(sources), options)
        self._uses[node] = _Use(set(map(storage_id, given)), writes)
        # The graph is compiled and called under another default. A view names its dtype, and must stay a view.
        if not operator.is_view and _follows_default_dtype(result, given):
            node = self.graph.call_function(aten._to_copy.default, (node,), {"dtype": result.dtype})
        self.changed |= writes
        self._name(result, node)
        return result

    def _name(self, value: Any, node: fx.Node) -> None:
        if isinstance(value, Tensor):
            self._nodes.setdefault(_place(value), node)
            self._memory.append(value.untyped_storage())
        elif isinstance(value, list | tuple):
            for index, item in enumerate(value):
                self._name(item, self.graph.call_function(operators.getitem, (node, index)))

    def _copies(self, values: Any) -> Any:
        return map_tensors(values, lambda tensor: self._add(aten.clone.default, tensor))

    def _add_argument(self, tensor: Tensor) -> None:
        with self.graph.inserting_after(self._arguments[-1]) if self._arguments else self.graph.inserting_before():
            self._arguments.append(self.graph.placeholder(f"argument_{len(self._arguments)}"))
        self._name(tensor, self._arguments[-1])
        self._outer.add(storage_id(tensor))

    def _add_constant(self, tensor: Tensor) -> Tensor:
        """As an argument it is uploaded once, and no cache of the vendor's can confuse it with another."""
        with torch_tracing.outside_modes():
            self.constants.append(tensor.detach().to(self._device, copy=True, memory_format=torch.contiguous_format))
        stand_in = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
        self._add_argument(stand_in)
        return stand_in


def _place(tensor: Tensor) -> Any:
    layout = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return storage_id(tensor), *layout


def _follows_default_dtype(result: Any, given: list[Tensor]) -> bool:
    is_default = isinstance(result, Tensor) and result.dtype == torch.get_default_dtype() != torch.float32
    return is_default and not any(tensor.is_floating_point() for tensor in given)


def _is_on_host(tensor: Tensor) -> bool:
    return has_data(tensor) and (tensor.is_cpu or tensor.is_meta)


def _draws(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _has_effect(node: fx.Node) -> bool:
    """An assertion, or an operator that is not torch's own."""
    target: Any = node.target
    return target is not operators.getitem and (target.namespace != "aten" or torch_operators.is_check(target))
