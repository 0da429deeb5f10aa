"""In a graph, a `with` block such as autocast's is two calls, and nothing makes the second after an error."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import fx

from sparkgap.core.trees import tensors_in
from sparkgap.replay.capture.dynamo import example


def close(graph: fx.Graph, done: Mapping[str, Any]) -> None:
    """Make the switches of modes that a run has not reached. `done` names each earlier node, with any live result."""
    values = dict(done)
    for node in _switches(graph.nodes):
        if node.name not in values:
            args, kwargs = fx.map_arg((node.args, node.kwargs), lambda source: values[source.name])
            values[node.name] = node.target(*args, **kwargs)  # type: ignore[operator]


def closing(module: fx.GraphModule) -> Callable[..., Any]:
    """The module's `forward`, with blocks that end as Python's do."""
    forward: Callable[..., Any] = module.forward

    def run(*args: Any) -> Any:
        try:
            return forward(*args)
        except BaseException as error:
            if error.__traceback__ and (within := error.__traceback__.tb_next):
                close(module.graph, within.tb_frame.f_locals)
            raise

    return run if _switches(module.graph.nodes) else forward


def _switches(nodes: Iterable[fx.Node]) -> dict[fx.Node, None]:
    """The calls of torch that neither take nor give a tensor, in order."""
    found: dict[fx.Node, None] = {}
    for node in nodes:
        is_torchs = node.op == "call_function" and (getattr(node.target, "__module__", "") or "").startswith("torch.")
        if is_torchs and all(each in found for each in node.all_input_nodes) and not tensors_in(example(node)):
            found[node] = None
    return found
