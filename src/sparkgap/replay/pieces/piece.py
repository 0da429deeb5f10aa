"""A function of tensors as one operation to autograd: a cached program, and another for its backward pass.

The forward program also returns what autograd saves. The backward program is traced by calling the function again and
handing autograd those tensors in place of the new ones. The second forward pass is then unused, and is dropped.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import increment_version, saved_tensors_hooks
from torch.nn import Parameter

from sparkgap.core import torch_private
from sparkgap.core.locations import Frame
from sparkgap.core.torch_private import storage_id, version
from sparkgap.core.trees import tensors_in
from sparkgap.engines import traces
from sparkgap.engines.base import DeviceLost, HostRoundTrip, MeshEngine, ReplayEngine, TensorFunction
from sparkgap.engines.lazy import bounds, recompute
from sparkgap.replay.capture import shapes
from sparkgap.replay.capture.graph import needs_host
from sparkgap.replay.pieces import aliases, bundles
from sparkgap.report.record import Fallback, Unreplayable

MAX_VARIANTS = 16

Function = Callable[..., Sequence[Any]]
"""Takes tensors and constants, may change the tensors in place, and returns new tensors and constants."""


class TooManyShapes(Unreplayable):
    def __init__(self) -> None:
        super().__init__(f"gets more than {MAX_VARIANTS} shapes", remedy=shapes.REMEDY)


class Shop(Protocol):
    """What pieces need of the run."""

    engine: ReplayEngine

    def compiling(self) -> AbstractContextManager[None]: ...

    def start_piece(self, location: str | None) -> None: ...

    def note_traced(self, cause: Unreplayable) -> None: ...

    def note_on_host(self, cause: Unreplayable) -> None: ...

    def found(self, stack: Sequence[Frame], cause: Unreplayable) -> Fallback: ...

    def passed(self, cut: Fallback | None) -> None: ...


class Piece:
    def __init__(self, function: Function, shop: Shop, rereads: bool = False) -> None:
        """With `rereads`, the backward pass may use a tensor that the function has not saved in autograd's way."""
        self.function, self.shop, self.rereads = function, shop, rereads
        self._variants: dict[Any, _Variant | Unreplayable] = {}

    def __call__(self, *args: Any) -> Sequence[Any]:
        """After Unreplayable, nothing has happened."""
        if torch_private.is_transformed(args):
            raise Unreplayable("works on tensors of a subclass, or under one of torch.func's transforms")
        kinds = [(a.shape, a.dtype, a.requires_grad, a.is_cpu) if isinstance(a, Tensor) else a for a in args]
        key = (torch.is_grad_enabled(), _autocast(self.shop.engine), *kinds)
        variant = self._variants.get(key)
        if variant is None:
            if len(self._variants) == MAX_VARIANTS:
                raise TooManyShapes
            try:
                variant = self._variants[key] = _Variant(self, args)
            except Unreplayable as cause:
                self._variants[key] = cause.fresh()
                raise
        if isinstance(variant, Unreplayable):
            raise variant.fresh()
        return variant(args)

    @property
    def is_pure(self) -> bool:
        """Whether it has been compiled for all its arguments so far, and changes none of them."""
        return all(isinstance(each, _Variant) and not each.changes_inputs for each in self._variants.values())


@dataclass
class _Record:
    """What one launch leaves for its backward pass."""

    inputs: list[Tensor] | None
    versions: list[int]
    saved: dict[int, Tensor]
    """By position among the program's results."""
    saved_versions: dict[int, int]
    random_state: Tensor | None
    memory: dict[int, Tensor]
    """That of each weight of which autograd would have saved a view, which does not follow `weight.data = other`."""
    used: set[int] = field(default_factory=set)
    """The results whose gradients have come."""

    def as_they_were(self) -> list[Tensor]:
        """The inputs, as autograd would see them now."""
        inputs = list(self.inputs or ())
        for index, old in self.memory.items():
            inputs[index] = aliases.with_values(inputs[index], old) if torch.is_grad_enabled() else old
        return inputs


@dataclass
class _Backward:
    """The backward pass from some of a piece's results. The others may be independent, and get one of their own."""

    saved: list[int]
    read: list[int]
    """The inputs that autograd would have saved."""
    program: TensorFunction | None = None


class _Variant:
    """A piece for one kind of arguments."""

    def __init__(self, piece: Piece, args: Sequence[Any]) -> None:
        self._function, self._shop, self._engine = piece.function, piece.shop, piece.shop.engine
        self._positions = [position for position, arg in enumerate(args) if isinstance(arg, Tensor)]
        self._constants = [None if isinstance(arg, Tensor) else arg for arg in args]
        tensors = [args[position] for position in self._positions]
        self._has_grad, self._autocast = torch.is_grad_enabled(), _autocast(self._engine)
        self._wanted = [index for index, tensor in enumerate(tensors) if tensor.requires_grad and self._has_grad]
        self._others = [index for index, tensor in enumerate(tensors) if type(tensor) is not Parameter]
        self._draws = True
        self._backward: dict[Any, _Backward] = {}
        self._second_order: dict[Any, Piece] = {}
        self._mutated: list[int] = []
        self._copied: list[int] = []
        """The inputs whose present values the program returns, as the backward pass must not see later ones."""
        with _compiling(self._shop):
            self._mutated = self._engine.rehearse(self._forward, tensors).mutated
            if self.differentiable:
                self._copied = sorted({*self._mutated, *(self._others if piece.rereads else ())})
            self._engine.unpool(tensors)
            self._program = self._engine.compile(self._forward, tensors, keep=self._others)

    def __call__(self, args: Sequence[Any]) -> Sequence[Any]:
        tensors = [args[position] for position in self._positions]
        if self._mutated:
            storages = list(map(storage_id, tensors))
            if len(set(storages)) < len(storages) and any(storages.count(storages[i]) > 1 for i in self._mutated):
                raise Unreplayable("changes a tensor in place and also uses a view of it")
        outputs = _Launch.apply(self, self._lasting(tensors), *tensors) if self.differentiable else self._run(tensors)
        return [outputs[index] if is_tensor else index for is_tensor, index in self._results]

    @property
    def changes_inputs(self) -> bool:
        return bool(self._mutated or self._bumped)

    def launch(self, tensors: Sequence[Tensor], inputs: list[Tensor]) -> tuple[Sequence[Tensor], _Record]:
        random_state = self._engine.stream_position() if self._draws else None
        results = self._run(tensors)
        if random_state is not None and torch.equal(random_state, self._engine.stream_position()):
            self._draws, random_state = False, None
        outputs = results[: self._count]
        for index, copy in zip(self._copied, results[len(results) - len(self._copied) :], strict=True):
            inputs[index] = aliases.with_values(inputs[index], copy)
        # A result would hold its own record. A detached one shares its memory and version, and holds nothing.
        saved = {index: results[index].detach() if index < self._count else results[index] for index in self._saved}
        versions = {index: version(tensor) for index, tensor in saved.items() if index < self._count}
        memory = {index: inputs[index].data for index in self._viewed}
        return outputs, _Record(inputs, list(map(version, inputs)), saved, versions, random_state, memory)

    def gradients(self, record: _Record, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        """One for each input."""
        found: list[Tensor | None] = [None] * len(self._positions)
        given = tuple([index for index in self.differentiable if grads[index] is not None])
        if not given:
            return found
        if record.inputs is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True to the first backward pass."
            )
        inputs, saved, incoming = record.as_they_were(), record.saved, [grads[index] for index in given]
        backward = self._backward.get(key := (given, _autocast(self._engine)))
        backward = backward or self._backward.setdefault(key, self._plan_backward(given, [*inputs, *incoming]))
        with _drawing_again(self._engine, record.random_state):
            if torch.is_grad_enabled() or not all(map(saved.__contains__, backward.saved)):
                _check_versions(record.inputs, record.versions, range(len(inputs)))
                results = self._recomputed(given, [*inputs, *incoming])
            else:
                _check_versions(record.inputs, record.versions, backward.read)
                _check_versions(saved, record.saved_versions, record.saved_versions.keys() & backward.saved)
                results = self._from_saved(given, backward, [*inputs, *map(saved.get, backward.saved), *incoming])
        if not torch_private.keeps_graph() and (backward.saved or backward.read):
            record.used.update(given)
            record.saved = {index: saved[index] for index in saved.keys() - (set(backward.saved) - self._bundles)}
            if len(record.used) == len(self.differentiable):
                record.inputs, record.saved, record.memory = None, {}, {}
        for index, result in zip(self._wanted, results, strict=True):
            found[index] = result
        return found

    def _run(self, tensors: Sequence[Tensor]) -> list[Any]:
        with traces.program("a piece, forward"):
            results = list(self._program(tensors))
        if self._bumped:
            increment_version([tensors[index] for index in self._bumped])
        return results

    def _lasting(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Aliases for the record to hold. An input may yet be changed in place by a result, and so hold the record."""
        inputs = list(tensors)
        if self._others:
            for index, alias in zip(self._others, aliases.of([tensors[i] for i in self._others]), strict=True):
                inputs[index] = alias
        return inputs

    def _call(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Call the function in the state of its first call, and return each tensor among its results once."""
        args = list(self._constants)
        for position, tensor in zip(self._positions, tensors, strict=True):
            args[position] = tensor
        kind, dtype = self._engine.device.type, self._autocast
        # The cache would outlive the stand-ins.
        casting = torch.autocast(kind, dtype, enabled=dtype is not None, cache_enabled=False)
        with torch.set_grad_enabled(self._has_grad), casting if dtype or _autocast(self._engine) else nullcontext():
            results = self._function(*args)
        if any(not isinstance(result, Tensor) and tensors_in(result) for result in results):
            raise Unreplayable("hands on several tensors as one value")
        outputs = {id(result): result for result in results if isinstance(result, Tensor)}
        indices = {key: index for index, key in enumerate(outputs)}
        self._results = [(True, indices[id(each)]) if id(each) in indices else (False, each) for each in results]
        return list(outputs.values())

    def _forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The function behind the forward program: the results, then what autograd saves, then the copies."""
        copies = [tensors[index].clone() for index in self._copied]
        for index in self._wanted:
            tensors[index].requires_grad_()
        versions = list(map(version, tensors))
        with _noting_saved() as packed:
            outputs = self._call(tensors)
        if any(version(tensor) != before for tensor, before in packed):
            raise Unreplayable("changes a tensor in place that the backward pass may need")
        self._count = len(outputs)
        self.differentiable = [index for index, output in enumerate(outputs) if output.requires_grad]
        self._bumped = [index for index, tensor in enumerate(tensors) if version(tensor) != versions[index]]
        steady = {storage_id(tensor): index for index, tensor in enumerate(tensors) if index not in self._mutated}
        kept = [tensor for tensor, _ in packed if self.differentiable]
        self._reads = [steady.get(storage_id(tensor)) for tensor in kept]
        viewed = {i for i, tensor in zip(self._reads, kept, strict=True) if i is not None and tensor is not tensors[i]}
        self._viewed = sorted(viewed.difference(self._others))
        results = {id(output): output for output in outputs}
        others = [t for t in kept if not t.is_cpu and storage_id(t) not in steady and id(t) not in results]
        # On a mesh they may be split, each in its own way.
        bundled, places = bundles.bundle([] if isinstance(self._engine, MeshEngine) else others)
        self._places = [places.get(id(tensor)) for tensor in kept]
        holders = [bundled[place.bundle] if place else t for t, place in zip(kept, self._places, strict=True)]
        results |= {id(t): t for t in (*bundled.values(), *others) if id(t) not in places}
        indices = {key: index for index, key in enumerate(results)}
        self._slots = [None if storage_id(tensor) in steady else indices.get(id(tensor)) for tensor in holders]
        self._bundles = {indices[id(each)] for each in bundled.values()}
        self._saved = sorted({slot for slot in self._slots if slot is not None})
        return [*(result.detach() for result in results.values()), *copies]

    def _plan_backward(self, given: tuple[int, ...], tensors: Sequence[Any]) -> _Backward:
        """Learn which of the tensors that the forward pass saves this one uses."""
        used: set[int] = set()
        program = None
        try:
            with _compiling(self._shop), torch.no_grad():
                self._engine.rehearse(partial(self._backward_from, given, [], used), tensors)
        except Unreplayable as cause:  # Tracing it shows whether this is the user's own error.
            self._shop.note_traced(cause)
            used.update(range(len(self._slots)))
            program = partial(self._backward_from, given, self._saved, set())
        saved, read = ({each[index] for index in used} - {None} for each in (self._slots, self._reads))
        return _Backward(sorted(saved), sorted(read), program)  # type: ignore[type-var,arg-type]

    def _from_saved(self, given: tuple[int, ...], backward: _Backward, tensors: list[Any]) -> Sequence[Tensor | None]:
        if backward.program is None:
            with _compiling(self._shop):
                function = partial(self._backward_from, given, backward.saved, set())
                backward.program = self._engine.compile(function, tensors)
        with traces.program("a piece, backward"):
            return backward.program(tensors)

    def _backward_from(
        self, given: tuple[int, ...], slots: list[int], used: set[int], tensors: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """The function behind a backward program. It takes the inputs, the saved tensors at `slots`, and gradients."""
        count = len(self._positions)
        saved: dict[int | None, Tensor] = dict(zip(slots, tensors[count:], strict=False))
        turns = itertools.count()
        inputs = [tensor.detach() for tensor in tensors[:count]]
        for index in self._mutated:
            inputs[index] = inputs[index].clone()
        for index in self._wanted:
            inputs[index].requires_grad_()

        def pack(tensor: Tensor) -> tuple[int, Tensor]:
            turn = next(turns)
            given, place = saved.get(self._slots[turn]), self._places[turn]
            return turn, tensor.detach() if given is None else place.within(given) if place else given

        def unpack(packed: tuple[int, Tensor]) -> Tensor:
            used.add(packed[0])
            return packed[1]

        with saved_tensors_hooks(pack, unpack), bounds.collecting():
            outputs = self._call(inputs)
        grads = self._differentiate(given, inputs, outputs, tensors[len(tensors) - len(given) :], create_graph=False)
        weights = [n for n, index in enumerate(self._wanted) if grads[n] is not None and index not in self._others]
        combined = self._engine.combined([grads[n] for n in weights], [tensors[self._wanted[n]] for n in weights])
        for n, grad in zip(weights, combined, strict=True):
            grads[n] = grad
        return grads

    def _recomputed(self, given: tuple[int, ...], tensors: Sequence[Any]) -> Sequence[Tensor | None]:
        """A backward pass that repeats the forward one, as a piece of its own. So it has gradients in its turn."""
        key = (given, torch.is_grad_enabled())
        if key not in self._second_order:
            self._second_order[key] = Piece(partial(self._backward_afresh, *key), self._shop)
        piece = self._second_order[key]
        with torch.enable_grad():
            tensors = [tensor if key[1] else tensor.detach() for tensor in tensors]
            try:
                return piece(*tensors)
            except Unreplayable as cause:
                self._shop.note_traced(cause)
            return piece.function(*tensors)

    def _backward_afresh(self, given: tuple[int, ...], create_graph: bool, *tensors: Tensor) -> list[Tensor | None]:
        # One input may be computed from another, which a clone hides from this pass.
        inputs = [tensor.clone() for tensor in tensors[: len(self._positions)]]
        for index in self._wanted:
            inputs[index].requires_grad_()
        with bounds.collecting(), recompute.suspended():
            outputs = self._call(inputs)
        return self._differentiate(given, inputs, outputs, tensors[len(inputs) :], create_graph)

    def _differentiate(
        self, given: tuple[int, ...], inputs: list[Tensor], outputs: list[Tensor], grads: Any, create_graph: bool
    ) -> list[Any]:
        chosen, wanted = [outputs[index] for index in given], [inputs[index] for index in self._wanted]
        return list(torch.autograd.grad(chosen, wanted, grads, create_graph=create_graph, allow_unused=True))


class _Launch(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, variant: _Variant, inputs: list[Tensor], *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, context.record = variant.launch(tensors, inputs)
        context.variant = variant
        context.set_materialize_grads(False)
        context.mark_non_differentiable(*(t for index, t in enumerate(outputs) if index not in variant.differentiable))
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *context.variant.gradients(context.record, grads)


@contextmanager
def _compiling(shop: Shop) -> Iterator[None]:
    shop.engine.flush()
    try:
        with shop.compiling():
            yield
    except HostRoundTrip as error:
        raise needs_host(error, None) from error
    except DeviceLost:
        raise
    except RuntimeError as error:
        raise Unreplayable.by_compiler(error) from error


@contextmanager
def _noting_saved() -> Iterator[list[tuple[Tensor, int]]]:
    """Lists what autograd saves in the block, with its version at that time."""
    noted: list[tuple[Tensor, int]] = []

    def pack(tensor: Tensor) -> Tensor:
        noted.append((tensor, version(tensor)))
        return tensor.detach()

    try:
        with saved_tensors_hooks(pack, _itself):
            yield noted
    finally:
        noted = []  # The tensors hold the hook through their records, in a circle that Python's collector cannot see.


def _itself(tensor: Tensor) -> Tensor:
    return tensor


def _autocast(engine: ReplayEngine) -> torch.dtype | None:
    kind = engine.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _check_versions(tensors: Any, versions: Any, indices: Iterable[int]) -> None:
    for index in indices:
        if version(tensors[index]) != versions[index]:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: a "
                f"{tensors[index].dtype} tensor of shape {list(tensors[index].shape)}. Change a clone of it instead, "
                "or pass replay=False to the strategy to learn which operation saved it."
            )


@contextmanager
def _drawing_again(engine: ReplayEngine, state: Tensor | None) -> Iterator[None]:
    """The block draws the random numbers that followed `state`, and spends none."""
    if state is None:
        yield
        return
    present = engine.stream_position()
    engine.set_stream_position(state)
    try:
        yield
        engine.flush()
    finally:
        engine.set_stream_position(present)
