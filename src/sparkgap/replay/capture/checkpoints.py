"""Have the record of a checkpointed region do what `torch.utils.checkpoint` does, or refuse it."""

from collections.abc import Callable
from typing import Any

from torch import fx

from sparkgap.engines.base import ReplayEngine
from sparkgap.replay.capture import blocks
from sparkgap.replay.capture.dynamo import example, is_checkpoint, is_in_place, node_location
from sparkgap.report.record import Unreplayable


def on(engine: ReplayEngine) -> Callable[..., Any]:
    """What a graph is to call for a region."""

    def checkpoint(region: fx.GraphModule, *args: Any, **options: Any) -> Any:
        return engine.recomputed(blocks.closing(region), *args, **options)

    return checkpoint


def refuse_dead(node: fx.Node) -> None:
    """A reentrant region gets no gradients unless an argument needs one, but Dynamo adds its weights to those."""
    trained = [each for each in node.all_input_nodes if getattr(example(each), "requires_grad", False)]
    are_weights = all(each.op == "placeholder" and example(each).is_leaf for each in trained)
    if node.kwargs.get("use_reentrant") is not False and trained and are_weights:
        raise Unreplayable(
            "checkpoints a region whose arguments need no gradient", node_location(node), "Pass use_reentrant=False."
        )


def changes_a_buffer(node: fx.Node) -> bool:
    """Whether this is a checkpointed region that does, as batch norm's. Its second pass does so again."""
    if not is_checkpoint(node):
        return False
    root: Any = node.graph.owning_module
    region = getattr(root, str(node.all_input_nodes[0].target)).graph
    return any(is_in_place(each) and each.all_input_nodes[0].op == "placeholder" for each in region.nodes)
