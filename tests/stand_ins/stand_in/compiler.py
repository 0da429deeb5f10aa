"""The body of both vendors' `torch.compile` backends."""

from torch import SymInt
from torch._dynamo.backends.registry import lookup_backend

from stand_in import events


def compile_graph(graph, example_inputs, **options):
    is_symbolic = any(isinstance(value, SymInt) for value in example_inputs)
    events.append("compile dynamic" if is_symbolic else "compile")
    return lookup_backend("aot_eager")(graph, example_inputs)
