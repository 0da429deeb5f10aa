"""Compile a function of tensors into one XLA program, and run it without tracing."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from sparkgap.core import matmul
from sparkgap.core.threads import in_turn
from sparkgap.core.torch_private import storage_id
from sparkgap.engines.base import Rehearsal, TensorFunction
from sparkgap.engines.lazy import bounds
from sparkgap.engines.torch_xla import keys, private, reads
from sparkgap.engines.torch_xla.lazy import LazyDevice

_Lister = Callable[[Sequence[Tensor]], list[tuple[int, Tensor]]]


def rehearse(engine: LazyDevice, function: TensorFunction, inputs: Sequence[Tensor]) -> Rehearsal:
    # Lazy zeros take no memory. Placeholders would not do here: reading one aborts the process.
    with engine.scratch_graph(), reads.forbidden():
        zeros = [torch.zeros(tensor.shape, dtype=tensor.dtype, device=engine.device) for tensor in inputs]
        outputs, mutated, _ = _trace(function, zeros)
        return Rehearsal([output is not None for output in outputs], mutated)


def _trace(function: TensorFunction, inputs: list[Tensor]) -> tuple[Sequence[Tensor | None], list[int], list[Tensor]]:
    """Call `function`, and return its outputs, the positions that it changed, and the inputs as they were."""
    # The clones keep the inputs' graph nodes alive, so that no new node can take the address of one.
    originals = [tensor.clone() for tensor in inputs]
    before = [private.graphs.value_id(tensor) for tensor in inputs]
    outputs = function(inputs)
    mutated = [
        position for position, tensor in enumerate(inputs) if private.graphs.value_id(tensor) != before[position]
    ]
    for position in mutated:
        if (inputs[position].shape, inputs[position].dtype) != (originals[position].shape, originals[position].dtype):
            raise RuntimeError("a tensor changes its shape or dtype in place")
    return outputs, mutated, originals


def _pairing_order(
    results: Sequence[Tensor], mutated: Sequence[int], positions: dict[int, int], parameters_of: _Lister
) -> list[int]:
    """Order the results, of which the first are the changed inputs, so that each of those gets its own old buffer.

    Among buffers of one size, XLA gives the n-th donated parameter to the n-th result, and copies a tensor whose
    buffer went to another. Parameters are in the order in which the results reach them, hence the iteration.
    """
    others = range(len(mutated), len(results))
    first = [index for index in others if results[index].dim() == 0]
    last = [index for index in others if results[index].dim() > 0]
    changed = list(range(len(mutated)))
    for _ in range(4 if changed else 0):
        parameters = parameters_of([results[index] for index in (*first, *changed, *last)])
        ranks = {positions.get(identifier): rank for rank, (identifier, _) in enumerate(parameters)}
        previous, changed = changed, sorted(changed, key=lambda index: ranks.get(mutated[index], len(parameters)))
        if changed == previous:
            break
    return [*first, *changed, *last]


class XLAProgram:
    """A compiled function. It is traced on placeholders, so no value of an input can become a constant."""

    def __init__(
        self, engine: LazyDevice, function: TensorFunction, inputs: Sequence[Tensor], keep: Collection[int]
    ) -> None:
        self._engine = engine
        self._function = function
        self._keep = keep
        self._compile(inputs)

    def _compile(self, inputs: Sequence[Tensor]) -> None:
        with self._engine.scratch_graph():
            placeholders, identifiers = self._stand_ins(inputs)
            positions = {identifier: position for position, identifier in enumerate(identifiers)}
            with bounds.collecting() as checks:
                outputs, self._mutated, originals = _trace(self._function, placeholders)
            self._limits = [limit for check in checks for limit in check.limits]
            outputs = [*outputs, torch.cat([check.extremes for check in checks]) if checks else None]
            self._precision = matmul.precision()
            self._returned = [output is not None for output in outputs]
            # torch_xla drops a result that repeats another or an input, unless it is a clone.
            results = [self._new_value(placeholders[position], position) for position in self._mutated]
            results += [output for output in outputs if output is not None]
            results = [result.detach().clone() for result in results]
            order = _pairing_order(results, self._mutated, positions, self._parameters_of)
            results = [results[index] for index in order]
            self._unshuffle = sorted(range(len(order)), key=order.__getitem__)
            # Scalars of equal value share one buffer through torch_xla's cache, so they are never donated.
            self._donated = [p for p in self._mutated if p not in self._keep and inputs[p].dim() > 0]

            # An argument is an input, a constant of the trace, or a seed. They are gathered from one such list.
            self._constants: list[Tensor] = []
            self._arguments: list[int] = []
            self.draws: list[int] = []
            for identifier, value in self._parameters_of(results):
                if identifier in positions:
                    self._arguments.append(positions[identifier])
                elif identifier == private.graphs.SEED_ID:
                    # There is more than one where the step goes back in the random stream, to recompute a region.
                    self.draws.insert(0, self._engine.seeds.distance(private.spmd.download([value])[0]))
                    self._arguments.append(-len(self.draws))
                else:
                    self._arguments.append(len(inputs) + len(self._constants))
                    self._constants.append(value)
            on_host = [p for p in set(self._arguments) if p < 0 or (p < len(inputs) and inputs[p].is_cpu)]
            self._from_host = sorted(on_host)
            donors = [originals[position] for position in self._donated]
            self._key = self._build(results, donors) if results else None

    def _build(self, results: Sequence[Tensor], donors: Sequence[Tensor]) -> bytes:
        with keys.keyed(results):
            return private.graphs.compile_graph(results, donors)

    def _stand_ins(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[int]]:
        """Return the tensors to trace on, and the id under which each will be a parameter of the graph."""
        placeholders = [self._engine.placeholder(tensor.shape, tensor.dtype) for tensor in inputs]
        return placeholders, list(map(private.graphs.tensor_id, placeholders))

    def _parameters_of(self, results: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
        return private.graphs.graph_inputs(results)

    def _new_value(self, tensor: Tensor, position: int) -> Tensor:
        return tensor

    @in_turn
    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        if self._precision != matmul.precision():
            self._compile(inputs)
        *outputs, extremes = self._run(inputs)
        if extremes is not None:
            bounds.add(bounds.Check(self._limits, extremes))
        return outputs

    def _run(self, inputs: Sequence[Tensor]) -> list[Tensor | None]:
        if self._key is None:
            return [None] * len(self._returned)
        values = [*self._ready(inputs), *self._constants]
        if self.draws:
            values += self._engine.seeds.draw(self.draws)
            self._engine.last_draws = self.draws
        uploads = self._engine.on_device([values[position] for position in self._from_host])
        for position, upload in zip(self._from_host, uploads, strict=True):
            values[position] = upload
        arguments = [values[position] for position in self._arguments]
        try:
            results = self._engine.launch(self._key, arguments)
        except RuntimeError as error:
            if not private.graphs.is_eviction(error):
                raise
            self._compile(inputs)
            results = self._engine.launch(self._key, arguments)
        results = [results[index] for index in self._unshuffle]
        fill = self._engine.fill
        for position, result in zip(self._mutated, results, strict=False):
            fill(inputs[position], result)
        outputs = iter(results[len(self._mutated) :])
        return [next(outputs) if returned else None for returned in self._returned]

    def _ready(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Return the inputs, computed, and such that nothing else depends on a buffer that is about to be donated."""
        if any(private.graphs.refresh_views(inputs)):
            self._engine.note_work()
        if not self._engine.is_clean():
            self._engine.flush()
        storages = list(map(storage_id, inputs)) if self._donated else []
        if len(set(storages)) == len(storages):
            return inputs
        # XLA refuses a donated buffer that is also another argument.
        uses, separate = Counter(storages), list(inputs)
        for position in self._donated:
            if uses[storages[position]] > 1:
                separate[position] = inputs[position].detach().clone()
        self._engine.flush()
        return separate
