"""Leave out a trip to the host that only changes a dtype, as in `labels.type(torch.LongTensor).to(device)`."""

import torch
from torch import fx

from sparkgap.replay.capture import dynamo
from sparkgap.replay.capture.dynamo import example


def stay_on_device(graph: fx.Graph, device: torch.device) -> None:
    for node in graph.find_nodes(op="call_method", target="type", sort=False):
        source, users = node.all_input_nodes[0], list(node.users)
        if len(users) != 1 or users[0].target not in ("to", "type_as") or users[0].args[0] is not node:
            continue
        if [example(each).device.type for each in (source, node, users[0])] == [device.type, "cpu", device.type]:
            # The trip makes a copy, which the step is free to change.
            node.target, node.args, node.kwargs = "to", (source, example(node).dtype), {"copy": True}
            dynamo.set_example(node, dynamo.stand_in(example(node), device=example(source).device))
