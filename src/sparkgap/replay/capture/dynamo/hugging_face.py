"""Two places in transformers that would keep a step from being captured. Nothing here imports that package."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._ops import OpOverloadPacket

from sparkgap.engines.lazy import experts
from sparkgap.replay.capture.dynamo import object_of

_CAPTURING = os.path.join("transformers", "utils", "output_capturing.py")


@contextmanager
def capturing() -> Iterator[None]:
    with _grouping_on_device(), _installing_hooks_first():
        yield


def _grouping_on_device() -> AbstractContextManager[Any]:
    """For Dynamo's sake, the experts trade `grouped_mm` for an operator that reads the groups' sizes."""
    stock = OutputGraph.create_proxy

    def create(graph: Any, kind: str, target: Any, *rest: Any, **options: Any) -> Any:
        is_loop = isinstance(target, OpOverloadPacket) and str(target) == "transformers.grouped_mm_fallback"
        return stock(graph, kind, experts.grouped_product if is_loop else target, *rest, **options)

    return mock.patch.object(OutputGraph, "create_proxy", create)


def _installing_hooks_first() -> AbstractContextManager[Any]:
    """A model that is first asked for hidden states or a router's logits adds hooks to itself, once and for good."""
    stock = InstructionTranslatorBase.inline_user_function_return

    def inline(tx: Any, function: Any, args: Any, *rest: Any, **options: Any) -> Any:
        code = function.get_code()
        if code.co_name == "maybe_install_capturing_hooks" and code.co_filename.endswith(_CAPTURING) and args:
            model = args[0].realize()
            if model.source and isinstance(module := object_of(model), torch.nn.Module):
                names = set(vars(module))
                function.get_function()(module)
                if set(vars(module)) != names:  # It has marked the model, which Dynamo must now read afresh.
                    tx.speculation_log.clear()
                    raise RestartAnalysis(restart_reason="a model has added hooks to itself")
        return stock(tx, function, args, *rest, **options)

    return mock.patch.object(InstructionTranslatorBase, "inline_user_function_return", inline)
