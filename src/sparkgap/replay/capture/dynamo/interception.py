"""Have Dynamo put off the calls that a policy names, and refuse a step that could tell."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import fx
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import ConstantVariable, LambdaVariable, TensorVariable
from torch._dynamo.variables.base import AttributeMutationNew, VariableTracker

from sparkgap.replay.capture import effects, metric_functions
from sparkgap.replay.capture.dynamo import (
    example,
    guard_type,
    is_unseen_list,
    reads,
    results,
    rules,
    settings,
    unknowns,
)
from sparkgap.replay.capture.dynamo.order import Order
from sparkgap.replay.capture.dynamo.settings import present_line, value_of
from sparkgap.replay.capture.policy import Policy, StandIn
from sparkgap.report.record import Unreplayable


class Interception:
    """Applies a policy while Dynamo traces one variant."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._grown: list[tuple[list[Any], str | None]] = []
        self._lent: list[Any] = []
        """What the step extends lists with, and has not looked at by then."""
        self._orders: defaultdict[fx.Graph, Order] = defaultdict(Order)
        """Dynamo may start over, with a new graph."""

    @contextmanager
    def installed(self) -> Iterator[None]:
        stock_finish = OutputGraph.compile_subgraph

        def finish(*args: Any, **kwargs: Any) -> Any:
            with settings.passing_strings_through():
                return stock_finish(*args, **kwargs)

        with (
            mock.patch.object(OutputGraph, "compile_subgraph", finish),
            rules.for_loads(lambda load: self._method(load.tx, load.owner, load.name)),
            rules.for_calls(self._call),
        ):
            yield

    def check(self, module: fx.GraphModule) -> None:
        """Refuse a step that could tell that calls were put off."""
        output = InstructionTranslator.current_tx().output
        changes = output.side_effects
        for grown, location in self._grown:
            if id(grown) in changes.id_to_variable:
                raise Unreplayable(
                    "appends to a list that the step also reads", location, "Read it in a hook, outside the step."
                )
        if any(changes.is_modified(changes[each]) for each in self._lent if each in changes):
            raise Unreplayable("extends a list with another that it then changes", remedy="Extend it with a copy.")
        for variable in changes._get_modified_vars():
            stored = [*changes.store_attr_mutations.get(variable, {}).values()]
            is_queue = variable is changes.id_to_variable.get(id(effects.queue()))
            if (
                variable.source is not None
                and not is_queue
                and not isinstance(variable.mutation_type, AttributeMutationNew)
            ):
                stored.append(variable)
            VariableTracker.visit(_refuse_later, stored)
        assigned = {name for names in changes.store_attr_mutations.values() for name in names}
        self._policy.check(lambda value: id(value) in changes.id_to_variable, assigned)
        self._orders[output.graph].check(module.graph)

    def _method(self, tx: Any, owner: Any, name: str) -> Any:
        stand_in = self._growth(owner, name) or _located(self._policy.attribute, value_of(owner), name)
        if stand_in is None:
            return None
        method = LambdaVariable(lambda *args, **kwargs: self._inline(tx, stand_in, owner, name, args, kwargs))
        if stand_in is not effects.store_later:
            vars(method).update(obj=owner, name=name)  # As Dynamo's own methods say whose they are.
        return method

    def _call(self, call: rules.Call) -> Any:
        if call.function is getattr and len(call.args) > 1 and type(call.args[1].realize()) is ConstantVariable:
            return self._method(call.tx, call.args[0], call.args[1].value)
        stand_in = _located(self._policy.call, value_of(call.callee))
        if _is_small_metric(call):
            functions, line = self._policy.metric_functions, present_line()
            if not functions.is_put_off(line):
                with functions.tracing(line):
                    return call.proceed()
            stand_in = effects.call_later
        return stand_in and self._inline(call.tx, stand_in, call.callee, "__call__", call.args, call.kwargs)

    def _growth(self, owner: Any, name: str) -> StandIn | None:
        if name not in ("append", "extend") or not is_unseen_list(owner):
            return None
        grown = owner.peek_value()
        if (
            grown is effects.queue()
            or id(grown) in InstructionTranslator.current_tx().output.side_effects.id_to_variable
        ):
            return None
        guard_type(owner)
        self._grown.append((grown, present_line()))
        return effects.store_later

    def _inline(self, tx: Any, stand_in: StandIn, owner: Any, name: str, args: Any, kwargs: Any) -> Any:
        if stand_in is effects.update_later:
            self._orders[tx.output.graph].note_update(tx.output.graph)
        elif name == "backward":
            self._orders[tx.output.graph].note_backward(tx.output.graph)
        if stand_in is effects.store_later and name == "extend" and len(args) == 1:
            if not args[0].is_realized():
                self._lent.append(args[0].peek_value())
            elif not reads.is_read(args[0]) and not isinstance(args[0], TensorVariable):
                stand_in = effects.extend_later
        # The name comes first, because Dynamo looks at, and so guards, the first argument of any call.
        return rules.inline(tx, stand_in, ConstantVariable.create(name), owner, *args, **kwargs)


def _located(question: Callable[..., StandIn | None], *args: Any) -> StandIn | None:
    try:
        return question(*args)
    except Unreplayable as cause:
        cause.location = present_line()
        raise


def _is_small_metric(call: rules.Call) -> bool:
    if not metric_functions.is_metric_function(call.function):
        return False
    args = [*call.args, *call.kwargs.values()]
    tensors = [example(each.as_proxy().node) for each in args if isinstance(each.realize(), TensorVariable)]
    is_outermost = not call.tx.f_code.co_filename.startswith(metric_functions.FOLDER)
    return is_outermost and sum(map(unknowns.most_elements, tensors)) <= metric_functions.MAX_ELEMENTS


def _refuse_later(variable: Any) -> None:
    reads.refuse_if_read(variable)
    if results.is_later(variable):
        raise Unreplayable("stores the result of a metric", remedy=effects.LATER_REMEDY)
