"""Capture a function whole, with no engine."""

import torch

from sparkgap.replay.capture.dynamo.method import GuardedMethod
from sparkgap.replay.capture.policy import Policy
from sparkgap.replay.capture.selections.rewriting import require_fixed_shapes


class Captured:
    """A function as Dynamo's graph on the CPU."""

    def __init__(self, function):
        self.function = function
        self.method = GuardedMethod(self.compile, Policy(), [])

    def compile(self, module, _):
        require_fixed_shapes(module, torch.device("cpu"))
        module.recompile()
        return module.forward

    def __call__(self, *args):
        return self.method.compile_and_run(self, "function", args, {})
