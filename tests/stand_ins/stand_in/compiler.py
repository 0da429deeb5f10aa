"""The body of both vendors' `torch.compile` backends: AOTAutograd, around graphs that run operator by operator."""

from functorch.compile import make_boxed_func
from torch import SymInt, Tensor, ops
from torch._dynamo.backends.common import aot_autograd

from stand_in import events


def _batch_norm_in_evaluation(x, weight, bias, mean, variance, momentum, eps):
    """The CPU's kernel returns no statistics, where torch promises them for any other device."""
    scale = (variance + eps).rsqrt()
    output = (x.movedim(1, -1) - mean) * (scale if weight is None else scale * weight) + (0 if bias is None else bias)
    return output.movedim(-1, 1).to(x.dtype), mean.clone(), scale


_REWRITES = {ops.aten._native_batch_norm_legit_no_training.default: _batch_norm_in_evaluation}


class Compiler:
    """A launch is one call of a compiled graph. The operators within it are not counted as the device's own."""

    __name__ = "stand_in"

    def __init__(self, device, keeps_mutations):
        self.launches = 0
        self._work, self._keeps_mutations = device.work, keeps_mutations

    def __call__(self, graph, example_inputs, **options):
        is_symbolic = any(isinstance(value, SymInt) for value in example_inputs)
        events.append("compile dynamic" if is_symbolic else "compile")
        backend = aot_autograd(
            fw_compiler=self._counted, decompositions=_REWRITES, keep_inference_input_mutations=self._keeps_mutations
        )
        return backend(graph, example_inputs)

    def lower(self, graph, examples):
        """Returns a function of the inputs. A test may look at the graph here, and a benchmark may compile it."""
        layouts = list(map(_layout, examples))
        promised = [node and node.meta.get("val") for node in graph.graph.output_node().args[0]]
        is_static = not any(isinstance(value, SymInt) for value in examples)

        def run(*inputs):
            if is_static and list(map(_layout, inputs)) != layouts:
                raise RuntimeError("A graph was called with inputs that lie otherwise than those it was compiled for.")
            results = graph(*inputs)
            return list(map(_as_promised, results, promised)) if is_static else results

        return run

    def _counted(self, graph, examples):
        for node in graph.graph.nodes:
            if node.target in (ops.aten.view.default, ops.aten._unsafe_view.default):
                node.target = ops.aten.reshape.default  # The CPU's kernels may give their results other strides.
        graph.recompile()
        run = self.lower(graph, examples)

        def launch(*inputs):
            self.launches += 1
            before = self._work.operators
            try:
                return run(*inputs)
            finally:
                self._work.operators = before

        return make_boxed_func(launch)


def _as_promised(result, example):
    """A compiler gives its results the strides that torch expects."""
    if not isinstance(example, Tensor) or _layout(result) == _layout(example):
        return result
    return result.new_empty_strided(example.shape, example.stride()).copy_(result)


def _layout(value):
    if not isinstance(value, Tensor):
        return None
    strides = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if size > 1]
    return value.shape, strides if value.numel() else (), value.dtype
