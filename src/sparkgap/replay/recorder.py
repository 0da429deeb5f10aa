"""Call a step so that its Python effects happen now and its device work is left to be launched."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from sparkgap.backends.base import Runtime
from sparkgap.replay.dynamo import MISS, GuardedMethod
from sparkgap.replay.graph import StepGraph
from sparkgap.replay.report import Unreplayable
from sparkgap.torch_private import format_path, tree_leaves, tree_leaves_with_path

MAX_SHAPES = 16
"""Kinds of batch that get programs of their own."""
MAX_VARIANTS = 8
"""Variants of the step for one kind of batch."""
MAX_FAILURES = 3
"""Failed attempts after which Dynamo is left alone. The cause of the first may be a branch that is rarely taken."""


@dataclass
class Recording:
    """A step whose Python has run. The tensors that it made are `slots`, and have no data yet."""

    result: Any = None
    graph: StepGraph | None = None
    inputs: list[Tensor] = field(default_factory=list)
    slots: list[Tensor] = field(default_factory=list)
    is_filled: bool = False


@dataclass
class _Variants:
    """What is known about the step for one kind of batch."""

    method: GuardedMethod
    compiled: int = 0
    failures: int = 0
    misses: int = 0
    cause: Unreplayable | None = None


class Recorder:
    """Records calls of one method of one object, and bounds the compiling that this takes."""

    def __init__(self, owner: Any, name: str, runtime: Runtime, forbidden: Mapping[str, Unreplayable]) -> None:
        self._owner = owner
        self._name = name
        self._runtime = runtime
        self._forbidden = forbidden
        self._by_shape: dict[tuple[Any, ...], _Variants] = {}
        self._shape_cause: Unreplayable | None = None
        self._recording = Recording()
        self._batch: list[Tensor] = []

    def record(self, args: Sequence[Any]) -> Recording:
        """Run the method's Python. Raises Unreplayable, and then nothing has happened."""
        self._batch = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
        recording = self._recording = Recording()
        try:
            variants = self._variants(args)
            recording.result = variants.method.run(self._owner, self._name, args)
            if recording.result is MISS:
                recording.result = self._compile(variants, args)
        finally:
            self._recording, self._batch = Recording(), []
        return recording

    def release(self) -> None:
        for variants in self._by_shape.values():
            variants.method.release()
        self._by_shape.clear()

    def _variants(self, args: Sequence[Any]) -> _Variants:
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in self._batch)
        if shapes not in self._by_shape:
            known = self._by_shape.values()
            if sum(v.failures for v in known) >= MAX_FAILURES and not any(v.compiled for v in known):
                raise next(v.cause for v in known if v.cause).fresh()
            if len(known) >= MAX_SHAPES:
                self._shape_cause = self._shape_cause or self._changing_shape(args)
                raise self._shape_cause.fresh()
            self._by_shape[shapes] = _Variants(GuardedMethod(self._split, self._forbidden))
        return self._by_shape[shapes]

    def _compile(self, variants: _Variants, args: Sequence[Any]) -> Any:
        variants.misses += 1
        if variants.compiled == MAX_VARIANTS:
            name, location = variants.method.last_change()
            raise Unreplayable(
                f"depends on {name}, which has changed more than {MAX_VARIANTS} times",
                location,
                "Keep it in a tensor of fixed shape, or use it in a hook outside the step.",
            )
        # The last attempt waits a few steps, for start-up branches to be over.
        waits = variants.failures == MAX_FAILURES - 1 and variants.misses < 10
        if variants.cause and (waits or variants.failures == MAX_FAILURES):
            raise variants.cause.fresh()
        try:
            result = variants.method.compile_and_run(self._owner, self._name, args)
        except Unreplayable as cause:
            variants.failures += 1
            variants.cause = cause.fresh()
            raise
        variants.compiled += 1
        return result

    def _split(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Callable[..., Any]:
        in_batch = {id(tensor) for tensor in self._batch}
        graph = StepGraph(module, {i for i, value in enumerate(arguments) if id(value) in in_batch}, self._runtime)

        def bind(*values: Any) -> list[Any]:
            recording = self._recording
            recording.graph = graph
            recording.inputs, recording.slots, outputs = graph.bind(*values)
            return outputs

        return bind

    def _changing_shape(self, args: Sequence[Any]) -> Unreplayable:
        """Name the input and dimension that has taken the most sizes."""
        paths = [path for path, leaf in tree_leaves_with_path(args) if isinstance(leaf, Tensor)]
        sizes: dict[tuple[int, int], set[int]] = {}
        for shapes in self._by_shape:
            for position, (shape, _) in enumerate(shapes[: len(paths)]):
                for dimension, size in enumerate(shape):
                    sizes.setdefault((position, dimension), set()).add(size)
        reason = f"gets batches of more than {MAX_SHAPES} shapes"
        if sizes:
            position, dimension = max(sizes, key=lambda key: len(sizes[key]))
            reason += f", with dimension {dimension} of batch{format_path(paths[position][1:])} changing most"
        return Unreplayable(reason, remedy="Each shape costs a compile: pad batches to a few fixed sizes.")
