"""The body of both vendors' `torch.compile` backends."""

from torch._dynamo.backends.registry import lookup_backend

from stand_in import events


def compile_graph(graph, example_inputs, **options):
    events.append("compile")
    return lookup_backend("aot_eager")(graph, example_inputs)
